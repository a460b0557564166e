"""Memory and addresses go back, on a small device and on the least generous platform.

Each function whose name starts with `on_` runs in a child process, on a simulator of its own.
"""

import gc
import threading
import warnings

import numpy as np
import pytest
from check_support import checks, is_mapped, used_memory
from cuda.bindings import driver as cu
from cuda.core import Device
from support import memcpy, ok, peek, run_python, same, sample
from test_graph_capture import captured
from test_ownership import Cycle, assert_a_write_is_reported, exposed

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, _runner, simulator, testing

MIB, GIB = 1 << 20, 1 << 30


def run_all(prefix, **options):
    warnings.simplefilter("error")
    simulator.install(**options)
    Device().set_current()
    for name, function in list(globals().items()):
        if name.startswith(prefix):
            function(Device().create_stream())
            cp.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize(
    ("prefix", "options"),
    [("on_a_small_device", {"memory": GIB}), ("on_any_platform", {"worst_case": True})],
)
def test_in_a_child(prefix, options):
    script = f"from test_memory_limits import run_all; run_all({prefix!r}, **{options})"
    run_python(script, DEVARRAY_SIMULATE="0")


def another_library_allocates(size):
    ok(cu.cuMemFree(ok(cu.cuMemAlloc(size))))


def unfilled(size):
    """A large array whose pointer has left. The simulator would be slow to fill it."""
    with checks("off"):
        array = DeviceArray.empty(size, "u1")
    array.data_ptr()
    return array


def on_a_small_device_close_gives_a_large_array_back(stream):
    for make in (DeviceArray.empty, cp.empty):
        with make(600 * MIB, "u1") as array:
            array.data_ptr()
        assert used_memory() < 200 * MIB
        another_library_allocates(600 * MIB)
        with captured(stream):
            exposed(MIB)


def on_a_small_device_reads_give_dropped_arrays_back(stream):
    for make in (DeviceArray.zeros, cp.zeros):
        arrays = [make(100_000, "u1") for _ in range(3000)]
        assert all(array.data_ptr() for array in arrays)
        del arrays[1:]
        arrays[0].to_numpy()
        assert used_memory() < 150 * MIB


def on_a_small_device_check_keeps_48_mib_at_most(stream):
    for size in [*range(256, 128 << 10, 256), *range(MIB, 12 * MIB, MIB)]:
        DeviceArray.empty(size, "u1").data_ptr()
        cp.empty(size, "u1").data_ptr()
    devarray.check()
    assert used_memory() <= 48 * MIB


def on_a_small_device_a_failed_read_only_upload_loses_nothing(stream):
    host, copy = np.zeros(40 * MIB, "u1"), cu.cuMemcpyAsync
    for error in (MemoryError, KeyboardInterrupt):

        def fail(*arguments, error=error):
            raise error

        cu.cuMemcpyAsync = fail
        with pytest.raises(error):
            DeviceArray.from_numpy(host, readonly=True)
        cu.cuMemcpyAsync = copy
    too_large_for_the_host = np.broadcast_to(np.uint8(0), 2**46)
    with pytest.raises(MemoryError):
        DeviceArray.from_numpy(too_large_for_the_host, readonly=True)
    gc.collect()
    cp.get_default_memory_pool().free_all_blocks()
    assert used_memory() < 2 * MIB


def on_a_small_device_another_threads_finalizer_does_not_stop_a_sweep(stream):
    begun, done = threading.Event(), threading.Event()

    def collect():
        Cycle(lambda: (begun.set(), done.wait(60)))
        gc.collect()

    thread = threading.Thread(target=collect)
    thread.start()
    assert begun.wait(60)
    try:
        for _ in range(3):
            unfilled(600 * MIB)
    finally:
        done.set()
        thread.join()


def on_a_small_device_the_latest_drops_are_never_freed_to_make_room(stream):
    live, first = unfilled(900 * MIB), unfilled(100 * MIB).data_ptr()
    with pytest.raises(devarray.OutOfMemoryError, match=r"call devarray\.check\(\) to release"):
        unfilled(100 * MIB)
    assert is_mapped(first)
    devarray.check()
    assert unfilled(100 * MIB).data_ptr() != live.data_ptr()


