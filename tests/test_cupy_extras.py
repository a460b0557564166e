"""What devarray.cupy does that CuPy does not."""

import _thread
import copy
import functools
import pickle
import queue
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import Interface, memcpy, memset, run_python, same, sample
from test_cupy import PARTIAL_WRITES, VIEWS

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, MemoryCheckError, simulator, testing


def test_it_is_a_device_array_and_shares_memory_with_one():
    strict = DeviceArray.zeros(2, "i4")
    array = cp.asarray(strict)
    array += 1
    assert isinstance(array, DeviceArray)
    testing.assert_array_equal(array, strict)
    testing.assert_array_equal(strict, [1, 1])


@pytest.mark.parametrize(
    "expression", ["cp.asarray(x)", "cp.array(x)", "cp.add(a, x)", "(a.__setitem__(..., x), a)[1]"]
)
def test_a_device_arrays_own_stream_is_waited_for(expression, cuda_stream):
    """CuPy waits for the stream in the interface of any array that it takes in."""
    names = {"cp": cp, "a": cp.zeros(4, "u1"), "x": DeviceArray.zeros(4, "u1", stream=cuda_stream)}
    memset(names["x"].data_ptr(), 7, 4, cuda_stream)
    assert eval(expression, names).tolist() == [7] * 4


