"""Where an array's guards and gaps lie, and what they hold. It knows no addresses."""

import enum
import functools
import itertools
import struct
from typing import NamedTuple

import numpy as np

from devarray import _settings
from devarray._layout import Integers, Layout, dense, opaque
from devarray._patterns import WIDEST_GUARD, guard_pattern, poison
from devarray._settings import OFF, ON, STRICT, STRICT_START

GUARD = 256
ALIGNMENT = 512  # as cuMemAlloc gives, and textures need
LARGEST_SLOT = 128 << 10
_ONE_COPY = 128 << 10  # up to this size, a new array is uploaded together with its guards
_STRICT_ALIGNMENT = 16

# What a span is, in the words of a report.
BEFORE = "before the start of {}"
AFTER = "past the end of {}"
BETWEEN = "between the elements of {}"
WRAPPED = "far from the elements of {}, as by an offset that wrapped at 32 bits"
READ_ONLY = "to read-only {}"
CLOSED = "to {} after close()"

# Each array cuts its guards two elements further on in the pattern than the last array did, so
# that copying one element too many between neighbours changes a guard.
_turns = itertools.count(0, 2)


class Span(NamedTuple):
    """Bytes that must not change: `rows` runs of `size`, `pitch` apart, that repeat `pattern`.

    `offset` counts from the array's first element.
    """

    role: str
    pattern: bytes
    offset: int
    size: int
    rows: int = 1
    pitch: int = 0


class Alignment(enum.IntEnum):
    USUAL = 0  # 512 bytes, or 16 where that brings the end closer to unmapped memory
    FULL = 1  # always 512
    ELEMENT = 2  # no more than the element needs
    FAR_APART = 3  # each row in pages of its own


class Plan:
    """How much memory a layout needs at a check level: a front guard, elements, a back guard."""

    def __init__(self, layout: Layout, checks: str, alignment: Alignment = Alignment.USUAL) -> None:
        self.layout, self.checks, self.alignment = layout, checks, alignment
        extent = layout.high - layout.low
        guard = 0 if checks == OFF or not extent else self._guard_size()
        skew = layout.dtype.itemsize % ALIGNMENT if alignment is Alignment.ELEMENT else 0
        self.front, self.back = guard + skew, guard
        if checks == STRICT_START:
            self.front = skew
        elif checks == STRICT:
            unit = max(_STRICT_ALIGNMENT, 2 * (skew & -skew))
            self.front = guard
            self.back = -(extent + skew) % (ALIGNMENT if alignment is Alignment.FULL else unit)
        self.lead = -(self.front - skew) % ALIGNMENT  # from an aligned address to the front guard
        self.first = self.front - layout.low  # from the start to the first element
        self.size = self.front + extent + self.back
        self.has_guards = bool(guard)
        # Reads both guards out of a host copy of the block.
        self.guards_in = struct.Struct(f"{self.front}s{extent}x{self.back}s").unpack_from
        self.poison = poison(layout.dtype) if guard else b""
        self.is_one_copy = self.has_guards and layout.contiguous and self.size <= _ONE_COPY
        self.slot = 0  # its size class, at most a quarter larger, if it goes in a slab
        if checks == ON and extent and (size := self.lead + self.size) <= LARGEST_SLOT:
            self.slot = round_up(size, max(ALIGNMENT, 1 << size.bit_length() - 3))

    def _guard_size(self) -> int:
        """A whole step along the outermost axis, so that a store to row -1 lands in the guard."""
        if self.layout.low:  # code that ignores negative strides runs a whole array too far
            return round_up(min(self.layout.nbytes, WIDEST_GUARD), GUARD)
        if len(self.layout.shape) < 2 or self.alignment is Alignment.FAR_APART:
            return GUARD
        return round_up(min(max(map(abs, self.layout.strides)), WIDEST_GUARD), GUARD)

    def cut_guards(self) -> tuple[bytes, bytes]:
        """The bytes before and after the elements of one more array."""
        if not self.has_guards:
            return b"", b""
        pattern, cuts = guard_pattern(self.layout.dtype)
        cut = cuts[next(_turns) % len(cuts)]
        return pattern[cut - self.front : cut], pattern[cut : cut + self.back]

    def elements(self, values: np.ndarray | bytes) -> bytes:
        """The bytes of an array or of a repeated pattern, from the lowest address up."""
        layout = self.layout
        if isinstance(values, bytes):
            return (values * -(-layout.nbytes // len(values)))[: layout.nbytes]
        if layout.low:
            values = values[tuple(slice(None, None, np.sign(step)) for step in layout.strides)]
        return (opaque(values) if layout.is_record else values).tobytes(layout.order)

    def read_only(self, host: np.ndarray) -> Span:
        """The span that keeps the elements equal to `host`."""
        return Span(READ_ONLY, self.elements(host), self.layout.low, *rows_of(self.layout))


def dense_plan(shape: Integers, dtype: np.dtype, order: str) -> Plan:
    """The plan of an ordinary new array."""
    # By identity too, as equal dtypes may differ in alignment or metadata.
    return _dense_plan(shape, dtype, id(dtype), order, _settings.checks)


@functools.lru_cache(1024)
def _dense_plan(shape: Integers, dtype: np.dtype, identity: int, order: str, checks: str) -> Plan:
    return Plan(dense(shape, dtype, order), checks)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def rows_of(layout: Layout) -> tuple[int, int, int]:
    """(size, count, pitch) of the evenly spaced runs of bytes that a new array's elements fill."""
    if layout.high - layout.low == layout.nbytes:
        return layout.nbytes, 1, 0
    width = layout.dtype.itemsize
    for length, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if length > 1 and stride != width:
            break
        width *= length
    return width, layout.nbytes // width, stride


def gap_pattern(layout: Layout) -> bytes:
    """The pattern for the gaps of one more array."""
    pattern, cuts = guard_pattern(layout.dtype)
    cut = cuts[next(_turns) % len(cuts)]
    return pattern[cut : cut + cuts.stop - cuts.start]


def gaps(layout: Layout) -> list[Span]:
    width, count, pitch = rows_of(layout)
    if count == 1:
        return []
    return [Span(BETWEEN, gap_pattern(layout), width, pitch - width, count - 1, pitch)]


def closed(layout: Layout) -> Span:
    """The span that keeps the elements poison."""
    return Span(CLOSED, poison(layout.dtype), layout.low, *rows_of(layout))
