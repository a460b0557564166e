"""Numbers of any type, without loss: one at a time as fractions, or in bulk as wide floats."""

import functools
import numbers
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

import numpy as np

# A real and an imaginary part. A part is a float only if it is infinite or NaN.
Exact = tuple[Fraction | float, Fraction | float]
LONG_DOUBLES = (np.longdouble, np.clongdouble)
_NOTHING = np.zeros(())
CHUNK = 1 << 14  # elements: the temporaries then stay in the processor's cache


def is_number(dtype: np.dtype) -> bool:
    """Including bool, and the types of ml_dtypes."""
    return dtype.kind in "biufc" or (dtype.isbuiltin == 2 and np.can_cast(dtype, np.complex128))


def exact(value: Any) -> Exact | None:
    """None if `value` is not a number."""
    if isinstance(value, np.generic | np.ndarray):
        if value.ndim or not is_number(value.dtype):
            return None
        value = value.item()
    if not isinstance(value, numbers.Complex | Decimal):
        return None
    return _exact_part(value.real), _exact_part(value.imag)


def _exact_part(part: Any) -> Fraction | float:
    try:
        return Fraction(*part.as_integer_ratio())
    except (OverflowError, ValueError):
        return float(part)


def is_finite(value: Exact) -> bool:
    return not any(isinstance(part, float) for part in value)


def is_nan(value: Exact) -> bool:
    return any(part != part for part in value)


def chunks(*arrays: np.ndarray, order: Literal["C", "K"]) -> Iterator[tuple[np.ndarray, ...]]:
    """Matching 1-d pieces of arrays of one shape. The last array may be written to."""
    access: Any = [["readonly"]] * (len(arrays) - 1) + [["readwrite"]]
    flags: Any = ["external_loop", "buffered", "refs_ok", "zerosize_ok"]
    with np.nditer(arrays, flags, access, order=order, buffersize=CHUNK) as pieces:
        yield from pieces


@functools.cache
def _wide_type(dtype: np.dtype) -> np.dtype:
    if dtype.type in LONG_DOUBLES:
        return np.dtype(dtype.type)
    return np.dtype(np.float64 if np.can_cast(dtype, np.float64) else np.complex128)


def _widen(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest floats of at least 64 bits, and what rounding took off them."""
    wide = array.astype(_wide_type(array.dtype), copy=False)
    if array.dtype.kind not in "iu" or array.itemsize < 8 or np.abs(wide).max(initial=0) < 2**53:
        return wide, _NOTHING
    low = array & 0xFFFFFFFF
    return wide, ((array - low).astype(np.float64) - wide) + low


def subtract(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, ...]:
    """`actual`, `expected` and their difference, each within a few roundings of its own value."""
    (first, first_rest), (second, second_rest) = _widen(actual), _widen(expected)
    difference = first - second
    if first_rest is not _NOTHING or second_rest is not _NOTHING:
        difference += first_rest - second_rest
    return first, second, difference