def test_a_readonly_array_stays_so():
    array = cp.asarray(DeviceArray.from_numpy(np.ones(2), readonly=True))
    for write in (
        array.sort,
        lambda: array.__iadd__(1),
        lambda: array.fill(1),
        lambda: cp.add.at(array, [0], 1),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()


@pytest.mark.parametrize("size", [4, 1 << 20])
@pytest.mark.parametrize(
    "make",
    [
        lambda size: cp.empty(size, "u1"),
        lambda size: cp.ndarray(size, "u1"),
        lambda size: cp.full(size, 1, "u1"),
        lambda size: cp.asarray(np.ones(size, "u1")),
        lambda size: cp.array(np.ones(size, "u1")),
        lambda size: cp.zeros(size, "u1").copy(),
        lambda size: cp.zeros(size, "u1") + 1,
        lambda size: copy.deepcopy(cp.zeros(size, "u1")),
    ],
)
def test_a_report_names_the_line_that_made_the_array(make, size, cuda_stream):
    array = make(size)
    memset(array.data.ptr + size, 0, 1, cuda_stream)
    line = make.__code__.co_firstlineno
    with pytest.raises(MemoryCheckError, match=f"allocated at .*test_cupy_extras.py:{line}:"):
        array.get(stream=cuda_stream)


@pytest.mark.parametrize("make", [cp.zeros, functools.partial(DeviceArray.zeros, dtype="f8")])
def test_an_array_can_be_made_with_no_python_caller(make):
    made = queue.SimpleQueue()
    _thread.start_new_thread(list, (map(made.put, map(make, [3])),))
    assert made.get(timeout=60).to_numpy().tolist() == [0, 0, 0]


def test_assert_allclose_refuses_too_many_arguments():
    with pytest.raises(TypeError, match="positional arguments"):
        cp.testing.assert_allclose(cp.ones(2), np.full(2, 1.0001), 1e-3, 0, True, "", True, 1)


def test_an_array_keeps_the_stream_that_it_was_made_on_valid():
    with cp.cuda.Stream(non_blocking=True) as stream:
        array, handle = cp.ones(3), stream.ptr
        array.stream.close()
        assert int(cp.ones(3).stream.handle) == handle
    del stream
    assert array.stream.is_nonblocking
    assert array.get(stream=array.stream).tolist() == [1, 1, 1]


def test_memory_checks_apply(cuda_stream):
    source, output = cp.ones(4, "f4"), cp.empty(3, "f4")
    for expected in (np.nan, np.ones(3)):
        for pair in ((output, expected), (expected, output)):
            with pytest.raises(AssertionError, match="3 of 3 elements were never written"):
                cp.testing.assert_allclose(*pair)
    memcpy(output.data.ptr, source.data.ptr, 16, cuda_stream)
    cuda_stream.sync()
    with pytest.raises(MemoryCheckError, match=r"past the end(.|\n)*cp.empty\(3"):
        output.sum()


def test_a_held_stream_holds_cupy_arrays(cuda_held_stream, cuda_stream):
    with cp.cuda.Stream.from_external(cuda_held_stream):
        source, output = cp.arange(3.0), cp.empty(3)
    memcpy(output.data.ptr, source.data.ptr, 24, cuda_stream)
    assert cp.isnan(output).all()


USES = """
    a.get(); a.tolist(); repr(a); a + 1; a.copy(); a.astype("f"); a[[0, 3]]; a.set(a.get()); a += 1;
    a[:] = 1; a[1:] = a[:3]; a[[0, 1, 3]] = 1; a.take([0], out=a[:1]); cp.add(foreign, a);
    cp.testing.assert_array_equal(a, a); a.data.memset(0, 4); a.data.copy_from(a.data + 2, 2)
"""


@pytest.mark.simulated
@pytest.mark.parametrize("statement", [statement.strip() for statement in USES.split(";")])
def test_a_use_waits_for_the_current_stream_and_no_other(statement):
    side, ours = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream()
    for current in (cp.cuda.Stream.null, ours):
        array, ran = cp.zeros(4, "u1"), []
        foreign = Interface(array.__cuda_array_interface__, array)
        cp.asarray(foreign)  # a dropped borrow is no reason to wait
        with current:
            side.launch_host_func(ran.append, "side")
            current.launch_host_func(ran.append, "current")
            exec(statement, {"cp": cp, "a": array, "foreign": foreign})
            assert ran == ["current"]
        side.synchronize()


@pytest.mark.simulated
def test_strict_checks_unmap_dropped_arrays_after_a_read():
    source = """
        import devarray.cupy as cp
        side, output = cp.cuda.Stream(non_blocking=True), cp.zeros(1, "u1")
        pointer = cp.ones(3).data.ptr
        output.data.memset_async(7, 1, side)
        assert not cu.cuMemGetAddressRange(pointer)[0]
        assert output.get() == [0]  # the side stream was never joined
        assert cu.cuMemGetAddressRange(pointer)[0]
    """
    run_python(source, DEVARRAY_CHECKS="strict")


def test_its_streams_work_with_device_array():
    stream = cp.cuda.Stream()
    assert int(DeviceArray.zeros(1, "u1", stream=stream).stream.handle) == stream.ptr


@pytest.mark.simulated
def test_creation_and_views_move_no_data():
    with simulator.trace() as trace:
        size = 1 << 24
        big = cp.empty(size), cp.zeros(size), cp.ones(size, "f4"), cp.full(size, 3, "c16")
        cp.zeros_like(big[0])
    assert trace.copied - big[3].nbytes < 1 << 17  # the last doubles itself on the device
    array = cp.zeros((3, 4), "c8")
    array.data_ptr()
    with simulator.trace() as trace:
        for view in [
            *(view for view in VIEWS if "trim_zeros" not in view),
            "xp.broadcast_to(a, (2, 3, 4))",
        ]:
            eval(view, {"xp": cp, "np": np, "a": array})
    assert trace.copied == 0


@pytest.mark.parametrize("name", ["RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel"])
def test_what_needs_a_compiler_says_so(name):
    with pytest.raises(NotImplementedError, match=f"{name} needs CuPy's compiler.*cuda.co"):
        getattr(cp, name)("source", "name")


def test_a_missing_name_says_what_to_do():
    with pytest.raises(AttributeError, match="has no 'cublas'.*use NumPy or SciPy"):
        cp.cublas  # noqa: B018
    with pytest.raises(AttributeError, match="has no 'nvrtc'.*cuda.core"):
        cp.cuda.nvrtc  # noqa: B018


@pytest.mark.parametrize(
    "expression",
    [
        "bool(a[0])",
        "a[0].item()",
        "a.tolist()",
        "int(a[0])",
        "float(a[0])",
        "True in a",
        "a.all()",
        "np.any(a)",
        "a == True",
        "cp.count_nonzero(a)",
        "a.nonzero()",
        "a.astype(int)",
        "cp.ones(3)[a]",
    ],
)
def test_an_unwritten_bool_is_not_true(expression):
    array = cp.empty(3, bool)
    with pytest.raises(AssertionError, match="never written"):
        eval(expression, {"cp": cp, "np": np, "a": array})
    assert "True" in repr(array) + str(array)
    cp.equal(cp.ones(3), 1, array)
    eval(expression, {"cp": cp, "np": np, "a": array})


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "f4", "c8"])
def test_unwritten_arrays_are_not_equal(dtype):
    first, second = cp.empty(3, dtype), cp.empty(3, dtype)
    for assertion in (cp.testing.assert_array_equal, cp.testing.assert_allclose):
        with pytest.raises(AssertionError, match="3 of 3 elements were never written"):
            assertion(first, second)
    if dtype[0] == "i":  # here poison is also a value
        poison = first.get()
        cp.testing.assert_array_equal(cp.asarray(poison), cp.asarray(poison).copy())
    elif dtype != "?":
        with pytest.raises(AssertionError, match="never written"):
            cp.testing.assert_allclose(first, second * 2)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "statement",
    [
        "a[ix[1]]",
        "a[ix]",
        "a.flat[9]",
        "a.flat[5:9]",
        "a.take(ix)",
        "a[[3]] = 1",
        "a.flat[3] = 1",
        "a.put(ix, 1)",
        "cp.add.at(a, ix, 1)",
        "a.reshape(-1, 8)[ix, 2:5]",
    ],
)
def test_bytes_moved_follow_what_is_selected(statement):
    names = {"cp": cp, "a": cp.zeros(1 << 20), "ix": cp.asarray([7, 100_000, 3])}
    devarray.check()
    with simulator.trace() as trace:
        exec(statement, names)
    assert 0 < trace.copied < 20_000


