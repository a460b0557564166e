"""`testing.capture`: each cause that it names, and the correct twin."""

import contextlib

import numpy as np
import pytest
from check_support import ALL_DTYPES, LEVELS, checks, offsets, report
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM, Stream
from support import delay, memcpy, memset, ok, peek, same, sample

import devarray
import devarray.cupy as cp
from devarray import CheckedMemoryResource, DeviceArray, simulator
from devarray.testing import LAYOUTS, capture, with_layout


@pytest.fixture(params=["non-blocking", "blocking", "per-thread"])
def stream(request, cuda_stream_factory):
    if request.param == "per-thread":
        return PER_THREAD_DEFAULT_STREAM
    return cuda_stream_factory(nonblocking=request.param == "non-blocking")


@pytest.fixture
def side(cuda_stream_factory):
    return cuda_stream_factory()


def set_to(array, value, stream):
    memset(array.data_ptr(), value, array.nbytes, stream)


def require_usable(stream):
    array = DeviceArray.zeros(4, "u1", stream=stream)
    set_to(array, 1, stream)
    assert array.to_numpy(stream=stream).tolist() == [1] * 4
    with capture(stream):
        set_to(array, 2, stream)
    assert array.to_numpy(stream=stream).tolist() == [2] * 4


def test_work_is_recorded_and_replayed_once_on_the_way_out(stream):
    array = DeviceArray.from_numpy(np.arange(3, dtype="u1"), stream=stream)
    with capture(stream) as given:
        assert int(given.handle) == int(stream.handle)
        assert int(ok(cu.cuStreamIsCapturing(given.handle))) == 1
        for at in (2, 1):
            memcpy(array.data_ptr() + at, array.data_ptr() + at - 1, 1, given)
    assert array.to_numpy(stream=stream).tolist() == [0, 0, 1]
    require_usable(stream)


def test_a_side_stream_that_is_joined_is_fine(stream, side):
    array = DeviceArray.zeros(4, "u1")
    with capture(stream):
        side.wait(stream)
        set_to(array, 1, side)
        stream.wait(side)
    assert array.to_numpy(stream=stream).tolist() == [1] * 4


def test_a_side_stream_left_unjoined(stream, side):
    array = DeviceArray.zeros(4, "u1")
    with pytest.raises(AssertionError, match="left a side stream unjoined"), capture(stream):
        set_to(array, side.wait(stream) or 1, side)
    assert not array.to_numpy().any()
    require_usable(stream)
    require_usable(side)


