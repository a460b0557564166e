"""Pools, and allocation in stream order."""

import struct

from devarray.simulator._abi import Int, get32, get64, put32, put64, unpack
from devarray.simulator._calls.allocations import allocation_at
from devarray.simulator._driver import Driver
from devarray.simulator._graphs import GraphMemory
from devarray.simulator._memory import NO_ACCESS, READ, READ_WRITE, Device, Kind, Pool
from devarray.simulator._status import Refusal, Status, require

ON_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
_MANAGED = 2  # CU_MEM_ALLOCATION_TYPE_MANAGED
# CUmemPool_attribute. Those before the threshold are 32 bits wide.
_RELEASE_THRESHOLD, _RESERVED_NOW, _USED_NOW = 4, 5, 7
# CUmemAccessDesc: the location's type and id, and flags.
_ACCESS = struct.Struct("III")


def requested_access(d: Driver, descriptions: int, count: int) -> dict[int, int]:
    """An array of CUmemAccessDesc, as flags by device ordinal."""
    access = {}
    for position in range(count):
        where, ordinal, flags = unpack(_ACCESS, descriptions + position * _ACCESS.size)
        require(where == ON_DEVICE and flags in (NO_ACCESS, READ, READ_WRITE))
        access[d.device(ordinal).ordinal] = flags
    return access


def _placement(d: Driver, allocation_type: int, location: int) -> tuple[Device, Kind]:
    on_device = get32(location) == ON_DEVICE
    kind = Kind.DEVICE if on_device else Kind.PINNED
    device = d.device(get32(location + 4) if on_device else 0)
    return device, Kind.MANAGED if allocation_type == _MANAGED else kind


def cuDeviceGetDefaultMemPool(d: Driver, out: int, device: Int) -> None:
    put64(out, d.handle(d.device(device).default_pools[Kind.DEVICE]))


def cuDeviceGetMemPool(d: Driver, out: int, device: Int) -> None:
    put64(out, d.handle(d.device(device).current_pool))


def cuDeviceSetMemPool(d: Driver, device: Int, pool: int) -> None:
    d.device(device).current_pool = d.lookup(pool, Pool)


def cuMemGetMemPool(d: Driver, out: int, location: int, allocation_type: Int) -> None:
    device, kind = _placement(d, allocation_type, location)
    put64(out, d.handle(device.default_pools[kind]))


cuMemGetDefaultMemPool = cuMemGetMemPool


def cuMemPoolCreate(d: Driver, out: int, properties: int) -> None:
    put64(out, d.handle(Pool(*_placement(d, get32(properties), properties + 8))))


def cuMemPoolDestroy(d: Driver, handle: int) -> None:
    pool = d.lookup(handle, Pool)
    require(pool is not pool.device.default_pools[pool.kind])
    if pool is pool.device.current_pool:
        pool.device.current_pool = pool.device.default_pools[Kind.DEVICE]
    d.forget(pool).trim(0)


def cuMemPoolGetAttribute(d: Driver, handle: int, attribute: Int, out: int) -> None:
    d.captures.forbid_unsafe_call()
    pool = d.lookup(handle, Pool)
    values = pool.attributes | {_RESERVED_NOW: pool.reserved, _USED_NOW: pool.used}
    (put32 if attribute < _RELEASE_THRESHOLD else put64)(out, values.get(attribute, 0))


def cuMemPoolSetAttribute(d: Driver, pool: int, attribute: Int, value: int) -> None:
    d.captures.forbid_unsafe_call()
    get = get32 if attribute < _RELEASE_THRESHOLD else get64
    d.lookup(pool, Pool).attributes[attribute] = get(value)


def cuMemPoolSetAccess(d: Driver, handle: int, descriptions: int, count: int) -> None:
    d.captures.forbid_unsafe_call()
    pool, access = d.lookup(handle, Pool), requested_access(d, descriptions, count)
    own = access.get(pool.device.ordinal, READ_WRITE)
    require(pool.kind is not Kind.DEVICE or own == READ_WRITE, Status.INVALID_DEVICE)
    pool.access |= access


def cuMemPoolGetAccess(d: Driver, out: int, handle: int, location: int) -> None:
    pool = d.lookup(handle, Pool)
    if pool.kind is Kind.MANAGED:
        put32(out, READ_WRITE)
    elif get32(location) == ON_DEVICE:
        put32(out, pool.access.get(d.device(get32(location + 4)).ordinal, NO_ACCESS))
    else:
        put32(out, READ_WRITE if pool.kind is Kind.PINNED else NO_ACCESS)


def cuMemPoolTrimTo(d: Driver, pool: int, keep: int) -> None:
    d.captures.forbid_unsafe_call()
    d.lookup(pool, Pool).trim(keep)


def cuMemAllocFromPoolAsync(d: Driver, out: int, size: int, pool_handle: int, handle: int) -> None:
    pool, stream = d.lookup(pool_handle, Pool), d.stream(handle)
    capture = d.captures.recording(stream)
    if not size:
        put64(out, 0)
    elif capture:
        memory = GraphMemory(pool.device.allocate(size, pool.kind, pool))
        d.graph_memory[memory.region.buffer_id] = memory
        capture.graph.held.append(memory)
        capture.record(stream, memory.allocate)
        put64(out, memory.region.address)
    else:
        d.captures.forbid_unsafe_call()
        put64(out, pool.allocate(size, stream).address)


def cuMemAllocAsync(d: Driver, out: int, size: int, stream: int) -> None:
    pool = d.devices[d.stream(stream).context.ordinal].current_pool
    cuMemAllocFromPoolAsync(d, out, size, d.handle(pool), stream)


def cuMemFreeAsync(d: Driver, address: int, handle: int) -> None:
    stream = d.stream(handle)
    capture = d.captures.recording(stream)
    if not capture:
        d.captures.forbid_unsafe_call()
    if not address:
        return
    region = allocation_at(d, address)
    if memory := d.graph_memory.get(region.buffer_id):
        d.captures.submit(stream, memory.free)
    elif capture:
        raise Refusal(Status.INVALID_VALUE)  # a graph frees only what a graph allocated
    elif isinstance(region.owner, Pool):
        region.owner.free(region, stream.enqueue())
    else:
        require(region.kind is not Kind.PINNED)
        region.allocated = False
        stream.enqueue(lambda: d.regions.release(region))
