"""`with_layout`: where the elements lie, and what is checked between them."""

import gc

import numpy as np
import pytest
from check_support import (
    ALL_DTYPES,
    CHECKED_LEVELS,
    LEVELS,
    STRICT_LEVELS,
    checks,
    flip,
    is_mapped,
    offsets,
    report,
    store,
    used_memory,
)
from cuda.bindings import driver as cu
from cuda.core import LegacyPinnedMemoryResource
from support import BORROWS, borrow, memcpy, ok, peek, same, sample

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, simulator
from devarray.testing import LAYOUTS, LayoutError, assert_array_equal, hold, with_layout

pytestmark = pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")

EACH_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)
WITH_GAPS = pytest.mark.parametrize("layout", ["gaps", "padded-rows", "far-apart"])
HOST = np.arange(30, dtype="f4").reshape(5, 6)


@pytest.fixture(params=LEVELS)
def level(request):
    with checks(request.param):
        yield request.param


def read_by_strides(array, stream):
    """What a correct kernel reads."""
    data = b"".join(peek(array.data_ptr() + at, array.itemsize, stream) for at in offsets(array))
    return np.frombuffer(data, array.dtype).reshape(array.shape)


def copy_by_strides(target, source, stream):
    for to, at in zip(offsets(target), offsets(source), strict=True):
        memcpy(target.data_ptr() + to, source.data_ptr() + at, source.itemsize, stream)


@pytest.mark.parametrize(
    ("layout", "strides", "alignment"),
    [
        ("c-order", (24, 4), 512),
        ("f-order", (4, 20), 512),
        ("gaps", (48, 8), 512),
        ("reversed", (-24, -4), 4),
        ("element-aligned", (24, 4), 4),
        ("padded-rows", (32, 4), 512),
    ],
)
def test_strides_and_alignment(layout, strides, alignment):
    array = with_layout(HOST, layout.upper())
    assert (array.strides, array.owns_data, array.base) == (strides, True, None)
    assert array.data_ptr() % alignment == 0


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c16"])
def test_element_aligned_is_no_better_aligned(dtype, level):
    for count in (1, 3, 4, 100_000):
        array = with_layout(sample(count, dtype), "element-aligned")
        assert array.data_ptr() % (2 * array.itemsize) == array.itemsize


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_padded_rows_are_dense_with_a_larger_pitch(dtype):
    for width in (1, 5, 16):
        array = with_layout(sample((2, 3, width), dtype), "padded-rows")
        plane, pitch, step = array.strides
        assert (plane, step, pitch % step, pitch % 16) == (3 * pitch, dtype.itemsize, 0, 0)
        assert pitch > width * step


@EACH_LAYOUT
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_and_shape(dtype, layout, cuda_stream):
    shapes = [(0,), (2, 0, 3), (3,), (3, 1), (2, 3, 2)]
    for shape in shapes if layout == "far-apart" else [(), (1,), (1, 3), *shapes]:
        host = sample(shape, dtype)
        array = with_layout(host, layout, readonly=len(shape) != 1)
        same(read_by_strides(array, cuda_stream), host)
        same(array.to_numpy(), host)


@EACH_LAYOUT
@pytest.mark.parametrize("readonly", [False, True])
def test_views_copies_and_borrowers(readonly, layout, level):
    host = sample((4, 3, 5), "i2")
    array = with_layout(host, layout, readonly=readonly)
    assert array.readonly == readonly
    for take in (lambda a: a, lambda a: a.T, lambda a: a[::-2, 1:], lambda a: a[3, :, -1]):
        view = take(array)
        for twin in (
            view,
            view.copy(),
            *(borrow(way, view) for way in BORROWS),
        ):
            same(twin.to_numpy(), take(host))
    array.close()
    devarray.check()
    same(view.to_numpy(), take(host))


