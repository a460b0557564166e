"""What real drivers and hosts allow: kinds of memory, failing calls, and unmapped addresses."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import (
    LegacyPinnedMemoryResource,
    ManagedMemoryResource,
    PinnedMemoryResource,
    PinnedMemoryResourceOptions,
)
from simulator_support import PAGE, attribute, host_bytes, mapped_pages
from support import NESTED, Interface, borrow, delay, memset, ok, run_python, same

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, simulator, testing

HOST_RESOURCES = {
    "legacy pinned": LegacyPinnedMemoryResource,
    "pinned pool": lambda: PinnedMemoryResource(PinnedMemoryResourceOptions(numa_id=0)),
    "managed": ManagedMemoryResource,
}


@pytest.fixture(params=HOST_RESOURCES)
def resource(request):
    """A new resource whose memory both the host and the device can use."""
    try:
        return HOST_RESOURCES[request.param]()
    except RuntimeError as error:  # pools of these kinds need CUDA 13 and a platform that has them
        pytest.skip(str(error))


@pytest.mark.parametrize("first", ["empty", "zeros", "full", "from_numpy"])
def test_the_device_can_fill_and_write_memory_on_the_host(first, resource, cuda_stream):
    arguments = {"full": (100, 3, "f4"), "from_numpy": (np.zeros(100, "f4"),)}
    make = getattr(DeviceArray, first)
    array = make(*arguments.get(first, (100, "f4")), memory_resource=resource)
    expected = {"empty": np.nan, "full": 3}.get(first, 0)
    same(array.to_numpy(), np.full(100, expected, "f4"))
    array.fill(5)
    duplicate = array.copy()
    memset(duplicate.data_ptr(), 0, 4, cuda_stream)
    if simulator.installed_devices():
        simulator.access(duplicate.data_ptr(), duplicate.nbytes, cuda_stream)
    assert duplicate.to_numpy().tolist() == [0] + [5] * 99


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"device": "cpu", "copy": False}])
@pytest.mark.parametrize("borrowed", [False, True])
def test_numpy_sees_finished_work_in_memory_on_the_host(options, borrowed, resource, cuda_stream):
    array = DeviceArray.full(4, 3, "u1", memory_resource=resource)
    assert np.from_dlpack(array, **options).tolist() == [3] * 4
    pointer = array.data_ptr()
    array = borrow("interface", array) if borrowed else array
    for value in (1, 2):
        delay(cuda_stream)
        memset(pointer, value, 4, cuda_stream)
        assert np.from_dlpack(array, **options).tolist() == [value] * 4


def test_numpy_sees_values_that_wait_behind_a_hold(resource, cuda_stream):
    with testing.hold(cuda_stream, timeout=60):
        array = DeviceArray.full(4, 3, "u1", stream=cuda_stream, memory_resource=resource)
        assert host_bytes(array.data_ptr(), 4).tolist() != [3] * 4
        assert np.from_dlpack(array).tolist() == [3] * 4


@pytest.mark.simulated
@pytest.mark.parametrize("size", [100, 1 << 20])
def test_only_the_cupy_stand_in_has_memory_for_ipc_and_rdma(size):
    pooled, plain = DeviceArray.zeros(size, "u1"), cp.zeros(size, "u1")
    made = plain, plain.copy(), plain + 1, cp.asarray(np.ones(size)), cp.empty_like(plain)
    for array in (pooled, pooled.copy(), *made):
        pointer, is_plain = array.data_ptr(), isinstance(array, cp.ndarray)
        assert (not cu.cuIpcGetMemHandle(pointer)[0]) == is_plain
        assert attribute(pointer, "IS_GPU_DIRECT_RDMA_CAPABLE") == is_plain


@pytest.mark.parametrize("checks", ["on", "off", "strict"])
def test_nothing_frees_in_a_way_that_waits_for_a_held_stream(checks):
    script = """
        import warnings
        import devarray.cupy as cp
        from cuda.core import LegacyPinnedMemoryResource
        warnings.simplefilter("error", testing.HoldTimeoutWarning)
        Device().set_current()
        stream, pinned = Device().create_stream(), LegacyPinnedMemoryResource()
        with testing.hold(stream, timeout=20):
            array = DeviceArray.from_numpy(np.ones(32 << 20, "u1"), stream=stream)
            array.data_ptr()
            for size in (4, 1 << 20) * 3:
                cp.zeros(size, "u1").data_ptr()
                cp.zeros(size, "u1")
                DeviceArray.zeros(size, "u1", memory_resource=pinned)
            print(array.to_numpy().min())
    """
    assert run_python(script, DEVARRAY_CHECKS=checks) == "1\n"


@pytest.mark.parametrize("checks", ["on", "off", "strict"])
def test_the_normal_path_makes_no_driver_call_that_fails(checks):
    """compute-sanitizer counts each as an error."""
    script = """
        import devarray.cupy as cp
        with simulator.trace() as trace:
            for size in (0, 4, 1 << 20):
                with DeviceArray.zeros(size, "u1") as array:
                    for way in BORROWS:
                        borrow(way, array[::2]).fill(1)
                        borrow(way, array).copy().to_numpy()
            stream = cp.cuda.Stream()
            with testing.hold(stream):
                DeviceArray.zeros(4, "u1", stream=stream).__dlpack__()
            devarray.check()
        print(trace.failed)
    """
    assert run_python(script, DEVARRAY_CHECKS=checks, DEVARRAY_SIMULATE="2") == "[]\n"


def test_closing_the_devices_memory_resource_breaks_nothing():
    script = """
        from cuda.core import DeviceMemoryResource, DeviceMemoryResourceOptions
        device = Device()
        device.set_current()
        usual = device.memory_resource
        own = device.memory_resource = DeviceMemoryResource(device, DeviceMemoryResourceOptions())
        DeviceArray.zeros(1 << 20, "u1").close()
        devarray.check()
        device.memory_resource = usual
        own.close()
        print([int(DeviceArray.full(size, 1, "u1").to_numpy().sum()) for size in (4, 2 << 20)])
    """
    assert run_python(script) == f"[4, {2 << 20}]\n"


def test_a_pool_that_a_library_sets_and_destroys_is_not_used():
    script = """
        from cuda.core import DeviceMemoryResource, DeviceMemoryResourceOptions
        Device().set_current()
        own = DeviceMemoryResource(0, DeviceMemoryResourceOptions())
        ok(cu.cuDeviceSetMemPool(0, own.handle))
        DeviceArray.zeros(1 << 20, "u1").close()
        own.close()
        print(DeviceArray.full(2 << 20, 1, "u1").to_numpy().min())
    """
    assert run_python(script) == "1\n"


def test_a_device_that_does_not_exist_is_refused_even_by_the_first_call():
    script = """
        for device in (-1, 99, -1):
            for call in (
                lambda: DeviceArray.empty(1, "u1", device=device),
                lambda: devarray.compute_capability(device),
                lambda: devarray.CheckedMemoryResource(device),
            ):
                with pytest.raises(ValueError, match=f"there is no device {device}; choose"):
                    call()
            DeviceArray.zeros(1, "u1").to_numpy()
    """
    run_python(script)


@pytest.mark.parametrize("dtype", ["f4", NESTED])
def test_a_consumer_may_change_its_interface_dictionary(dtype):
    def clear(value):
        for item in value if isinstance(value, list | tuple) else ():
            clear(item)
        if isinstance(value, list):
            value.clear()

    array, twin = (DeviceArray.zeros(2, dtype) for _ in range(2))
    interface = array.__cuda_array_interface__
    descr = repr(interface["descr"])
    clear(list(interface.values()))
    interface.clear()
    assert [repr(each.__cuda_array_interface__["descr"]) for each in (array, twin)] == [descr] * 2


def test_a_traceback_through_any_view_can_be_printed():
    """pytest prints each frame's arguments, and with --showlocals all its variables."""
    script = """
        import devarray.cupy as cp

        wide = cp.broadcast_to(cp.arange(4), (3, 4))
        record = DeviceArray.zeros((3, 4), NESTED)[::-1, ::2]
        calls = [
            "cp.expand_dims(a, 9)", "cp.broadcast_to(a, (5, 5))", "cp.squeeze(a, 0)",
            "cp.swapaxes(a, 0, 9)", "cp.moveaxis(a, 0, 9)", "cp.flip(a, 9)", "cp.split(a, 7)",
            "cp.diagonal(a, 0, 0, 9)", "cp.transpose(a, (0, 0))", "cp.reshape(a, 7)",
            "a[9]", "a[0, 0, 0]", "a[::0]", "a[[9], 0, 0]", "a['none']", "a.reshape(7)",
            "a.reshape(-1, -1)", "a.transpose(0, 0)", "a.view('V7')", "a.T.view('u1')",
        ]
        for a in (wide, record):
            for call in calls:
                with pytest.raises(Exception) as raised:
                    eval(call)
                assert raised.getrepr(showlocals=True, funcargs=True, style="long")
        print("printed")
    """
    assert run_python(script) == "printed\n"


