"""Physical memory: allocations, devices and pools. Their pointers are addresses of host memory."""

import bisect
import ctypes
import enum
import itertools
from collections import defaultdict

from devarray.simulator._counted import Counted
from devarray.simulator._scheduler import Context, Stream, Work
from devarray.simulator._status import Status, require
from devarray.simulator._system import discard, private_pages

_GRANULE = 512
# CUmemAccess_flags
NO_ACCESS, READ, READ_WRITE = 0, 1, 3
_buffer_ids = itertools.count(1)


class Kind(enum.Enum):
    DEVICE = enum.auto()
    PINNED = enum.auto()
    MANAGED = enum.auto()


class Region:
    """Pages that are never unmapped, so that a stale pointer is an error and not a crash.

    Calls accept the first `size` bytes while it is `allocated`. Queued work can reach all
    `capacity` bytes while it is `backed`. It belongs to a context, to a pool, or to neither.
    """

    kind: Kind
    size: int
    device: "Device"
    owner: "Context | Pool | None"
    buffer_id: int
    allocated = backed = False

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pages = private_pages(capacity)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))

    def assign(
        self, size: int, kind: Kind, device: "Device", owner: "Context | Pool | None"
    ) -> None:
        self.size, self.kind, self.device, self.owner = size, kind, device, owner
        self.buffer_id = next(_buffer_ids)
        self.allocated = self.backed = True

    def access_from(self, context: Context) -> int:
        """What a kernel or a fill in `context` may do here. Copies need no access."""
        if self.kind is Kind.MANAGED:
            return READ_WRITE
        if isinstance(self.owner, Pool):
            return self.owner.access.get(context.ordinal, NO_ACCESS)
        root = context.root
        mapped = self.kind is Kind.PINNED or self.owner is root or self.owner in root.peers
        return READ_WRITE if mapped else NO_ACCESS


class Registration(Region):
    """The caller's own memory, pinned."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.capacity = address, size


class Regions:
    """Finds the region at an address, and recycles released ones."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._by_start: dict[int, Region] = {}
        self._released: defaultdict[int, list[Region]] = defaultdict(list)

    def add(self, region: Region) -> Region:
        self._by_start[region.address] = region
        bisect.insort(self._starts, region.address)
        return region

    def claim(self, capacity: int) -> Region:
        released = self._released[capacity]
        return released.pop() if released else self.add(Region(capacity))

    def release(self, region: Region) -> None:
        region.allocated = region.backed = False
        if isinstance(region, Registration):
            self._starts.remove(region.address)
            del self._by_start[region.address]
        else:
            discard(region.pages)
            region.device.free[region.kind] += region.capacity
            self._released[region.capacity].append(region)

    def find(self, address: int, size: int = 1) -> Region | None:
        """The last region that overlaps this range."""
        index = bisect.bisect_left(self._starts, address + size)
        region = self._by_start[self._starts[index - 1]] if index else None
        return region if region and address < region.address + region.capacity else None

    def owned_by(self, context: Context) -> list[Region]:
        return [r for r in list(self._by_start.values()) if r.allocated and r.owner is context]


class Device:
    """`ordinal` is its number in this process, and `index` its number in the machine."""

    def __init__(self, ordinal: int, index: int, capacity: int, regions: Regions) -> None:
        self.ordinal, self.index, self.capacity, self.regions = ordinal, index, capacity, regions
        self.free = dict.fromkeys(Kind, capacity)
        self.pools: list[Pool] = []
        self.default_pools = {kind: Pool(self, kind) for kind in Kind}
        self.current_pool = self.default_pools[Kind.DEVICE]

    def allocate(self, size: int, kind: Kind, owner: "Context | Pool | None") -> Region:
        capacity = _rounded(size)
        if capacity > self.free[kind]:
            for pool in self.pools:
                pool.trim(0)
        require(capacity <= self.free[kind], Status.OUT_OF_MEMORY)
        self.free[kind] -= capacity
        region = self.regions.claim(capacity)
        region.assign(size, kind, self, owner)
        return region


class Pool:
    """A stream-ordered pool. It hands a block out again at once, with its old contents."""

    def __init__(self, device: Device, kind: Kind) -> None:
        self.device, self.kind = device, kind
        self.access = {device.ordinal: READ_WRITE} if kind is Kind.DEVICE else {}
        self.cached: defaultdict[int, list[tuple[Region, Work | None]]] = defaultdict(list)
        self.attributes: dict[int, int] = {}
        self.used = self.reserved = 0
        device.pools.append(self)

    def allocate(self, size: int, stream: Stream) -> Region:
        candidates = self.cached[_rounded(size)]
        for index in reversed(range(len(candidates))):
            region, freeing = candidates[index]
            if not freeing or freeing.finished_at or freeing.stream is stream:
                del candidates[index]
                region.assign(size, self.kind, self.device, self)
                break
        else:
            region = self.device.allocate(size, self.kind, self)
            self.reserved += region.capacity
        self.used += region.capacity
        return region

    def free(self, region: Region, freeing: Work | None) -> None:
        region.allocated = False
        self.used -= region.capacity
        self.cached[region.capacity].append((region, freeing))

    def trim(self, keep: int) -> None:
        for entries in list(self.cached.values()):
            for entry in list(entries):
                region, freeing = entry
                if self.reserved > keep and (not freeing or freeing.finished_at):
                    entries.remove(entry)
                    self.reserved -= region.capacity
                    self.device.regions.release(region)


class Shared(Counted):
    def __init__(self, region: Region) -> None:
        super().__init__(lambda: region.device.regions.release(region))
        self.region = region


def _rounded(size: int) -> int:
    return -(-size // _GRANULE) * _GRANULE
