"""Each kind of bug, from driver calls, with its correct twin."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from cuda.core import LegacyPinnedMemoryResource
from support import DTYPES, NESTED, PACKED, delay, memcpy, memset, peek, run_python, same, sample
from test_dlpack import NARROW

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, MemoryCheckError

COUNTS = pytest.mark.parametrize("count", [1, 64, 1001, 30_001, 1_200_001])
FLOATS = [*"efdgFD", ">f2", ">f4", ">f8", *(getattr(ml_dtypes, name) for name in NARROW)]


def named(dtype):
    return str(np.dtype(dtype))


@pytest.mark.parametrize("count", [7, 100_001])
@pytest.mark.parametrize("dtype", FLOATS, ids=named)
def test_empty_is_nan_even_in_recycled_memory(dtype, count):
    DeviceArray.zeros(count, dtype).data_ptr()
    devarray.check()
    assert np.isnan(DeviceArray.empty(count, dtype).to_numpy()).all()


@pytest.mark.parametrize("name", ["complex32", "bcomplex32"])
def test_empty_is_nan_as_a_narrow_complex_number(name):
    if not hasattr(ml_dtypes, name):
        pytest.skip("ml_dtypes is too old")
    parts = DeviceArray.empty(3, getattr(ml_dtypes, name)).view("f2").to_numpy()
    assert np.isnan(parts).all()


@pytest.mark.parametrize("dtype", "bBhHiIqQ")
def test_empty_is_unlikely_as_an_integer(dtype):
    values = DeviceArray.empty(5, dtype).to_numpy()
    assert (np.abs(values.astype(float)) > 100).all()
    assert not (values == np.array(-1).astype(dtype)).any()


def test_floats_in_records_and_in_views_are_nan():
    assert np.isnan(DeviceArray.empty(3, PACKED).to_numpy()["value"]).all()
    assert np.isnan(DeviceArray.empty(3, NESTED).to_numpy()["v"]).all()
    assert np.isnan(DeviceArray.empty(16, "i2").view("f8").to_numpy()).all()


@COUNTS
@pytest.mark.parametrize("ask", [DeviceArray.to_numpy, lambda array: devarray.check()])
@pytest.mark.parametrize("offset", [0, 255, -1, -256])
def test_one_byte_outside_is_reported_once(offset, ask, count, cuda_stream):
    array = DeviceArray.zeros(count, "i2")
    memset(array.data_ptr(), 1, array.nbytes, cuda_stream)
    ask(array)
    at = offset + array.nbytes if offset >= 0 else offset
    memset(array.data_ptr() + at, 0, 1, cuda_stream)
    with pytest.raises(MemoryCheckError) as caught:
        ask(array)
    what, where = str(caught.value).splitlines()
    assert what == (
        f"1 byte was written {'past the end' if at > 0 else 'before the start'} of int16[{count}] "
        f"(element {at // 2}), at byte offset {at}"
    )
    assert "test_checks.py:" in where
    assert where.endswith(': array = DeviceArray.zeros(count, "i2")')
    ask(array)


def test_a_callers_memory_resource_is_guarded_too(cuda_stream):
    array = DeviceArray.zeros(3, "u1", memory_resource=LegacyPinnedMemoryResource())
    memset(array.data_ptr(), 0, 4, cuda_stream)
    with pytest.raises(MemoryCheckError, match="past the end"):
        array[:1].to_numpy()


def test_a_long_overrun_is_one_error(cuda_stream):
    arrays = [DeviceArray.zeros(4, "u1") for _ in range(40)]
    pointers = {array.data_ptr() for array in arrays}
    first = next(array for array in arrays if array.data_ptr() + 1024 in pointers)
    memset(first.data_ptr(), 0, 1000, cuda_stream)
    with pytest.raises(MemoryCheckError, match=r"^256 bytes were written past the end"):
        first.to_numpy()
    devarray.check()


def test_copying_one_element_too_many_between_large_arrays(cuda_stream):
    """Whatever lay in their memory before."""
    for turn in range(611):
        if turn % 50 < 3:
            source, target = (DeviceArray.zeros(100_000, "f4") for _ in range(2))
            memcpy(target.data_ptr(), source.data_ptr(), 400_004, cuda_stream)
            del source, target
            with pytest.raises(MemoryCheckError, match=r"past the end.*\(element 100000\)"):
                devarray.check()
        DeviceArray.empty(1, "f4")


@pytest.mark.simulated
def test_a_new_array_is_not_blamed_for_damage_from_before_it_existed():
    cp.get_default_memory_pool().free_all_blocks()
    pointer = DeviceArray.zeros(100_001, "f4").data_ptr()
    devarray.check()
    ctypes.memset(pointer + 400_004, 1, 4)  # as a kernel would, through a stale pointer
    array = DeviceArray.zeros(100_001, "f4")
    assert array.data_ptr() == pointer
    assert not array.to_numpy().any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copying_one_element_too_many(dtype, cuda_stream):
    source, size = DeviceArray.zeros(3, dtype), dtype.itemsize
    for _ in range(40):
        target = DeviceArray.empty(3, dtype)
        memcpy(target.data_ptr(), source.data_ptr(), 4 * size, cuda_stream)
        with pytest.raises(MemoryCheckError, match=r"past the end.*\(element 3\)"):
            target.to_numpy()
    memcpy(target.data_ptr() - size, source.data_ptr() + 3 * size, size, cuda_stream)
    with pytest.raises(MemoryCheckError, match=r"before the start.*\(element -1\)"):
        target.to_numpy()


@COUNTS
def test_an_overrun_of_dropped_scratch(count, cuda_stream):
    pointer = DeviceArray.empty(count, "u1").data_ptr()
    memset(pointer, 0, count, cuda_stream)
    devarray.check()
    pointer = DeviceArray.empty(count, "u1").data_ptr()
    memset(pointer, 0, count + 1, cuda_stream)
    for _ in range(2400):  # enough to have the block reused
        DeviceArray.empty(1, "u1").data_ptr()
    with pytest.raises(MemoryCheckError, match="past the end"):
        DeviceArray.zeros(1, "u1").to_numpy()


@pytest.mark.parametrize(
    "dtype", [*"efdFD", ">f4", ml_dtypes.bfloat16, *"bBhHiIqQ", ">i4"], ids=named
)
def test_a_read_outside_gives_nan_or_a_huge_number(dtype, cuda_stream):
    array, dtype = DeviceArray.zeros(3, dtype), np.dtype(dtype)
    for address in (array.data_ptr() - 256, array.data_ptr() + array.nbytes):
        values = np.frombuffer(peek(address, 256, cuda_stream), dtype)
        with np.errstate(invalid="ignore"):
            if dtype.kind in "iu":
                assert (values > np.iinfo(dtype).max // 2).all()
            else:
                assert np.isnan(values).all()
                assert (values + values).astype(dtype).tobytes() != values.tobytes()


@COUNTS
@pytest.mark.parametrize("ask", [lambda a: a[::-1].to_numpy(), lambda a: devarray.check()])
def test_an_overwritten_input_is_reported_and_restored(ask, count, cuda_stream):
    host = sample(count, "i4")
    array, expected = DeviceArray.from_numpy(host, readonly=True), host.copy()
    host += 1
    array.data_ptr()
    ask(array)
    memset(array.data_ptr() + array.nbytes - 4, 0xFF, 4, cuda_stream)
    with pytest.raises(MemoryCheckError, match=rf"4 bytes.*read-only int32.*element {count - 1}\)"):
        ask(array)
    same(array.to_numpy(), expected)


@COUNTS
def test_a_write_after_close(count, cuda_stream):
    with DeviceArray.zeros(count, "f4") as array:
        pointer = array.data_ptr()
        delay(cuda_stream)
        memset(pointer, 1, 4, cuda_stream)  # queued before close(), so legal
    assert np.isnan(np.frombuffer(peek(pointer, 4, cuda_stream), "f4"))
    devarray.check()
    with DeviceArray.zeros(count, "f4") as array:
        pointer = array.data_ptr()
    DeviceArray.zeros(0, "f4").close()
    DeviceArray.zeros(count, "f4").to_numpy()
    memset(pointer, 1, 4, cuda_stream)
    with pytest.raises(MemoryCheckError, match=r"4 bytes.*after close\(\) \(element 0\)"):
        devarray.check()


def test_close_does_not_hide_an_overwritten_input(cuda_stream):
    with DeviceArray.from_numpy(np.zeros(2, "u1"), readonly=True) as array:
        memset(array.data_ptr(), 1, 1, cuda_stream)
    with pytest.raises(MemoryCheckError, match="read-only"):
        devarray.check()


def test_with_checks_off_each_array_is_an_exact_unfilled_allocation():
    script = """
        array, other = DeviceArray.empty(5, "u1"), DeviceArray.from_numpy(np.arange(3))
        _, start, size = cu.cuMemGetAddressRange(array.data_ptr())
        assert (int(start), size) == (array.data_ptr(), 5)
        assert not array.to_numpy().any()  # what the simulator's fresh memory holds
        for count in (3, 50_000, 3_000_000):
            with DeviceArray.from_numpy(np.arange(count), readonly=True) as numbers:
                same(numbers.copy().to_numpy(), np.arange(count))
            assert (DeviceArray.full(count, 2.5, "f8").to_numpy() == 2.5).all()
        devarray.check()
    """
    assert run_python(script, DEVARRAY_CHECKS="off", DEVARRAY_SIMULATE="1") == ""


@pytest.mark.parametrize(("name", "value"), [("CHECKS", "maybe"), ("SIMULATE", "yes")])
def test_a_bad_setting_is_refused(name, value):
    script = "try:\n import devarray\nexcept ValueError as error:\n print(error)"
    output = run_python(script, imports=False, **{f"DEVARRAY_{name}": value})
    assert output.startswith(f"DEVARRAY_{name} is '{value}'; set it to")


def used_memory():
    from cuda.bindings import driver as cu

    _, free, total = cu.cuMemGetInfo()
    return total - free


@pytest.mark.simulated
def test_memory_held_back_is_bounded():
    devarray.check()
    before = used_memory()
    for step in range(90):
        array = DeviceArray.empty(10 << 20, "u1")
        array.data_ptr()
        if step % 2:
            array.close()
        assert used_memory() - before < 256 << 20
    DeviceArray.empty(300 << 20, "u1").close()
    devarray.check()
    assert used_memory() - before < 64 << 20


@pytest.mark.simulated
def test_overhead_is_small_and_a_survivor_pins_little():
    cp.get_default_memory_pool().free_all_blocks()
    before = used_memory()
    for size, count in ((3000, 3200), (100_000, 100)):
        arrays = [DeviceArray.empty(size - step % 100, "u1") for step in range(count)]
        assert used_memory() - before < count * (size * 1.25 + 1024) + (1 << 20)
        survivors = arrays[:: count // 10]
        del arrays
        cp.get_default_memory_pool().free_all_blocks()
        assert used_memory() - before <= len(survivors) * min(32 * (size + 1536), 513 << 10)
        del survivors


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no resource module")
def test_many_dropped_arrays_leave_memory_flat():
    script = """
        import resource
        def churn(count):
            for _ in range(count):
                DeviceArray.empty(4, "u1")
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, cu.cuMemGetInfo()[1]
        (host, free), (host_after, free_after) = churn(3000), churn(30_000)
        assert host_after - host < 1000 and free - free_after <= 8 << 20
    """
    assert run_python(script, DEVARRAY_SIMULATE="1") == ""


def test_a_pointer_just_taken_from_a_temporary_is_still_good(cuda_stream):
    for value in range(1200):
        pointer = DeviceArray.full(40_000, value, "u2").data_ptr()
        result = DeviceArray.empty(40_000, "u2")
        memcpy(result.data_ptr(), pointer, 80_000, cuda_stream)
        assert result[-1].to_numpy(stream=cuda_stream) == value


@pytest.mark.simulated
@pytest.mark.needs_gpu(devices=2)
def test_work_on_another_devices_stream_is_waited_for(cuda_stream_factory):
    stream = cuda_stream_factory(1)
    source = DeviceArray.zeros(5, "u1")
    with DeviceArray.zeros(4, "u1") as array:
        memcpy(array.data_ptr(), source.data_ptr(), 4, stream)
    devarray.check()
    memcpy(DeviceArray.zeros(4, "u1").data_ptr(), source.data_ptr(), 5, stream)
    with pytest.raises(MemoryCheckError, match="past the end"):
        devarray.check()


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_the_thread_that_reads_the_array_gets_the_report(size, cuda_stream_factory):
    def overrun(stream):
        stream.device.set_current()  # for this thread's own driver calls
        for _ in range(600 if size < 1000 else 30):
            array = DeviceArray.empty(size, "u1")
            memset(array.data_ptr() + size, 0, 1, stream)
            with pytest.raises(MemoryCheckError, match="past the end"):
                array.to_numpy(stream=stream)

    bystander, interval = DeviceArray.zeros(1, "u1"), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(overrun, cuda_stream_factory())
            while not future.done():
                bystander.to_numpy(stream=bystander.stream)
            future.result()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete the working directory")
def test_a_report_needs_no_working_directory(cuda_stream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    memset(DeviceArray.zeros(1, "u1").data_ptr(), 0, 2, cuda_stream)
    with pytest.raises(MemoryCheckError, match="test_checks.py"):
        devarray.check()
