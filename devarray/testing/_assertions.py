"""Assertions for device and host arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from devarray import _compare, _values
from devarray._array import as_device_array, came_from_empty, made_on_hold
from devarray._cuda.streams import StreamLike
from devarray.testing import _literals, _mismatch
from devarray.testing._numbers import is_number
from devarray.testing._tolerance import EQUAL, Tolerance, default_tolerance, given_tolerance


def assert_array_equal(
    actual: Any, expected: Any, err_msg: str = "", *, stream: StreamLike | None = None
) -> None:
    """Fail unless shape, dtype and values are equal. NaN equals NaN, but poison does not."""
    __tracebackhide__ = True
    if problem := _problem(actual, expected, stream, EQUAL, EQUAL.match, _values.same_dtype):
        raise _failure("arrays are not equal", problem, err_msg)


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: str = "",
    *,
    stream: StreamLike | None = None,
) -> None:
    """Fail unless shape and dtype are equal and |actual - expected| <= atol + rtol * |expected|."""
    __tracebackhide__ = True
    given = given_tolerance(rtol, atol, equal_nan)
    if problem := _problem(actual, expected, stream, given, given.match, _values.same_dtype):
        raise _failure(f"arrays are not close (rtol={rtol}, atol={atol})", problem, err_msg)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    err_msg: str = "",
    stream: StreamLike | None = None,
) -> None:
    """Like assert_allclose, with torch's defaults for the dtype of `actual`.

    `expected` may have a wider dtype. Pass both tolerances or neither.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError(
            f"assert_close: rtol is {rtol} but atol is {atol}; pass both, or neither for the "
            "defaults of the dtype"
        )
    given = None if rtol is None else given_tolerance(rtol, atol, equal_nan)
    used: list[Tolerance] = [given] if given else []

    def match_by_dtype(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        used.append(default_tolerance(first.dtype, second.dtype, bool(equal_nan)))
        return used[-1].match(first, second)

    match = given.match if given else match_by_dtype
    if problem := _problem(actual, expected, stream, given, match, _same_or_wider):
        limits = "; ".join(dict.fromkeys(f"rtol={r}, atol={a}" for r, a, _ in used))
        raise _failure("arrays are not close" + (f" ({limits})" if used else ""), problem, err_msg)


def _same_or_wider(actual: np.dtype, expected: np.dtype) -> bool:
    if expected.itemsize > actual.itemsize and is_number(actual) and is_number(expected):
        return np.can_cast(actual, expected)
    return _values.same_dtype(actual, expected)


def _failure(title: str, problem: str, note: str) -> AssertionError:
    return AssertionError(f"{title}: {problem}" + (f"\n{note}" if note else ""))


def _problem(
    actual: Any,
    expected: Any,
    stream: StreamLike | None,
    given: Tolerance | None,
    match: _compare.Match,
    accepts: Callable[[np.dtype, np.dtype], bool],
) -> str:
    """How the two differ, or "". `match` applies the `given` tolerance, or the default ones."""
    __tracebackhide__ = True
    given_actual = actual
    actual, actual_from_empty = to_host(actual, stream)
    expected, expected_from_empty = to_host(expected, stream)
    from_empty = actual_from_empty, expected_from_empty
    typed = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
    if not typed:
        actual, expected = _as_arrays(actual, expected)
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, expected {expected.shape}"
    dtype, reference = actual.dtype, expected.dtype
    must_suit = dtype is not reference and (typed or dtype.names or reference.names)
    if must_suit and not accepts(dtype, reference):
        return f"the dtype is {dtype}, expected {reference}"
    rtol, atol, _ = given or default_tolerance(dtype, reference, False)
    if _compare.plainly_equal(actual, expected, from_empty, rtol, atol):
        return ""
    with np.errstate(all="ignore"):
        found = _compare.differences(actual, expected, match, from_empty)
        if not np.count_nonzero(found.wrong):
            return ""
        problem = _mismatch.describe(actual, expected, found)
    return f"{problem}\n  {_compare.MADE_ON_HOLD}" if made_on_hold(given_actual) else problem


def to_host(value: Any, stream: StreamLike | None) -> tuple[Any, bool]:
    """An ndarray, or the scalar or list as it is; and whether its memory came from `empty`."""
    __tracebackhide__ = True
    if isinstance(value, np.ndarray):
        return _values.host_array(value, "the assertion"), False
    if (array := as_device_array(value)) is not None:
        result = array.to_numpy(stream=stream), came_from_empty(array)
        if array is not value and stream is None:
            array.close()  # gives the producer back now, not at the next wait
        return result
    if hasattr(value, "__array__"):
        return (value if np.isscalar(value) else np.asarray(value)), False
    return (np.from_dlpack(value) if hasattr(value, "__dlpack__") else value), False


def _as_arrays(actual: Any, expected: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(actual, np.ndarray):
        actual = _literals.as_written(actual)
    if isinstance(expected, np.ndarray):
        return actual, expected
    expected = _literals.reference_for(actual.dtype, expected)
    return actual, expected if expected.ndim else np.broadcast_to(expected, actual.shape)
