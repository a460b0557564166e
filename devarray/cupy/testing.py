"""CuPy's assertions: NumPy's lenient rules, except that poison passes for nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy import _host


def _lenient(assertion: Callable, passes_if_equal: bool = False) -> Callable:
    @functools.wraps(assertion, ("__name__", "__qualname__", "__doc__"), ())
    def compare(*args: Any, strides_check: bool = False, **kwargs: Any) -> object:
        __tracebackhide__ = True
        names = [name for name in ("actual", "desired", "x", "y", "a", "b") if name in kwargs]
        actual, desired, *rest = *args, *map(kwargs.pop, names)
        (first, first_is_new), (second, second_is_new) = _fetch(actual), _fetch(desired)
        from_empty = first_is_new, second_is_new
        only_values = passes_if_equal and not (strides_check or kwargs.get("strict"))
        if only_values and _extend.plainly_equal(first, second, from_empty):
            return None  # NumPy's assertions are slow
        try:
            result = assertion(first, second, *rest, **kwargs)
        except AssertionError as error:
            if report := _extend.poison_report(first, second, from_empty, failed=True):
                raise AssertionError(f"{report}{error}") from None
            raise
        if report := _extend.poison_report(first, second, from_empty):
            raise AssertionError(report)
        if strides_check and actual.strides != desired.strides:
            raise AssertionError(f"Strides are not equal: {actual.strides} and {desired.strides}")
        return result

    return compare


def _fetch(value: object) -> tuple[object, bool]:
    """`value` on the host, and whether its memory came from `empty`."""
    __tracebackhide__ = True
    if isinstance(value, DeviceArray):
        return value.to_numpy(), _extend.came_from_empty(value)
    return _host.download(value), False


assert_allclose = _lenient(np.testing.assert_allclose, passes_if_equal=True)
assert_array_almost_equal = _lenient(np.testing.assert_array_almost_equal)
assert_array_almost_equal_nulp = _lenient(np.testing.assert_array_almost_equal_nulp)
assert_array_equal = _lenient(np.testing.assert_array_equal, passes_if_equal=True)
assert_array_less = _lenient(np.testing.assert_array_less)
assert_array_max_ulp = _lenient(np.testing.assert_array_max_ulp)


def assert_array_list_equal(
    xlist: Sequence[object], ylist: Sequence[object], err_msg: str = "", verbose: bool = True
) -> None:
    """`assert_array_equal` for each pair of arrays."""
    __tracebackhide__ = True
    if len(xlist) != len(ylist):
        raise AssertionError(f"List size is different: {len(xlist)} and {len(ylist)}")
    for x, y in zip(xlist, ylist, strict=True):
        assert_array_equal(x, y, err_msg, verbose)
