"""Say how two arrays differ: how many elements, where they lie, and by how much."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from devarray._compare import (
    Differences,
    describe_guards,
    describe_poison,
    fields,
    first_few,
    position,
)
from devarray.testing._numbers import chunks, exact, is_finite, is_number, subtract


def describe(actual: np.ndarray, expected: np.ndarray, found: Differences) -> str:
    wrong = np.asarray(found.wrong)
    count = np.count_nonzero(wrong)
    lines = [f"{count} of {wrong.size} elements differ ({100 * count / wrong.size:.3g}%)"]
    lines += describe_poison(found) + describe_guards(actual, expected, found)
    if wrong.ndim:
        lines.append(f"all within [{', '.join(_ranges(wrong))}] of shape {wrong.shape}")
    written = np.asarray(wrong & ~found.unwritten & ~found.unwritten_reference)
    lines += _largest_errors(actual, expected, written)
    lines += [
        f"{position(index, wrong.shape)}: "
        f"{'poison' if found.unwritten.flat[index] else _show(actual, index)}, expected "
        f"{'poison' if found.unwritten_reference.flat[index] else _show(expected, index)}"
        for index in first_few(wrong)
    ]
    return "\n  ".join(lines)


def _ranges(wrong: np.ndarray) -> Iterator[str]:
    for axis in range(wrong.ndim):
        hits: Any = wrong.any(tuple(other for other in range(wrong.ndim) if other != axis))
        yield f"{hits.argmax()}:{hits.size - hits[::-1].argmax()}"


def _largest_errors(actual: np.ndarray, expected: np.ndarray, mask: np.ndarray) -> list[str]:
    """Among the masked elements. A NaN, or what is not a number, has no error to measure."""
    largest: dict[str, tuple[Any, str]] = {}
    for path, first, second in fields(actual, expected):
        if not all(is_number(side.dtype) or side.dtype == object for side in (first, second)):
            continue
        chosen = mask.reshape(mask.shape + (1,) * (first.ndim - mask.ndim))
        chosen = np.broadcast_to(chosen, first.shape).copy()
        for name, error, index in _peaks(first, second, chosen):
            if error > largest.get(name, (0,))[0]:
                where = path + position(index, first.shape)
                values = f"{_show(first, index)}, expected {_show(second, index)}"
                largest[name] = error, f"largest {name} error {error:.3g} at {where}: {values}"
    return [largest[name][1] for name in sorted(largest)]


def _peaks(
    actual: np.ndarray, expected: np.ndarray, mask: np.ndarray
) -> Iterator[tuple[str, Any, int]]:
    """The largest errors of each piece of the arrays, with their flat indices."""
    start = 0
    for first, second, chosen in chunks(actual, expected, mask, order="C"):
        if (indices := np.flatnonzero(chosen)).size:
            errors = _errors(first[indices], second[indices])
            for name, error in zip(("absolute", "relative"), errors, strict=True):
                peak = np.fmax(error, 0).argmax()
                yield name, error[peak], start + int(indices[peak])
        start += chosen.size


def _errors(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if object in (actual.dtype, expected.dtype):
        distance, relative = np.array(list(map(_errors_of_objects, actual, expected))).T
        return distance, relative
    _, reference, difference = subtract(actual, expected)
    distance = np.abs(difference)
    return distance, distance / np.abs(reference)


def _errors_of_objects(actual: Any, expected: Any) -> tuple[float, float]:
    first, second = exact(actual), exact(expected)
    if not (first and second and is_finite(first) and is_finite(second)):
        return math.nan, math.nan
    distance = _modulus(first[0] - second[0], first[1] - second[1])
    return float(distance), float(distance / _modulus(*second)) if any(second) else math.inf


def _modulus(real: Any, imaginary: Any) -> Decimal:
    """In decimal, because a Python integer may be too large for a float."""
    square = real**2 + imaginary**2
    return (Decimal(square.numerator) / square.denominator).sqrt()


def _show(array: np.ndarray, flat_index: int) -> str:
    try:
        return str(array.flat[flat_index])
    except (SystemError, ValueError):  # a string with an invalid code point
        return f"bytes {array.flat[flat_index : flat_index + 1].tobytes().hex()}"
