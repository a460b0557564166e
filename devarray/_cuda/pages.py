"""Virtual memory: ranges of addresses, with pages mapped only where they are wanted."""

from cuda.bindings import driver as cu

from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok
from devarray._cuda.sources import read_write

PAGE = 2 << 20
_SPARE_PAGES = 16


class Reservation:
    """Addresses, and what is mapped among them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.base = int(ok(cu.cuMemAddressReserve(size, PAGE, 0, 0)))
        self.mapped: list[tuple[int, int]] = []  # address, size
        self.memory: list[tuple[cu.CUmemGenericAllocationHandle, int]] = []  # handle, size

    def free(self) -> None:
        ok(cu.cuMemAddressFree(self.base, self.size))


class Pages:
    """One device's physical memory. Every method needs the device current, and none waits."""

    def __init__(self, gpu: Gpu) -> None:
        others = set(range(ok(cu.cuDeviceGetCount()))) - {gpu.ordinal}
        peers = [other for other in others if ok(cu.cuDeviceCanAccessPeer(other, gpu.ordinal))]
        self._access = [read_write(ordinal) for ordinal in (gpu.ordinal, *peers)]
        self._properties = properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.supported = gpu.has("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") and not (
            PAGE % ok(cu.cuMemGetAllocationGranularity(properties, least))
        )
        self._spare: list[cu.CUmemGenericAllocationHandle] = []

    def map(
        self, reservation: Reservation, size: int, addresses: list[int], for_peers: bool = False
    ) -> None:
        """Put the same `size` bytes of new memory at each of `addresses`."""
        access = self._access if for_peers else self._access[:1]
        try:
            handle = (self._spare if size == PAGE else []).pop()
        except IndexError:
            handle = ok(cu.cuMemCreate(size, self._properties, 0))
        reservation.memory.append((handle, size))
        for address in addresses:
            ok(cu.cuMemMap(address, size, 0, handle, 0))
            reservation.mapped.append((address, size))
            ok(cu.cuMemSetAccess(address, size, access, len(access)))

    def clear(self, reservation: Reservation) -> None:
        """Unmap everything, so that any use of these addresses faults."""
        while reservation.mapped:
            ok(cu.cuMemUnmap(*reservation.mapped.pop()))
        while reservation.memory:
            handle, size = reservation.memory.pop()
            if size == PAGE and len(self._spare) < _SPARE_PAGES:
                self._spare.append(handle)
            else:
                ok(cu.cuMemRelease(handle))

    def trim(self) -> None:
        while self._spare:
            ok(cu.cuMemRelease(self._spare.pop()))