@EACH_LAYOUT
def test_writes_leave_the_gaps_alone(layout, level, cuda_stream):
    host = sample((4, 3, 5), "i2")
    array = with_layout(host, layout)
    array.data_ptr()
    for key in (..., (slice(1, None, 2), 2), (-1, -1, -1)):
        values = sample(host[key].shape, "i2", seed=1)
        array[key] = host[key] = 7
        same(array.to_numpy(), host)
        array[key] = host[key] = values
        same(array.to_numpy(), host)
    array[...] = array[::-1]
    same(read_by_strides(array, cuda_stream), host[::-1])


@EACH_LAYOUT
def test_the_cupy_stand_in_takes_each_layout(layout, level):
    array, expected = cp.asarray(with_layout(HOST, layout)), HOST.copy()
    array[array > 20] = expected[expected > 20] = -1
    array += 1
    same(array[[4, 0], 1:].get(), expected[[4, 0], 1:] + 1)


@EACH_LAYOUT
@pytest.mark.parametrize("shape", [(300, 400), (3, 1_200_000)])
def test_large_arrays(shape, layout, cuda_stream):
    host = sample(shape, "f4")
    array = with_layout(host, layout, readonly=True)
    same(array.to_numpy(), host)
    flip(array[-1, -1].data_ptr(), cuda_stream)
    assert "1 byte was written to read-only" in report(array.to_numpy)
    same(array.to_numpy(), host)


@WITH_GAPS
@pytest.mark.parametrize("level", CHECKED_LEVELS)
def test_the_gaps_are_checked_like_guards(layout, level, cuda_stream):
    with checks(level):
        array = with_layout(np.zeros_like(HOST), layout)
    copy_by_strides(array, DeviceArray.from_numpy(HOST), cuda_stream)
    same(array.to_numpy(), HOST)
    for at in (array.strides[1] * 5 + 4, array.strides[0] * 4 - 1):
        for ask in (array.to_numpy, array[2].to_numpy, devarray.check):
            flip(array.data_ptr() + at, cuda_stream)
            what, where = report(ask).splitlines()
            assert what == (
                "1 byte was written between the elements of float32[5, 6] "
                f"(strides {array.strides}), at byte offset {at}"
            )
            assert where.endswith(": array = with_layout(np.zeros_like(HOST), layout)")


@pytest.mark.parametrize("layout", ["gaps", "padded-rows"])
def test_every_byte_between_the_elements_is_checked(layout, cuda_stream):
    array = with_layout(sample((2, 2, 3), "i2"), layout)
    elements = {at + byte for at in offsets(array) for byte in range(2)}
    for at in set(range(max(elements))) - elements:
        flip(array.data_ptr() + at, cuda_stream)
        assert f"at byte offset {at}\n" in report(array.to_numpy)


@WITH_GAPS
@pytest.mark.parametrize("shape", [(5, 6), (300, 400)])
def test_the_gaps_of_a_dropped_or_closed_array_are_checked(shape, layout, cuda_stream):
    for leave in (DeviceArray.close, lambda array: None):
        array = with_layout(np.zeros(shape, "f4"), layout)
        flip(array[1].data_ptr() - 1, cuda_stream)
        leave(array)
        del array
        assert "between the elements" in report()


@WITH_GAPS
def test_code_that_ignores_strides_reads_nan_and_damages_a_gap(layout, cuda_stream):
    array = with_layout(HOST, layout)
    assert np.isnan(np.frombuffer(peek(array.data_ptr(), HOST.nbytes, cuda_stream), "f4")).any()
    store(array.data_ptr(), HOST.tobytes(), cuda_stream)
    assert "between the elements of float32[5, 6]" in report(array.to_numpy)


@EACH_LAYOUT
def test_both_ends_have_guards(layout, cuda_stream):
    array = with_layout(HOST, layout)
    low, high = min(offsets(array)), max(offsets(array)) + 4
    for at, side in ((low - 1, "before the start"), (high, "past the end")):
        flip(array.data_ptr() + at, cuda_stream)
        assert f"written {side} of float32[5, 6]" in report(array.to_numpy)