@pytest.mark.parametrize("statement", [write for write in PARTIAL_WRITES if "mask" in write])
def test_a_partial_write_spares_what_a_kernel_writes_meanwhile(statement, cuda_stream):
    array = cp.zeros(4, "u1")

    class Mask:
        """It is read after the array."""

        mask = cp.arange(4) == 3

        @property
        def __cuda_array_interface__(self):
            memset(array.data.ptr, 9, 1, cuda_stream)
            cuda_stream.sync()
            return self.mask.__cuda_array_interface__

    exec(statement, {"xp": cp, "a": array, "mask": Mask()})
    assert array.tolist() == [9, 0, 0, 7]


@pytest.mark.parametrize("mode", [None, cp.cuda.runtime.streamCaptureModeGlobal])
def test_arrays_can_be_made_and_exported_during_a_capture(mode):
    stream, earlier = cp.cuda.Stream(non_blocking=True), cp.arange(4, dtype="u1")
    with stream:
        stream.begin_capture(mode)
        made = cp.zeros(4, "u1"), cp.full(1 << 20, 3, "u1"), cp.asarray(np.arange(4, dtype="u1"))
        output = cp.empty(4, "u1")
        for array in (earlier, *made, output):
            assert array.__cuda_array_interface__["stream"] == stream.ptr
            array.__dlpack__(stream=stream.ptr)
        output.data.copy_from_async(made[0].data, 4)
        made[0].data.copy_from_async(cp.ones(1 << 20, "u1").data, 4)
        graph = stream.end_capture()
    for _ in range(2):  # each launch starts from the first contents, as in CuPy
        devarray.check()
        graph.launch(stream)
        stream.synchronize()
        assert (output.tolist(), made[0].tolist()) == ([0] * 4, [1] * 4)


