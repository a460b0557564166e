"""Assertions for device and host arrays."""

from typing import Any

import numpy as np

from devarray import _compare, _values
from devarray._array import as_device_array
from devarray._context import StreamLike
from devarray._patterns import is_float


def assert_array_equal(
    actual: Any, expected: Any, err_msg: str = "", *, stream: StreamLike | None = None
) -> None:
    """Fail unless shape, dtype and values are equal. NaN equals NaN, but poison does not."""
    __tracebackhide__ = True
    _assert_match(actual, expected, _equal, "arrays are not equal", err_msg, stream)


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

    def close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if not (is_float(first.dtype) or first.dtype.kind in "iu") or second.dtype.kind in "OSU":
            return _equal(first, second)
        if first.dtype.kind in "iu" and second.dtype == first.dtype:  # floats would round these
            distance = np.maximum(first, second).astype("u8") - np.minimum(first, second).astype(
                "u8"
            )
            return distance <= atol + rtol * np.abs(second.astype(float))
        # In a narrow type the tolerance itself would round or overflow.
        first, second = (x.astype("f4") if x.itemsize < 4 else x for x in (first, second))
        return np.isclose(first, second, rtol, atol, equal_nan)

    title = f"arrays are not close (rtol={rtol}, atol={atol})"
    _assert_match(actual, expected, close, title, err_msg, stream)


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second) | ((first != first) & (second != second))


def _to_host(value: Any, stream: StreamLike | None) -> Any:
    """An ndarray; scalars and lists stay as they are."""
    __tracebackhide__ = True
    if isinstance(value, np.ndarray):
        return _values.host_array(value, "the assertion")
    if (array := as_device_array(value)) is not None:
        host = array.to_numpy(stream=stream)
        if array is not value and stream is None:
            array.close()  # gives the producer back now, not at the next wait
        return host
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value) if hasattr(value, "__array__") and not np.isscalar(value) else value


def _typed_like(value: Any, other: np.ndarray) -> np.ndarray:
    try:
        array = _values.convert(value, other.dtype, "")
    except ValueError:  # it does not fit, so it will differ
        array = np.asarray(value, None if other.dtype.names is None else object)
    return array if array.ndim else np.broadcast_to(array, other.shape)


def _assert_match(
    actual: Any, expected: Any, match: _compare.Match, title: str, note: str, stream: Any
) -> None:
    __tracebackhide__ = True
    actual, expected = _to_host(actual, stream), _to_host(expected, stream)
    typed = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
    if not isinstance(actual, np.ndarray):
        actual = np.asarray(actual)
    if not isinstance(expected, np.ndarray):
        expected = _typed_like(expected, actual)
    if actual.shape != expected.shape:
        problem = f"the shape is {actual.shape}, expected {expected.shape}"
    elif (typed or actual.dtype.names) and not _values.same_dtype(actual.dtype, expected.dtype):
        problem = f"the dtype is {actual.dtype}, expected {expected.dtype}"
    elif _compare.plainly_equal(actual, expected):
        return
    else:
        with np.errstate(all="ignore"):
            wrong, unwritten = _compare.differences(actual, expected, match)
            if not wrong.any():
                return
            problem = _compare.describe(actual, expected, wrong, unwritten)
    raise AssertionError(f"{title}: {problem}" + (f"\n{note}" if note else ""))
