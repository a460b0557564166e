"""Written once: these run on devarray.cupy and, with a GPU, on real CuPy as the reference."""

import copy
import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Interface, same, sample

HOST = sample((3, 4), "f4") + 1


@pytest.fixture(params=["devarray.cupy", pytest.param("cupy", marks=pytest.mark.real_gpu)])
def cp(request):
    return pytest.importorskip(request.param)


EXPRESSIONS = """
    xp.arange(2, 11, 3)
    xp.arange(4, dtype=xp.float16)
    xp.linspace(0, 1, 5)
    xp.zeros((2, 3))
    xp.ones(3, bool)
    xp.full((2, 2), 7)
    xp.full(2, 1.9, xp.int8)
    xp.full((2, 2), xp.arange(2))
    xp.full_like(a, 3, dtype="i2")
    xp.zeros_like(a, shape=5)
    xp.ones_like(a.T)
    xp.eye(3)
    xp.array([[1, 2]], ndmin=3)
    xp.array([a[0], a[1]])
    xp.asarray(a, "i8")
    xp.asarray(2.5)
    a + 1
    2 ** a[0, :2].astype("i8").clip(0, 9)
    a * a[0]
    a / xp.zeros_like(a)
    a + np.float64(1)
    -a % 7
    abs(-a)
    (a > 20) & ~(a == 50)
    a @ a.T
    a.sum()
    a.max(axis=0, keepdims=True)
    a.argmin()
    (a == a).all()
    a.astype("i1").cumsum()
    a.T.copy()
    a.T.flatten()
    a.T.reshape(-1)
    a.reshape(6, 2, order="F")
    a[1, 2]
    a[a > 30]
    a[[2, 0], 1:]
    a[..., xp.asarray([1, 3])]
    a[xp.asarray(1)]
    a[xp.asarray(1) : xp.asarray(3)]
    a.imag
    a.flat[5]
    xp.flip(a[0, 0])
    xp.diag(a[0])
    xp.sort(a, axis=0)
    xp.where(a > 30, a, 0)
    xp.concatenate([a, a])
    xp.unique(a, return_counts=True)[1]
    xp.nonzero(a > 30)[1]
    xp.count_nonzero(a)
    xp.array_equal(a, a)
    xp.allclose(a, a + 1)
    xp.add.reduce(a)
    xp.r_[a[0], a[1]]
    xp.linalg.norm(a, 1)
    np.sum(a, axis=1)
    np.maximum(a, 30)
    np.stack([a, a])
    np.zeros(2, like=a)
    xp.apply_along_axis(xp.sum, 0, a)
    xp.broadcast_to(array=a[0], shape=(2, 4))
    xp.require(a[:, :2], requirements="C")
"""


@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS.strip().splitlines()])
def test_results_are_numpys_on_the_device(cp, expression):
    result = eval(expression, {"xp": cp, "np": np, "a": cp.asarray(HOST)})
    with np.errstate(all="ignore"):
        expected = eval(expression, {"xp": np, "np": np, "a": HOST})
    assert type(result) is cp.ndarray
    same(result.get(), np.asarray(expected))


VIEWS = """
    a[1:, ::-2]; a[1, 2, ...]; a.T; a.ravel(); a.T.ravel("K"); a.reshape(2, -1); a.view("f4");
    a.real; a.imag; a.swapaxes(0, 1); a[:1].squeeze(); xp.ravel(a); xp.reshape(a, (6, 2));
    xp.flip(a); xp.flipud(a); xp.rot90(a); xp.real(a); xp.imag(a); xp.transpose(a);
    xp.moveaxis(a, 0, 1); xp.expand_dims(a, 1); xp.atleast_3d(a); xp.split(a, 2, axis=1)[1];
    xp.asarray(a); xp.ascontiguousarray(a); xp.asfortranarray(a.T); a.astype("c8", copy=False);
    xp.einsum("ii->i", a[::-1, :3]); xp.einsum("ij->ji", a[:, ::2]);
    np.flip(a, 1); xp.lib.stride_tricks.as_strided(a, (2, 2), (8, 40))
"""
VIEWS = [view.strip() for view in VIEWS.split(";")]


@pytest.mark.parametrize("expression", VIEWS)
def test_writes_through_views_reach_the_array(cp, expression):
    host = HOST * np.complex64(1 + 2j)
    array = cp.asarray(host)
    view, expected = (
        eval(expression, {"xp": m, "np": np, "a": a}) for m, a in ((cp, array), (np, host))
    )
    same(view.get(), expected)
    view[...] = expected[...] = -1
    same(array.get(), host)


