"""Decide |actual - expected| <= atol + rtol * |expected| as exact arithmetic would.

Floats settle every element that is not within rounding of the bound, and fractions settle the rest.
"""

import functools
import math
import sys
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from devarray.testing._numbers import CHUNK, chunks, exact, is_finite, is_nan, is_number, subtract

# More than the error of a distance or a bound: in proportion, and where floats underflow.
_MARGIN, _TINY = 2.0**-48, sys.float_info.min
# (rtol, atol), as in torch.testing.assert_close. It has no bcomplex32 and no long double.
_DEFAULTS = {
    **dict.fromkeys(["float16", "complex32"], (1e-3, 1e-5)),
    **dict.fromkeys(["bfloat16", "bcomplex32"], (1.6e-2, 1e-5)),
    **dict.fromkeys(["float32", "complex64"], (1.3e-6, 1e-5)),
    **dict.fromkeys(["float64", "complex128", "longdouble", "clongdouble"], (1e-7, 1e-7)),
}


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    equal_nan: bool

    def match(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """The mask of agreement. Bools, and whatever is not a number, must be equal."""
        if actual.dtype.kind == "b" and (self.rtol or self.atol):
            return EQUAL.match(actual, expected)
        if object in (actual.dtype, expected.dtype):
            return self._match_each(actual, expected)
        if not (is_number(actual.dtype) and is_number(expected.dtype)):
            return _equal(actual, expected, True)
        if not (self.rtol or self.atol) and actual.dtype == expected.dtype:
            return _equal(actual, expected, self.equal_nan)
        if actual.ndim and actual.size <= CHUNK:
            return self._match_numbers(actual, expected)
        result = np.empty_like(actual, bool)
        for first, second, matches in chunks(actual, expected, result, order="K"):
            matches[...] = self._match_numbers(first, second)
        return result

    def _match_numbers(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Each step settles more elements than the last, and costs more."""
        first, second, difference = subtract(actual, expected)
        distance, size = np.abs(difference), np.abs(second)
        # The modulus of a finite complex number can overflow.
        least = np.minimum(size, sys.float_info.max) if second.dtype.kind == "c" else size
        matches = distance < self._bound(least, -1)
        if _all(matches):
            return matches
        matches |= distance == 0
        if self.equal_nan and _all(matches := matches | ((first != first) & (second != second))):
            return matches
        # Whole arrays are often off by exactly atol, which would be slow in fractions.
        if self.atol and float(self.atol) <= self.atol:
            known = _is_exact(actual.dtype.kind + expected.dtype.kind, first, second, difference)
            if _all(matches := matches | (known & (distance <= self.atol))):
                return matches
        finite = np.isfinite(first) & np.isfinite(second)
        matches |= ~finite & (first == second)
        beyond = (distance > self._bound(size, 1)) & (distance < math.inf)
        undecided = finite & ~(matches | beyond)
        matches[undecided] = self._match_each(actual[undecided], expected[undecided])
        return matches

    def _bound(self, size: np.ndarray, side: int) -> np.ndarray:
        """Just below the true bound if `side` is -1, and just above it if it is 1."""
        scale = 1 + side * _MARGIN
        bound = size * (self.rtol * scale)
        bound += self.atol * scale + side * _TINY
        return bound

    def _match_each(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        matches = map(self._match_one, actual.flat, expected.flat)
        return np.fromiter(matches, bool, actual.size).reshape(actual.shape)

    def _match_one(self, actual: Any, expected: Any) -> bool:
        first, second = exact(actual), exact(expected)
        if first is None or second is None:
            return first is second and bool(np.all(_equal(actual, expected, True)))
        if is_nan(first) or is_nan(second):
            return self.equal_nan and is_nan(first) and is_nan(second)
        if first == second or not (is_finite(first) and is_finite(second)):
            return first == second
        if self.atol == math.inf or (self.rtol == math.inf and any(second)):
            return True
        # The float 0.3 is less than 3/10, yet whoever wrote rtol=0.3 takes 130 for 100.
        rtol = max(Fraction(self.rtol), Fraction(repr(self.rtol))) if any(second) else 0
        # Squared, and squared again, because a modulus is a square root.
        absolute = Fraction(self.atol) ** 2
        relative = rtol**2 * sum(part**2 for part in second)
        excess = sum((a - b) ** 2 for a, b in zip(first, second, strict=True)) - absolute - relative
        return excess <= 0 or excess**2 <= 4 * absolute * relative


EQUAL = Tolerance(0, 0, True)


def given_tolerance(rtol: Any, atol: Any, equal_nan: bool) -> Tolerance:
    make = _remembered if type(rtol) in _PLAIN and type(atol) in _PLAIN else _checked
    return make(rtol, atol, bool(equal_nan))


def _checked(rtol: Any, atol: Any, equal_nan: bool) -> Tolerance:
    return Tolerance(_amount("rtol", rtol), _amount("atol", atol), equal_nan)


_PLAIN = float, int
_remembered = functools.lru_cache(256, typed=True)(_checked)


def default_tolerance(actual: np.dtype, expected: np.dtype, equal_nan: bool) -> Tolerance:
    name = actual.type.__name__
    if name.startswith("float") and actual.itemsize == 1 and expected.itemsize > 1:
        # torch asks for equality, which an unrounded reference cannot give.
        return Tolerance(*_one_step(actual), equal_nan)
    return Tolerance(*_DEFAULTS.get(name, (0.0, 0.0)), equal_nan)


@functools.cache
@np.errstate(all="ignore")
def _one_step(float8: np.dtype) -> tuple[float, float]:
    """The rtol and atol that allow a neighbouring value."""
    values = np.arange(256, dtype=np.uint8).view(float8).astype(float)
    return float(values[values > 1].min() - 1), float(values[values > 0].min())


def _amount(name: str, value: Any) -> float:
    try:
        if value >= 0 and (amount := float(value)) >= 0:
            return int(value) if isinstance(value, int | np.integer) else amount
    except (OverflowError, TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {value!r}; pass one number that is 0 or more")


def _equal(actual: Any, expected: Any, equal_nan: bool) -> np.ndarray:
    same = actual == expected
    if equal_nan and not _all(same):
        return same | ((actual != actual) & (expected != expected))
    return same


def _all(mask: np.ndarray) -> bool:
    return np.count_nonzero(mask) == np.size(mask)  # 1 µs quicker than all()


def _is_exact(kinds: str, first: np.ndarray, second: np.ndarray, difference: np.ndarray) -> Any:
    """Where the modulus of `difference` is known to have no rounding error."""
    integers = kinds.count("i") + kinds.count("u")
    if integers == 2:
        return np.abs(difference) < 2**53
    known = (first - difference == second) & (second + difference == first)
    if integers:
        known &= np.maximum(np.abs(first), np.abs(second)) < 2**53
    return known & (difference.imag == 0) if difference.dtype.kind == "c" else known
