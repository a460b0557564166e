"""Find the elements in which two host arrays differ, telling poison from real values.

As a float or a bool, poison is no value, and fails on either side. As anything else it may be the
right answer, so it fails only where it differs, or if neither array was ever written.
"""

import contextvars
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from devarray._patterns import is_float, is_guard, is_poison, poison

Match = Callable[[np.ndarray, np.ndarray], np.ndarray]
# For each of the two arrays, whether its memory came from `empty`.
FromEmpty = tuple[bool, bool]
SHOWN = 5
MADE_ON_HOLD = "the array was made on a held stream, so the work may have run on another stream"
_PIECE = 1 << 17  # bytes: the temporaries of the quick test then stay in the processor's cache
_NATIVE_FLOATS = frozenset(map(np.dtype, "fd"))
# NumPy keeps its error state in a context variable. A copy of this costs 0.6 µs less than errstate.
_NO_WARNINGS = contextvars.Context()
_NO_WARNINGS.run(np.seterr, all="ignore")


class Differences(NamedTuple):
    """Masks of the elements that fail, and of those among them where each side holds poison."""

    wrong: np.ndarray
    unwritten: np.ndarray
    unwritten_reference: np.ndarray


def plainly_equal(
    actual: Any, expected: Any, from_empty: FromEmpty, rtol: float = 0, atol: float = 0
) -> bool:
    """A quick test for the usual cases: equal numbers, or floats well within the tolerances.

    Both exact arithmetic and NumPy's assertions pass what it passes. False only means that a closer
    look is needed.
    """
    if not (type(actual) is type(expected) is np.ndarray and actual.shape == expected.shape):
        return False
    dtype, reference = actual.dtype, expected.dtype
    if (kind := dtype.kind) != reference.kind or kind not in "iufc":
        return False
    if kind in "iu" and all(from_empty) and actual.flat[:1].tobytes() == poison(dtype):
        return False
    quietly = _NO_WARNINGS.copy().run
    if not np.count_nonzero(quietly(operator.ne, actual, expected)):
        return True  # the poison of a float is NaN, so none hides in a match
    if not (rtol or atol) or reference not in _NATIVE_FLOATS or dtype.itemsize > reference.itemsize:
        return False
    if expected.ndim and expected.nbytes <= _PIECE:
        return quietly(_well_within, actual, expected, rtol, atol)
    length = _PIECE // reference.itemsize
    pieces = np.nditer((actual, expected), ["external_loop", "buffered"], buffersize=length)
    return all(quietly(_well_within, first, second, rtol, atol) for first, second in pieces)


