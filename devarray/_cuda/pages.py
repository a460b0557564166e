"""Virtual memory: ranges of addresses, with pages mapped only where they are wanted."""

from collections import deque
from typing import SupportsInt

from cuda.bindings import driver as cu
from cuda.core import Buffer, MemoryResource

from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok, relaxed

PAGE = 2 << 20


class Pages(MemoryResource):  # type: ignore[misc]
    """A resource whose buffers are only addresses, until `map` puts memory at some of them.

    Up to `retire` bytes of freed addresses stay reserved, so that a stale pointer keeps faulting.
    Every method needs the device current, and none waits for a caller's work.
    """

    is_device_accessible, is_host_accessible = True, False

    def __init__(self, gpu: Gpu, retire: int) -> None:
        self._gpu, self._retire = gpu, retire
        self._retired: deque[tuple[int, int]] = deque()  # address and size, oldest first
        self.mappings: dict[int, list[tuple[int, int]]] = {}  # the same, for each live buffer

    def allocate(self, size: int, *, stream: object = None) -> Buffer:
        base = int(ok(cu.cuMemAddressReserve(size, PAGE, 0, 0)))
        self.mappings[base] = []
        return Buffer.from_handle(base, size, mr=self, stream=self._gpu.core_stream)

    def map(self, buffer: Buffer, size: int, addresses: list[int], for_peers: bool = False) -> None:
        """Put the same `size` bytes of new memory at each of `addresses`."""
        ordinal = self._gpu.ordinal
        others = set(range(ok(cu.cuDeviceGetCount()))) - {ordinal} if for_peers else set()
        peers = [other for other in others if ok(cu.cuDeviceCanAccessPeer(other, ordinal))]
        access = [read_write(device) for device in (ordinal, *peers)]
        handle = ok(cu.cuMemCreate(size, _properties(ordinal), 0))
        try:
            for address in addresses:
                ok(cu.cuMemMap(address, size, 0, handle, 0))
                self.mappings[int(buffer.handle)].append((address, size))
                ok(cu.cuMemSetAccess(address, size, access, len(access)))
        finally:
            cu.cuMemRelease(handle)  # the memory goes with its last mapping

    def deallocate(self, ptr: SupportsInt, size: int, *, stream: object = None) -> None:
        self._gpu.flush()  # unmapping does not wait for our own fills
        for mapping in self.mappings.pop(int(ptr)):
            ok(cu.cuMemUnmap(*mapping))
        self._retired.append((int(ptr), size))
        while sum(size for _, size in list(self._retired)) > self._retire:
            try:
                oldest = self._retired.popleft()
            except IndexError:  # another thread has taken it
                return
            ok(cu.cuMemAddressFree(*oldest))


def has_pages(gpu: Gpu) -> bool:
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return gpu.has("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") and not (
        PAGE % ok(cu.cuMemGetAllocationGranularity(_properties(gpu.ordinal), least))
    )


@relaxed
def can_reserve(size: int) -> bool:
    status, base = cu.cuMemAddressReserve(size, PAGE, 0, 0)
    if not status:
        ok(cu.cuMemAddressFree(base, size))
    return not status


def read_write(ordinal: int) -> cu.CUmemAccessDesc:
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = ordinal
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


def _properties(ordinal: int) -> cu.CUmemAllocationProp:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    return properties
