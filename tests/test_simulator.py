import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM, Device, ObjectCode
from support import HERE, memcpy, memset, ok, peek, run_python

from devarray import simulator

simulated = pytest.mark.simulated
Status = cu.CUresult


@pytest.mark.needs_gpu(kernels=True)
def test_the_simulated_tests_pass_on_a_machine_with_a_gpu(monkeypatch):
    monkeypatch.setenv("DEVARRAY_SIMULATE", "2")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "simulated", HERE]
    assert subprocess.run(command).returncode == 0


@simulated
def test_work_runs_only_when_something_waits_for_it(address, cuda_stream_factory):
    writer, reader = cuda_stream_factory(), cuda_stream_factory()
    memset(address, 1, 1, writer)
    event = writer.record()
    memset(address, 2, 1, writer)
    assert peek(address, 1, reader) == b"\0"
    reader.wait(event)
    assert peek(address, 1, reader) == b"\1"
    event = writer.record()
    assert [event.is_done, event.is_done] == [False, True]
    assert peek(address, 1, reader) == b"\2"


@simulated
def test_a_device_wait_lets_a_careless_consumer_go_first(address, cuda_device, cuda_stream_factory):
    memset(address, 1, 1, cuda_stream_factory())
    memcpy(address + 1, address, 1, cuda_stream_factory())
    cuda_device.sync()
    assert peek(address, 2, LEGACY_DEFAULT_STREAM) == b"\1\0"


def test_blocking_streams_and_the_legacy_stream_wait_for_each_other(address, cuda_stream_factory):
    for value, stream in enumerate(
        [cuda_stream_factory(nonblocking=False), PER_THREAD_DEFAULT_STREAM], 1
    ):
        memset(address, value, 1, stream)
        assert peek(address, 1, LEGACY_DEFAULT_STREAM)[0] == value
        memset(address, 10 + value, 1, LEGACY_DEFAULT_STREAM)
        assert peek(address, 1, stream)[0] == 10 + value


@simulated
def test_pageable_memory_is_read_at_once_and_pinned_memory_late(address, cuda_stream):
    pageable, pinned = np.ones(1, "u1"), ok(cu.cuMemAllocHost(1))
    ok(cu.cuMemcpyHtoDAsync(address, pageable.ctypes.data, 1, cuda_stream.handle))
    ok(cu.cuMemcpyHtoDAsync(address + 1, pinned, 1, cuda_stream.handle))
    pageable[0] = 5
    ok(cu.cuMemsetD8(pinned, 5, 1))
    assert peek(address, 2, cuda_stream) == b"\1\5"
    ok(cu.cuMemFreeHost(pinned))


@simulated
def test_the_pool_recycles_a_block_with_its_contents(cuda_device, cuda_stream):
    with cuda_device.allocate(777, stream=cuda_stream) as first:
        first.fill(9, stream=cuda_stream)
    second = cuda_device.allocate(777, stream=cuda_stream)
    assert peek(int(second.handle), 2, cuda_stream) == b"\11\11"


@simulated
def test_bad_pointers_and_handles_are_errors(address, cuda_stream):
    freed, stream = ok(cu.cuMemAlloc(8)), ok(cu.cuStreamCreate(0))
    event, host = ok(cu.cuEventCreate(0)), np.zeros(8, "u1")
    ok(cu.cuMemFree(freed)), ok(cu.cuStreamDestroy(stream)), ok(cu.cuEventDestroy(event))
    assert {
        cu.cuMemsetD8Async(address, 0, 9, 0)[0],
        cu.cuMemsetD8Async(host.ctypes.data, 0, 1, 0)[0],
        cu.cuMemsetD32Async(address + 1, 0, 1, 0)[0],
        cu.cuMemcpyAsync(address, freed, 1, 0)[0],
        cu.cuMemcpyDtoDAsync(address, 0xDEAD0000, 1, 0)[0],
        cu.cuMemFree(freed)[0],
    } == {Status.CUDA_ERROR_INVALID_VALUE}
    assert {cu.cuStreamSynchronize(stream)[0], cu.cuEventRecord(event, 0)[0]} == {
        Status.CUDA_ERROR_INVALID_HANDLE
    }
    assert cu.cuMemAlloc(1 << 40)[0] == Status.CUDA_ERROR_OUT_OF_MEMORY


@pytest.mark.needs_gpu(devices=2)
def test_each_thread_has_its_own_context():
    def elsewhere():
        before = cu.cuCtxSynchronize()[0]
        Device(1).set_current()
        return before, Device().device_id

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == (Status.CUDA_ERROR_INVALID_CONTEXT, 1)
    assert Device().device_id == 0


@simulated
def test_a_missing_call_names_itself(capsys):
    with pytest.raises(Exception, match="simulator does not implement cuLibraryLoadData"):
        ObjectCode.from_cubin(b"kernel").get_kernel("kernel")
    assert cu.cuLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)[0] == Status.CUDA_ERROR_NOT_SUPPORTED
    assert "cuLaunchKernel" in capsys.readouterr().err


@simulated
def test_installing_again_must_agree():
    simulator.install(simulator.installed_devices())
    with pytest.raises(RuntimeError, match="already installed"):
        simulator.install(7)
    with pytest.raises(ValueError, match="devices is 0"):
        simulator.install(0)


def test_it_is_opt_in():
    script = """
        assert not devarray.is_available()
        with pytest.raises(devarray.NoDeviceError, match="DEVARRAY_SIMULATE=1"):
            DeviceArray.zeros(1, "u1")
    """
    assert run_python(script, DEVARRAY_SIMULATE="0", CUDA_VISIBLE_DEVICES="") == ""


@simulated
def test_an_overlapping_copy_is_not_a_memmove(address, cuda_stream):
    memset(address, 1, 1, cuda_stream)
    memcpy(address + 1, address, 4, cuda_stream)
    assert peek(address, 5, cuda_stream) != b"\1\1\0\0\0"


def test_each_stream_has_an_id_of_its_own(cuda_stream_factory):
    handles = [cuda_stream_factory().handle, cuda_stream_factory().handle, 1, 2]
    first, second = ([ok(cu.cuStreamGetId(handle)) for handle in handles] for _ in range(2))
    assert first == second
    assert len(set(first)) == 4


@simulated
def test_a_callback_runs_in_stream_order(cuda_stream):
    seen = []
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    callback = prototype(lambda *arguments: seen.append(arguments))
    pointer = cu.CUstreamCallback(ctypes.cast(callback, ctypes.c_void_p).value)
    ok(cu.cuStreamAddCallback(cuda_stream.handle, pointer, 42, 0))
    assert not seen
    cuda_stream.sync()
    assert seen == [(int(cuda_stream.handle), 0, 42)]
