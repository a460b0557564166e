"""Strict checks put arrays at unmapped memory; default checks guard a whole row."""

import itertools

import numpy as np
import pytest
from check_support import (
    ALL_DTYPES,
    CHECKED_LEVELS,
    STRICT_LEVELS,
    checks,
    flip,
    is_mapped,
    report,
    used_memory,
)
from cuda.core import LegacyPinnedMemoryResource
from support import delay, memcpy, memset, peek, run_python, same, sample

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, _runner, simulator
from devarray.testing import assert_array_equal, hold

pytestmark = pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")

PAGE, GIB = 2 << 20, 1 << 30


@pytest.fixture(params=STRICT_LEVELS)
def level(request):
    with checks(request.param):
        yield request.param


def beyond_the_edge(array, level):
    """The nearest byte that must be unmapped."""
    end = array.data_ptr() + array.nbytes
    return end + -end % 16 if level == "strict" else array.data_ptr() - 1


def require_at_the_edge(array, level):
    first = array.data_ptr()
    assert first % 16 == 0
    assert is_mapped(first)
    assert is_mapped(first + array.nbytes - 1)
    assert not is_mapped(beyond_the_edge(array, level))


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_array_lies_at_unmapped_memory_and_keeps_its_values(dtype, level):
    for shape in [(), (1,), (16,), (5, 6), (2, 3, 5), (70_001,)]:
        host = sample(shape, dtype)
        for readonly in (False, True):
            array = DeviceArray.from_numpy(host, readonly=readonly)
            for twin in (array, array.copy()):
                require_at_the_edge(twin, level)
                same(twin.to_numpy(), host)


@pytest.mark.parametrize("size", [1, PAGE - 256, PAGE - 255, PAGE, PAGE + 1, 13 << 20])
def test_sizes_around_a_page(size, level, cuda_stream):
    for array, value in (
        (DeviceArray.zeros(size, "u1"), 0),
        (DeviceArray.full(size, 7, "u1"), 7),
        (DeviceArray.from_numpy(np.full(size, 9, "u1")), 9),
    ):
        require_at_the_edge(array, level)
        assert peek(array.data_ptr(), size, cuda_stream) == bytes([value]) * size


def test_an_array_with_no_elements_has_no_address(level):
    array = DeviceArray.empty((3, 0), "f4")
    assert array.data_ptr() == 0
    same(array.copy().to_numpy(), np.empty((3, 0), "f4"))
    array.close()


def test_eight_gibibytes_are_unmapped_on_either_side(level):
    arrays = [DeviceArray.zeros(size, "u1") for size in (1, 100, 3 * PAGE, 1, 100)]
    extents = sorted((array.data_ptr(), array.nbytes) for array in arrays)
    for (first, size), (following, _) in itertools.pairwise(extents):
        assert following - (first + size) >= 8 * GIB
    for first, size in extents:
        for distance in (2 * PAGE, GIB, 2 * GIB, 4 * GIB, 8 * GIB):
            assert not is_mapped(first - distance)
            assert not is_mapped(first + size - 1 + distance)


@pytest.mark.parametrize("size", [1, 12, 16, 100_001, 3_000_001])
def test_guards_cover_the_slack_and_the_other_side(size, level, cuda_stream):
    array = DeviceArray.zeros(size, "u1")
    memset(array.data_ptr(), 1, size, cuda_stream)
    array.to_numpy()
    slack = [-256, -1, *range(size, size + -size % 16)]
    for at in slack if level == "strict" else [size, size + 255]:
        for ask in (array.to_numpy, devarray.check):
            flip(array.data_ptr() + at, cuda_stream)
            side = "before the start" if at < 0 else "past the end"
            assert report(ask).startswith(
                f"1 byte was written {side} of uint8[{size}] (element {at})"
            )


def test_poison_and_read_only_contents_are_still_checked(level, cuda_stream):
    with pytest.raises(AssertionError, match="3 of 3 elements were never written"):
        assert_array_equal(DeviceArray.empty(3, "f4"), np.zeros(3, "f4"))
    array = DeviceArray.from_numpy(np.arange(3), readonly=True)
    flip(array.data_ptr(), cuda_stream)
    assert "to read-only int64[3]" in report(array.to_numpy)
    flip(array.data_ptr(), cuda_stream)
    array.close()
    assert "to read-only int64[3]" in report()


