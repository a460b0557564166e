"""Compare host arrays, telling poison from real values, and say where they differ."""

from collections.abc import Callable
from typing import Any

import numpy as np

from devarray._layout import words
from devarray._patterns import is_float, is_poison

Match = Callable[[np.ndarray, np.ndarray], np.ndarray]
_SHOWN = 5


def plainly_equal(first: Any, second: Any) -> bool:
    """A quick test for the usual case. Poison is NaN as a float, so none hides in a match."""
    numeric = all(type(x) is np.ndarray and x.dtype.kind in "iufc" for x in (first, second))
    with np.errstate(all="ignore"):
        return numeric and first.shape == second.shape and not np.count_nonzero(first != second)


def differences(
    actual: np.ndarray, expected: np.ndarray, match: Match
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the elements that differ, and of those among them that hold poison."""
    if actual.dtype.names is not None:
        wrong, unwritten = np.zeros((2, *actual.shape), bool)
        for name in actual.dtype.names:
            subarray_axes = tuple(range(actual.ndim, actual[name].ndim))
            masks = differences(actual[name], expected[name], match)
            wrong = wrong | masks[0].any(subarray_axes)
            unwritten = unwritten | masks[1].any(subarray_axes)
        return wrong, unwritten
    disguised = disguised_poison(actual, expected) | disguised_poison(expected, actual)
    wrong = ~np.asarray(match(actual, expected)) | disguised
    return wrong, disguised | (wrong & holds_poison(actual))


def holds_poison(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return is_poison(array.real) | is_poison(array.imag)
    if array.dtype.hasobject or not array.itemsize:
        return np.zeros(array.shape, bool)
    return is_poison(array)


def disguised_poison(array: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Poison that would pass for NaN or True, although `other` has different bits."""
    if array.dtype.kind != "b" and not is_float(array.dtype):
        return np.zeros(array.shape, bool)
    poisoned = holds_poison(array)
    if poisoned.any() and np.can_cast(other.dtype, array.dtype, "equiv"):
        return poisoned & (words(array) != words(other.astype(array.dtype))).any(-1)
    return poisoned


def describe_unwritten(unwritten: np.ndarray) -> str:
    count = np.count_nonzero(unwritten)
    flat = unwritten.ravel()
    first, last = int(flat.argmax()), flat.size - 1 - int(flat[::-1].argmax())
    if count > 2 and last - first + 1 == count:
        where = f"{_position(first, unwritten)} to {_position(last, unwritten)}"
    else:
        where = ", ".join(_position(i, unwritten) for i in np.flatnonzero(flat)[:_SHOWN])
        where += f", ..., {_position(last, unwritten)}" if count > _SHOWN else ""
    return (
        f"{count} of {flat.size} elements {'was' if count == 1 else 'were'} never written: {where}"
    )


def describe(
    actual: np.ndarray, expected: np.ndarray, wrong: np.ndarray, unwritten: np.ndarray
) -> str:
    count = np.count_nonzero(wrong)
    lines = [f"{count} of {wrong.size} elements differ ({100 * count / wrong.size:.3g}%)"]
    if unwritten.any():
        lines.append(describe_unwritten(unwritten))
    lines += [
        f"{_position(i, wrong)}: "
        f"{'poison' if unwritten.flat[i] else _show(actual, i)}, expected {_show(expected, i)}"
        for i in np.flatnonzero(wrong)[:_SHOWN]
    ]
    return "\n  ".join(lines)


def _position(flat_index: int | np.integer, array: np.ndarray) -> str:
    return str([int(i) for i in np.unravel_index(flat_index, array.shape)])


def _show(array: np.ndarray, flat_index: np.integer) -> str:
    try:
        return str(array.flat[flat_index])
    except (SystemError, ValueError):  # a string with an invalid code point
        return f"bytes {array.flat[flat_index : flat_index + 1].tobytes().hex()}"
