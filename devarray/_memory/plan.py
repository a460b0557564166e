"""How one layout lies among its guards. It knows no addresses."""

import enum
import functools
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from devarray import _patterns, _settings
from devarray._cuda.pages import PAGE
from devarray._cuda.sources import ALIGNMENT
from devarray._layout import Integers, Layout, dense
from devarray._patterns import GUARD, WIDEST_GUARD
from devarray._settings import OFF, ON, STRICT, STRICT_START

_STRICT_ALIGNMENT = 16
_LARGEST_CARVED = 128 << 10

# What a region is, in the words of a report.
BEFORE = "before the start of {}"
AFTER = "past the end of {}"
BETWEEN = "between the elements of {}"
WRAPPED = "far from the elements of {}, as by an offset that wrapped at 32 bits"
READ_ONLY = "to read-only {}"
CLOSED = "to {} after close()"


@dataclass(slots=True)
class Region:
    """`count` runs of `size` bytes, `pitch` apart, from `offset` bytes after the first element."""

    role: str
    offset: int
    size: int
    count: int = 1
    pitch: int = 0


# A region that must not change, and what it holds: a pattern, repeated as often as needed.
Span = tuple[Region, bytes]
# The bytes right before and right after the elements. Either may be empty.
Guards = tuple[bytes, bytes]
NO_GUARDS = b"", b""


class Alignment(enum.IntEnum):
    USUAL = 0  # 256 bytes, or 16 where that brings the end closer to unmapped memory
    FULL = 1  # always 256
    ELEMENT = 2  # no more than the element needs
    FAR_APART = 3  # each row in pages of its own


class Plan:
    """The memory for a layout whose elements lie in evenly spaced runs of bytes."""

    def __init__(self, layout: Layout, checks: str, alignment: Alignment) -> None:
        self.layout, self.checks, self.alignment = layout, checks, alignment
        self.rows, self.width, self.pitch = rows_of(layout)
        self.far_apart = alignment is Alignment.FAR_APART
        dtype, extent = layout.dtype, layout.high - layout.low
        guard = 0 if checks == OFF else self._guard_size()
        skew = dtype.itemsize % ALIGNMENT if alignment is Alignment.ELEMENT else 0
        front, back = guard + skew, guard
        if checks == STRICT_START:
            front = skew
        elif checks == STRICT:
            unit = max(_STRICT_ALIGNMENT, 2 * (skew & -skew))
            front = guard
            back = -(extent + skew) % (ALIGNMENT if alignment is Alignment.FULL else unit)
        self.first = front - layout.low  # from the start of the memory to the first element
        self.size = front + extent + back
        self.carved = checks == ON and layout.contiguous and 0 < extent <= _LARGEST_CARVED
        if self.carved:
            self.size += -self.size % ALIGNMENT
        # The memory behind those addresses.
        self.footprint = layout.nbytes + 2 * PAGE if self.far_apart else self.size
        self.front, self.back = front, back
        # One call writes the guards and the elements' bytes to a buffer, and one reads the guards.
        self.pack_into = struct.Struct(f"{front}s{extent * self.carved}s{back}s").pack_into
        self.guards_in = struct.Struct(f"{front}s{extent}x{back}s").unpack_from
        self.poison = _patterns.poison(dtype)
        self.guards: Iterator[Guards] = (
            itertools.repeat(NO_GUARDS) if checks == OFF else _patterns.guards(dtype, front, back)
        )

    def _guard_size(self) -> int:
        if len(self.layout.shape) < 2 or self.far_apart:
            return GUARD
        row = min(max(map(abs, self.layout.strides)), WIDEST_GUARD)
        return max(GUARD, row + -row % ALIGNMENT)

    def assign_into(
        self, buffer: memoryview, at: int, front: bytes, host: np.ndarray, back: bytes
    ) -> None:
        """`pack_into` for an array, which saves a copy where that takes longer than the calls."""
        start = at + self.front
        end = start + self.layout.nbytes
        buffer[at:start], buffer[end : end + self.back] = front, back
        self.layout.over(buffer, start)[...] = host

    def gaps(self) -> tuple[Span, ...]:
        if self.rows == 1 or self.checks == OFF:
            return ()
        pattern = _patterns.guard_cycle(self.layout.dtype)
        return tuple((region, pattern) for region in self._between())

    def runs(self) -> list[tuple[int, int]]:
        """(offset, size) of ranges that cover the elements and touch no unmapped page."""
        if self.far_apart:
            return [(row * self.pitch, self.width) for row in range(self.rows)]
        return [(self.layout.low, self.layout.high - self.layout.low)]

    def _between(self) -> list[Region]:
        gap, count = self.pitch - self.width, self.rows - 1
        if not self.far_apart:
            return [Region(BETWEEN, self.width, gap, count, self.pitch)]
        edges = self.width, self.pitch - GUARD
        return [
            *(Region(BETWEEN, edge, GUARD, count, self.pitch) for edge in edges),
            Region(WRAPPED, -self.first - 2 * PAGE, PAGE),
        ]


plan_for = functools.lru_cache(1024)(Plan)
_dense_plans: dict[tuple[Integers, int, str, str], tuple[Plan, np.dtype]] = {}


def dense_plan(shape: Integers, dtype: np.dtype, order: str) -> Plan:
    """The plan of an ordinary new array: `dense` and `plan_for`, in one look-up."""
    key = shape, id(dtype), order, _settings.policy.checks
    if entry := _dense_plans.get(key):
        return entry[0]
    plan = plan_for(dense(shape, dtype, order), key[-1], Alignment.USUAL)
    if len(_dense_plans) > 1024:
        _dense_plans.clear()
    _dense_plans[key] = plan, dtype  # which pins its id
    return plan


def rows_of(layout: Layout) -> tuple[int, int, int]:
    """(count, size, pitch) of the runs of bytes that the elements fill."""
    if layout.high - layout.low == layout.nbytes:
        return 1, layout.nbytes, 0
    width = layout.dtype.itemsize
    for length, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if length > 1 and stride != width:
            break
        width *= length
    return layout.nbytes // width, width, stride


def elements_of(layout: Layout, role: str) -> Region:
    count, size, pitch = rows_of(layout)
    return Region(role, layout.low, size, count, pitch)
