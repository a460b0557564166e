"""Device, pinned and managed memory that belongs to a context."""

from devarray.simulator._abi import Int, put64
from devarray.simulator._driver import Driver
from devarray.simulator._memory import Kind, Pool, Region, Registration
from devarray.simulator._operands import Operand
from devarray.simulator._scheduler import Context
from devarray.simulator._status import Refusal, Status, require


def _allocate(d: Driver, out: int, size: int, kind: Kind) -> None:
    context = d.context().root
    d.captures.forbid_unsafe_call()
    require(size)
    put64(out, d.devices[context.ordinal].allocate(size, kind, context).address)
    for trace in d.traces:
        trace.pinned += size if kind is Kind.PINNED else 0


def allocation_at(d: Driver, address: int, status: Status = Status.INVALID_VALUE) -> Region:
    region = d.regions.find(address)
    if not (region and region.allocated and region.address == address):
        raise Refusal(status)
    return region


def _release(d: Driver, region: Region) -> None:
    """Wait for the contexts that can reach `region`, then free it."""
    caller = d.context().root
    region.allocated = False
    d.scheduler.finish(
        [
            work
            for work in d.scheduler.outstanding()
            if caller.covers(work.stream) or region.access_from(work.stream.context)
        ]
    )
    d.regions.release(region)


def cuMemAlloc(d: Driver, out: int, size: int) -> None:
    _allocate(d, out, size, Kind.DEVICE)


def cuMemAllocHost(d: Driver, out: int, size: int) -> None:
    _allocate(d, out, size, Kind.PINNED)


cuMemHostAlloc = cuMemAllocHost


def cuMemAllocManaged(d: Driver, out: int, size: int) -> None:
    _allocate(d, out, size, Kind.MANAGED)


def cuMemFree(d: Driver, address: int) -> None:
    d.captures.forbid_unsafe_call()
    if not address:
        return
    region = allocation_at(d, address)
    if memory := d.graph_memory.get(region.buffer_id):
        memory.free(d.context().legacy)
    elif isinstance(region.owner, Pool):
        region.owner.free(region, None)  # cuda.h: with no wait
    else:
        require(region.kind is not Kind.PINNED)
        _release(d, region)


def cuMemFreeHost(d: Driver, address: int) -> None:
    d.captures.forbid_unsafe_call()
    if address:
        region = allocation_at(d, address)
        require(region.kind is Kind.PINNED and isinstance(region.owner, Context))
        require(not isinstance(region, Registration))
        _release(d, region)


def cuMemHostRegister(d: Driver, address: int, size: int, flags: Int) -> None:
    context = d.context().root
    d.captures.forbid_unsafe_call()
    require(size)
    overlap = d.regions.find(address, size)
    require(not isinstance(overlap, Registration), Status.HOST_MEMORY_ALREADY_REGISTERED)
    require(not overlap and Operand(d, address, (1, 1, size), may_be_pageable=True).kind is None)
    region = Registration(address, size)
    region.assign(size, Kind.PINNED, d.devices[context.ordinal], context)
    d.regions.add(region)
    for trace in d.traces:
        trace.pinned += size


def cuMemHostUnregister(d: Driver, address: int) -> None:
    d.captures.forbid_unsafe_call()
    region = allocation_at(d, address, Status.HOST_MEMORY_NOT_REGISTERED)
    require(isinstance(region, Registration))
    _release(d, region)


def cuMemHostGetDevicePointer(d: Driver, out: int, address: int) -> None:
    require(Operand(d, address, (1, 1, 1)).kind is Kind.PINNED)
    put64(out, address)


def cuMemGetInfo(d: Driver, free: int, total: int) -> None:
    device = d.devices[d.context().ordinal]
    put64(free, device.free[Kind.DEVICE])
    put64(total, device.capacity)


def cuMemAdvise(d: Driver, address: int, size: int) -> None:
    """Where managed pages lie changes no result, so advice and prefetches are only checked."""
    require(size and Operand(d, address, (1, 1, size)).kind is Kind.MANAGED)


def cuMemPrefetchAsync(d: Driver, address: int, size: int, device: Int, stream: int) -> None:
    cuMemAdvise(d, address, size)
    d.captures.recording(d.stream(stream))


def cuMemPrefetchAsync_v2(
    d: Driver, address: int, size: int, location: int, flags: Int, stream: int
) -> None:
    cuMemPrefetchAsync(d, address, size, 0, stream)