@pytest.mark.parametrize("statement", ["a + 1", "a.copy()", "a.fill(2)", "a[[0]] = 2", "a.get()"])
def test_what_cannot_be_captured_is_refused(statement):
    stream, array = cp.cuda.Stream(non_blocking=True), cp.ones(4, "u1")
    with stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="being captured"):
            exec(statement, {"a": array})
        stream.end_capture()
    assert array.tolist() == [1] * 4


@pytest.mark.parametrize("size", [8, 4 << 20])
def test_a_checked_array_starts_inside_its_allocation(size):
    pointer = cp.zeros(size, "u1").data.ptr
    assert int(cu.cuMemGetAddressRange(pointer)[1]) < pointer


def test_an_allocators_memory_object_stays_visible():
    given = cp.cuda.alloc(2000)
    with cp.cuda.using_allocator(lambda size: given):
        assert cp.arange(3).data.mem is given.mem


@pytest.mark.needs_gpu(devices=2)
def test_arrays_of_another_device():
    with cp.cuda.Device(1):
        array = cp.arange(3)
    with cp.cuda.Stream():
        assert cp.from_dlpack(array).device.id == copy.deepcopy(array).device.id == 1


# An int16 array in F order, as release 0.1.0 pickled it.
OLD_PICKLE = (
    b"\x80\x04\x95\xb5\x00\x00\x00\x00\x00\x00\x00\x8c\rdevarray.cupy\x94\x8c\x05array\x94\x93\x94"
    b"\x8c\x16numpy._core.multiarray\x94\x8c\x0c_reconstruct\x94\x93\x94\x8c\x05numpy\x94\x8c\x07"
    b"ndarray\x94\x93\x94K\x00\x85\x94C\x01b\x94\x87\x94R\x94(K\x01K\x02K\x03\x86\x94h\x06\x8c\x05"
    b"dtype\x94\x93\x94\x8c\x02i2\x94\x89\x88\x87\x94R\x94(K\x03\x8c\x01<\x94NNNJ\xff\xff\xff\xffJ"
    b"\xff\xff\xff\xffK\x00t\x94b\x88C\x0c\x00\x00\x03\x00\x01\x00\x04\x00\x02\x00\x05\x00\x94t"
    b"\x94b\x85\x94R\x94."
)


def test_standing_in_renames_modules_and_types_and_keeps_pickles():
    output = run_python(f"""
        import importlib, pickle, devarray.cupy
        before = pickle.dumps(devarray.cupy.arange(3))
        devarray.cupy.stand_in()
        import cupy
        from cupy.cuda.stream import Stream
        assert cupy is devarray.cupy and Stream.__module__ == "cupy.cuda.stream"
        assert cupy.random.XORWOW.__module__ == "cupy.random"
        for name in ("cupy", "cupy.cuda", "cupy.cuda.runtime", "cupy.linalg", "cupy.testing"):
            assert importlib.import_module(name).__name__ == name
        assert pickle.dumps(cupy.arange(3)) == before
        old = pickle.loads({OLD_PICKLE!r})
        print(type(old), old.tolist(), pickle.loads(before))
    """)
    assert output.strip() == "<class 'cupy.ndarray'> [[0, 1, 2], [3, 4, 5]] [0 1 2]"


def test_an_old_pickle_loads():
    array = pickle.loads(OLD_PICKLE)
    assert (type(array), array.strides) == (cp.ndarray, (2, 4))
    testing.assert_array_equal(array, np.arange(6, dtype="i2").reshape(2, 3))


class PickledAs:
    """Release 0.1.0 pickled an array of any dtype as this does."""

    def __init__(self, host):
        self.host = host

    def __reduce__(self):
        return cp.array, (self.host,)