@EACH_LAYOUT
@pytest.mark.parametrize("level", CHECKED_LEVELS)
def test_an_overwritten_input_is_reported_and_restored(layout, level, cuda_stream):
    with checks(level):
        array = with_layout(HOST, layout, readonly=True)
    at = offsets(array)[8]
    flip(array.data_ptr() + at, cuda_stream)
    text = report(array.to_numpy)
    assert "to read-only float32[5, 6]" in text
    assert f"at byte offset {at}\n" in text
    same(array.to_numpy(), HOST)


@EACH_LAYOUT
def test_a_write_after_close(layout, cuda_stream):
    with with_layout(HOST, layout, readonly=True) as array:
        last = array.data_ptr() + offsets(array)[-1]
    assert np.isnan(np.frombuffer(peek(last, 4, cuda_stream), "f4"))
    flip(last, cuda_stream)
    assert "1 byte was written to float32[5, 6] after close()" in report()


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "far-apart"])
@pytest.mark.parametrize("level", STRICT_LEVELS)
def test_under_strict_checks_each_layout_lies_at_the_edge(layout, level):
    with checks(level):
        array = with_layout(HOST, layout)
    low, high = (array.data_ptr() + end(offsets(array)) for end in (min, max))
    assert not is_mapped(high + 4 + 15 if level == "strict" else low - 16)
    array.close()
    assert not is_mapped(low)


@EACH_LAYOUT
@pytest.mark.parametrize("launch_on_held", [True, False])
def test_on_a_held_stream(launch_on_held, layout, level, cuda_stream_factory):
    held, other, host = cuda_stream_factory(), cuda_stream_factory(), sample((3, 2), "f8")
    with hold(held, timeout=30):
        source = with_layout(host, layout, readonly=True, stream=held)
        result = with_layout(np.zeros_like(host), layout, stream=held)
        result[0] = 1
        copy_by_strides(result, source, held if launch_on_held else other)
        assert np.array_equal(result.to_numpy(), host) == launch_on_held
    assert_array_equal(source, host)


@pytest.mark.needs_gpu(devices=2)
@EACH_LAYOUT
def test_options(layout):
    array = with_layout(HOST, layout, device=1)
    assert array.device.device_id == 1
    same(array.to_numpy(), HOST)
    if layout != "far-apart":
        pinned = with_layout(HOST, layout, memory_resource=LegacyPinnedMemoryResource())
        assert (pinned.__dlpack_device__()[0], pinned.strides) == (3, array.strides)
        same(pinned.to_numpy(), HOST)


@EACH_LAYOUT
def test_the_sources_own_layout_does_not_matter(layout):
    for host in (HOST.T, HOST[::-1, ::2], np.broadcast_to(HOST[0], (5, 6))):
        array = with_layout(host, layout, readonly=True)
        assert array.strides == with_layout(host.copy("C"), layout).strides
        same(array.to_numpy(), host)


def test_bad_arguments():
    with pytest.raises(ValueError, match="layout is 'rows'; pass one of c-order, f-order"):
        with_layout(HOST, "rows")
    with pytest.raises(TypeError, match="with_layout"):
        with_layout([1, 2], "gaps")
    with pytest.raises(LayoutError, match="pass no memory_resource"):
        with_layout(HOST, "far-apart", memory_resource=LegacyPinnedMemoryResource())


# far-apart


@pytest.mark.parametrize(("shape", "rows"), [((), "1"), ((1, 9), "1"), ((1025, 1), "1,025")])
def test_far_apart_says_what_it_cannot_serve(shape, rows):
    with pytest.raises(LayoutError, match=f"needs 2 to 1,024 rows.* has {rows}$"):
        with_layout(np.zeros(shape), "far-apart")