def _well_within(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> bool:
    """Whether |actual - expected| / rtol - |expected| <= atol / rtol, with room for rounding."""
    scale, limit = _scale_and_limit(expected.dtype, rtol, atol)
    excess = actual - expected
    np.abs(excess, excess)
    excess *= scale
    if rtol:
        excess -= np.abs(expected)
    return excess.item(excess.argmax()) <= limit  # as max(), NaN included, but 0.6 µs quicker


@functools.lru_cache(256)
def _scale_and_limit(dtype: np.dtype, rtol: float, atol: float) -> tuple[np.ndarray, float]:
    """The scale errs high: in proportion for rounding, and by 2 for subnormal products.

    The limit is finite, so that no infinity and no overflow passes.
    """
    scale = 1 + 32 * float(np.finfo(dtype).eps)
    if rtol:
        scale, atol = scale / rtol + 2, atol / rtol
    return np.array(scale, dtype), min(atol, sys.float_info.max)


def differences(
    actual: np.ndarray, expected: np.ndarray, match: Match, from_empty: FromEmpty = (False, False)
) -> Differences:
    """Compare arrays of one shape. `match` gives a new mask of where two fields agree."""
    if all(from_empty) and all(
        holds_poison(first).all() and holds_poison(second).all()
        for _, first, second in fields(actual, expected)
    ):
        everything = np.full(actual.shape, actual.itemsize > 0)
        return Differences(everything, everything, everything)
    if actual.dtype.names is None:
        return _field_differences(actual, expected, match, from_empty[0])
    masks = np.zeros((3, *actual.shape), bool)
    for _, first, second in fields(actual, expected):
        found = np.array(_field_differences(first, second, match, from_empty[0]))
        masks |= found.any(tuple(range(masks.ndim, found.ndim)))
    return Differences(*masks)


def poison_report(
    actual: Any, expected: Any, from_empty: FromEmpty = (False, False), *, failed: bool = False
) -> str:
    """What was never written, or "", for host values that someone else's assertion has judged.

    If that assertion passed, a report means that it must fail after all.
    """
    match: Match = np.equal if failed else lambda first, _: np.ones(first.shape, bool)
    with np.errstate(all="ignore"):
        try:
            first, second = np.broadcast_arrays(actual, expected)
            found = differences(first, second, match, from_empty)
        except (IndexError, TypeError, ValueError):  # they do not compare element by element
            return ""
    return "\n".join(describe_poison(found) + describe_guards(first, second, found))


def fields(
    actual: np.ndarray, expected: np.ndarray, path: str = ""
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The innermost fields of two arrays, with their paths. A plain array is its only field."""
    if actual.dtype.names is None:
        yield path, actual, expected
    for name in actual.dtype.names or ():
        yield from fields(actual[name], expected[name], f"{path}[{name!r}]")


def _field_differences(
    actual: np.ndarray, expected: np.ndarray, match: Match, from_empty: bool
) -> Differences:
    wrong = np.asarray(match(actual, expected))
    np.logical_not(wrong, out=wrong)
    # Poison passes only for NaN or True, and a NaN that matched is in both arrays.
    if not (
        np.count_nonzero(wrong) or _has_nan(actual) or _odd_bool(actual) or _odd_bool(expected)
    ):
        return Differences(wrong, wrong, wrong)
    ours, theirs = holds_poison(actual), holds_poison(expected)
    if not (np.count_nonzero(ours) or np.count_nonzero(theirs)):
        return Differences(wrong, ours, theirs)
    for array, poisoned in ((actual, ours), (expected, theirs)):
        if array.dtype.kind == "b" or (is_float(array.dtype) and array.itemsize > 1):
            wrong = wrong | poisoned
    if is_float(actual.dtype) and actual.itemsize == 1 and ours.any():
        # A float8 has no NaN to spare, so its poison passes where the reference has that very NaN.
        excused = is_poison(expected.astype(actual.dtype)) & (not (from_empty and ours.all()))
        wrong = wrong | (ours & ~excused)
    return Differences(wrong, wrong & ours, wrong & theirs)


def _has_nan(array: np.ndarray) -> bool:
    return is_float(array.dtype) and bool(np.count_nonzero(array != array))


def _odd_bool(array: np.ndarray) -> bool:
    return array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1


def holds_poison(array: np.ndarray) -> np.ndarray:
    if issubclass(array.dtype.type, np.complexfloating):
        return is_poison(array.real) | is_poison(array.imag)
    if array.dtype.hasobject or array.dtype.kind == "T" or not array.itemsize:
        return np.zeros(array.shape, bool)
    return is_poison(array)


def describe_poison(found: Differences) -> list[str]:
    sides = ("", found.unwritten), ("in the reference, ", found.unwritten_reference)
    return [side + describe_unwritten(mask) for side, mask in sides if mask.any()]


def describe_guards(actual: np.ndarray, expected: np.ndarray, found: Differences) -> list[str]:
    """Which of the first wrong values came from outside an array, if that shows."""
    wrong = first_few(np.asarray(found.wrong & ~found.unwritten))
    if guards := [index for index in wrong if is_guard(actual.flat[index : index + 1])]:
        where = ", ".join(position(index, actual.shape) for index in guards)
        verb = "was" if actual.itemsize > 1 else "may have been"  # a byte could be chance
        return [f"{where}: a guard's value, so it {verb} read from outside an array"]
    # A GPU's arithmetic gives the same NaN for every NaN that goes in.
    if any(
        _has_nan(actual.flat[i : i + 1]) and not _has_nan(expected.flat[i : i + 1]) for i in wrong
    ):
        return ["a NaN may come from a read outside an array, or of memory that nothing wrote"]
    return []


def describe_unwritten(unwritten: np.ndarray) -> str:
    count, shape = np.count_nonzero(unwritten), unwritten.shape
    shown = first_few(unwritten)
    last = unwritten.size - 1 - int(unwritten.ravel()[::-1].argmax())
    if count > 2 and last - shown[0] + 1 == count:
        where = f"{position(shown[0], shape)} to {position(last, shape)}"
    else:
        where = ", ".join(position(index, shape) for index in shown)
        where += f", ..., {position(last, shape)}" if count > SHOWN else ""
    verb = "was" if count == 1 else "were"
    return f"{count} of {unwritten.size} elements {verb} never written: {where}"


def first_few(mask: np.ndarray) -> list[int]:
    """The flat indices of the first true elements, without listing them all."""
    flat, found = mask.ravel(), [-1]
    for _ in range(min(SHOWN, int(np.count_nonzero(flat)))):
        start = found[-1] + 1
        found.append(start + int(flat[start:].argmax()))
    return found[1:]


def position(flat_index: int, shape: tuple[int, ...]) -> str:
    return str([int(index) for index in np.unravel_index(flat_index, shape)])
