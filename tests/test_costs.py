"""What operations cost in driver calls, memory and threads, and what interrupts them."""

import _thread
import tracemalloc

import numpy as np
import pytest
from check_support import checks
from cuda.bindings import driver as cu
from support import run_python, same, sample

import devarray
from devarray import DeviceArray, simulator


def typical_test(host, stream):
    a, b = (DeviceArray.from_numpy(host, stream=stream) for _ in range(2))
    result = DeviceArray.empty(host.shape, host.dtype, stream=stream)
    for array in (a, b, result):
        array.__cuda_array_interface__  # noqa: B018
    return result.to_numpy()


def test_the_driver_calls_of_a_typical_test():
    script = """
        from test_costs import typical_test
        Device().set_current()
        host, stream = np.ones(1024, "f4"), Device().create_stream()
        typical_test(host, stream)
        with simulator.trace() as once:
            typical_test(host, stream)
        def count(trace, word):
            return sum(word in call for call in trace.calls)

        assert (count(once, "Memcpy"), count(once, "Synchronize")) == (4, 3), once.calls
        assert len(once.calls) <= 16, once.calls
        with simulator.trace() as many:  # with the checks on release
            for _ in range(2000):
                typical_test(host, stream)
        assert len(many.calls) < (len(once.calls) + 0.7) * 2000, len(many.calls)
        assert count(many, "Synchronize") < 3.1 * 2000
        assert not many.failed  # compute-sanitizer would count these as errors
    """
    assert run_python(script, DEVARRAY_SIMULATE="1") == ""


@pytest.mark.parametrize("cores", [1, 64])
def test_staging_and_threads_appear_on_need_and_are_bounded(cores):
    script = f"""
        import threading
        from devarray._cuda import system
        system.usable_cores = lambda: {cores}
        with simulator.trace() as trace:
            DeviceArray.from_numpy(np.ones(1000)).to_numpy()
            DeviceArray.empty(64 << 20, "u1").data_ptr()
            assert trace.pinned <= 1 << 20 and threading.active_count() == 1, trace.pinned
            host = np.arange(1 << 24)
            for device in (0, 1):
                same(DeviceArray.from_numpy(host, device=device).to_numpy(), host)
        assert trace.pinned < 2 * (36 << 20)
        print(threading.active_count())
    """
    threads = int(run_python(script, DEVARRAY_SIMULATE="2"))
    assert threads == 1 if cores == 1 else 2 <= threads <= 8


@pytest.mark.parametrize("order", "CF")
def test_a_contiguous_transfer_makes_no_second_host_copy(order):
    host = np.ones((4096, 2048), order=order)
    tracemalloc.start()
    try:
        DeviceArray.from_numpy(host).to_numpy(out=host)
        assert tracemalloc.get_traced_memory()[1] < host.nbytes // 32
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [100, 1 << 20, 40 << 20])
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_transfer_stops_and_the_next_one_works(error, direction, size, monkeypatch):
    host, out = sample(size, "u1"), np.zeros(size, "u1")
    array, copy, copies = DeviceArray.from_numpy(host), cu.cuMemcpyAsync, []
    array.data_ptr()

    def copy_then_fail(*args):
        copies.append(copy(*args))
        if len(copies) == (5 if size > 1 << 20 else 1):
            if error is RuntimeError:
                raise RuntimeError("failed")
            _thread.interrupt_main()
        return copies[-1]

    with monkeypatch.context() as patch:
        patch.setattr(cu, "cuMemcpyAsync", copy_then_fail)
        with pytest.raises(error):
            array.to_numpy(out=out) if direction == "down" else array.copy_from_host(host)
        made = len(copies)
        out[:] = 0
    other = sample(size, "u1", seed=1)
    same(DeviceArray.from_numpy(other).to_numpy(), other)
    same(array.to_numpy(), host)
    devarray.check()
    assert len(copies) == made
    assert not out.any()


@pytest.mark.simulated
def test_live_arrays_do_not_slow_the_next_test(cuda_stream):
    live = [DeviceArray.empty(10, "u1") for _ in range(20_000)]
    live[-1].data_ptr()
    with simulator.trace() as trace:
        typical_test(np.ones(1024, "f4"), cuda_stream)
    assert trace.copied < 20_000


@pytest.mark.simulated
def test_new_arrays_share_one_wait_at_the_first_export():
    arrays = [DeviceArray.zeros(size, "u1") for size in (1, 100, 30_000)]
    arrays[0].data_ptr()
    with simulator.trace() as trace:
        assert all(array.data_ptr() for array in arrays)
    assert not trace.calls


@pytest.mark.simulated
def test_an_element_of_a_large_array_comes_with_only_the_guards():
    array = DeviceArray.from_numpy(np.arange(1 << 20))
    devarray.check()
    with simulator.trace() as trace:
        assert array[500_000].to_numpy() == 500_000
    assert sum("StreamSynchronize" in call for call in trace.calls) <= 2
    assert trace.copied < 1000


def test_arrays_of_many_dtypes_leave_little_host_memory():
    tracemalloc.start()
    try:
        for length in range(1, 1001):
            DeviceArray.empty(1, f"S{length}")
        for length in range(900, 1000):
            DeviceArray.empty(1, [("name", f"S{length}")])
        devarray.check()
        assert tracemalloc.get_traced_memory()[0] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.simulated
def test_an_unfilled_allocation_is_waited_for_before_its_pointer_leaves():
    DeviceArray.zeros(1, "u1").data_ptr()
    with checks("off"), simulator.trace() as trace:
        DeviceArray.empty(8, "u1").data_ptr()
    assert "cuStreamSynchronize" in trace.calls[trace.calls.index("cuMemAllocFromPoolAsync") :]