def test_views_that_numpy_makes_read_only(cp):
    array = cp.zeros((2, 2))
    views = [cp.broadcast_to(array, (3, 2, 2)), array.diagonal()]
    views += [cp.broadcast_arrays(array[0], array)[0], cp.einsum("ii->i", array)]
    array.fill(4)
    assert all((view == 4).all() for view in views)


STATEMENTS = """
    a += 1; a *= a[0]; a[1:] -= a[:-1].copy(); xp.add(a, 1, out=a); xp.sqrt(a * a, a);
    a[:, ::2].fill(3); a.sort(); a[a > 30] = 0; a[[0, 2]] = a[1]; a[0] = 2;
    a[:] = a[0].astype("i2");
    a[0] = a[1:2]; xp.copyto(a, a[1].copy()); xp.copyto(a, 0, where=a > 30);
    xp.fill_diagonal(a, 9); xp.put(a, xp.asarray([1]), 5); xp.add.at(a, xp.asarray([0, 0]), 1);
    a.copy().sum(axis=0, out=a[0]); a.flat[::2] = 1; a.real = 2; np.negative(a, out=a);
    xp.copyto(src=a[1].copy(), dst=a); xp.dot(a[0], a[1], out=a[2, 0, ...])
"""


@pytest.mark.parametrize("statement", [statement.strip() for statement in STATEMENTS.split(";")])
def test_in_place_changes_keep_the_address(cp, statement):
    array, host = cp.asarray(HOST), HOST.copy()
    names, address = {"xp": cp, "np": np, "a": array}, array.data.ptr
    exec(statement, names)
    exec(statement, {"xp": np, "np": np, "a": host})
    assert names["a"] is array
    assert array.data.ptr == address
    same(array.get(), host)


def test_where_cupy_differs_from_numpy(cp):
    array = cp.arange(3)
    assert array[[1, 3]].tolist() == array.take(cp.asarray([1, 3])).tolist() == [1, 0]
    array[[4]] = 9
    assert array.tolist() == [0, 9, 2]
    assert cp.asarray([-1, np.inf], "f4").astype("u4").tolist() == [0, 2**32 - 1]
    keys = sample(500, "i4") % 3
    same(cp.argsort(cp.asarray(keys)).get(), keys.argsort(kind="stable"))
    assert cp.asarray(HOST.astype(">f4")).dtype == np.float32
    for mixed in (np.asarray, lambda a: a + np.ones(3), lambda a: np.ones(3) * a):
        with pytest.raises(TypeError):
            mixed(array)
    with pytest.raises(TypeError):
        array += 0.5
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cp.asarray(np.array([None]))


def test_python_values(cp):
    array = cp.asarray([[2.5, 0]])
    assert (int(array[0, 0]), float(array.max()), array[0, 0].item()) == (2, 2.5, 2.5)
    assert (bool(array[0, 1]), complex(array[0, 0]), f"{array[0, 0]:.2f}") == (False, 2.5, "2.50")
    assert (repr(array), str(array)) == (repr(array.get()), str(array.get()))
    assert (len(array), array.nbytes, array.device.id, cp.ndim(array)) == (1, 16, 0, 2)
    assert cp.result_type(array, cp.float32) == cp.float64
    assert cp.shares_memory(array, array.T)
    assert not cp.may_share_memory(array, array.copy())
    assert (cp.get_array_module(array), cp.get_array_module(HOST)) == (cp, np)
    with pytest.raises(ValueError, match="truth value"):
        bool(array)


def test_orders(cp):
    array = cp.asarray(np.asfortranarray(HOST))
    for kept in (
        array,
        cp.empty_like(array),
        array.astype("f8"),
        cp.copy(array),
        array.get(order="A"),
    ):
        assert kept.flags.f_contiguous
    for changed in (array.copy(), array.get(), cp.asnumpy(array), cp.ascontiguousarray(array)):
        assert changed.flags.c_contiguous
    assert cp.zeros_like(cp.zeros((2, 3, 4)).transpose(1, 0, 2)).strides == (32, 96, 8)
    array = cp.arange(6)
    array.shape = (2, 3)
    assert array.strides == (24, 8)


def test_transfers(cp, tmp_path):
    array, out = cp.ndarray((3, 4), "f4"), np.empty_like(HOST)
    array.set(HOST)
    assert array.get(out=out) is out
    array.tofile(tmp_path / "raw")
    twins = [cp.fromfile(tmp_path / "raw", "f4").reshape(3, 4), out, copy.deepcopy(array)]
    for twin in [*twins, pickle.loads(pickle.dumps(array))]:
        same(cp.asnumpy(twin), HOST)
    with pytest.raises(TypeError):
        array.set(HOST.astype("f8"))


