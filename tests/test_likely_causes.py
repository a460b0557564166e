"""Reports name the likely cause of a failure."""

import ml_dtypes
import numpy as np
import pytest
from support import PACKED, memcpy, memset, sample

import devarray.cupy as cp
from devarray import DeviceArray, testing

GUARD = "[2]: a guard's value, so it was read from outside an array"


def failure(actual, expected, assertion=testing.assert_array_equal):
    with pytest.raises(AssertionError) as caught:
        assertion(actual, expected)
    return str(caught.value)


@pytest.mark.parametrize("assertion", [testing.assert_array_equal, cp.testing.assert_array_equal])
def test_a_mismatch_in_an_array_made_on_a_held_stream(assertion, cuda_held_stream, cuda_stream):
    held, plain = (DeviceArray.empty(4, "u1", stream=s) for s in (cuda_held_stream, cuda_stream))
    memset(held.data_ptr(), 7, 4, cuda_stream)
    assert "may have run on another stream" in failure(held[1:], 7, assertion)
    assert "stream" not in failure(plain, 7, assertion)


@pytest.mark.parametrize(
    "dtype", [*"efdFD", ">f4", ml_dtypes.bfloat16, *"hHiIqQ", "S6", PACKED], ids=str
)
def test_a_wrong_value_that_is_a_guards(dtype, cuda_stream):
    host = sample(3, dtype)
    source, shifted = DeviceArray.from_numpy(host), DeviceArray.empty(3, dtype)
    memcpy(shifted.data_ptr(), source[1:].data_ptr(), host.nbytes, cuda_stream)
    assert GUARD in failure(shifted, np.roll(host, -1))
    assert "guard" not in failure(source, np.roll(host, -1))


@np.errstate(invalid="ignore")
def test_a_guard_that_went_through_arithmetic(cuda_stream):
    source, shifted = DeviceArray.zeros(3, "f8"), DeviceArray.empty(3, "f8")
    memcpy(shifted.data_ptr(), source.data_ptr() + 8, 24, cuda_stream)
    assert GUARD in failure(2 * shifted.to_numpy(), 0)
    assert GUARD in failure(shifted, 0, cp.testing.assert_array_equal)
    # What a GPU makes of any float32 NaN.
    assert "a NaN may come from a read outside" in failure(np.uint32([2**31 - 1]).view("f4"), 0)


def test_one_byte_may_equal_a_guard_by_chance():
    assert "so it may have been read from outside" in failure(np.uint8([0xC1]), 0)


def test_under_strict_checks_a_refused_fill_is_explained(run_pytest):
    source = """
        def test_raises(cuda_stream):
            counters = DeviceArray.empty(4, "i4")
            memset(counters.data_ptr(), 0, 17, cuda_stream)
        def test_ignores_the_error(cuda_stream):
            counters = DeviceArray.empty(4, "i4")
            cu.cuMemsetD8Async(counters.data_ptr(), 0, 17, cuda_stream.handle)
            testing.assert_array_equal(counters, 0)
        def test_checked(cuda_stream): testing.checked()(test_raises)(cuda_stream)
        def test_fails_otherwise(cuda_stream): raise KeyError
        @pytest.mark.devarray(checks="on")
        def test_not_strict(cuda_stream): raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
    """
    text = str(run_pytest(source, "--devarray-checks=strict", "-rN").stdout)
    assert text.count("a driver copy or fill that reaches outside an array") == 3
    assert text.count("int32[4], allocated at test_inner.py") == 3
