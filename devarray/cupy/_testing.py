"""CuPy's assertions: NumPy's lenient rules, except that poison passes for nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devarray import _extend
from devarray.cupy import _host
from devarray.cupy._ndarray import array, ndarray
from devarray.cupy._placement import on_device

__tracebackhide__ = True


def _lenient(assertion: Callable, tolerances: Callable | None = None) -> Callable:
    """`tolerances` gives, from the other arguments, an rtol and atol within which all passes."""

    @functools.wraps(assertion, ("__name__", "__qualname__", "__doc__"), ())
    def compare(*args: Any, strides_check: bool = False, **kwargs: Any) -> object:
        args += tuple(kwargs.pop(n) for n in ("actual", "desired", *"xyab") if n in kwargs)
        actual, desired, *rest = args
        (first, first_is_new), (second, second_is_new) = _fetch(actual), _fetch(desired)
        from_empty = first_is_new, second_is_new
        if tolerances and not (strides_check or kwargs.get("strict")):
            rtol, atol = tolerances(*rest, **kwargs)
            if _extend.plainly_equal(first, second, from_empty, rtol, atol):
                return None  # NumPy's assertions are slow
        try:
            result = assertion(first, second, *rest, **kwargs)
        except AssertionError as error:
            if _extend.made_on_hold(actual):
                error.args = (f"{error}\n{_extend.MADE_ON_HOLD}",)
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
    if (a := on_device(ndarray, value)) is None:
        return _host.download(value), False
    return a.get(order="K"), _extend.came_from_empty(a)


def _tolerances(rtol: Any = 1e-7, atol: Any = 0, *rest: Any, **others: Any) -> tuple[float, float]:
    """Those of assert_allclose, if they are plain numbers that a float32 holds."""
    plain = type(rtol) in (float, int) and type(atol) in (float, int)
    plain &= len(rest) <= 3 and others.keys() <= {"equal_nan", "err_msg", "verbose"}
    return (rtol, atol) if plain and 0 <= rtol < 1e38 and 0 <= atol < 1e38 else (0, 0)


assert_allclose = _lenient(np.testing.assert_allclose, _tolerances)
assert_array_almost_equal = _lenient(np.testing.assert_array_almost_equal)
assert_array_almost_equal_nulp = _lenient(np.testing.assert_array_almost_equal_nulp)
assert_array_equal = _lenient(np.testing.assert_array_equal, lambda *_, **__: (0, 0))
assert_array_less = _lenient(np.testing.assert_array_less)
assert_array_max_ulp = _lenient(np.testing.assert_array_max_ulp)


def assert_array_list_equal(
    xlist: Sequence[object], ylist: Sequence[object], err_msg: str = "", verbose: bool = True
) -> None:
    """`assert_array_equal` for each pair of arrays."""
    if len(xlist) != len(ylist):
        raise AssertionError(f"List size is different: {len(xlist)} and {len(ylist)}")
    for x, y in zip(xlist, ylist, strict=True):
        assert_array_equal(x, y, err_msg, verbose)


def shaped_arange(shape: Any, xp: Any = None, dtype: Any = np.float32, order: str = "C") -> Any:
    """1, 2, 3 and so on. Bools are true where that is even; imaginary parts equal the real ones."""
    return _shaped(np.arange(1, math.prod(shape) + 1).reshape(shape), xp, dtype, order)


def shaped_reverse_arange(shape: Any, xp: Any = None, dtype: Any = np.float32) -> Any:
    """`shaped_arange`, counting down."""
    return _shaped(np.arange(math.prod(shape), 0, -1).reshape(shape), xp, dtype, "C")


def _shaped(counts: np.ndarray, xp: Any, dtype: Any, order: str) -> Any:
    kind = np.dtype(dtype).kind
    values = counts % 2 == 0 if kind == "b" else counts * (1 + 1j) if kind == "c" else counts
    return (xp.array if xp else array)(values, dtype, order=order)


def shaped_random(
    shape: Any,
    xp: Any = None,
    dtype: Any = np.float32,
    scale: float = 10,
    seed: int = 0,
    order: str = "C",
) -> Any:
    """Values from 0 up to `scale`. NumPy draws them in CuPy too, so they are the same there."""
    state, kind = np.random.RandomState(seed), np.dtype(dtype).kind
    values = state.randint(2, size=shape) if kind == "b" else state.rand(*shape) * scale
    if kind == "c":
        values = values + 1j * scale * state.rand(*shape)
    return (xp.array if xp else array)(values, dtype, order=order)
