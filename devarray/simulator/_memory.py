"""Simulated allocations. A device pointer is the address of host memory."""

import bisect
import ctypes
import enum
import mmap
from collections import defaultdict

from devarray.simulator._scheduler import Stream, Work
from devarray.simulator._status import Status, require

_GRANULE = 512


class Kind(enum.Enum):
    DEVICE = enum.auto()
    PINNED = enum.auto()
    MANAGED = enum.auto()


class Region:
    """Pages that are never unmapped, so that a stale pointer is an error and not a crash."""

    kind: Kind
    size: int
    device: "Device"
    pool: "Pool | None"

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pages = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.allocated = False
        self.backed = False


class AddressSpace:
    def __init__(self) -> None:
        self.starts: list[int] = []
        self.regions: dict[int, Region] = {}
        self.unbacked: defaultdict[int, list[Region]] = defaultdict(list)

    def claim(self, capacity: int) -> Region:
        if self.unbacked[capacity]:
            return self.unbacked[capacity].pop()
        region = Region(capacity)
        self.regions[region.address] = region
        bisect.insort(self.starts, region.address)
        return region

    def find(self, address: int) -> Region | None:
        index = bisect.bisect_right(self.starts, address)
        region = self.regions[self.starts[index - 1]] if index else None
        return region if region and address < region.address + region.capacity else None

    def resolve(self, address: int, size: int, *, pageable: bool) -> Region | None:
        """The allocation that holds this range; None for ordinary host memory, where allowed."""
        region = self.find(address)
        if region is None:
            require(pageable and address >= mmap.PAGESIZE)
        else:
            require(region.allocated and address + size <= region.address + region.size)
        return region


class Device:
    def __init__(self, ordinal: int, capacity: int, space: AddressSpace) -> None:
        self.ordinal, self.capacity, self.space = ordinal, capacity, space
        self.free = dict.fromkeys(Kind, capacity)
        self.pools: list[Pool] = []
        self.default_pool = Pool(self, Kind.DEVICE)

    def allocate(self, size: int, kind: Kind, pool: "Pool | None" = None) -> Region:
        capacity = _rounded(size)
        if capacity > self.free[kind]:
            for other in self.pools:
                other.trim(0)
        require(capacity <= self.free[kind], Status.OUT_OF_MEMORY)
        self.free[kind] -= capacity
        region = self.space.claim(capacity)
        region.kind, region.size, region.device, region.pool = kind, size, self, pool
        region.allocated = region.backed = True
        return region

    def release(self, region: Region) -> None:
        region.allocated = region.backed = False
        region.pages.madvise(mmap.MADV_DONTNEED)
        self.free[region.kind] += region.capacity
        self.space.unbacked[region.capacity].append(region)


class Pool:
    """A stream-ordered pool. It hands a block out again at once, with its old contents."""

    def __init__(self, device: Device, kind: Kind) -> None:
        self.device, self.kind = device, kind
        self.cached: defaultdict[int, list[tuple[Region, Work]]] = defaultdict(list)
        self.attributes: dict[int, int] = {}
        self.used = self.reserved = 0
        device.pools.append(self)

    def allocate(self, size: int, stream: Stream) -> Region:
        candidates = self.cached[_rounded(size)]
        for index in reversed(range(len(candidates))):
            region, freeing = candidates[index]
            if freeing.finished_at or freeing.stream is stream:
                del candidates[index]
                region.allocated, region.size = True, size
                break
        else:
            region = self.device.allocate(size, self.kind, self)
            self.reserved += region.capacity
        self.used += region.capacity
        return region

    def free(self, region: Region, freeing: Work) -> None:
        region.allocated = False
        self.used -= region.capacity
        self.cached[region.capacity].append((region, freeing))

    def trim(self, keep: int) -> None:
        for entries in list(self.cached.values()):
            for entry in [entry for entry in entries if entry[1].finished_at]:
                if self.reserved > keep:
                    entries.remove(entry)
                    self.reserved -= entry[0].capacity
                    self.device.release(entry[0])


def _rounded(size: int) -> int:
    return -(-size // _GRANULE) * _GRANULE
