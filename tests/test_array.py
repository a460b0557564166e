"""Making arrays and moving their data."""

import copy
import datetime
import pickle
import tracemalloc

import numpy as np
import pytest
from support import DTYPES, NESTED, PACKED, PADDED, same, sample

import devarray
from devarray import DeviceArray

INPUTS = {
    "c": lambda a: a,
    "f": np.asfortranarray,
    "sliced": lambda a: a[::2, 1:, ::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "permuted": lambda a: a.transpose(1, 0, 2),
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
    "0-d": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
}
# Small, one round trip, several pieces, and several threads.
SHAPES = [(4, 3, 5), (41, 30, 51), (101, 90, 131), (201, 130, 151)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", INPUTS)
def test_every_dtype_and_layout_round_trips(dtype, kind, cuda_stream):
    host = INPUTS[kind](sample((4, 3, 5), dtype))
    array = DeviceArray.from_numpy(host, stream=cuda_stream)
    assert array.dtype is host.dtype
    assert (array.shape, array.ndim, array.size) == (host.shape, host.ndim, host.size)
    assert (array.itemsize, array.nbytes) == (host.itemsize, host.nbytes)
    assert array.strides == np.empty(host.shape, dtype, "F" if kind == "f" else "C").strides
    same(array.to_numpy(), host)
    same(array.copy().to_numpy(), host)
    assert array.to_numpy().strides == array.strides


@pytest.mark.parametrize("shape", SHAPES[1:])
@pytest.mark.parametrize("dtype", ["f4", PACKED], ids=str)
@pytest.mark.parametrize("kind", list(INPUTS)[:6])
def test_large_transfers_of_every_layout(shape, dtype, kind):
    host = INPUTS[kind](sample(shape, dtype))
    array = DeviceArray.from_numpy(host)
    same(array.to_numpy(), host)
    array.copy_from_host(host[::-1])
    out = np.zeros((*host.shape, 2), dtype)[..., 1]
    assert array.to_numpy(out=out) is out
    same(out, host[::-1])


@pytest.mark.parametrize("edge", [32 << 10, 64 << 10, 256 << 10, 2 << 20])
def test_sizes_on_both_sides_of_each_change_of_path(edge):
    for size in [edge + step for step in (-513, -512, -511, -1, 0, 1)]:
        host = sample(size, "u1")
        array = DeviceArray.from_numpy(host, readonly=size % 2)
        assert array.data_ptr() % 256 == 0
        same(array.to_numpy(), host)


@pytest.mark.parametrize("count", [3, 5000, 200_000])
def test_padding_bytes_survive(count):
    raw = sample(count * PADDED.itemsize, "u1")
    same(DeviceArray.from_numpy(raw.view(PADDED)).to_numpy().view("u1"), raw)


@pytest.mark.needs_gpu(memory=6 << 30)
def test_more_than_two_to_the_31_elements():
    size = 2**31 + 5
    with DeviceArray.full(size, 7, "u1") as array:
        array[-2] = 9
        host = array.to_numpy()
        assert (host.size, host[-3:].tolist(), host[:-2].min()) == (size, [7, 9, 7], 7)
        host[-1] = 3
        array.copy_from_host(host)
        assert array[-3:].to_numpy().tolist() == [7, 9, 3]


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype("S70001")], ids=str)
@pytest.mark.parametrize("nbytes", [0, 100, 50_000, 700_001])
def test_full_fill_and_zeros_take_any_item_size(dtype, nbytes):
    count = -(-nbytes // dtype.itemsize)
    first, second = sample(2, dtype, seed=3)
    array = DeviceArray.full(count, first, dtype)
    same(array.to_numpy(), np.full(count, first, dtype))
    array.fill(second)
    same(array.to_numpy(), np.full(count, second, dtype))
    same(DeviceArray.zeros(count, dtype).to_numpy(), np.zeros(count, dtype))


def test_an_element_larger_than_a_staging_buffer():
    host = sample(7_500_000, "u1").view("V2500000")
    array = DeviceArray.from_numpy(host)
    array[::2] = host[1]
    assert array[::-1].to_numpy().tobytes() == host[1].tobytes() * 3


def test_fills_build_no_large_host_array():
    tracemalloc.start()
    try:
        array = DeviceArray.full(1 << 23, 1.5, "f8")
        array[::2].fill(2.5)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes // 16
    finally:
        tracemalloc.stop()
    assert array[-2:].to_numpy().tolist() == [2.5, 1.5]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (3, "f4"), (0.1, "f4"), (2.0, "i1"), (True, "i4"), (1, "?"), (2**64 - 1, "u8"),
        (float("nan"), "f2"), (-float("inf"), "f4"), (1 + 2j, "c8"), ("ab", "U3"), (b"ab", "S3"),
        ("2020-01-02", "M8[s]"), (datetime.timedelta(days=1), "m8[h]"), ((1, 2.5, 3), PACKED),
        (np.int32(5), ">i4"), (0, PACKED), ("NaT", "M8[D]"),
        (2 ** np.finfo("g").nmant + 1, "g"),
    ],
)  # fmt: skip
def test_values_that_fit_are_converted(value, dtype):
    actual, expected = DeviceArray.full(3, value, dtype), np.array([value] * 3, dtype)
    same(actual.to_numpy(), expected)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "i4"), (300, "u1"), (-1, "u4"), (2, "?"), (1e300, "f4"), (1j, "f8"), ("abcd", "U3"),
        (None, "f4"), ("1.5", "f4"), (float("nan"), "i8"), (2**24 + 1, "f4"), (5, "S3"),
        ("2020-01-02T03", "M8[D]"), ((1, 2.5, 3.5), PACKED), (1.5, "m8[s]"),
    ],
)  # fmt: skip
def test_values_that_do_not_fit_are_refused(value, dtype):
    array = DeviceArray.zeros(3, dtype)
    for write in (array.fill, lambda v: array.copy_from_host([v] * 3)):
        with pytest.raises(ValueError, match="does not fit"):
            write(value)
    same(array.to_numpy(), np.zeros(3, dtype))


