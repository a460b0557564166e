"""Callers whose context is not the device's primary one."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, Device, Stream
from simulator_support import new_context
from support import (
    BORROWS,
    borrow,
    delay,
    green_context,
    memcpy,
    memset,
    ok,
    peek,
    run_python,
    same,
    sample,
)
from test_graph_capture import captured
from test_ownership import exposed

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, MemoryCheckError, testing

pytestmark = pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")


def current():
    return int(ok(cu.cuCtxGetCurrent()))


def new_stream(flags=1):
    """A stream of the current context, which destroys it."""
    return Stream.from_handle(int(ok(cu.cuStreamCreate(flags))))


def finish():
    gc.collect()
    devarray.check()


@pytest.fixture
def green(cuda_device):
    """A green context, current through cuda.core."""
    context = green_context(cuda_device)
    primary = cuda_device.set_current(context)
    yield context
    try:
        finish()
    finally:
        cuda_device.set_current(primary)


@pytest.fixture
def created():
    """A context from cuCtxCreate, current through the driver alone."""
    context = new_context()
    yield context
    try:
        finish()
    finally:
        ok(cu.cuCtxDestroy(context))


@pytest.fixture(params=["green", "created"])
def context(request):
    """The handle of a current context that is not the primary one."""
    request.getfixturevalue(request.param)
    return current()


@pytest.fixture(params=["default", "own"])
def stream(request, context, cuda_device):
    """A stream of that context."""
    if request.param == "default":
        return LEGACY_DEFAULT_STREAM
    is_green = context == int(cuda_device.context.handle)
    return cuda_device.create_stream() if is_green else new_stream()


class Foreign:
    def __init__(self, stream):
        self.owner = stream

    def __cuda_stream__(self):
        return 0, int(self.owner.handle)


@pytest.mark.parametrize("size", [100, 1 << 20, 13 << 20])
def test_every_call_leaves_the_context_current(size, context, stream):
    host = sample(size, "u1")
    array = DeviceArray.from_numpy(host, stream=stream)
    for call in (
        array.data_ptr,
        array.__dlpack__,
        lambda: array.stream,
        lambda: same(array.copy().to_numpy(), host),
        lambda: same(DeviceArray.from_dlpack(array).to_numpy(stream=stream), host),
        lambda: array.fill(1),
        array.close,
        devarray.check,
    ):
        call()
        assert current() == context


def test_arrays_leave_the_callers_device_in_its_green_context(green, cuda_device):
    stream = cuda_device.create_stream()
    for call in (
        lambda: DeviceArray.zeros(4, "u1").to_numpy(),
        lambda: DeviceArray.zeros(1 << 20, "u1", stream=stream).device,
        lambda: DeviceArray.zeros(4, "u1", stream=Foreign(stream)).stream,
        lambda: devarray.CheckedMemoryResource().allocate(4, stream=stream),
        lambda: cp.arange(4).get(),
        lambda: cp.cuda.Stream(non_blocking=True),
        cp.cuda.Event,
    ):
        call()
        assert Device().context == Device().create_stream().context == green
        assert current() == int(green.handle)


@pytest.mark.parametrize("kind", ["green", "created"])
def test_the_first_array_of_a_process_may_be_made_in_a_context_that_then_goes(kind, cuda_device):
    if kind == "green":
        green_context(cuda_device).close()
    script = f"""
        from simulator_support import new_context
        device = Device()
        device.set_current()
        if "{kind}" == "green":
            context = green_context(device)
            primary = device.set_current(context)
        else:
            context = new_context()

        def use():
            for size in (4, 1 << 20, 13 << 20):
                assert DeviceArray.from_numpy(np.ones(size, "u1")).to_numpy().all()
            with testing.hold(device.default_stream, timeout=60):
                DeviceArray.zeros(4, "u1").data_ptr()

        kept = DeviceArray.full(2, 7, "u1")
        use()
        if "{kind}" == "green":
            assert device.context == context
            device.set_current(primary)
            context.close()
        else:
            ok(cu.cuCtxDestroy(context))
        use()
        print(kept.to_numpy())
    """
    assert run_python(script) == "[7 7]\n"


@pytest.mark.parametrize("named", [True, False])
def test_a_read_waits_for_the_callers_stream(named, stream):
    array = exposed(4, 0)
    delay(stream)
    memset(array.data_ptr(), 1, 4, stream)
    assert array.to_numpy(stream=stream if named else None).tolist() == [1] * 4


@pytest.mark.parametrize("named", [True, False])
def test_a_write_waits_for_the_callers_stream(named, stream):
    array, before = exposed(4), exposed(4, 0)
    delay(stream)
    memcpy(before.data_ptr(), array.data_ptr(), 4, stream)
    array.copy_from_host(np.full(4, 2, "u1"), stream=stream if named else None)
    assert peek(before.data_ptr(), 4, stream) == b"\1" * 4


def test_a_read_still_waits_for_the_primary_context(cuda_stream, context):
    array = exposed(4, 0)
    delay(cuda_stream)
    memset(array.data_ptr(), 1, 4, cuda_stream)
    assert array.to_numpy().tolist() == [1] * 4


def test_a_read_from_another_context_waits_for_the_arrays_own_stream(created):
    stream = new_stream()
    array = exposed(4, 0, stream=stream)
    delay(stream)
    memset(array.data_ptr(), 1, 4, stream)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(array.to_numpy).result().tolist() == [1] * 4


@pytest.mark.parametrize("direction", ["to the primary", "from the primary"])
def test_an_export_orders_streams_across_contexts(direction, cuda_stream, stream):
    producer, consumer = (stream, cuda_stream)[:: 1 if direction == "to the primary" else -1]
    array = exposed(4, 0, stream=producer)
    delay(producer)
    memset(array.data_ptr(), 1, 4, producer)
    array.__dlpack__(stream=int(consumer.handle))
    assert peek(array.data_ptr(), 4, consumer) == b"\1" * 4


@pytest.mark.parametrize("way", BORROWS)
def test_a_borrow_waits_for_the_producers_stream(way, cuda_stream, stream):
    array = exposed(4, 0, stream=stream)
    delay(stream)
    memset(array.data_ptr(), 1, 4, stream)
    borrowed = borrow(way, array)
    assert peek(borrowed.data_ptr(), 4, cuda_stream) == b"\1" * 4


@pytest.mark.parametrize("right", [True, False])
def test_a_hold_tells_the_right_stream_from_a_wrong_one(right, cuda_stream, stream):
    with testing.hold(cuda_stream, timeout=60):
        exposed(1, stream=cuda_stream)
    with testing.hold(stream, timeout=60):
        source, result = exposed(4, stream=stream), exposed(4, 0, stream=stream)
        memcpy(result.data_ptr(), source.data_ptr(), 4, stream if right else cuda_stream)
        assert (result.to_numpy() == 1).all() == right


def test_close_and_check_wait_for_the_callers_work(stream):
    source, result = exposed(4), exposed(4, 0)
    delay(stream)
    memcpy(result.data_ptr(), source.data_ptr(), 4, stream)
    source.close()
    assert peek(result.data_ptr(), 4, stream) == b"\1" * 4
    delay(stream)
    memset(result.data_ptr(), 1, 5, stream)
    with pytest.raises(MemoryCheckError, match="past the end"):
        devarray.check()


@pytest.mark.parametrize("pressure", ["exposed(56 << 20, 2)", "[churn() for _ in range(30)]"])
def test_freeing_dropped_memory_waits_for_the_callers_work(pressure):
    script = f"""
        from test_contexts import exposed, new_context, new_stream
        simulator.install(memory=64 << 20)
        Device().set_current()
        new_context()
        stream, result = new_stream(), exposed(4, 0)
        memcpy(result.data_ptr(), exposed(13 << 20).data_ptr(), 4, stream)

        def churn():
            exposed(10 << 20, 2)

        {pressure}
        print(result.to_numpy())
    """
    assert run_python(script, DEVARRAY_SIMULATE="0") == "[1 1 1 1]\n"


def test_close_sees_the_capture_of_a_blocking_stream_in_a_created_context(created):
    stream, source, result = new_stream(flags=0), exposed(4), exposed(4, 0)
    with captured(stream):
        memcpy(result.data_ptr(), source.data_ptr(), 4, stream)
        source.close()
    assert result.to_numpy().tolist() == [1] * 4