def on_a_small_device_a_write_after_close_is_found_beside_a_full_quarantine(stream):
    for _ in range(60):
        exposed(3 * MIB)
    with exposed(8 * MIB) as array:
        pointer = array.data_ptr()
    assert_a_write_is_reported(pointer, stream)


def on_a_small_device_a_librarys_free_memory_stays_in_the_pool(stream):
    Device().allocate(100 * MIB, stream=stream).close()
    stream.sync()
    exposed(4)
    devarray.check()
    assert used_memory() > 100 * MIB


def on_a_small_device_a_read_releases_holds_before_it_frees(stream):
    other = DeviceArray.zeros(1, "u1")
    with testing.hold(stream, timeout=20):  # a time-out would warn
        exposed(4, stream=stream)
        for _ in range(3):
            cp.empty(100 * MIB, "u1").data_ptr()
        other.to_numpy()
    assert used_memory() < 150 * MIB


def on_any_platform_strict_checks_leave_addresses_for_others(stream):
    with checks("strict"):
        live = [exposed(16) for _ in range(300)]
        for _ in range(300):
            with exposed(16) as array:
                stale = array.data_ptr()
    assert not any(is_mapped(array.data_ptr() + 16) for array in live)
    assert not is_mapped(stale)
    ok(cu.cuMemAddressFree(ok(cu.cuMemAddressReserve(940 * GIB, 0, 0, 0)), 940 * GIB))


def on_any_platform_far_apart_skips_when_addresses_run_out(stream):
    host, live = np.zeros((2, 3)), []
    with pytest.raises(testing.LayoutError, match=r"needs 56 GiB of addresses.*check\(\)"):
        live.extend(testing.with_layout(host, "far-apart") for _ in range(40))
    assert len(live) > 8


def on_any_platform_far_apart_does_not_fill_a_held_queue(stream):
    host = sample((1024, 700), "f4")
    with testing.hold(stream, timeout=20):
        arrays = [testing.with_layout(host, "far-apart", stream=stream) for _ in range(2)]
        arrays[0].data_ptr()
        same(arrays[1].to_numpy(), host)


def on_any_platform_a_wrong_stream_is_started_before_the_release(stream):
    of_an_array = Device().create_stream()
    bystander = exposed(1, stream=of_an_array)
    for wrong in (_runner.new_stream(0, True, None), bystander.stream, Device().default_stream):
        with testing.hold(stream, timeout=20):
            source, result = exposed(4, 1, stream=stream), exposed(4, 0, stream=stream)
            memcpy(result.data_ptr(), source.data_ptr(), 4, wrong)
            assert not (result.to_numpy() == 1).all()


def on_any_platform_no_queued_copy_reads_memory_that_has_gone(stream):
    arrays = []
    for value in range(40):
        host = np.full(1 << value % 20, value + 0.1)
        arrays += [(DeviceArray.full(host.size, value + 0.1, "f8"), host.copy())]
        arrays += [(DeviceArray.from_numpy(host), host.copy())]
        host[:] = 0
    for array, expected in arrays:
        assert peek(array.data_ptr(), expected.nbytes, stream) == expected.tobytes()
    pageable, array = np.ones(1, "u1"), exposed(1, 0)
    ok(cu.cuMemcpyHtoDAsync(array.data_ptr(), pageable, 1, stream.handle))
    pageable[0] = 2  # the simulator is as late as it may be
    assert array.to_numpy() == 2


def test_an_export_in_a_ruined_context_raises_the_cuda_error():
    script = """
        simulator.install(worst_case=True)
        Device().set_current()
        stream, array = Device().create_stream(), DeviceArray.zeros(4, "u1")
        simulator.access(8, 8, stream)
        assert cu.cuStreamSynchronize(stream.handle)[0]
        with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            array.data_ptr()
    """
    run_python(script, DEVARRAY_SIMULATE="0")
