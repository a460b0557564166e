"""CuPy's assertions: NumPy's lenient rules, except that poison passes for nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from devarray import _extend
from devarray.cupy import _host


def _lenient(assertion: Callable, passes_if_equal: bool = False) -> Callable:
    def compare(*args: Any, strides_check: bool = False, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        names = [name for name in ("actual", "desired", "x", "y", "a", "b") if name in kwargs]
        actual, desired, *rest = *args, *map(kwargs.pop, names)
        pair = _host.Mirrors().download([actual, desired])
        only_values = passes_if_equal and not (strides_check or kwargs.get("strict"))
        if only_values and _extend.plainly_equal(*pair):
            return None  # NumPy's assertions are slow
        try:
            result = assertion(*pair, *rest, **kwargs)
        except AssertionError as error:
            if (unwritten := _unwritten(*pair, passed=False)).any():
                raise AssertionError(f"{_extend.describe_unwritten(unwritten)}{error}") from None
            raise
        if (unwritten := _unwritten(*pair, passed=True)).any():
            raise AssertionError(_extend.describe_unwritten(unwritten))
        if strides_check and actual.strides != desired.strides:
            raise AssertionError(f"Strides are not equal: {actual.strides} and {desired.strides}")
        return result

    compare.__name__ = assertion.__name__
    return compare


def _unwritten(actual: Any, desired: Any, *, passed: bool) -> np.ndarray:
    first, second = np.asarray(actual), np.asarray(desired)
    with np.errstate(all="ignore"):
        try:
            first, second = np.broadcast_arrays(first, second)
            match: Any = (lambda a, b: np.ones(a.shape, bool)) if passed else np.equal
            return (
                _extend.differences(first, second, match)[1]
                | _extend.differences(second, first, match)[1]
            )
        except (IndexError, TypeError, ValueError):  # NumPy has said why they do not compare
            return np.zeros((), bool)


assert_allclose = _lenient(np.testing.assert_allclose, passes_if_equal=True)
assert_array_almost_equal = _lenient(np.testing.assert_array_almost_equal)
assert_array_almost_equal_nulp = _lenient(np.testing.assert_array_almost_equal_nulp)
assert_array_equal = _lenient(np.testing.assert_array_equal, passes_if_equal=True)
assert_array_less = _lenient(np.testing.assert_array_less)
assert_array_max_ulp = _lenient(np.testing.assert_array_max_ulp)


def assert_array_list_equal(
    xlist: Any, ylist: Any, err_msg: str = "", verbose: bool = True
) -> None:
    __tracebackhide__ = True
    if len(xlist) != len(ylist):
        raise AssertionError(f"List size is different: {len(xlist)} and {len(ylist)}")
    for x, y in zip(xlist, ylist, strict=True):
        assert_array_equal(x, y, err_msg, verbose)