@pytest.mark.parametrize(
    "dtype",
    [*"?efgG", "S5", "U3", "V7", "M8[ns]", "M8", "m8[5s]", "g,S3,M8[s]", [], ("i4", "i2,i2"),
     "bfloat16", "float8_e4m3fn", "int4"],
    ids=str,
)  # fmt: skip
def test_pickles_of_any_dtype_load(dtype):
    if dtype in ("bfloat16", "float8_e4m3fn", "int4"):
        dtype = getattr(pytest.importorskip("ml_dtypes"), dtype)
    whole = np.ndarray((2, 3), dtype, np.random.default_rng(0).integers(2, size=400, dtype="u1"))
    for host in (whole, whole.T, whole[1, 2, ...], whole[:0]):
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            loaded = pickle.loads(pickle.dumps(PickledAs(host), protocol))
            for array in (loaded, pickle.loads(pickle.dumps(loaded, protocol))):
                assert (type(array), array.dtype, array.shape) == (cp.ndarray, dtype, host.shape)
                assert array.get().tobytes() == host.tobytes()
                assert not host.nbytes or array.strides == host.strides


@pytest.mark.parametrize("dtype", [">g", ">G"])
@pytest.mark.parametrize("loads", [pickle.loads, pickle._loads])
def test_pickles_of_big_endian_longdouble_load(dtype, loads):
    host = np.arange(3).astype(dtype)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert (loads(pickle.dumps(PickledAs(host), protocol)).get() == host).all()


def test_arrays_of_float8_can_be_made():
    float8 = pytest.importorskip("ml_dtypes").float8_e4m3fn
    for array in (cp.ones(2, float8), cp.asarray(np.ones(2, float8)), cp.ones(2).astype(float8)):
        assert (array.dtype, array.astype("f4").tolist()) == (float8, [1, 1])


def test_elapsed_time_waits_for_its_events():
    stream = cp.cuda.Stream()
    assert cp.cuda.get_elapsed_time(stream.record(), stream.record()) >= 0


@pytest.mark.simulated
def test_an_evenly_spaced_write_takes_few_calls_and_spares_the_gaps():
    array, mask = cp.zeros(40_000, "i4"), np.arange(40_000) % 4 == 1
    devarray.check()
    with simulator.trace() as trace:
        array[mask] = 7
    assert len(trace.calls) < 50
    assert trace.copied <= 40_000
    assert (array.get() == 7 * mask).all()


SCATTERED = [
    "a[a > 50] = 0", "a[:, ix[:400] % 600] = 1", "xp.put(a, ix, 1)", "xp.add.at(a.ravel(), ix, 1)",
    "xp.copyto(a, a[0] + 1, where=a > 50)", "xp.putmask(a, a > 50, 0)",
]  # fmt: skip


@pytest.mark.simulated
@pytest.mark.parametrize("statement", SCATTERED)
def test_a_dense_write_takes_few_calls_if_the_pointer_never_left(statement):
    host, ix = sample((700, 600), "i4"), np.random.default_rng(0).integers(420_000, size=300_000)
    names = {"xp": cp, "a": cp.asarray(host), "ix": cp.asarray(ix)}
    with simulator.trace() as trace:
        exec(statement, names)
    assert len(trace.calls) < 500
    exec(statement, {"xp": np, "a": host, "ix": ix})
    same(names["a"].get(), host)


@pytest.mark.simulated
@pytest.mark.parametrize("borrowed", [False, True])
def test_a_write_touches_only_its_elements_once_the_pointer_has_left(borrowed):
    array = cp.zeros(1000, "u1")
    interface = array.__cuda_array_interface__
    target = cp.asarray(Interface(interface, array)) if borrowed else array
    with simulator.trace() as trace:
        target[[0, 1, 999]] = 7
    assert trace.copied == 3


