"""Created and green contexts, and the devices that a process sees."""

import functools

import pytest
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, ContextOptions, SMResourceOptions
from simulator_support import attribute, new_context, status
from support import memset, ok, peek, run_python

pytestmark = pytest.mark.simulated


@pytest.fixture
def green(cuda_device):
    groups, _ = cuda_device.resources.sm.split(SMResourceOptions(count=16))
    return cuda_device.create_context(ContextOptions(resources=groups[:1]))


def test_a_created_context_has_its_own_default_stream_and_waits(address, cuda_stream_factory):
    primary, blocking = ok(cu.cuCtxGetCurrent()), cuda_stream_factory(nonblocking=False)
    memset(address, 9, 1, blocking)
    memset(address, 1, 1, LEGACY_DEFAULT_STREAM)
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, 1))
    context = new_context()
    try:
        assert int(ok(cu.cuStreamGetCtx(1))) == int(context) != int(primary)
        assert int(ok(cu.cuStreamGetCtx(blocking.handle))) == int(primary)
        assert ok(cu.cuCtxGetId(context)) != ok(cu.cuCtxGetId(primary))
        ok(cu.cuCtxSynchronize())
        assert peek(address, 1, LEGACY_DEFAULT_STREAM) == b"\0"
        assert status(cu.cuEventRecord(event, 1)) == "INVALID_HANDLE"
        ok(cu.cuStreamWaitEvent(1, event, 0))
        assert peek(address, 1, LEGACY_DEFAULT_STREAM) == b"\1"
    finally:
        ok(cu.cuCtxDestroy(context))
    assert int(ok(cu.cuCtxGetCurrent())) == int(primary)


def test_destroying_a_context_destroys_what_it_owns_but_not_pool_memory():
    context = new_context()
    plain, stream = ok(cu.cuMemAlloc(8)), ok(cu.cuStreamCreate(0))
    pooled = ok(cu.cuMemAllocAsync(8, stream))
    assert attribute(plain, "CONTEXT") == int(context)
    ok(cu.cuCtxDestroy(context))
    assert status(cu.cuMemFree(plain)) == "INVALID_VALUE"
    assert status(cu.cuStreamSynchronize(stream)) == "INVALID_HANDLE"
    assert status(cu.cuMemFree(pooled)) == "SUCCESS"
    ok(cu.cuCtxPushCurrent(context))
    outcome = status(cu.cuCtxSynchronize())
    ok(cu.cuCtxPopCurrent())
    assert outcome == "CONTEXT_IS_DESTROYED"


def test_a_primary_context_is_active_from_its_first_use_until_a_reset():
    script = """
        from simulator_support import status
        ok(cu.cuInit(0))
        Device(1).set_current()
        plain = ok(cu.cuMemAlloc(8))
        print(*(ok(cu.cuDevicePrimaryCtxGetState(device)) for device in (0, 1)))
        ok(cu.cuDevicePrimaryCtxReset(1))
        print(ok(cu.cuDevicePrimaryCtxGetState(1)), status(cu.cuMemFree(plain)))
    """
    assert run_python(script) == "0 1\n0 INVALID_VALUE\n"


@pytest.mark.skipif(cu.CUDA_VERSION >= 13000, reason="later bindings have one cuCtxCreate")
@pytest.mark.needs_gpu(devices=2)
def test_each_version_of_context_creation_finds_the_device():
    for create in (
        lambda: cu.cuCtxCreate_v3([], 0, 0, 1),
        lambda: cu.cuCtxCreate_v4(None, 0, 1),
    ):
        context = ok(create())
        device = int(ok(cu.cuCtxGetDevice()))
        ok(cu.cuCtxDestroy(context))
        assert device == 1


def test_a_green_context_through_cuda_core(green, cuda_device):
    primary = cuda_device.set_current(green)
    try:
        with_green = cuda_device.create_stream()
        assert (with_green.context, green.resources.sm.sm_count) == (green, 16)
        assert int(ok(cu.cuStreamGetCtx(1))) == int(green.handle)
        _, parent, own = cu.cuStreamGetCtx_v2(with_green.handle)
        assert int(parent) == int(primary.handle)
        assert int(own) == int(ok(cu.cuStreamGetGreenCtx(1))) != 0
        with_green.close()
    finally:
        cuda_device.set_current(primary)
    assert int(ok(cu.cuStreamGetGreenCtx(1))) == 0


def test_a_primary_context_waits_for_its_green_ones_but_not_the_reverse(
    address, green, cuda_stream_factory
):
    inside, outside, reader = green.create_stream(), cuda_stream_factory(), cuda_stream_factory()
    memset(address, 1, 1, outside)
    ok(cu.cuCtxPushCurrent(green.handle))
    ok(cu.cuCtxSynchronize())
    ok(cu.cuCtxPopCurrent())
    memset(address + 1, 1, 1, inside)
    assert peek(address, 2, reader) == b"\0\0"
    ok(cu.cuCtxSynchronize())
    assert peek(address, 2, reader) == b"\1\1"
    assert status(cu.cuEventRecord(ok(cu.cuEventCreate(0)), inside.handle)) == "INVALID_HANDLE"
    inside.close()


@functools.cache
def visible(setting):
    """The name and UUID of each of three devices that a process sees, or why it sees none."""
    script = f"""
        import os
        from simulator_support import status
        os.environ["CUDA_VISIBLE_DEVICES"] = {setting!r}
        started = status(cu.cuInit(0))
        del os.environ["CUDA_VISIBLE_DEVICES"]
        assert status(cu.cuInit(0)) == started
        if started != "SUCCESS":
            print(started, status(cu.cuDeviceGetCount()))
        else:
            for ordinal in range(ok(cu.cuDeviceGetCount())):
                print(Device(ordinal).name, Device(ordinal).uuid)
    """
    return run_python(script, DEVARRAY_SIMULATE="3").splitlines()


@pytest.mark.parametrize(
    ("setting", "indices"),
    [("2,0", [2, 0]), ("1,7,0", [1]), ("0,-1,1", [0]), ("GPU-{2},GPU-{1:.8},GPU-,0", [2, 1])],
)
def test_visible_devices_keep_their_names_and_uuids(setting, indices):
    everything = visible("0,1,2")
    assert [line.split()[2] for line in everything] == ["0", "1", "2"]
    uuids = [line.split()[3] for line in everything]
    assert visible(setting.format(*uuids)) == [everything[index] for index in indices]


@pytest.mark.parametrize(
    ("setting", "error"), [("", "NO_DEVICE"), ("3,0", "NO_DEVICE"), ("1,1", "INVALID_DEVICE")]
)
def test_with_no_visible_device_the_driver_does_not_start(setting, error):
    assert visible(setting) == [f"{error} NOT_INITIALIZED"]


def test_every_device_attribute_answers_and_limits_are_plausible(cuda_device):
    values = {
        which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"): ok(cu.cuDeviceGetAttribute(which, 0))
        for which in list(cu.CUdevice_attribute)
        if which.name != "CU_DEVICE_ATTRIBUTE_MAX"
    }
    limits = [n for n in values if n.startswith(("MAXIMUM_", "MAX_")) and "OVERSIZED" not in n]
    assert [name for name in limits if values[name] <= 0] == []
    assert values["VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED"]
    assert values["MULTIPROCESSOR_COUNT"] == cuda_device.resources.sm.sm_count
