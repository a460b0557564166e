"""Ordering, lifetime and contexts."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import (
    LEGACY_DEFAULT_STREAM,
    Device,
    LegacyPinnedMemoryResource,
    ManagedMemoryResource,
    PinnedMemoryResource,
)
from cuda.core.utils import StridedMemoryView
from support import (
    BORROWS,
    Wrapped,
    borrow,
    delay,
    memcpy,
    memset,
    ok,
    peek,
    run_python,
    same,
    sample,
)

import devarray
from devarray import DeviceArray, simulator

SIZES = pytest.mark.parametrize("size", [100, 100_000, 9_000_000])
WAYS_OUT = {
    "data_ptr": lambda a: a.data_ptr(),
    "interface": lambda a: a.__cuda_array_interface__["data"][0],
    "dlpack": lambda a: StridedMemoryView.from_dlpack(a, stream_ptr=-1).ptr,
}


@SIZES
@pytest.mark.parametrize("way", WAYS_OUT)
def test_data_is_ready_when_the_pointer_leaves(way, size, cuda_any_stream, cuda_stream):
    host = sample(size, "u1")
    expected = host.tobytes()
    array = DeviceArray.from_numpy(host, stream=cuda_any_stream)
    host[:] = 0
    assert peek(WAYS_OUT[way](array), size, cuda_stream) == expected
    filled = DeviceArray.full(size, 7, "u1", stream=cuda_any_stream)
    assert peek(WAYS_OUT[way](filled), size, cuda_stream) == b"\7" * size


@SIZES
def test_a_write_is_ready_for_a_pointer_that_left_earlier(size, cuda_stream):
    array = DeviceArray.empty(size, "u1")
    pointer = array.data_ptr()
    array.fill(1)
    assert peek(pointer, size, cuda_stream) == b"\1" * size
    array[...] = DeviceArray.full(size, 2, "u1")
    assert peek(pointer, size, cuda_stream) == b"\2" * size


@SIZES
def test_reads_and_writes_wait_for_every_stream(size, cuda_stream):
    array, before = DeviceArray.zeros(size, "u1"), DeviceArray.empty(size, "u1")
    for value, read in enumerate([array.to_numpy, lambda: array.copy().to_numpy()], 1):
        delay(cuda_stream)
        memset(array.data_ptr(), value, size, cuda_stream)
        assert (read() == value).all()
    delay(cuda_stream)
    memcpy(before.data_ptr(), array.data_ptr(), size, cuda_stream)
    array.fill(9)
    assert (before.to_numpy() == 2).all()


@pytest.mark.simulated
@SIZES
def test_with_a_stream_only_that_stream_is_waited_for(size, cuda_stream, cuda_stream_factory):
    array, side = DeviceArray.zeros(size, "u1", stream=cuda_stream), cuda_stream_factory()
    memset(array.data_ptr(), 1, 1, cuda_stream)
    memset(array.data_ptr() + 1, 2, 1, side)
    assert array.to_numpy(stream=cuda_stream)[:2].tolist() == [1, 0]
    array[2:].copy_from_host(np.ones(size - 2, "u1"), stream=cuda_stream)
    assert array.to_numpy(stream=cuda_stream)[:3].tolist() == [1, 0, 1]
    cuda_stream.wait(side)
    assert array.to_numpy(stream=cuda_stream)[:2].tolist() == [1, 2]


@pytest.mark.parametrize(("size", "churn"), [(100, 2500), (1 << 20, 450)])
def test_a_dropped_array_stays_intact_for_a_kernel_on_any_stream(size, churn, cuda_stream):
    source, result = DeviceArray.full(size, 1, "u1"), DeviceArray.empty(size, "u1")
    delay(cuda_stream)
    memcpy(result.data_ptr(), source.data_ptr(), size, cuda_stream)
    del source
    for _ in range(churn):
        DeviceArray.full(size, 2, "u1").data_ptr()
    keep = [DeviceArray.full(size, 2, "u1") for _ in range(3)]
    assert (result.to_numpy() == 1).all()
    assert len(keep) == 3


def test_views_and_capsules_outlive_close():
    array = DeviceArray.from_numpy(np.arange(4))
    view, capsule = array[1:], array.__dlpack__()
    array.close()
    devarray.check()
    assert view.to_numpy().tolist() == [1, 2, 3]
    view.close()
    devarray.check()
    assert DeviceArray.from_dlpack(capsule).to_numpy().tolist() == [0, 1, 2, 3]


def test_an_array_keeps_its_stream_alive(cuda_device):
    stream = cuda_device.create_stream()
    array = DeviceArray.zeros(4, "u1", stream=stream)
    assert array.stream is stream
    handle = array.__cuda_array_interface__["stream"]
    stream.close()
    array.stream.close()
    memset(array.data_ptr(), 3, 4, array.stream)
    ok(cu.cuStreamSynchronize(handle))
    assert array.to_numpy(stream=array.stream).tolist() == [3] * 4
    with pytest.raises(ValueError, match="stream is closed"):
        DeviceArray.zeros(4, "u1", stream=stream)


@pytest.mark.simulated
def test_dropping_and_repr_make_no_cuda_call(cuda_device):
    stream, other = cuda_device.create_stream(), cuda_device.create_stream()
    arrays = [DeviceArray.zeros(size, "u1", stream=stream) for size in (0, 9, 1 << 20)]
    arrays += [arrays[1].__dlpack__(), DeviceArray.from_dlpack(arrays[2], stream=other)]
    arrays.append(DeviceArray.zeros(9, "u1", memory_resource=LegacyPinnedMemoryResource()))
    arrays.append(DeviceArray.from_dlpack(cuda_device.allocate(9, stream=stream)))
    stream.close()
    other.close()
    gc.collect()
    with simulator.trace() as trace:
        repr(arrays)
        del arrays
    assert trace.calls == []
    with simulator.trace() as trace:
        devarray.check()
    assert trace.calls.count("cuStreamDestroy") == 2


@pytest.mark.parametrize("handle", [0, 1, 2, None])
def test_any_object_with_the_stream_protocol_will_do(handle, cuda_stream):
    handle = int(cuda_stream.handle) if handle is None else handle

    class Foreign:
        def __cuda_stream__(self):
            return 0, handle

    array = DeviceArray.zeros(2, "i4", stream=Foreign())
    assert array.__cuda_array_interface__["stream"] == int(array.stream.handle) == (handle or 1)
    assert array.to_numpy(stream=Foreign()).tolist() == [0, 0]


def test_threads_with_no_context(cuda_stream):
    def work(seed):
        for size in [10, 3000, 70_000] * 40 + [3_000_000]:
            host = sample(size, "i4", seed)
            array = DeviceArray.from_numpy(host, stream=cuda_stream if seed % 2 else None)
            array.data_ptr()
            same(array[::-1].to_numpy(), host[::-1])
            if size == 3000:
                array.close()
                devarray.check()
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.needs_gpu(devices=2)
@SIZES
def test_another_device_leaves_the_context_alone(size, cuda_stream_factory):
    Device(0).set_current()
    context, stream = int(ok(cu.cuCtxGetCurrent())), cuda_stream_factory(1)
    for options in ({"device": 1}, {"device": Device(1)}, {"stream": stream}):
        with DeviceArray.full(size, 1, "u1", **options) as array:
            assert int(ok(cu.cuCtxGetCurrent())) == context
            borrowed = DeviceArray.from_dlpack(array.copy()[::2])
            borrowed.fill(2)
            assert (borrowed.device.device_id, array.__dlpack_device__()) == (1, (2, 1))
            assert (array.to_numpy().max(), borrowed.to_numpy().min()) == (1, 2)
            assert int(ok(cu.cuCtxGetCurrent())) == context
        devarray.check()
        assert int(ok(cu.cuCtxGetCurrent())) == context


@pytest.mark.needs_gpu(devices=2)
def test_devices_are_never_switched_silently(cuda_stream_factory):
    here, stream = DeviceArray.zeros(2, "u1"), cuda_stream_factory(1)
    for call in (
        lambda: DeviceArray.empty(1, "u1", device=0, stream=stream),
        lambda: here.to_numpy(stream=stream),
        lambda: DeviceArray.from_dlpack(here, stream=stream),
        lambda: DeviceArray.from_dlpack(Wrapped(here), stream=stream),
        lambda: here.__setitem__(..., DeviceArray.zeros(2, "u1", device=1)),
        lambda: DeviceArray.empty(1, "u1", memory_resource=Device(1).memory_resource),
    ):
        with pytest.raises(ValueError, match="on device 1 but the array is on device 0"):
            call()
    seen = []

    def on_a_new_thread():
        DeviceArray.zeros(1, "u1", device=1).to_numpy()
        seen.append(DeviceArray.zeros(1, "u1").device.device_id)
        Device(1).set_current()
        seen.append(DeviceArray.zeros(1, "u1").device.device_id)

    thread = threading.Thread(target=on_a_new_thread)
    thread.start()
    thread.join()
    assert seen == [0, 1]


@SIZES
@pytest.mark.parametrize(
    ("resource", "kind"),
    [(LegacyPinnedMemoryResource, 3), (PinnedMemoryResource, 3), (ManagedMemoryResource, 13)],
)
def test_a_callers_memory_resource(resource, kind, size):
    host = sample(size, "u1")
    try:
        resource = resource()
    except RuntimeError as error:  # pools of these kinds need CUDA 13 and a platform that has them
        pytest.skip(str(error))
    array = DeviceArray.from_numpy(host, memory_resource=resource)
    array[1::1000] = host[1::1000] = 3
    assert array.data_ptr() % 512 == 0
    for twin in (array, array.copy(), *(borrow(way, array) for way in BORROWS)):
        assert twin.__dlpack_device__() == (kind, 0)
        same(twin.to_numpy(), host)
    assert np.from_dlpack(array, device="cpu", copy=False).ctypes.data == array.data_ptr()


def test_out_of_memory_reports_sizes_and_is_survivable():
    with pytest.raises(devarray.OutOfMemoryError, match=r"1,125,899,906,842,624 bytes.*bytes free"):
        DeviceArray.empty(2**50, "u1")
    assert DeviceArray.full(1, 4, "u1").to_numpy().tolist() == [4]


def test_out_of_memory_first_releases_what_is_held_back():
    script = """
        simulator.install(memory=64 << 20)
        for size in range(40, 50):
            cycle = [DeviceArray.zeros(size << 20, "u1")]
            cycle.append(cycle)
            del cycle
        small = [DeviceArray.zeros(30_000, "u1") for _ in range(1000)]
        del small
        print(DeviceArray.full(63 << 20, 5, "u1")[-1].to_numpy())
    """
    assert run_python(script, DEVARRAY_SIMULATE="0") == "5\n"


def test_exit_is_clean_with_everything_alive():
    script = """
        import atexit
        atexit.register(lambda: print(big.to_numpy().max()))
        Device().set_current()
        stream = Device().create_stream()
        big = DeviceArray.from_numpy(np.ones(20 << 20, "u1"), stream=stream)
        kept = [big.__dlpack__(), DeviceArray.from_dlpack(big), DeviceArray.zeros(3, "i4")]
        kept.append(kept)
        testing.hold(stream, timeout=60)
        DeviceArray.zeros(1, "u1", stream=stream).data_ptr()
    """
    assert run_python(script) == "1\n"


def test_closing_an_arrays_default_stream_harms_nothing():
    DeviceArray.zeros(1, "u1").stream.close()
    assert DeviceArray.zeros(1, "u1").stream == LEGACY_DEFAULT_STREAM
    assert not LEGACY_DEFAULT_STREAM.is_closed


def test_one_copy_never_spans_two_allocations():
    script = """
        # A real pool may place allocations back to back; have the simulator do so.
        import ctypes, mmap
        from devarray.simulator._memory import Region
        arena, plain, starts = mmap.mmap(-1, 64 << 20), Region.__init__, []
        DeviceArray.empty(1 << 20, "f4").to_numpy()  # so that the staging exists

        def adjacent(region, capacity):
            plain(region, capacity)
            base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
            region.address = base + sum(starts)
            starts.append(capacity)

        Region.__init__ = adjacent
        DeviceArray.empty(128, "f4").data_ptr()
        arrays = [DeviceArray.full(128, value, "f4") for value in range(4200)]
        assert len({array.data_ptr() for array in arrays}) == 4200 and len(starts) > 1
        assert all(array.to_numpy()[0] == value for value, array in enumerate(arrays))
        devarray.check()
    """
    assert run_python(script, DEVARRAY_SIMULATE="1") == ""
