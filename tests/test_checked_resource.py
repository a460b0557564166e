"""CheckedMemoryResource: the checks, for memory that a library allocates."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from check_support import LEVELS, STRICT_LEVELS, checks, flip, is_mapped, report, used_memory
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, Buffer, MemoryResource
from support import delay, memcpy, memset, ok, peek, same, sample

import devarray
from devarray import CheckedMemoryResource, DeviceArray, simulator
from devarray.testing import hold

pytestmark = pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")

SIZES = pytest.mark.parametrize("size", [1, 1001, 200_001, 3_000_000])


@pytest.fixture
def resource():
    return CheckedMemoryResource()


def scratch_of_a_library(resource, size, stream):
    return resource.allocate(size, stream=stream)


@SIZES
@pytest.mark.parametrize("level", LEVELS)
def test_it_is_a_cuda_core_resource(level, size, resource, cuda_stream):
    with checks(level):
        buffer, other = (resource.allocate(size, stream=cuda_stream) for _ in range(2))
    assert isinstance(resource, MemoryResource)
    assert isinstance(buffer, Buffer)
    assert (buffer.size, int(buffer.handle) % 512, buffer.memory_resource) == (size, 0, resource)
    assert (buffer.is_device_accessible, buffer.is_host_accessible) == (True, False)
    buffer.fill(3, stream=cuda_stream)
    buffer.copy_to(other, stream=cuda_stream)
    buffer.close(cuda_stream)
    assert (DeviceArray.from_dlpack(other).to_numpy() == 3).all()


@SIZES
@pytest.mark.parametrize("level", ["on", "strict"])
def test_poison_is_ready_on_any_stream_even_in_recycled_memory(level, size, resource, cuda_stream):
    size = max(size, 8)
    for _ in range(2):
        with checks(level):
            buffer = resource.allocate(size, stream=LEGACY_DEFAULT_STREAM)
        data = peek(buffer.handle, size - size % 8, cuda_stream)
        for dtype in ("f2", ml_dtypes.bfloat16, "f4", "f8"):
            assert np.isnan(np.frombuffer(data, dtype)).all()
        memset(buffer.handle, 0, size, cuda_stream)
        buffer.close()
        devarray.check()


@SIZES
@pytest.mark.parametrize("freed", [False, True])
def test_guards_and_a_report_that_names_the_librarys_line(freed, size, resource, cuda_stream):
    for at, side in ((size, "past the end"), (-1, "before the start")):
        buffer = scratch_of_a_library(resource, size, cuda_stream)
        memset(buffer.handle, 0, size, cuda_stream)
        devarray.check()
        flip(int(buffer.handle) + at, cuda_stream)
        if freed:
            buffer.close()
        what, where = report().splitlines()
        assert what.startswith(f"1 byte was written {side} of uint8[{size}]")
        assert where.endswith(": return resource.allocate(size, stream=stream)")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("size", [100, 1 << 20])
def test_work_queued_before_a_free_stays_legal(size, level, resource, cuda_stream):
    result = DeviceArray.zeros(size, "u1")
    with checks(level):
        buffer = resource.allocate(size, stream=cuda_stream)
        memset(buffer.handle, 1, size, cuda_stream)
        delay(cuda_stream)
        memcpy(result.data_ptr(), buffer.handle, size, cuda_stream)
        address = int(buffer.handle)
        buffer.close(cuda_stream)
        others = [resource.allocate(size, stream=cuda_stream) for _ in range(3)]
    assert address not in {int(other.handle) for other in others}
    assert (result.to_numpy() == 1).all()


@pytest.mark.parametrize("level", STRICT_LEVELS)
@pytest.mark.parametrize("size", [1, 512, 3_000_000])
def test_strict_placement(size, level, resource, cuda_stream):
    with checks(level):
        buffer = resource.allocate(size, stream=cuda_stream)
    first = int(buffer.handle)
    assert not is_mapped(first + size + -size % 512 if level == "strict" else first - 1)
    if size % 512 and level == "strict":
        flip(first + size + -size % 512 - 1, cuda_stream)
        assert "past the end" in report()
    elif size % 512:
        flip(first + size + 255, cuda_stream)
        assert "past the end" in report()
    buffer.close()
    assert is_mapped(first)
    DeviceArray.zeros(1, "u1").to_numpy()
    assert not is_mapped(first)


def test_neither_allocating_nor_freeing_touches_a_hold(resource, cuda_any_stream, cuda_stream):
    with hold(cuda_any_stream, timeout=30):
        array = DeviceArray.zeros(1, "f4", stream=cuda_any_stream)
        kept = resource.allocate(4, stream=cuda_stream)
        memset(kept.handle, 0, 4, cuda_stream)
        for size in (4, 3_000_000):
            resource.allocate(size, stream=cuda_any_stream).close()
        assert np.isnan(np.frombuffer(peek(array.data_ptr(), 4, cuda_stream), "f4"))
    assert peek(kept.handle, 4, cuda_stream) == bytes(4)


def test_no_bytes(resource, cuda_stream):
    for buffer in [resource.allocate(0, stream=cuda_stream) for _ in range(2)]:
        assert (buffer.size, int(buffer.handle)) == (0, 0)
        buffer.close()


def test_bad_calls(resource, cuda_stream):
    with pytest.raises(ValueError, match="size is -1; pass 0 or more"):
        resource.allocate(-1, stream=cuda_stream)
    with pytest.raises(TypeError, match="integer"):
        resource.allocate(1.5, stream=cuda_stream)
    with pytest.raises(devarray.OutOfMemoryError, match="1,125,899,906,842,624 bytes"):
        resource.allocate(2**50, stream=cuda_stream)
    buffer = resource.allocate(4, stream=cuda_stream)
    address = int(buffer.handle)
    buffer.close()
    with pytest.raises(ValueError, match=f"{address:#x} was freed twice"):
        resource.deallocate(address, 4, stream=cuda_stream)
    with pytest.raises(ValueError, match="there is no device 99"):
        CheckedMemoryResource(99)


@pytest.mark.needs_gpu(devices=2)
def test_any_device_from_any_thread(cuda_stream_factory):
    def allocate(device):
        resource = CheckedMemoryResource(device)
        resource.allocate(4, stream=streams[device]).close()
        return resource.allocate(4, stream=streams[device])

    streams, context = [cuda_stream_factory(n) for n in (0, 1)], int(ok(cu.cuCtxGetCurrent()))
    with ThreadPoolExecutor(2) as pool:
        buffers = [*pool.map(allocate, (0, 1)), allocate(1)]
    assert int(ok(cu.cuCtxGetCurrent())) == context
    assert [buffer.device_id for buffer in buffers] == [0, 1, 1]
    assert [DeviceArray.from_dlpack(buffer).device.device_id for buffer in buffers] == [0, 1, 1]


@pytest.mark.parametrize("level", LEVELS)
def test_as_the_resource_of_an_array(level, resource):
    host = sample((3, 4), "f4")
    with checks(level):
        array = DeviceArray.from_numpy(host, memory_resource=resource, readonly=True)
        for twin in (array.copy(), DeviceArray.from_dlpack(array)):
            same(twin.to_numpy(), host)
        array.close()


@pytest.mark.simulated
def test_a_library_that_never_waits_uses_bounded_memory(resource, cuda_stream):
    devarray.check()
    before = used_memory()
    with simulator.trace() as trace:
        for _ in range(120):
            resource.allocate(16 << 20, stream=cuda_stream).close()
    assert used_memory() - before < 1200 << 20
    assert not trace.failed


def test_the_leak_check_also_when_a_fixture_holds_the_resource(run_pytest):
    source = """
        cache = []

        @pytest.fixture(scope="module")
        def table(cuda_device):
            return devarray.CheckedMemoryResource().allocate(8)

        @pytest.mark.parametrize("keep", ["nothing", "buffer", "array"])
        def test_library(keep, table, cuda_stream):
            buffer = table.memory_resource.allocate(40, stream=cuda_stream)
            array = DeviceArray.zeros(3, "i2")
            cache.append({"buffer": buffer, "array": array}.get(keep))
    """
    result = run_pytest(source, "--devarray-leaks")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["*leak: uint8[[]40[]] is*", "*: buffer = table.*", "*leak: int16*"]
    )