WAITS = {
    "stream": lambda array, stream, side: stream.sync(),
    "another stream": lambda array, stream, side: side.sync(),
    "device": lambda array, stream, side: ok(cu.cuCtxSynchronize()),
    "event": lambda array, stream, side: stream.record().sync(),
    "error ignored": lambda array, stream, side: cu.cuStreamSynchronize(stream.handle),
    "to_numpy": lambda array, stream, side: array.to_numpy(),
    "to_numpy on the stream": lambda array, stream, side: array.to_numpy(stream=stream),
    "fill": lambda array, stream, side: array.fill(3),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_on_the_host(wait, stream, side):
    def run(array):
        set_to(array, 1, stream)
        WAITS[wait](array, stream, side)

    array = DeviceArray.zeros(4, "u1")
    with pytest.raises(AssertionError, match="waited on the host"), capture(stream):
        run(array)
    assert not array.to_numpy().any()
    require_usable(stream)


@pytest.mark.parametrize("heed", [ok, tuple])
def test_an_allocation_that_capture_forbids(heed, stream):
    with pytest.raises(AssertionError, match="a call that capture forbids"), capture(stream):
        heed(cu.cuMemAlloc(256))
    require_usable(stream)


def test_a_stream_ordered_allocation_is_fine(stream):
    array = DeviceArray.zeros(4, "u1")
    with capture(stream):
        scratch = ok(cu.cuMemAllocAsync(4, stream.handle))
        memset(scratch, 5, 4, stream)
        memcpy(array.data_ptr(), scratch, 4, stream)
        ok(cu.cuMemFreeAsync(scratch, stream.handle))
    assert array.to_numpy().tolist() == [5] * 4


def test_a_wait_for_work_from_outside(stream, side):
    event = side.record()
    with pytest.raises(AssertionError, match="work from outside the capture"), capture(stream):
        stream.wait(event)
    require_usable(stream)


def test_the_legacy_stream_during_a_blocking_streams_capture(cuda_stream_factory):
    stream, array = cuda_stream_factory(nonblocking=False), DeviceArray.zeros(4, "u1")
    with pytest.raises(AssertionError, match="used the legacy default stream"), capture(stream):
        set_to(array, 1, LEGACY_DEFAULT_STREAM)
    require_usable(stream)


def test_code_that_ends_the_capture_itself(stream):
    with pytest.raises(AssertionError, match="ended the capture itself"), capture(stream):
        ok(cu.cuGraphDestroy(ok(cu.cuStreamEndCapture(stream.handle))))
    require_usable(stream)


def test_nothing_recorded(stream, side):
    with pytest.raises(AssertionError, match="^nothing was recorded.*stream$"), capture(stream):
        pass
    array = DeviceArray.zeros(4, "u1")
    with pytest.raises(AssertionError, match=r"^nothing.*\n  uint8\[4\] changed"), capture(stream):
        set_to(array, 1, side)
    require_usable(stream)


def in_part_on(other, stream, first, second):
    set_to(first, 1, stream)
    delay(other)
    set_to(second, 1, other)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("pointer_left", ["before", "inside"])
@pytest.mark.parametrize("size", [4, 3_000_000])
def test_part_of_the_work_on_another_stream(size, pointer_left, level, cuda_stream, side):
    with checks(level):
        first = DeviceArray.zeros(4, "u1")
        second = DeviceArray.zeros(size, "u1")
    if pointer_left == "before":
        second.data_ptr()
    for other in (side, LEGACY_DEFAULT_STREAM):
        with pytest.raises(AssertionError) as caught, capture(cuda_stream):
            in_part_on(other, cuda_stream, first, second)
        what, where = str(caught.value).splitlines()
        assert what == "the captured code did its work on some other stream"
        assert where.startswith(f"  uint8[{size}] changed before the replay, allocated at")
        assert where.endswith('second = DeviceArray.zeros(size, "u1")')
        second.fill(0)


def test_an_array_made_and_dropped_inside_is_watched(cuda_stream, side):
    with pytest.raises(AssertionError, match=r"uint8\[9\] changed"), capture(cuda_stream):
        in_part_on(side, cuda_stream, DeviceArray.zeros(4, "u1"), DeviceArray.zeros(9, "u1"))


@pytest.fixture(scope="module")
def kept():
    array = DeviceArray.zeros(7, "u1")
    return array, array.data_ptr()


@pytest.mark.parametrize("value", [1, 2])
def test_an_array_whose_pointer_left_in_an_earlier_test_is_watched(value, kept, cuda_stream, side):
    with pytest.raises(AssertionError, match=r"uint8\[7\] changed"), capture(cuda_stream):
        memset(kept[1], value, 7, side)


def test_a_borrowed_array_is_watched(cuda_stream, side, cuda_device):
    array = DeviceArray.from_dlpack(cuda_device.allocate(6, stream=side))
    array.fill(0)
    with pytest.raises(AssertionError, match=r"int8\[6\] changed"), capture(cuda_stream):
        set_to(array, 1, side)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_watched(layout, cuda_stream, side):
    array = with_layout(np.zeros((3, 2), "u1"), layout)
    last = array.data_ptr() + offsets(array)[-1]
    with capture(cuda_stream):
        memset(last, 1, 1, cuda_stream)
    with pytest.raises(AssertionError, match=r"uint8\[3, 2\] changed"), capture(cuda_stream):
        memset(last, 2, 1, side)


def test_no_dtype_seems_to_change_by_itself(cuda_stream):
    shapes = [(), (0,), (2, 3), (20_000,)]
    arrays = [DeviceArray.empty(shape, dtype) for dtype in ALL_DTYPES for shape in shapes]
    arrays += [with_layout(sample((2, 3), dtype), "gaps") for dtype in ALL_DTYPES]
    result = DeviceArray.zeros(1, "u1")
    with capture(cuda_stream):
        for array in arrays:
            array.data_ptr()
        set_to(result, 1, cuda_stream)
    assert result.to_numpy() == 1


def test_work_queued_before_the_block_is_not_blamed_on_it(cuda_stream, side):
    source, result = DeviceArray.zeros(4, "u1"), DeviceArray.zeros(4, "u1")
    delay(side)
    set_to(source, 6, side)
    with capture(cuda_stream):
        memcpy(result.data_ptr(), source.data_ptr(), 4, cuda_stream)
    assert result.to_numpy().tolist() == [6] * 4


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("size", [4, 200_000, 3_000_000])
def test_arrays_may_be_made_dropped_and_closed_inside(size, level, stream):
    host = sample(size, "u1")
    with checks(level), capture(stream):
        pointer = DeviceArray.from_numpy(host, readonly=True).data_ptr()
        scratch = CheckedMemoryResource().allocate(size, stream=stream)
        memcpy(scratch.handle, pointer, size, stream)
        with DeviceArray.empty(size, "u1") as closed:
            memcpy(closed.data_ptr(), scratch.handle, size, stream)
            scratch.close()
            result = DeviceArray.zeros(size, "u1", stream=stream)
            memcpy(result.data_ptr(), closed.data_ptr(), size, stream)
    same(result.to_numpy(), host)


@pytest.mark.needs_gpu(devices=2)
def test_a_check_inside_leaves_it_valid_while_another_device_is_in_use(stream):
    array, _ = (DeviceArray.zeros(4, "u1", device=device) for device in (0, 1))
    with capture(stream):
        set_to(array, 1, stream)
        devarray.check()
    assert array.to_numpy().tolist() == [1] * 4


def test_a_close_inside_is_safe_on_a_stream_that_no_array_is_on(cuda_device):
    with contextlib.closing(cuda_device.create_stream()) as stream:
        result = DeviceArray.zeros(4, "u1")
        with capture(stream), DeviceArray.full(4, 1, "u1") as source:
            memcpy(result.data_ptr(), source.data_ptr(), 4, stream)
        assert result.to_numpy().tolist() == [1] * 4


def test_the_replay_is_checked_like_any_other_work(cuda_stream):
    array = DeviceArray.zeros(4, "u1")
    with capture(cuda_stream):
        memset(array.data_ptr(), 0, 5, cuda_stream)
    assert "past the end" in report(array.to_numpy)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_unrelated_exception_passes_through_and_nothing_runs(error, stream, side):
    def run(array):
        side.wait(stream)
        set_to(array, 1, side)
        raise error

    array = DeviceArray.zeros(4, "u1")
    with pytest.raises(error), capture(stream):
        run(array)
    assert not array.to_numpy().any()
    require_usable(stream)


def test_a_stream_that_cannot_be_captured(cuda_stream):
    for legacy in (None, LEGACY_DEFAULT_STREAM, Stream.from_handle(0)):
        with pytest.raises(ValueError, match="legacy default stream cannot"), capture(legacy):
            pass
    with pytest.raises(TypeError, match="stream is 7"), capture(7):
        pass


@pytest.mark.parametrize("inner", ["the same", "another"])
def test_a_refused_inner_capture_leaves_the_outer_one_watching(inner, cuda_stream, side):
    def run():
        with pytest.raises(ValueError, match="being captured already"):
            capture(cuda_stream if inner == "the same" else side).__enter__()
        in_part_on(side, cuda_stream, DeviceArray.zeros(4, "u1"), DeviceArray.zeros(9, "u1"))

    with pytest.raises(AssertionError, match=r"uint8\[9\] changed"), capture(cuda_stream):
        run()


def test_a_callers_own_capture_is_refused_and_left_valid(cuda_device):
    with contextlib.closing(cuda_device.create_stream()) as stream:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        ok(cu.cuStreamBeginCapture(stream.handle, mode))
        with pytest.raises(ValueError, match="being captured already"), capture(stream):
            pass
        ok(cu.cuGraphDestroy(ok(cu.cuStreamEndCapture(stream.handle))))


def test_a_stream_of_the_cupy_stand_in():
    with cp.cuda.Stream(non_blocking=True) as stream:
        source = cp.arange(4, dtype="u1")
        with capture(stream) as given:
            result = cp.zeros(4, "u1")
            memcpy(result.data.ptr, source.data.ptr, 3, given)
        assert result.tolist() == [0, 1, 2, 0]
        with pytest.raises(AssertionError, match="waited on the host"), capture(stream):
            source.get()


@pytest.mark.needs_gpu(devices=2)
def test_a_stream_of_another_device(cuda_stream_factory):
    stream, context = cuda_stream_factory(1), int(ok(cu.cuCtxGetCurrent()))
    source, result = (DeviceArray.full(4, value, "u1", stream=stream) for value in (1, 0))
    with capture(stream):
        assert int(ok(cu.cuCtxGetCurrent())) == context
        memcpy(result.data_ptr(), source.data_ptr(), 4, stream)
    assert result.to_numpy().tolist() == [1] * 4


@pytest.mark.simulated
def test_it_leaves_no_graph_behind_and_no_call_fails(cuda_stream):
    array = DeviceArray.zeros(4, "u1")
    with simulator.trace() as trace, capture(cuda_stream):
        set_to(array, 1, cuda_stream)
    assert not trace.failed
    assert {"cuGraphDestroy", "cuGraphExecDestroy"} <= set(trace.calls)
    assert peek(array.data_ptr(), 4, cuda_stream) == b"\1" * 4