def make_texture(address):
    """The status of making a texture over 256 bytes at `address`."""
    resource = cu.CUDA_RESOURCE_DESC()
    resource.resType = cu.CUresourcetype.CU_RESOURCE_TYPE_LINEAR
    linear = resource.res.linear
    linear.devPtr, linear.sizeInBytes = address, 256
    linear.format, linear.numChannels = cu.CUarray_format.CU_AD_FORMAT_FLOAT, 1
    status, texture = cu.cuTexObjectCreate(resource, cu.CUDA_TEXTURE_DESC(), None)
    if not status:
        ok(cu.cuTexObjectDestroy(texture))
    return status


@pytest.mark.parametrize("shape", [(200,), (3, 65), (3, 130), (100_001,), (40, 1001)])
def test_a_texture_can_lie_over_any_array_or_buffer(shape):
    resource = devarray.CheckedMemoryResource()
    for _ in range(3):
        arrays = DeviceArray.zeros(shape, "f4"), cp.zeros(shape, "f4")
        buffer = resource.allocate(arrays[0].nbytes)
        for address in (*(array.data_ptr() for array in arrays), int(buffer.handle)):
            assert not make_texture(address)
            assert make_texture(address + 256)


def test_only_mapped_tells_reserved_addresses_from_memory(cuda_stream, address):
    assert attribute(address, "MAPPED")
    with mapped_pages(1) as page:
        assert (attribute(page, "MAPPED"), attribute(page + PAGE, "MAPPED")) == (1, 0)
        fields = {"version": 3, "typestr": "|u1", "data": (page, False)}
        DeviceArray.from_cuda_array_interface(Interface(fields | {"shape": (PAGE,)})).close()
        with pytest.raises(ValueError, match="the producer's shape, strides or pointer is wrong"):
            DeviceArray.from_cuda_array_interface(Interface(fields | {"shape": (PAGE + 1,)}))
