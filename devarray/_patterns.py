"""The bytes of poison and of guards, chosen for each dtype so that using them shows."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import numpy as np

from devarray._layout import words

GUARD = 256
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
_TURNS = len(_GUARD_BYTES) * 13
# Arrays of all dtypes take turns, because some dtypes have the same guards.
_turns = map(operator.mod, itertools.count(), itertools.repeat(_TURNS))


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


@functools.lru_cache(64)
def _guard_run(dtype: np.dtype) -> tuple[bytes, int, int]:
    """(run, period, step): bytes that repeat every `period`, from which all guards are cut.

    The elements of a period are distinct. Each array cuts `step`, two elements, further on than
    the last, so the elements next to one array match none next to its neighbours.
    """
    if dtype.kind in "SUV" and dtype.names is None and not is_float(dtype):
        return _guard_run(np.dtype(np.uint32))  # strings of every length share one run
    if not 0 < dtype.itemsize <= 1024:
        return _guard_run(np.dtype(np.float32))
    size, base = dtype.itemsize, len(_GUARD_BYTES)
    index = np.arange(_TURNS if size > 1 else base)[:, None]
    rows = _GUARD_BYTES[(index + np.arange(size) * (7 + index // base)) % base]
    _each_number(rows, dtype, _mark_guard)
    return rows.tobytes() * (3 + WIDEST_GUARD // rows.size), rows.size, 2 * size


def _cut_guards(dtype: np.dtype, front: int, back: int, turn: int) -> tuple[bytes, bytes]:
    run, period, step = _guard_run(dtype)
    cut = turn * step
    return tile(run, (cut - front) % period, front), tile(run, cut % period, back)


@functools.lru_cache(64)
def _usual_guards(dtype: np.dtype) -> list[tuple[bytes, bytes]]:
    return [_cut_guards(dtype, GUARD, GUARD, turn) for turn in range(_TURNS)]


def guards(dtype: np.dtype, front: int, back: int) -> Iterator[tuple[bytes, bytes]]:
    """Guards of these sizes, for one array after another."""
    if front == back == GUARD:  # wide ones would be too many to keep
        return map(_usual_guards(dtype).__getitem__, _turns)
    return map(functools.partial(_cut_guards, dtype, front, back), _turns)


def guard_cycle(dtype: np.dtype) -> bytes:
    """A pattern for the gaps of the next array."""
    return next(guards(dtype, 0, _guard_run(dtype)[1]))[1]
