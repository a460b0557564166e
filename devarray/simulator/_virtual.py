"""Reserved addresses, and the memory mapped at them.

They lie above any address of the host, which reserves nothing for them: each use is translated.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from devarray.simulator._memory import Region, Shared
from devarray.simulator._status import Refusal, Status, require

GRANULARITY = 2 << 20
FIRST_ADDRESS = 1 << 50
_address = attrgetter("address")


class Physical(Shared):
    """Memory from cuMemCreate. Its handles and its mappings hold it."""

    def __init__(self, region: Region, for_rdma: bool) -> None:
        super().__init__(region)
        self.for_rdma, self.handles = for_rdma, 1


@dataclass(eq=False)
class Mapping:
    address: int
    size: int
    memory: Physical
    access: dict[int, int] = field(default_factory=dict)  # by device ordinal


@dataclass(eq=False)
class Reservation:
    address: int
    size: int
    mappings: list[Mapping] = field(default_factory=list)

    def map(self, mapping: Mapping) -> None:
        end = mapping.address + mapping.size
        index = bisect.bisect_left(self.mappings, end, key=_address)
        previous = self.mappings[index - 1] if index else None
        require(end <= self.address + self.size)
        require(not previous or previous.address + previous.size <= mapping.address)
        mapping.memory.hold()
        self.mappings.insert(index, mapping)

    def unmap(self, mapping: Mapping) -> None:
        del self.mappings[bisect.bisect_left(self.mappings, mapping.address, key=_address)]
        mapping.memory.drop()


_Range = TypeVar("_Range", Mapping, Reservation)


class VirtualSpace:
    """Like the driver, it hands a freed range out again at once."""

    def __init__(self, reservable: int) -> None:
        self._reservable = reservable
        self._reservations: list[Reservation] = []
        self._freed: defaultdict[int, list[int]] = defaultdict(list)
        self._top = FIRST_ADDRESS
        self._reserved = 0

    def reserve(self, size: int, alignment: int) -> Reservation:
        require(self._reserved + size <= self._reservable, Status.OUT_OF_MEMORY)
        freed = self._freed[size]
        if freed and freed[-1] % alignment == 0:
            address = freed.pop()
        else:
            address = -(-self._top // alignment) * alignment
            self._top = address + size
        self._reserved += size
        reservation = Reservation(address, size)
        bisect.insort(self._reservations, reservation, key=_address)
        return reservation

    def free(self, address: int, size: int) -> None:
        reservation = self.reservation(address)
        require((reservation.address, reservation.size) == (address, size))
        require(not reservation.mappings)
        self._reservations.remove(reservation)
        self._reserved -= size
        self._freed[size].append(address)

    def reservation(self, address: int) -> Reservation:
        if (reservation := self.find(address)) is None:
            raise Refusal(Status.INVALID_VALUE)
        return reservation

    def find(self, address: int) -> Reservation | None:
        return _containing(self._reservations, address)

    def mappings(self, address: int, size: int) -> list[Mapping]:
        """The mappings that hold this range, in order; none if any of it is unmapped."""
        found, end = [], address + size
        while address < end:
            reservation = self.find(address)
            mapping = _containing(reservation.mappings, address) if reservation else None
            if mapping is None:
                return []
            found.append(mapping)
            address = mapping.address + mapping.size
        return found


def _containing(ranges: list[_Range], address: int) -> _Range | None:
    index = bisect.bisect_right(ranges, address, key=_address)
    candidate = ranges[index - 1] if index else None
    return candidate if candidate and address < candidate.address + candidate.size else None
