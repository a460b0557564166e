"""The memory that a copy, a fill or a kernel names, and the host bytes behind it."""

import bisect
import ctypes
import mmap
from collections.abc import Iterator
from types import EllipsisType

import numpy as np
from numpy.typing import NDArray

from devarray.simulator._driver import Driver
from devarray.simulator._memory import NO_ACCESS, Kind
from devarray.simulator._scheduler import Context
from devarray.simulator._status import Status, require
from devarray.simulator._virtual import FIRST_ADDRESS

Bytes = NDArray[np.uint8]
Shape = tuple[int, int, int]  # slices, rows, bytes in a row
_Index = tuple[int, slice, slice] | EllipsisType
_Unbounded = ctypes.c_char * 2**62


class Operand:
    """Rows of bytes. Making one checks its whole span, gaps included, as a call does.

    `kind` is None for pageable memory.
    """

    __slots__ = ("_driver", "_region", "address", "shape", "pitches", "span", "kind")

    def __init__(
        self,
        d: Driver,
        address: int,
        shape: Shape,
        pitches: tuple[int, int] = (0, 0),
        *,
        may_be_pageable: bool = False,
    ) -> None:
        self._driver, self.address, self.shape, self.pitches = d, address, shape, pitches
        self.span = span = (shape[0] - 1) * pitches[0] + (shape[1] - 1) * pitches[1] + shape[2]
        self._region = region = d.regions.find(address)
        self.kind: Kind | None = None
        if region:
            require(region.allocated and address + span <= region.address + region.size)
            self.kind = region.kind
        elif address >= FIRST_ADDRESS:
            mappings = d.virtual.mappings(address, span)
            require(mappings and all(any(mapping.access.values()) for mapping in mappings))
            self.kind = Kind.DEVICE
        else:
            require(may_be_pageable and address >= mmap.PAGESIZE)

    def host_address(self) -> int | None:
        """Where the bytes are as the work runs; None if they lie in several mappings."""
        if self.address < FIRST_ADDRESS:
            require(not self._region or self._region.backed, Status.ILLEGAL_ADDRESS)
            return self.address
        mappings = self._driver.virtual.mappings(self.address, self.span)
        require(mappings, Status.ILLEGAL_ADDRESS)
        first = mappings[0]
        offset = self.address - first.address
        return first.memory.region.address + offset if len(mappings) == 1 else None

    def read(self) -> Bytes:
        if address := self.host_address():
            return _view(address, self.shape, (*self.pitches, 1))
        gathered = np.empty(self.shape, np.uint8)
        for index, part in self.parts():
            gathered[index] = part
        return gathered

    def write(self, data: Bytes) -> None:
        for index, part in self.parts():
            part[...] = data[index]

    def parts(self) -> Iterator[tuple[_Index, Bytes]]:
        """Views of the host memory, each with its place in an array of the operand's shape."""
        if address := self.host_address():
            yield ..., _view(address, self.shape, (*self.pitches, 1))
            return
        mappings = self._driver.virtual.mappings(self.address, self.span)
        starts = [mapping.address for mapping in mappings]
        (depth, height, width), (slice_pitch, pitch) = self.shape, self.pitches
        for z in range(depth):
            y = x = 0
            while y < height:
                start = self.address + z * slice_pitch + y * pitch + x
                mapping = mappings[bisect.bisect_right(starts, start) - 1]
                room = mapping.address + mapping.size - start
                # As many whole rows as this mapping holds, or else its share of one row.
                count = min(width - x, room)
                whole_rows = count == width and height > 1
                rows = min(height - y, (room - width) // pitch + 1) if whole_rows else 1
                host = mapping.memory.region.address + start - mapping.address
                index = z, slice(y, y + rows), slice(x, x + count)
                yield index, _view(host, (rows, count), (pitch, 1))
                y, x = (y + rows, 0) if x + count == width else (y, x + count)


def access_from(d: Driver, context: Context, address: int, size: int) -> int:
    """What a kernel or a fill in `context` may do with all of this range."""
    if region := d.regions.find(address):
        inside = address + size <= region.address + region.capacity
        return region.access_from(context) if inside else NO_ACCESS
    mappings = d.virtual.mappings(address, size)
    return min((m.access.get(context.ordinal, NO_ACCESS) for m in mappings), default=NO_ACCESS)


def _view(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Bytes:
    return np.ndarray(shape, np.uint8, memoryview(_Unbounded.from_address(address)), 0, strides)
