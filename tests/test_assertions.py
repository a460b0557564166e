"""What the assertions pass, what they fail, and what they say."""

import contextlib
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, NESTED, memcpy, memset, sample

from devarray import DeviceArray
from devarray.testing import assert_allclose, assert_array_equal, assert_close

upload = DeviceArray.from_numpy
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
EACH = pytest.mark.parametrize("check", [assert_array_equal, assert_allclose, assert_close])
STRICT = pytest.mark.parametrize("check", [assert_array_equal, assert_allclose])
FLOAT8 = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith("float8")]


def named(dtype):
    return str(np.dtype(dtype))


@EACH
def test_either_side_may_have_any_protocol(check, cuda_any_protocol):
    host = sample((2, 3), "f4")
    check(cuda_any_protocol(host), host)
    check(host, cuda_any_protocol(host))
    with pytest.raises(AssertionError, match="6 of 6 elements differ"):
        check(cuda_any_protocol(host), cuda_any_protocol(host + 1))


def test_a_narrow_float_is_read_through_dlpack():
    host = np.ones(2, ml_dtypes.bfloat16)
    array = upload(host)

    class Tensor:
        __cuda_array_interface__ = array.__cuda_array_interface__
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert_array_equal(Tensor(), host)


@STRICT
def test_shape_and_dtype_must_match(check):
    array = upload(np.zeros(4, "i4"))
    with pytest.raises(AssertionError, match="the dtype is int32, expected int64"):
        check(array, np.zeros(4, "i8"))
    for expected in (np.zeros(1, "i4"), [0], [[0] * 4], np.zeros((), "i4")):
        with pytest.raises(AssertionError, match=r"the shape is \(4,\), expected"):
            check(array, expected)
    check(array, np.zeros(4, ">i4"))


@EACH
@pytest.mark.parametrize(
    ("host", "right", "wrong"),
    [
        (np.float32([0.1, 0.1]), 0.1, 0.2),
        (np.int8([1, 2]), [1, 2], [1, 258]),
        (np.int32([1]), np.int64(1), 1.5),
        (np.uint8([255]), 255, -1),
        (np.array(["a"]), "a", "ab"),
        (np.array([True]), True, 2),
        (np.float32([1]), 1, None),
        (np.float16([np.inf]), np.inf, 1e5),
        (np.array(["1", "a"]), ["1", "a"], [1, "a"]),
        (np.float32([0.1, 2**24]), [0.1, np.int8(1) * 2.0**24], [0.1, 2**24 + 100]),
        (np.array([(1, 2)], "i4,f4"), [(1, 2)], [(1, 3)]),
    ],
)
def test_scalars_and_lists_need_no_dtype(check, host, right, wrong):
    check(upload(host), right)
    with pytest.raises(AssertionError, match="elements differ"):
        check(upload(host), wrong)


@EACH
@pytest.mark.parametrize("dtype", [object, "T"])
def test_host_arrays_of_objects_and_of_variable_strings(check, dtype):
    host = np.array(["a", "a"], dtype)
    for right in ("a", ["a", "a"], host):
        check(host, right)
    with pytest.raises(AssertionError, match=r"\[1\]: a, expected ab"):
        check(host, ["a", "ab"])


def test_tolerances():
    array = upload(np.array([1.0, np.nan, np.inf]))
    assert_allclose(array, [1.01, np.nan, np.inf], rtol=0.02)
    assert_allclose(array, [1.5, np.nan, np.inf], atol=0.5)
    with pytest.raises(AssertionError, match=r"(?s)1 of 3 .*\n  \[0\]: 1.0, expected 1.01\nnote"):
        assert_allclose(array, [1.01, np.nan, np.inf], err_msg="note")
    with pytest.raises(AssertionError, match=r"\[1\]: nan"):
        assert_allclose(array, [1.0, np.nan, np.inf], equal_nan=False)
    assert_allclose(np.int8([-128]), np.int8([127]), atol=255)
    with pytest.raises(AssertionError):
        assert_allclose(np.int64([2**62]), np.int64([2**62 + 1]), rtol=0)