def test_byte_order_changes_no_value():
    host = sample(5, ">i4")
    array = DeviceArray.empty(5, "<i4")
    array.copy_from_host(host)
    same(array.to_numpy(out=np.empty(5, ">i4")), host)
    array[::-1] = DeviceArray.from_numpy(host)
    assert array.to_numpy().tolist() == host[::-1].tolist()


def test_out_may_be_some_fields_of_a_record():
    host, out = sample(4, PACKED), sample(4, PACKED, seed=9)
    kept = out["value"].copy()
    DeviceArray.from_numpy(host)[["tag", "count"]].to_numpy(out=out[["tag", "count"]])
    same(out["count"], host["count"])
    same(out["value"], kept)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [int, "float32", np.int8, ("f4", (2, 5)), NESTED, []], ids=str)
@pytest.mark.parametrize("shape", [3, (), [2, 3], np.array([2, 3]), (np.int8(2), 0)], ids=str)
def test_shape_and_dtype_spellings(shape, dtype, order):
    array, expected = DeviceArray.zeros(shape, dtype, order=order), np.zeros(shape, dtype, order)
    same(array.to_numpy(), expected)
    if expected.itemsize:
        assert array.flags.c_contiguous == expected.flags["C"] == array.flags["C_CONTIGUOUS"]
        assert array.flags.f_contiguous == expected.flags["F"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: DeviceArray(3), TypeError, "from_numpy"),
        (lambda a: DeviceArray.from_numpy([1]), TypeError, "got list.*np.asarray"),
        (lambda a: DeviceArray.from_numpy(np.array([None])), TypeError, "object.*astype"),
        (lambda a: DeviceArray.from_numpy(np.ma.array([1])), TypeError, "masked.*filled"),
        (lambda a: DeviceArray.empty(1, [("o", "O")]), TypeError, "Python objects"),
        (lambda a: DeviceArray.empty(1, "U"), TypeError, "no length"),
        (lambda a: DeviceArray.empty(1, None), TypeError, "dtype is None"),
        (lambda a: DeviceArray.empty((2, -1), "f4"), ValueError, r"\(2, -1\).*negative"),
        (lambda a: DeviceArray.empty((2**40, 2**40), "f4"), ValueError, "overflows"),
        (lambda a: DeviceArray.empty((0, 2**70), "f4"), ValueError, "overflows"),
        (lambda a: DeviceArray.empty(3.0, "f4"), TypeError, "shape is 3.0"),
        (lambda a: DeviceArray.empty(3, "f4", order="K"), ValueError, "order is 'K'"),
        (lambda a: DeviceArray.empty(3, "f4", device=99), ValueError, "no device 99"),
        (lambda a: DeviceArray.empty(3, "f4", device="cuda"), TypeError, "'cuda'.*ordinal"),
        (lambda a: DeviceArray.empty(3, "f4", stream=7), TypeError, "stream is 7"),
        (lambda a: DeviceArray.empty(3, "f4", memory_resource=1), TypeError, "memory_resource"),
        (lambda a: a.copy_from_host(np.ones(3, "i8")), TypeError, r'int64.*astype\("int32"\)'),
        (lambda a: a.copy_from_host(np.ones(1, "i4")), ValueError, r"\(1,\).*\(3,\)"),
        (lambda a: a.copy_from_host(np.ma.ones(3, "i4")), TypeError, "masked"),
        (lambda a: a.copy_from_host(a), TypeError, r"assign.*\[\.\.\.\]"),
        (lambda a: a.fill(np.float32(1)), TypeError, "float32 but the array is int32"),
        (lambda a: a.fill([1, 2, 3]), ValueError, "one scalar"),
        (lambda a: a.to_numpy(out=np.ones(3)), TypeError, "out is float64"),
        (lambda a: a.to_numpy(out=np.broadcast_to(np.int32(1), 3)), ValueError, "read-only"),
        (np.asarray, TypeError, "to_numpy"),
        (bool, TypeError, "to_numpy"),
        (lambda a: a == 1, TypeError, "assert_array_equal"),
        (lambda a: np.ones(3) != a, TypeError, "assert_array_equal"),
        (lambda a: len(a[0]), TypeError, "0-d"),
        (pickle.dumps, TypeError, "pickle array.to_numpy"),
    ],
)
def test_bad_input_names_the_cause_and_changes_nothing(call, error, message):
    array = DeviceArray.zeros(3, "i4")
    with pytest.raises(error, match=message):
        call(array)
    assert array.to_numpy().tolist() == [0, 0, 0]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, DeviceArray.copy])
