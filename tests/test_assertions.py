import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, NESTED, memcpy, sample

from devarray import DeviceArray
from devarray.testing import assert_allclose, assert_array_equal

upload = DeviceArray.from_numpy
BOTH = pytest.mark.parametrize("check", [assert_array_equal, assert_allclose])


def named(dtype):
    return str(np.dtype(dtype))


@BOTH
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


@BOTH
def test_shape_and_dtype_must_match(check):
    array = upload(np.zeros(4, "i4"))
    with pytest.raises(AssertionError, match="the dtype is int32, expected int64"):
        check(array, np.zeros(4, "i8"))
    for expected in (np.zeros(1, "i4"), [0], [[0] * 4], np.zeros((), "i4")):
        with pytest.raises(AssertionError, match=r"the shape is \(4,\), expected"):
            check(array, expected)
    check(array, np.zeros(4, ">i4"))


@BOTH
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
        (np.float16([0]), 0.0, 1e-8),
        (np.array([(1, 2)], "i4,f4"), [(1, 2)], [(1, 3)]),
    ],
)
def test_scalars_and_lists_need_no_dtype(check, host, right, wrong):
    check(upload(host), right)
    with pytest.raises(AssertionError, match="elements differ"):
        check(upload(host), wrong)


def test_tolerances():
    array = upload(np.array([1.0, np.nan, np.inf]))
    assert_allclose(array, [1.01, np.nan, np.inf], rtol=0.02)
    assert_allclose(array, [1.5, np.nan, np.inf], atol=0.5)
    with pytest.raises(AssertionError, match=r"1 of 3 .*\n  \[0\]: 1.0, expected 1.01\nnote"):
        assert_allclose(array, [1.01, np.nan, np.inf], err_msg="note")
    with pytest.raises(AssertionError, match=r"\[1\]: nan"):
        assert_allclose(array, [1.0, np.nan, np.inf], equal_nan=False)
    assert_allclose(np.int8([-128]), np.int8([127]), atol=255)
    with pytest.raises(AssertionError):
        assert_allclose(np.int64([2**62]), np.int64([2**62 + 1]), rtol=0)


@BOTH
def test_records_are_compared_by_field(check):
    host = sample((2, 2), NESTED)
    host["p"]["y"] = np.nan
    other = host.copy()
    check(upload(host), other)
    other["v"][1, 0, 1, 2] += 1
    with pytest.raises(AssertionError, match=r"1 of 4 elements differ \(25%\)\n  \[1, 0\]"):
        check(upload(host), other)


def test_dlpack_serves_when_the_interface_getter_fails():
    array = upload(np.ones(2))

    class Tensor:
        __cuda_array_interface__ = property(lambda self: {}["float8"])
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert_array_equal(Tensor(), 1)


@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16], ids=named)
@pytest.mark.parametrize("check", [assert_array_equal, assert_allclose])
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


@pytest.mark.parametrize("dtype", ["f4", "i4", "u1"])
def test_a_value_that_really_is_poison_is_no_alarm(dtype):
    poison = DeviceArray.empty(4, dtype).to_numpy()
    assert_array_equal(DeviceArray.from_numpy(poison), poison)