@STRICT
def test_records_are_compared_by_field(check):
    host = sample((2, 2), NESTED)
    host["p"]["y"] = np.nan
    other = host.copy()
    check(upload(host), other)
    check(upload(host), other.tolist())
    check(upload(host[0, 0]), other[0, 0])
    other["v"][1, 0, 1, 2] += 1
    with pytest.raises(
        AssertionError, match=r"(?s)1 of 4 .*1 at \['v'\]\[1, 0, 1, 2\].*\n  \[1, 0\]"
    ):
        check(upload(host), other)


def test_dlpack_serves_when_the_interface_getter_fails():
    array = upload(np.ones(2))

    class Tensor:
        __cuda_array_interface__ = property(lambda self: {}["float8"])
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert_array_equal(Tensor(), 1)


@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16], ids=named)
@EACH
def test_a_partly_unwritten_output(check, dtype, cuda_stream):
    host = sample(10, dtype)
    source, output = DeviceArray.from_numpy(host), DeviceArray.empty(10, dtype)
    memcpy(output.data_ptr(), source.data_ptr(), 7 * host.itemsize, cuda_stream)
    with pytest.raises(AssertionError, match=r"3 of 10 elements were never written: \[7\] to \[9"):
        check(output, host)
    memcpy(output.data_ptr(), source.data_ptr(), host.nbytes, cuda_stream)
    check(output, host)


@pytest.mark.parametrize("dtype", [*"efdF?", ml_dtypes.bfloat16], ids=named)
def test_poison_passes_for_neither_nan_nor_true(dtype):
    expected = np.full(4, np.nan).astype(dtype)
    for check in (assert_array_equal, assert_allclose):
        with pytest.raises(AssertionError, match="4 of 4 elements were never written"):
            check(DeviceArray.empty(4, dtype), expected)
        check(DeviceArray.from_numpy(expected), expected)


@EACH
@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16, ml_dtypes.int4, *FLOAT8], ids=named)
def test_two_unwritten_arrays_do_not_match(check, dtype):
    first, second = DeviceArray.empty((2, 4), dtype), DeviceArray.empty((4, 4), dtype)
    with pytest.raises(AssertionError, match="8 of 8 elements were never written"):
        check(first, second[::2])
    with pytest.raises(AssertionError, match="1 of 1 elements was never written"):
        check(first[0, 0], second[0, 0])
    check(first[:0], second[:0])


@STRICT
@pytest.mark.parametrize("dtype", [*"efdgFD?", ">f4", ml_dtypes.bfloat16, NESTED], ids=named)
def test_float_and_bool_poison_fails_wherever_it_has_been(check, dtype):
    poison = DeviceArray.empty(4, dtype).to_numpy()
    for actual in (DeviceArray.empty(4, dtype), upload(poison), poison):
        with pytest.raises(AssertionError, match="4 of 4 elements were never written"):
            check(actual, poison)


@STRICT
def test_a_reference_computed_from_unwritten_input(check):
    reference = DeviceArray.empty(4, "f4").to_numpy() * 2
    with pytest.raises(AssertionError, match=r"\n  4 of 4 elements were never written"):
        check(DeviceArray.empty(4, "f4"), reference)
    with pytest.raises(AssertionError, match=r"(?s)in the reference, 4 of 4.*nan, expected poison"):
        check(DeviceArray.full(4, np.nan, "f4"), reference)


@EACH
@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", ">u8", "M8[s]", "S2", "i2,u1"])
def test_an_integer_that_really_is_poison_is_no_alarm(check, dtype, cuda_stream):
    first, second, third = (DeviceArray.empty(4, dtype) for _ in range(3))
    poison = first.to_numpy()
    check(first, poison)
    check(first, upload(poison))
    check(upload(poison), first)
    third.copy_from_host(poison)
    check(first, third)
    for array in (first, second):
        memset(array[3:].data_ptr(), 0, poison.itemsize, cuda_stream)
    check(first, second)


@STRICT
@pytest.mark.parametrize("dtype", FLOAT8, ids=named)
def test_float8_poison_passes_only_for_the_same_nan_among_written_values(check, dtype, cuda_stream):
    every_value = np.arange(256, dtype="u1").view(dtype)
    output = DeviceArray.empty(256, dtype)
    with pytest.raises(AssertionError, match="256 of 256 elements were never written"):
        check(output, output.to_numpy())
    memcpy(output.data_ptr(), upload(every_value).data_ptr(), 255, cuda_stream)
    with pytest.raises(AssertionError, match=r"1 of 256 elements was never written: \[255\]"):
        check(output, np.append(every_value[:255], np.ones(1, dtype)))
    memcpy(output.data_ptr(), upload(every_value).data_ptr(), 256, cuda_stream)
    check(output, every_value)