def test_a_dense_write_spares_the_space_between_far_rows():
    host = sample((1024, 4000), "u1")
    array = testing.with_layout(host, "far-apart")  # cp.asarray would take its pointer
    for xp, target in ((cp, array), (np, host)):
        xp.add.at(target[:2, ::-1], [0, 1], np.arange(4000, dtype="u1"))
    same(array[:3].to_numpy(), host[:3])


def test_an_index_write_to_some_fields_spares_the_others():
    host = np.arange(24, dtype="i4").view("i4,i4,i4")
    array = cp.asarray(host)
    for target in (array, host):
        target[["f0", "f2"]][[0, 1, 5]] = -1, -2
    same(array.get(), host)


def test_a_dense_write_loses_no_write_of_another_thread():
    array = cp.zeros(4, "i4")
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(lambda: [cp.add.at(array, [1], 1) for _ in range(100)])
        while not counting.done():
            array[[0, 3]] = 7
    assert array.tolist() == [7, 100, 0, 7]


def test_a_dense_write_loses_no_write_through_a_first_pointer(cuda_stream, monkeypatch):
    array, download, kernels = cp.zeros(4, "u1"), DeviceArray.to_numpy, []

    def kernel():
        cuda_stream.device.set_current()
        memset(array.data_ptr() + 1, 9, 1, cuda_stream)
        cuda_stream.sync()

    def download_and_let_it_try(*arguments, **options):
        host = download(*arguments, **options)
        kernels.append(pool.submit(kernel))
        wait(kernels, timeout=0.1)
        return host

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(DeviceArray, "to_numpy", download_and_let_it_try)
        array[[0, 3]] = 7
    assert array.tolist() == [7, 9, 0, 7]


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    "statement", ["a[mask] = 1", "cp.copyto(a, 1, where=mask)", "a[[0, 1]] = 1", "a.flat[:] = 1"]
)
def test_host_memory_follows_the_bytes_written(statement, exported):
    array = cp.zeros((2, 2 << 20), "u1")
    names = {"cp": cp, "a": array, "mask": cp.ones(array.shape, bool)}
    if exported:
        array.data_ptr()
    tracemalloc.start()
    try:
        exec(statement, names)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7 * array.nbytes  # one offset for each element would be 8 times
    assert array.get().all()


def test_public_names_have_docstrings():
    modules = cp, cp.cuda, cp.cuda.runtime, cp.random, cp.testing
    public = {name: getattr(cp, name) for name in cp.__all__}
    for holder in (*modules, *(getattr(cp.cuda, name) for name in cp.cuda.__all__), cp.ndarray):
        public |= {f"{holder.__name__}.{k}": v for k, v in vars(holder).items() if k[0] != "_"}
    documentable = (type, property, types.FunctionType)
    ours = {
        name: value
        for name, value in public.items()
        if isinstance(value, documentable) and "cupy" in getattr(value, "__module__", "cupy")
    }
    assert len(ours) > 100
    assert [name for name, value in ours.items() if not value.__doc__] == []


def test_a_generators_method_can_be_pickled():
    for draw in (cp.random.RandomState(1).uniform, cp.random.default_rng(1).uniform):
        assert pickle.loads(pickle.dumps(draw))() == draw()


def test_a_pickle_names_nothing_private():
    assert pickle.dumps(cp.zeros(1), protocol=0).startswith(b"cdevarray.cupy\narray\n")


def test_every_local_in_the_traceback_of_a_failed_view_can_be_printed():
    run_python("""
        import traceback, devarray.cupy as cp
        array = cp.broadcast_to(cp.arange(4), (3, 4))
        for failing in (cp.expand_dims, cp.squeeze, cp.flip, cp.split, cp.size, cp.reshape):
            with pytest.raises((IndexError, ValueError)) as error:
                failing(array, 9)
            for frame, _ in traceback.walk_tb(error.tb):
                repr(frame.f_locals)
    """)