def test_close_unmaps_at_once_but_after_queued_work(level, cuda_stream):
    array, result = DeviceArray.full(8, 3, "u1"), DeviceArray.empty(8, "u1")
    pointer = array.data_ptr()
    delay(cuda_stream)
    memcpy(result.data_ptr(), pointer, 8, cuda_stream)
    array.close()
    assert not is_mapped(pointer)
    assert result.to_numpy().tolist() == [3] * 8


@pytest.mark.parametrize(
    "wait", [DeviceArray.to_numpy, DeviceArray.copy, lambda array: devarray.check()]
)
def test_a_drop_unmaps_at_the_first_device_wide_wait(wait, level, cuda_stream):
    pointer, result = DeviceArray.full(8, 3, "u1").data_ptr(), DeviceArray.empty(8, "u1")
    result.to_numpy(stream=cuda_stream)
    assert is_mapped(pointer)
    delay(cuda_stream)
    memcpy(result.data_ptr(), pointer, 8, cuda_stream)
    wait(result)
    assert not is_mapped(pointer)
    assert result.to_numpy().tolist() == [3] * 8


def test_an_array_that_was_never_used_is_filled_before_it_is_unmapped(level):
    for _ in range(3):
        DeviceArray.zeros(8, "u1")
    assert not DeviceArray.zeros(8, "u1").to_numpy().any()


def test_a_stale_pointer_is_not_given_to_the_next_arrays(level):
    with DeviceArray.zeros(8, "u1") as array:
        pointer = array.data_ptr()
    for _ in range(100):
        with DeviceArray.zeros(8, "u1") as array:
            array.data_ptr()
            assert not is_mapped(pointer)


def test_damage_to_a_dropped_array_is_found_before_it_is_unmapped(level, cuda_stream):
    flip(DeviceArray.zeros(3, "f4").data_ptr() + 12, cuda_stream)
    assert "past the end of float32[3]" in report(DeviceArray.zeros(1, "u1").to_numpy)


@pytest.mark.parametrize(
    "share", [lambda a: a[1:], DeviceArray.from_dlpack, DeviceArray.from_cuda_array_interface]
)
def test_views_and_borrowers_keep_the_pages_mapped(share, level):
    array = DeviceArray.from_numpy(np.arange(4))
    pointer, other = array.data_ptr(), share(array)
    array.close()
    devarray.check()
    assert other.to_numpy()[-1] == 3
    other.close()
    assert not is_mapped(pointer)


@pytest.mark.parametrize("launch_on_held", [True, False])
def test_holds_still_expose_the_wrong_stream(launch_on_held, level, cuda_stream_factory):
    held, other, host = cuda_stream_factory(), cuda_stream_factory(), sample(100, "f4")
    with hold(held, timeout=30):
        source = DeviceArray.from_numpy(host, readonly=True, stream=held)
        result = DeviceArray.empty(100, "f4", stream=held)
        require_at_the_edge(source, level)
        memcpy(result.data_ptr(), source.data_ptr(), 400, held if launch_on_held else other)
        assert np.array_equal(result.to_numpy(), host) == launch_on_held


def test_the_cupy_stand_in_is_covered(level):
    made = [cp.arange(5), cp.zeros((2, 3)), cp.empty(7, "u1"), cp.asarray([1.0]) + 1]
    for array in [*made, made[0].copy()]:
        require_at_the_edge(array, level)
    same(made[0].get(), np.arange(5))
    pointer = cp.ones(3).data.ptr
    assert is_mapped(pointer)
    cp.cuda.Device().synchronize()
    assert not is_mapped(pointer)


def test_a_callers_memory_resource_gets_guards_instead(level, cuda_stream):
    array = DeviceArray.zeros(16, "u1", memory_resource=LegacyPinnedMemoryResource())
    for at in (-1, 16):
        flip(array.data_ptr() + at, cuda_stream)
        assert f"at byte offset {at}" in report()


def test_an_array_that_falls_back_to_wider_guards_keeps_its_values(level):
    host = sample((2, 10_000), "f4")
    same(
        DeviceArray.from_numpy(host, memory_resource=LegacyPinnedMemoryResource()).to_numpy(), host
    )