@pytest.mark.parametrize("dtype", [*"efdgFD", ">f4", ml_dtypes.bfloat16], ids=named)
def test_a_signalling_nan_is_a_nan_and_no_warning(dtype):
    host = np.full(100, np.inf, dtype)
    host.view("u1")[host.itemsize - 1 if dtype == ">f4" else 0] |= 1
    assert_array_equal(host, host)
    assert_allclose(host, host)
    with pytest.raises(AssertionError, match="1 of 100"):
        assert_close(host, host)


@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"),
    [
        ("f2", 1e-3, 1e-5),
        (ml_dtypes.bfloat16, 1.6e-2, 1e-5),
        ("f4", 1.3e-6, 1e-5),
        (">f4", 1.3e-6, 1e-5),
        ("c8", 1.3e-6, 1e-5),
        ("f8", 1e-7, 1e-7),
        ("c16", 1e-7, 1e-7),
        ("g", 1e-7, 1e-7),
        (ml_dtypes.float8_e4m3fn, 2**-3, 2**-9),
        (ml_dtypes.float8_e5m2, 2**-2, 2**-16),
        (ml_dtypes.float4_e2m1fn, 0.5, 0.5),
    ],
)
def test_assert_close_takes_its_tolerances_from_the_actual_dtype(dtype, rtol, atol):
    host = np.array([0, 4], dtype)
    wide = host.astype(host.dtype if host.itemsize >= 8 else "f8")
    wide = wide.astype("c16") if dtype == "c8" else wide
    steps = np.array([atol / (1 + rtol), (atol + 4 * rtol) / (1 + rtol)])
    assert_close(upload(host), wide - 0.99 * steps)
    with pytest.raises(AssertionError, match=rf"\(rtol={rtol}, atol={atol}\): 1 of 1"):
        assert_close(upload(host[1:]), wide[1:] - 1.01 * steps[1:])
    with pytest.raises(AssertionError):
        assert_close(upload(host[:1]), wide[:1] - 1.01 * atol / (1 - rtol))


@pytest.mark.parametrize("dtype", ["i1", "i8", "u8", ml_dtypes.float8_e4m3fn], ids=named)
def test_assert_close_wants_integers_and_float8_equal(dtype):
    host = np.array([100], dtype)
    following = (host.view(f"u{host.itemsize}") + 1).view(dtype)
    with pytest.raises(AssertionError, match=r"rtol=0.0, atol=0.0"):
        assert_close(upload(host), following)
    assert_close(upload(host), following, rtol=0, atol=8)


def test_assert_close_takes_a_wider_reference_and_no_other():
    for actual, expected in [("f2", "f4"), ("f4", "c16"), ("i4", "i8"), ("u4", "f8"), ("?", "i8")]:
        assert_close(upload(np.ones(2, actual)), np.ones(2, expected))
    narrower = [("f8", "f4"), ("i4", "u8"), ("f4", "i8"), ("i8", "f8"), ("c8", "g"), ("i1", "U9")]
    for actual, expected in [*narrower, ("f2", ml_dtypes.bfloat16)]:
        with pytest.raises(AssertionError, match="the dtype is"):
            assert_close(upload(np.ones(2, actual)), np.ones(2, expected))
    with pytest.raises(AssertionError, match="elements differ"):
        assert_close(np.float32([0.1]), np.float64([0.1]), rtol=0, atol=0)


def test_assert_close_has_a_tolerance_for_each_field():
    host = np.array([(1, 1)], "f2,f8")
    assert_close(upload(host), np.array([(1.001, 1)], host.dtype))
    with pytest.raises(AssertionError, match=r"rtol=0.001, atol=1e-05; rtol=1e-07, atol=1e-07"):
        assert_close(upload(host), np.array([(1, 1.001)], host.dtype))