@pytest.mark.filterwarnings("ignore:.*[Dd][Ll][Pp]ack")
def test_foreign_arrays_are_shared(cp):
    array = cp.zeros(3)
    foreign = Interface(array.__cuda_array_interface__, array)
    for borrowed in (cp.asarray(foreign), cp.from_dlpack(array), cp.from_dlpack(array.toDlpack())):
        borrowed += 1
    cp.array(foreign).fill(0)
    assert (array + foreign).tolist() == [6] * 3


def test_testing_is_lenient(cp):
    cp.testing.assert_array_equal(cp.ones(3, "i4"), np.ones(3))
    cp.testing.assert_array_equal(cp.ones(3), 1)
    cp.testing.assert_allclose([1, np.nan], desired=cp.asarray([1.05, np.nan]), rtol=0.1)
    cp.testing.assert_array_less(cp.zeros(2), cp.ones(2))
    for wrong in (cp.zeros(3), cp.ones(2)):
        with pytest.raises(AssertionError):
            cp.testing.assert_array_equal(cp.ones(3), wrong)


def test_random(cp):
    def draws():
        cp.random.seed(3)
        rng = cp.random.default_rng(3)
        return [
            cp.random.rand(2, 3, dtype=cp.float32), cp.random.random((2, 3), cp.float32),
            cp.random.normal(1, 2, (2, 3), dtype="f4"), rng.random((2, 3), dtype=cp.float32),
            cp.random.randint(5, size=(2, 3), dtype="i2"), rng.integers(5, size=(2, 3), dtype="i4"),
            cp.random.RandomState(1).uniform(size=(2, 3)),
        ]  # fmt: skip

    assert [draw.dtype.char for draw in draws()] == list("ffffhid")
    for first, second in zip(draws(), draws(), strict=True):
        assert first.shape == (2, 3)
        same(first.get(), second.get())
    array = cp.arange(100)
    cp.random.shuffle(array)
    assert array.tolist() != sorted(array.tolist()) == list(range(100))


def test_the_current_stream_is_per_thread(cp):
    stream, array = cp.cuda.Stream(non_blocking=True), cp.zeros(1)
    with stream, ThreadPoolExecutor(1) as pool:
        assert array.__cuda_array_interface__["stream"] == stream.ptr
        assert pool.submit(cp.cuda.get_current_stream).result().ptr == 0
        with cp.cuda.Stream.null:
            assert cp.cuda.get_current_stream().ptr == 0
        assert cp.cuda.get_current_stream() == stream
    assert array.__cuda_array_interface__["stream"] == 1
    assert stream.is_non_blocking


@pytest.mark.filterwarnings("ignore:.*ExternalStream")
def test_streams_and_events(cp, cuda_stream):
    array, start, end = cp.zeros(4, "u1"), cp.cuda.Event(), cp.cuda.Event()
    cp.cuda.runtime.deviceSynchronize()
    other = cp.cuda.Stream(non_blocking=True)
    with cp.cuda.ExternalStream(int(cuda_stream.handle)) as stream:
        start.record()
        cp.cuda.runtime.memsetAsync(array.data.ptr, 1, 4, stream.ptr)
        other.wait_event(stream.record(end))
    assert array.get(stream=other).tolist() == [1] * 4
    end.synchronize(), other.synchronize()
    assert (end.done, other.done) == (True, True)
    assert cp.cuda.get_elapsed_time(start, end) >= 0
    assert cp.cuda.Stream.from_external(cuda_stream).ptr == stream.ptr


@pytest.mark.needs_gpu(devices=2)
def test_the_current_device_is_per_thread(cp):
    array = cp.arange(3)
    with cp.cuda.Device(1) as device, ThreadPoolExecutor(1) as pool:
        moved = cp.asarray(array)
        assert pool.submit(cp.cuda.runtime.getDevice).result() == 0
        assert moved.device == device == cp.zeros(1).device
    assert (cp.cuda.Device().id, moved.tolist()) == (0, [0, 1, 2])
    assert cp.cuda.runtime.getDeviceCount() >= 2


def test_raw_memory(cp):
    pointer = cp.cuda.MemoryPointer(cp.cuda.Memory(64), 0)
    cp.cuda.runtime.memcpy(pointer.ptr, HOST.ctypes.data, 48, cp.cuda.runtime.memcpyHostToDevice)
    unowned = cp.cuda.UnownedMemory(pointer.ptr, 64, pointer)
    array = cp.ndarray(4, "f4", cp.cuda.MemoryPointer(unowned, 8) + 8)
    same(array.get(), HOST[1])
    assert array[1:].data.ptr == array.data.ptr + 4 == pointer.ptr + 20
    first = ctypes.c_float()
    array.data.copy_to_host(ctypes.addressof(first), 4)
    assert first.value == HOST[1, 0]


