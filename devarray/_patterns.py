"""The bytes of poison and of guards, chosen for each dtype so that using them shows."""

import functools
from collections.abc import Callable

import numpy as np

from devarray._layout import opaque, words

WIDEST_GUARD = 64 << 10

# 0x7FFA is a quiet NaN as float16 and bfloat16 and, repeated, as float32 and float64. It is not a
# NaN that hardware or NumPy produces, and it survives a view as another dtype.
UNTYPED_POISON = b"\xfa\x7f"
_INT8_POISON = 0x9B
# Large as any type, and without the bytes that programs like to write. 47 of them: a prime.
_GUARD_BYTES = np.array(
    [b for b in range(0xC1, 0xFE) if b not in bytes.fromhex("c3cccdd5dadddee4e5eaebeeeffa")],
    np.uint8,
)
_GUARD_ELEMENTS = len(_GUARD_BYTES) * 13


def is_float(dtype: np.dtype) -> bool:
    """Real or complex, including ml_dtypes' types that have a NaN."""
    return dtype.kind in "fc" or (dtype.isbuiltin == 2 and _has_nan(dtype))


@functools.cache
def _has_nan(dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return "float" in dtype.name and bool(np.isnan(np.array(np.nan).astype(dtype)))


def _bits(value: float, dtype: np.dtype) -> np.ndarray:
    array = np.zeros(1, dtype)
    array[0] = value
    return array.view(np.uint8)


def _each_number(
    rows: np.ndarray, dtype: np.dtype, mark: Callable[[np.ndarray, np.dtype], None]
) -> None:
    """Call `mark` on the bytes of each number within `rows`, whose last axis is one element."""
    if dtype.kind == "c" and dtype.isbuiltin != 2:  # ml_dtypes' do not say what their parts are
        dtype = np.dtype((np.zeros((), dtype).real.dtype, 2))
    if dtype.itemsize == 0:
        return
    if dtype.subdtype:
        _each_number(rows.reshape(*rows.shape[:-1], -1, dtype.base.itemsize), dtype.base, mark)
    elif dtype.fields:
        for field, offset, *_ in dtype.fields.values():
            _each_number(rows[..., offset : offset + field.itemsize], field, mark)
    else:
        mark(rows, dtype)


def _mark_poison(rows: np.ndarray, dtype: np.dtype) -> None:
    rows[...] = np.resize(np.frombuffer(UNTYPED_POISON, np.uint8), dtype.itemsize)
    if dtype.kind == "U":  # NumPy cannot print an invalid code point
        rows[...] = np.array(["\ufffd" * (dtype.itemsize // 4)], dtype).view(np.uint8)
    elif dtype == np.int8:
        rows[...] = _INT8_POISON
    elif is_float(dtype) and dtype.kind != "c":
        nan = _bits(np.nan, dtype)
        rows |= nan
        if not np.isnan(rows.copy().view(dtype)).all():  # some float8 types have only one NaN
            rows[...] = nan


def _mark_guard(rows: np.ndarray, dtype: np.dtype) -> None:
    if is_float(dtype) and dtype.itemsize > 1 and dtype.kind != "c":
        # A signalling NaN, because arithmetic gives a quiet one back with the same bits.
        infinity = _bits(np.inf, dtype)
        rows &= ~(_bits(-0.0, dtype) | _bits(np.nan, dtype))
        rows |= infinity
    elif is_float(dtype) or dtype.kind in "imM":
        rows[..., 0 if dtype.byteorder == ">" else -1] &= 0x7F


@functools.lru_cache(256)
def poison(dtype: np.dtype) -> bytes:
    """One element of unwritten memory."""
    element = np.resize(np.frombuffer(UNTYPED_POISON, np.uint8), (1, dtype.itemsize))
    _each_number(element, dtype, _mark_poison)
    return element.tobytes()


def is_poison(array: np.ndarray) -> np.ndarray:
    return (words(array) == words(np.frombuffer(poison(array.dtype), array.dtype))[0]).all(-1)


def tile(pattern: bytes, phase: int, size: int) -> bytes:
    """`size` bytes of the endless repetition of `pattern`, from byte `phase` on."""
    phase %= len(pattern)
    if phase + size <= len(pattern):
        return pattern[phase : phase + size]
    return (pattern * -(-(phase + size) // len(pattern)))[phase : phase + size]


@functools.lru_cache(32)
def guard_pattern(dtype: np.dtype) -> tuple[bytes, range]:
    """The bytes from which all guards are cut, and the offsets of one period of distinct elements.

    There is room for the widest guard on either side of those.
    """
    if dtype.kind in "SUV" and dtype.names is None and not is_float(dtype):
        return guard_pattern(np.dtype(np.uint32))  # strings of every length share one
    if not 0 < dtype.itemsize <= 1024:
        return guard_pattern(np.dtype(np.float32))
    size, base = dtype.itemsize, len(_GUARD_BYTES)
    index = np.arange(_GUARD_ELEMENTS if size > 1 else base)[:, None]
    rows = _GUARD_BYTES[(index + np.arange(size) * (7 + index // base)) % base]
    _each_number(rows, dtype, _mark_guard)
    room = WIDEST_GUARD + 1024  # with some for alignment
    return tile(rows.tobytes(), -room, rows.size + 2 * room), range(room, room + rows.size, size)


def is_guard(element: np.ndarray) -> bool:
    """Whether an array of one element holds a guard's value, or the quiet NaN that it gives."""
    dtype = element.dtype
    if dtype.hasobject or dtype.kind in "bT" or not dtype.itemsize:
        return False
    pattern, cuts = guard_pattern(dtype)
    if cuts.step != dtype.itemsize:  # strings are cut from other elements
        return dtype.itemsize > 1 and element.tobytes() in pattern
    guards = np.frombuffer(pattern[cuts.start : cuts.stop], np.uint8).reshape(-1, dtype.itemsize)
    quiet = guards.copy()
    _each_number(quiet, dtype, _mark_quiet)
    value = np.frombuffer(opaque(element).tobytes(), np.uint8)
    return bool((np.concatenate([guards, quiet]) == value).all(1).any())


def _mark_quiet(rows: np.ndarray, dtype: np.dtype) -> None:
    if is_float(dtype) and dtype.itemsize > 1 and dtype.kind != "c":
        rows |= _bits(np.nan, dtype)