def test_a_failed_allocation_is_not_counted_as_a_fallback(level):
    before = _runner.strict_fallbacks()
    with pytest.raises(devarray.OutOfMemoryError):
        DeviceArray.empty(2**50, "u1")
    assert _runner.strict_fallbacks() == before


@pytest.mark.needs_gpu(devices=2)
def test_on_another_device(level):
    array = DeviceArray.from_numpy(np.arange(4), device=1)
    require_at_the_edge(array, level)
    assert DeviceArray.from_dlpack(array).device.device_id == 1
    same(array.to_numpy(), np.arange(4))


@pytest.mark.simulated
def test_memory_returns_and_no_driver_call_fails(level, cuda_stream):
    devarray.check()
    before = used_memory()
    with simulator.trace() as trace:
        for step in range(300):
            array = DeviceArray.zeros(1 + step % 2 * PAGE, "u1")
            simulator.access(array.data_ptr(), array.nbytes, cuda_stream)
            array[:1].to_numpy()
            assert used_memory() - before < 64 << 20
    assert not trace.failed


@pytest.mark.parametrize(
    ("level", "bug"),
    [
        ("strict", "simulator.access(pointer + 4, 64, stream)"),
        ("strict-start", "simulator.access(pointer - 4, 64, stream)"),
        ("strict", "array.close(); simulator.access(pointer, 4, stream)"),
    ],
)
def test_a_stray_read_faults_and_its_twin_does_not(level, bug):
    script = f"""
        Device().set_current()
        stream, array = Device().create_stream(), DeviceArray.zeros(16, "f4")
        pointer = array.data_ptr()
        simulator.access(pointer, 64, stream)
        devarray.check()
        {bug}
        with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
            devarray.check()
    """
    assert run_python(script, DEVARRAY_CHECKS=level, DEVARRAY_SIMULATE="1") == ""


def test_past_the_budget_arrays_get_guards_and_the_summary_counts_them(run_pytest, monkeypatch):
    monkeypatch.setenv("DEVARRAY_SIMULATE", "1")
    source = """
        from check_support import flip, is_mapped, report

        def test_many(cuda_stream):
            arrays = [DeviceArray.zeros(16, "u1") for _ in range(1027)]
            at_edge = [not is_mapped(array.data_ptr() + 16) for array in arrays]
            assert at_edge == [True] * 1024 + [False] * 3
            flip(arrays[-1].data_ptr() + 16, cuda_stream)
            assert "past the end" in report()
            arrays.clear()

        def test_the_budget_returns(cuda_stream):
            assert not is_mapped(DeviceArray.zeros(16, "u1").data_ptr() + 16)
    """
    result = run_pytest(source, "--devarray-checks=strict")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["devarray: 3 array(s) had only guards*"])


# Row-wide guards


@pytest.mark.parametrize("level", CHECKED_LEVELS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3, 65), (2, 1000), (4, 5, 100), (2, 16_384), (40, 16_384)])
def test_a_store_to_the_row_before_or_after_is_found(shape, order, level, cuda_stream):
    with checks(level):
        array = DeviceArray.zeros(shape[:: 1 if order == "C" else -1], "f4", order=order)
    row, size = array.nbytes // shape[0], array.nbytes
    memset(array.data_ptr(), 1, size, cuda_stream)
    array.to_numpy()
    outside = {"strict": [-row, -1], "strict-start": [size, size + row - 1]}
    for at in outside.get(level, [-row, -1, size, size + row - 1]):
        for ask in (array.to_numpy, array[:1, :1].to_numpy, devarray.check):
            flip(array.data_ptr() + at, cuda_stream)
            assert f"float32{list(array.shape)} (element {at // 4})" in report(ask)


@pytest.mark.simulated
def test_guards_stop_growing_at_64_kib(cuda_stream):
    array = DeviceArray.zeros((2, 1 << 20), "f4")
    array.to_numpy()
    with simulator.trace() as trace:
        array[0, 0].to_numpy()
    assert trace.copied < 130 << 10
    for at in (-65_536, array.nbytes + 65_535):
        flip(array.data_ptr() + at, cuda_stream)
        assert f"at byte offset {at}" in report()


def test_a_row_outside_reads_as_nan(cuda_stream):
    array = DeviceArray.zeros((3, 5000), "f8")
    for at in (-40_000, array.nbytes):
        assert np.isnan(np.frombuffer(peek(array.data_ptr() + at, 40_000, cuda_stream))).all()
