"""Real libraries. All but cuda.core need a real GPU, and their tests skip if they are absent."""

import gc
import os

import ml_dtypes
import numpy as np
import pytest
from support import delay, memcpy, run_python, same, sample

import devarray
from devarray import DeviceArray
from devarray.testing import assert_array_equal

KERNELS = pytest.mark.needs_gpu(kernels=True)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

HOST = sample((4, 6), "f4")
VIEWS = {
    "whole": lambda a: a,
    "rows": lambda a: a[1:3],
    "transposed": lambda a: a.T,
    "gaps": lambda a: a[:, ::2],
    "reversed": lambda a: a[::-1],
    "empty": lambda a: a[:0],
}


def library(name):
    if name == "numba.cuda" and not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # numba-cuda refers to it on import
    module = pytest.importorskip(name)
    if name == "torch" and not module.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    if name == "jax" and module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return module


# name: (module, import, download, the views that the library refuses)
CONSUMERS = {
    "cupy-interface": ("cupy", lambda m, a: m.asarray(a), lambda t: t.get(), ()),
    "cupy-dlpack": ("cupy", lambda m, a: m.from_dlpack(a), lambda t: t.get(), ()),
    "torch-interface": (
        "torch",
        lambda m, a: m.as_tensor(a, device="cuda"),
        lambda t: t.cpu().numpy(),
        ("reversed",),
    ),
    "torch-dlpack": (
        "torch",
        lambda m, a: m.from_dlpack(a),
        lambda t: t.cpu().numpy(),
        ("reversed",),
    ),
    "jax-dlpack": ("jax", lambda m, a: m.dlpack.from_dlpack(a), np.asarray, ("gaps", "reversed")),
    "numba-interface": (
        "numba.cuda",
        lambda m, a: m.as_cuda_array(a),
        lambda t: t.copy_to_host(),
        ("reversed",),
    ),
}


@pytest.mark.parametrize(
    ("name", "view"),
    [(name, view) for name, row in CONSUMERS.items() for view in VIEWS if view not in row[3]],
)
@KERNELS
def test_a_consumer_outlives_our_array(name, view, cuda_any_stream):
    module, take, download, _ = CONSUMERS[name]
    theirs = take(
        library(module), VIEWS[view](DeviceArray.from_numpy(HOST, stream=cuda_any_stream))
    )
    gc.collect()
    devarray.check()
    DeviceArray.zeros(HOST.shape, "f4").data_ptr()
    same(download(theirs), VIEWS[view](HOST))


@pytest.mark.parametrize("name", [name for name in CONSUMERS if name != "torch-interface"])
@KERNELS
def test_a_consumer_waits_for_our_stream(name, cuda_stream):
    module, take, download, _ = CONSUMERS[name]
    module, source = library(module), DeviceArray.from_numpy(HOST)
    array = DeviceArray.empty(HOST.shape, "f4", stream=cuda_stream)
    delay(cuda_stream)
    memcpy(array.data_ptr(), source.data_ptr(), HOST.nbytes, cuda_stream)
    same(download(take(module, array)), HOST)


@pytest.mark.parametrize("name", CONSUMERS)
@KERNELS
def test_exit_with_consumers_alive(name):
    library(CONSUMERS[name][0])
    script = f"""
        import warnings; warnings.simplefilter("ignore")
        from test_consumers import CONSUMERS, HOST, library
        module, take, download, _ = CONSUMERS[{name!r}]
        theirs = take(library(module), DeviceArray.from_numpy(HOST))
        back = DeviceArray.from_cuda_array_interface(theirs)
        print(download(theirs).shape)
    """
    assert run_python(script, TF_CPP_MIN_LOG_LEVEL="3") == "(4, 6)\n"


PRODUCERS = {
    "cupy": lambda m, host: m.asarray(host) + 0,
    "torch": lambda m, host: m.as_tensor(host, device="cuda") + 0,
    "jax": lambda m, host: m.numpy.asarray(host) + 0,
    "numba.cuda": lambda m, host: m.to_device(host),
}


@pytest.mark.parametrize("host", [HOST, HOST[:0]], ids=["whole", "empty"])
@pytest.mark.parametrize("name", PRODUCERS)
@KERNELS
def test_taking_arrays_back(name, host, cuda_any_stream):
    theirs = PRODUCERS[name](library(name), host)
    assert_array_equal(theirs, host)
    borrowed = [DeviceArray.from_cuda_array_interface(theirs, stream=cuda_any_stream)]
    # torch refuses the per-thread default stream, and numba has no DLPack export.
    if name != "numba.cuda" and (name, int(cuda_any_stream.handle)) != ("torch", 2):
        borrowed.append(DeviceArray.from_dlpack(theirs, stream=cuda_any_stream))
    del theirs
    for array in borrowed:
        same(array[::-1].to_numpy(stream=cuda_any_stream), host[::-1])


