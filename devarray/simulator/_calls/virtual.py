"""Reserving addresses, and mapping memory at them. None of these calls waits."""

import mmap

from devarray.simulator._abi import get32, put64
from devarray.simulator._calls.pools import ON_DEVICE, requested_access
from devarray.simulator._driver import Driver
from devarray.simulator._memory import NO_ACCESS, Device, Kind
from devarray.simulator._status import Status, require
from devarray.simulator._virtual import GRANULARITY, Mapping, Physical


def _device(d: Driver, properties: int) -> Device:
    """The device that a CUmemAllocationProp names."""
    require(get32(properties) == 1)  # CU_MEM_ALLOCATION_TYPE_PINNED
    require(get32(properties + 8) == ON_DEVICE, Status.NOT_SUPPORTED)
    return d.device(get32(properties + 12))


def _whole_mappings(d: Driver, address: int, size: int) -> list[Mapping]:
    mappings = d.virtual.mappings(address, size)
    require(mappings and mappings[0].address == address)
    require(sum(mapping.size for mapping in mappings) == size)
    return mappings


def cuMemGetAllocationGranularity(d: Driver, out: int, properties: int) -> None:
    _device(d, properties)
    put64(out, GRANULARITY)


def cuMemAddressReserve(
    d: Driver, out: int, size: int, alignment: int, hint: int, flags: int
) -> None:
    require(size and size % GRANULARITY == 0 and hint % mmap.PAGESIZE == 0)
    require(not flags and alignment.bit_count() <= 1)
    put64(out, d.virtual.reserve(size, max(alignment, GRANULARITY)).address)


def cuMemAddressFree(d: Driver, address: int, size: int) -> None:
    d.virtual.free(address, size)


def cuMemCreate(d: Driver, out: int, size: int, properties: int, flags: int) -> None:
    require(size and size % GRANULARITY == 0 and not flags)
    region = _device(d, properties).allocate(size, Kind.DEVICE, None)
    put64(out, d.handle(Physical(region, for_rdma=bool(get32(properties + 24) & 0xFF00))))


def cuMemRetainAllocationHandle(d: Driver, out: int, address: int) -> None:
    mappings = d.virtual.mappings(address, 1)
    require(mappings)
    memory = mappings[0].memory
    memory.hold()
    memory.handles += 1
    put64(out, d.handle(memory))


def cuMemRelease(d: Driver, handle: int) -> None:
    memory = d.lookup(handle, Physical)
    memory.handles -= 1
    if not memory.handles:
        d.forget(memory)
    memory.drop()


def cuMemMap(d: Driver, address: int, size: int, offset: int, handle: int, flags: int) -> None:
    memory = d.lookup(handle, Physical)
    require(not offset, Status.NOT_SUPPORTED)
    require(address % GRANULARITY == size % GRANULARITY == flags == 0)
    require(0 < size <= memory.region.size)
    d.virtual.reservation(address).map(Mapping(address, size, memory))


def cuMemUnmap(d: Driver, address: int, size: int) -> None:
    for mapping in _whole_mappings(d, address, size):
        d.virtual.reservation(mapping.address).unmap(mapping)


def cuMemSetAccess(d: Driver, address: int, size: int, descriptions: int, count: int) -> None:
    access = requested_access(d, descriptions, count)
    for mapping in _whole_mappings(d, address, size):
        mapping.access |= access


def cuMemGetAccess(d: Driver, out: int, location: int, address: int) -> None:
    mappings = d.virtual.mappings(address, 1)
    require(mappings and get32(location) == ON_DEVICE)
    put64(out, mappings[0].access.get(d.device(get32(location + 4)).ordinal, NO_ACCESS))