def test_assert_close_takes_nan_for_nan_only_when_told():
    host = np.float32([1, np.nan, np.inf])
    assert_close(upload(host), host.astype("f8"), equal_nan=True)
    with pytest.raises(AssertionError, match=r"(?s)1 of 3.*\[1\]: nan, expected nan\nnote"):
        assert_close(upload(host), host, err_msg="note")
    with pytest.raises(AssertionError, match="never written"):
        assert_close(DeviceArray.empty(3, "f4"), np.full(3, np.nan), equal_nan=True)


@pytest.mark.parametrize("bad", [-1, np.nan, "1e-3", np.ones(2), 1j, 10**400])
@pytest.mark.parametrize("check", [assert_allclose, assert_close])
def test_a_bad_tolerance_is_refused(check, bad):
    with pytest.raises(ValueError, match=r"rtol is .*pass one number"):
        check(1, 1, rtol=bad, atol=0)
    with pytest.raises(ValueError, match=r"atol is .*pass one number"):
        check(1, 1, rtol=0, atol=bad)


def test_assert_close_needs_both_tolerances_or_neither():
    for option in ("rtol", "atol"):
        with pytest.raises(ValueError, match="pass both, or neither"):
            assert_close(1, 1, **{option: 0})


@EACH
@pytest.mark.parametrize("order", "CF")
def test_a_report_says_where_and_by_how_much(check, order):
    expected = np.full((3, 200, 100), 8, "f4", order)
    expected[2, 199, 7] = 0.5
    actual = expected.copy(order)
    actual[2, 150:, 5:9] += 1
    actual[2, 160, 6] = 11
    actual[2, 150, 5] = np.nan
    with pytest.raises(AssertionError) as caught:
        check(upload(actual), expected)
    assert str(caught.value).partition(": ")[2].splitlines()[:7] == [
        "200 of 60000 elements differ (0.333%)",
        "  a NaN may come from a read outside an array, or of memory that nothing wrote",
        "  all within [2:3, 150:200, 5:9] of shape (3, 200, 100)",
        "  largest absolute error 3 at [2, 160, 6]: 11.0, expected 8.0",
        "  largest relative error 2 at [2, 199, 7]: 1.5, expected 0.5",
        "  [2, 150, 5]: nan, expected 8.0",
        "  [2, 150, 6]: 9.0, expected 8.0",
    ]


@pytest.mark.parametrize(
    ("actual", "expected", "absolute", "relative"),
    [
        (np.int64([2**62 + 1]), np.int64([2**62]), "1", "2.17e-19"),
        (np.uint8([0]), np.uint8([255]), "255", "1"),
        (np.float64([2**70]), [2**70 + 3], "3", "2.54e-21"),
        (np.int8([1]), 10**400, "inf", "1"),
        (np.float16([1]), 0, "1", "inf"),
        (np.float16([0]), 1e-8, "1e-08", "1"),
        (np.complex64([3 + 5j]), 1j, "5", "5"),
        (np.array(True), False, "1", "inf"),
    ],
)
def test_errors_neither_wrap_nor_round_away(actual, expected, absolute, relative):
    report = f"(?s)largest absolute error {absolute} at.*largest relative error {relative} at"
    with pytest.raises(AssertionError, match=report):
        assert_array_equal(actual, expected)


def test_poison_is_no_error_to_measure():
    output = DeviceArray.empty(4, "i4")
    output[:2] = [1, 3]
    with pytest.raises(AssertionError, match=r"largest absolute error 2 at \[1\]"):
        assert_array_equal(output, 1)


@pytest.mark.parametrize(("dtype", "passes"), [("f4", True), ("f4", False), ("i8", False)])
def test_a_comparison_takes_about_the_memory_of_one_array(dtype, passes):
    expected = np.arange(1 << 20, dtype=dtype)
    actual = expected + 1
    tracemalloc.start()
    try:
        with contextlib.nullcontext() if passes else pytest.raises(AssertionError):
            assert_allclose(actual, expected, atol=passes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * expected.nbytes


def test_assert_close_takes_strings_whose_dtype_has_no_hash():
    first, second = (np.array([text], np.dtypes.StringDType(na_object=[])) for text in "ab")
    assert_close(first, first.copy())
    with pytest.raises(AssertionError, match="not close"):
        assert_close(first, second)