def wrapped(offset, unit, signed):
    """What is left of a byte offset that 32 bits hold as a count of `unit` bytes."""
    bias = 2**31 if signed else 0
    return ((offset // unit + bias) % 2**32 - bias) * unit


WRAPS = [(in_bytes, signed) for in_bytes in (False, True) for signed in (False, True)]


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        *((rows, 6, "u4") for rows in (2, 3, 5, 17, 513, 1023, 1024)),
        *((rows, 2, dtype) for rows in (2, 9, 100) for dtype in ("u1", "u2", "c16", "S3", "S24")),
        (5, 600_000, "u4"),
        (700, 2000, "u4"),
        (42, 400_000, "u1"),  # a signed offset overflows in the middle of a row
    ],
)
def test_no_wrapped_offset_finds_its_element_or_faults(rows, width, dtype, cuda_stream):
    # Each row's values are its own, and in no guard.
    host = np.broadcast_to(np.arange(1, rows + 1).astype(dtype)[:, None], (rows, width))
    array = with_layout(host, "far-apart")
    pitch, size = array.strides
    assert (size, pitch % size) == (host.itemsize, 0)
    assert (rows - 1) * pitch > 2**32 * size
    for row, column in np.ndindex(rows, 2):
        at, right = row * pitch + column * (width - 1) * size, host[row, :1].tobytes()
        assert peek(array.data_ptr() + at, size, cuda_stream) == right
        for in_bytes, signed in WRAPS:
            wrong = wrapped(at, 1 if in_bytes else size, signed)
            assert wrong != at or row < rows - 1
            if wrong != at:
                assert peek(array.data_ptr() + wrong, size, cuda_stream) != right


@pytest.mark.parametrize(("in_bytes", "signed"), WRAPS)
@pytest.mark.parametrize("level", CHECKED_LEVELS)
def test_a_wrapped_read_gives_nan_and_a_wrapped_write_is_reported(
    level, in_bytes, signed, cuda_stream
):
    with checks(level):
        array = with_layout(HOST, "far-apart")
    address = array.data_ptr() + wrapped(offsets(array)[-1], 1 if in_bytes else 4, signed)
    assert np.isnan(np.frombuffer(peek(address, 4, cuda_stream), "f4"))
    flip(address, cuda_stream)
    assert report(array.to_numpy).startswith(
        "1 byte was written far from the elements of float32[5, 6], as by an offset that wrapped"
    )
    same(array.to_numpy(), HOST)


def test_with_checks_off_a_wrapped_offset_finds_no_memory():
    with checks("off"):
        array = with_layout(HOST, "far-apart")
    for in_bytes, signed in WRAPS:
        at = wrapped(offsets(array)[-1], 1 if in_bytes else 4, signed)
        assert not is_mapped(array.data_ptr() + at)


@pytest.mark.simulated
@pytest.mark.parametrize("shape", [(2, 1), (5, 6), (1024, 6), (20, 300_000)])
def test_far_apart_memory_follows_the_array_and_not_its_span(shape):
    host = np.ones(shape, "f8")
    DeviceArray.from_numpy(host).to_numpy()
    gc.collect()
    devarray.check()
    before = used_memory()
    with simulator.trace() as trace:
        arrays = [with_layout(host, "far-apart") for _ in range(3)]
        assert used_memory() - before <= 3 * (host.nbytes + (5 << 20))
        pointers = [array.data_ptr() for array in arrays]
        del arrays
        devarray.check()
    assert not trace.failed
    assert not any(map(is_mapped, pointers))


def test_far_apart_temporaries_are_spared_like_any_other():
    pointers = [with_layout(np.zeros((2, 1)), "far-apart").data_ptr() for _ in range(8)]
    DeviceArray.zeros(1, "u1").to_numpy()
    assert len(set(filter(is_mapped, pointers))) == 8


def test_far_apart_does_not_run_out_of_addresses():
    host = sample((2, 1), "S500")  # each spans terabytes
    for _ in range(60):
        array = with_layout(host, "far-apart")
        array.data_ptr()
    same(array.to_numpy(), host)


@pytest.mark.simulated
def test_released_far_apart_arrays_leave_the_address_space_to_others():
    for _ in range(30):
        with_layout(np.zeros((2, 1), "S500"), "far-apart").data_ptr()
    devarray.check()
    size = 64 << 40
    ok(cu.cuMemAddressFree(ok(cu.cuMemAddressReserve(size, 0, 0, 0)), size))