def test_a_copy_has_its_own_memory(duplicate, cuda_stream):
    with DeviceArray.from_numpy(np.arange(3), readonly=True, stream=cuda_stream) as array:
        twin = duplicate(array)
        twin[0] = 9
        assert array.to_numpy().tolist() == [0, 1, 2]
    assert (twin.owns_data, twin.stream, twin.to_numpy().tolist()) == (True, cuda_stream, [9, 1, 2])


def test_the_caller_owns_what_to_numpy_returns():
    array = DeviceArray.zeros(3, "i4")
    host = array.copy_to_host()
    host += 1
    assert host.flags.owndata
    assert (array.to_numpy().tolist(), host.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_a_closed_array_says_so():
    with DeviceArray.zeros((2, 3), "i4") as array:
        assert not array.closed
    array.close()
    assert (array.closed, array.shape) == (True, (2, 3))
    assert repr(array) == "<DeviceArray int32[2, 3], closed>"
    uses = [
        array.to_numpy, array.data_ptr, array.copy, array.__dlpack__, array.__enter__,
        lambda: array.__cuda_array_interface__, lambda: array[0], lambda: array.fill(1),
        lambda: array.copy_from_host([[0] * 3] * 2), lambda: array.reshape(6),
    ]  # fmt: skip
    for use in uses:
        with pytest.raises(ValueError, match="is closed"):
            use()


def test_a_readonly_array_and_its_views_refuse_writes():
    array = DeviceArray.from_numpy(np.arange(3), readonly=True)
    for target in (array, array[::-1]):
        assert target.readonly
        assert not target.flags.writeable
        for write in (target.fill, target.copy_from_host, lambda v: target.__setitem__(0, v)):  # noqa: B023
            with pytest.raises(ValueError, match="read-only"):
                write(1)


def test_repr_describes_the_array(cuda_stream):
    view = DeviceArray.from_numpy(np.ones((2, 3), "f4"), readonly=True, stream=cuda_stream).T
    assert repr(view) == (
        f"<DeviceArray float32[3, 2] on device 0 at {view.data_ptr():#x}, "
        f"stream {int(cuda_stream.handle):#x}, strides (4, 12), read-only, view>"
    )


def test_compute_capability(cuda_device):
    assert devarray.is_available()
    assert devarray.compute_capability() == cuda_device.compute_capability
    assert devarray.compute_capability(cuda_device) == devarray.compute_capability(0)


@pytest.mark.parametrize(("value", "dtype"), [(np.int64(2**53 + 1), "f8"), (2**64 + 1, "g")])
def test_an_integer_that_a_float_would_round_is_refused(value, dtype):
    with pytest.raises(ValueError, match="does not fit"):
        DeviceArray.zeros(1, dtype).copy_from_host([value])


def test_the_sign_of_zero_survives():
    signs = [np.signbit(DeviceArray.full(1, zero, "f4").to_numpy()[0]) for zero in (0.0, -0.0, 0)]
    assert signs == [False, True, False]


def test_every_public_name_has_a_docstring():
    owners = [devarray, devarray.testing, devarray.simulator]
    named = [getattr(owner, name) for owner in owners for name in owner.__all__]
    for cls in (DeviceArray, devarray.CheckedMemoryResource):
        named += [getattr(cls, name) for name in vars(cls) if not name.startswith("_")]
    assert [value for value in named if not value.__doc__] == []


@pytest.mark.parametrize("shape", [(1024, 1), (1, 1024), (1, 5, 1)])
@pytest.mark.parametrize("order", "CF")
def test_a_single_row_or_column_keeps_its_strides(shape, order):
    host = np.ones(shape, order=order)
    array = DeviceArray.from_numpy(host, readonly=True)
    assert array.strides == array.copy().strides == array.to_numpy().strides == host.strides
    assert array.reshape(-1, 1, order="A").shape == (host.size, 1)