@KERNELS
def test_torch_side_streams_and_views(cuda_stream):
    torch = library("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        tensor = torch.arange(12, device="cuda").reshape(3, 4).T[1:]
        array = DeviceArray.from_dlpack(tensor, stream=cuda_stream)
    same(array.to_numpy(stream=cuda_stream), np.arange(12).reshape(3, 4).T[1:])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@KERNELS
def test_torch_narrow_floats(name):
    torch, host = library("torch"), np.array([1, 2, 4], getattr(ml_dtypes, name))
    tensor = torch.from_dlpack(DeviceArray.from_numpy(host))
    assert (tensor.dtype, tensor.float().tolist()) == (getattr(torch, name), [1, 2, 4])
    same(DeviceArray.from_dlpack(tensor).to_numpy(), host)
    assert_array_equal(tensor, host)


@KERNELS
def test_torch_refuses_a_readonly_interface():
    with pytest.raises(TypeError):
        library("torch").as_tensor(DeviceArray.from_numpy(HOST, readonly=True), device="cuda")


@KERNELS
def test_cupy_reads_a_record_with_trailing_padding():
    host = sample(5, np.dtype([("x", "f8"), ("n", "i4")], align=True))
    theirs = library("cupy").asarray(DeviceArray.from_numpy(host))
    same(DeviceArray.from_cuda_array_interface(theirs["n"]).to_numpy(), host["n"])


@KERNELS
def test_a_cupy_stream(cuda_device):
    stream = library("cupy").cuda.Stream(non_blocking=True)
    array = DeviceArray.from_numpy(HOST, stream=stream)
    assert array.__cuda_array_interface__["stream"] == stream.ptr
    same(array.to_numpy(stream=stream), HOST)


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("view", ["whole", "transposed", "gaps", "empty"])
@KERNELS
def test_numba_kernel_arguments(view, cuda_any_stream):
    cuda = library("numba.cuda")

    @cuda.jit
    def increment(array):
        for row in range(array.shape[0]):
            for column in range(array.shape[1]):
                array[row, column] += 1

    array, expected = DeviceArray.from_numpy(HOST, stream=cuda_any_stream), HOST.copy()
    increment[1, 1, cuda_any_stream](VIEWS[view](array))
    VIEWS[view](expected)[...] += 1
    assert_array_equal(array, expected)


@KERNELS
def test_triton(cuda_any_stream):
    library("torch"), library("triton")
    from triton_kernel import twice

    x = DeviceArray.from_numpy(HOST, stream=cuda_any_stream)[1:]
    y = DeviceArray.empty(x.shape, x.dtype, stream=cuda_any_stream)
    twice[(1,)](x, y, x.size, BLOCK=32)
    twice[(1,)](x[:0], y[:0], 0, BLOCK=32)
    assert_array_equal(y, 2 * HOST[1:])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("protocol", ["from_dlpack", "from_cuda_array_interface"])
def test_strided_memory_view(protocol, view, cuda_any_stream):
    from cuda.core.utils import StridedMemoryView

    array = VIEWS[view](DeviceArray.from_numpy(HOST, stream=cuda_any_stream))
    theirs = getattr(StridedMemoryView, protocol)(array, stream_ptr=1)
    assert (theirs.ptr, theirs.shape, theirs.dtype) == (array.data_ptr(), array.shape, array.dtype)
    del array
    if theirs.ptr:
        same(DeviceArray.from_dlpack(theirs).to_numpy(), VIEWS[view](HOST))


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[3:], np.s_[:0]], ids=str)
@KERNELS
def test_cuda_compute_reduces_records(rows, cuda_any_stream):
    compute = library("cuda.compute")
    pair = compute.gpu_struct({"count": np.int32, "weight": np.float64})

    def add(a, b):
        return pair(a.count + b.count, a.weight + b.weight)

    host = sample(100, pair.dtype)
    values = DeviceArray.from_numpy(host, stream=cuda_any_stream)[rows]
    total = DeviceArray.empty(1, pair.dtype, stream=cuda_any_stream)
    compute.reduce_into(
        d_in=values,
        d_out=total,
        num_items=values.size,
        op=add,
        h_init=pair(0, 0),
        stream=cuda_any_stream,
    )
    assert_array_equal(total, [(host["count"][rows].sum(), host["weight"][rows].sum())])