def test_allocators_and_pools(cp):
    pool, given = cp.get_default_memory_pool(), []
    before, array = pool.used_bytes(), cp.empty(1000, "u1")
    assert pool.used_bytes() == before + 1024
    del array
    assert pool.used_bytes() == before
    pool.free_all_blocks(), cp.get_default_pinned_memory_pool().free_all_blocks()

    def allocator(size):
        given.append(cp.cuda.malloc_async(size))
        return given[-1]

    with cp.cuda.using_allocator(allocator):
        array = cp.full(5, 2)
    assert 0 <= array.data.ptr - given[0].ptr < given[0].mem.size
    assert (array.tolist(), len(given)) == ([2] * 5, 1)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(2**50, "u1")


def test_computed_results_are_in_c_order(cp):
    array = cp.asarray(HOST)
    for result in (array[:, [0, 2]], cp.argwhere(array > 5), array.T + 1, cp.sort(array.T)):
        assert result.flags.c_contiguous
    owned = cp.require(array[:, :2], None, "O")
    assert not cp.may_share_memory(owned, array)


def test_arrays_as_values(cp, tmp_path):
    array = cp.arange(6, dtype="i4")
    assert bytes(array) == array.get().tobytes()
    assert cp.broadcast(array, array[:, None]).shape == (6, 6)
    cp.savez(tmp_path / "saved", x=array)
    with cp.load(tmp_path / "saved.npz") as saved:
        assert type(saved["x"]) is type(pickle.loads(array.dumps())) is cp.ndarray


def test_threads_may_write_different_elements(cp):
    array = cp.zeros(200, "i4")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: array.__setitem__([i] if i % 4 else i, 1), range(200)))
    assert int(array.sum()) == 200


def test_random_fills_out(cp):
    rng, out = cp.random.default_rng(0), cp.zeros((2, 4))
    rng.standard_gamma(2.0, out=out[0])
    rng.random(4, cp.float64, out[1])
    assert len(set(out.get().flat) - {0}) == 8


def test_a_pool_counts_its_own_memory(cp):
    pool, other = cp.cuda.MemoryPool(), cp.zeros(100)
    with cp.cuda.using_allocator(pool.malloc):
        assert pool.used_bytes() == 0
        array = cp.zeros_like(other)
    assert 800 <= pool.used_bytes() < 2500
    assert cp.ndarray(2, "f8", array.data).data.mem is array.data.mem
    del array
    assert pool.used_bytes() == 0


def test_pinned_memory_and_queued_copies(cp):
    host, array = np.frombuffer(cp.cuda.alloc_pinned_memory(4), "u1", 4), cp.zeros(4, "u1")
    array.data.memset_async(3, 4)
    array.data.copy_to_host_async(host.ctypes.data, 4)
    cp.cuda.get_current_stream().synchronize()
    assert host.tolist() == [3] * 4


def test_runtime_and_device_queries(cp, cuda_device):
    runtime, device = cp.cuda.runtime, cp.cuda.Device()
    major, minor = cuda_device.compute_capability
    properties = runtime.getDeviceProperties(device.id)
    assert (properties["major"], device.compute_capability) == (major, f"{major}{minor}")
    assert 0 < device.mem_info[0] <= runtime.memGetInfo()[1] == properties["totalGlobalMem"]
    assert runtime.driverGetVersion() // 1000 >= runtime.runtimeGetVersion() // 1000 >= 12
    with pytest.raises(runtime.CUDARuntimeError):
        runtime.setDevice(99)
    address, host = runtime.malloc(4), np.zeros(4, "u1")
    runtime.memsetAsync(address, 7, 4, 0)
    device.synchronize()
    runtime.memcpy(host.ctypes.data, address, 4, runtime.memcpyDeviceToHost)
    runtime.free(address)
    assert host.tolist() == [7] * 4


def test_what_cannot_be_done_in_place_raises(cp):
    array = cp.asarray(HOST)
    with pytest.raises(ValueError, match="avoid copy"):
        cp.asarray(array, "f8", copy=False)
    with pytest.raises(AttributeError):
        array.T.shape = (12,)
    with pytest.raises(TypeError):
        array.imag = 1
    with pytest.raises(AssertionError):
        cp.testing.assert_array_list_equal([array, array], [HOST, HOST + 1])
    same(array.get(), HOST)
