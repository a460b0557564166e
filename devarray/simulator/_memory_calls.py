"""Driver functions that allocate, copy and fill. Parameters follow cuda.h."""

import ctypes
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from devarray.simulator._abi import Int, get32, get64, put32, put64
from devarray.simulator._control_calls import MAX_PITCH, cuCtxSynchronize, cuStreamSynchronize
from devarray.simulator._memory import Kind, Pool, Region
from devarray.simulator._status import Status, require

if TYPE_CHECKING:
    from devarray.simulator._api import Driver

# A larger upload from pageable memory waits for its stream, as on the real driver.
_STAGED_UPLOAD = 1 << 20
_HOST, _DEVICE, _UNIFIED = 1, 2, 4
# One side of a CUDA_MEMCPY2D: x, y, memory type, host pointer, device pointer, array, pitch.
_SIDE = struct.Struct("NNiPPPN")


def _allocate(d: "Driver", out: int, size: int, kind: Kind) -> None:
    require(size)
    put64(out, d.devices[d.context().ordinal].allocate(size, kind).address)
    for trace in d.traces:
        trace.pinned += size if kind is Kind.PINNED else 0


def _allocation(d: "Driver", address: int) -> Region:
    region = d.space.resolve(address, 0, pageable=False)
    require(region and region.address == address)
    return d.space.regions[address]


def cuMemAlloc(d: "Driver", out: int, size: int) -> None:
    _allocate(d, out, size, Kind.DEVICE)


def cuMemAllocHost(d: "Driver", out: int, size: int) -> None:
    _allocate(d, out, size, Kind.PINNED)


def cuMemAllocManaged(d: "Driver", out: int, size: int) -> None:
    _allocate(d, out, size, Kind.MANAGED)


def cuMemHostGetDevicePointer(d: "Driver", out: int, address: int) -> None:
    region = d.space.resolve(address, 1, pageable=False)
    require(region and region.kind is Kind.PINNED)
    put64(out, address)


def cuMemFree(d: "Driver", address: int) -> None:
    if address:
        cuCtxSynchronize(d)
        cuMemFreeAsync(d, address, 1)
        cuStreamSynchronize(d, 1)


cuMemHostAlloc = cuMemAllocHost
cuMemFreeHost = cuMemFree


def cuMemGetInfo(d: "Driver", free: int, total: int) -> None:
    device = d.devices[d.context().ordinal]
    put64(free, device.free[Kind.DEVICE])
    put64(total, device.capacity)


def cuDeviceGetMemPool(d: "Driver", out: int, device: Int) -> None:
    put64(out, d.handle(d.device(device).default_pool))


cuDeviceGetDefaultMemPool = cuDeviceGetMemPool


def _new_pool(d: "Driver", allocation_type: int, location: int) -> Pool:
    on_device = get32(location) == 1
    kind = Kind.MANAGED if allocation_type == 2 else Kind.DEVICE if on_device else Kind.PINNED
    return Pool(d.device(get32(location + 4) if on_device else 0), kind)


def cuMemGetMemPool(d: "Driver", out: int, location: int, allocation_type: Int) -> None:
    put64(out, d.handle(_new_pool(d, allocation_type, location)))


def cuMemPoolCreate(d: "Driver", out: int, properties: int) -> None:
    put64(out, d.handle(_new_pool(d, get32(properties), properties + 8)))


def cuMemPoolDestroy(d: "Driver", pool: int) -> None:
    d.destroy(pool, Pool)


def cuMemPoolGetAttribute(d: "Driver", handle: int, attribute: Int, out: int) -> None:
    pool = d.lookup(handle, Pool)
    value = (pool.attributes | {5: pool.reserved, 7: pool.used}).get(attribute, 0)
    (put32 if attribute < 4 else put64)(out, value)


def cuMemPoolSetAttribute(d: "Driver", pool: int, attribute: Int, value: int) -> None:
    d.lookup(pool, Pool).attributes[attribute] = (get32 if attribute < 4 else get64)(value)


def cuMemPoolSetAccess(d: "Driver", pool: int) -> None:
    d.lookup(pool, Pool)


def cuMemPoolTrimTo(d: "Driver", pool: int, keep: int) -> None:
    d.lookup(pool, Pool).trim(keep)


def cuMemAllocFromPoolAsync(d: "Driver", out: int, size: int, pool: int, handle: int) -> None:
    stream = d.stream(handle)
    stream.context.raise_error()
    put64(out, d.lookup(pool, Pool).allocate(size, stream).address if size else 0)


def cuMemAllocAsync(d: "Driver", out: int, size: int, stream: int) -> None:
    pool = d.devices[d.stream(stream).context.ordinal].default_pool
    cuMemAllocFromPoolAsync(d, out, size, d.handle(pool), stream)


def cuMemFreeAsync(d: "Driver", address: int, handle: int) -> None:
    stream = d.stream(handle)
    if address:
        region = _allocation(d, address)
        if region.pool:
            region.pool.free(region, stream.enqueue())
        else:
            region.allocated = False
            stream.enqueue(lambda: region.device.release(region))


def cuPointerGetAttributes(d: "Driver", count: Int, names: int, outs: int, address: int) -> None:
    for index in range(count):
        _describe(d, get64(outs + 8 * index), get32(names + 4 * index), address)


def cuPointerGetAttribute(d: "Driver", out: int, name: Int, address: int) -> None:
    d.space.resolve(address, 1, pageable=False)
    _describe(d, out, name, address)


def cuMemGetAddressRange(d: "Driver", start: int, size: int, address: int) -> None:
    cuPointerGetAttribute(d, start, 11, address)
    cuPointerGetAttribute(d, size, 12, address)


def _describe(d: "Driver", out: int, name: int, address: int) -> None:
    region = d.space.find(address)
    values = {9: -2}
    if region and region.allocated:
        values = {
            1: 0 if region.pool else d.handle(d.contexts[region.device.ordinal]),  # CONTEXT
            2: _HOST if region.kind is Kind.PINNED else _DEVICE,  # MEMORY_TYPE
            3: address,  # DEVICE_POINTER
            4: 0 if region.kind is Kind.DEVICE else address,  # HOST_POINTER
            8: region.kind is Kind.MANAGED,  # IS_MANAGED
            9: region.device.ordinal,  # DEVICE_ORDINAL
            11: region.address,  # RANGE_START_ADDR
            12: region.size,  # RANGE_SIZE
        }
    require(name in (1, 2, 3, 4, 8, 9, 11, 12), Status.NOT_SUPPORTED)
    (put32 if name in (2, 8, 9) else put64)(out, values.get(name, 0))


def _queue(d: "Driver", handle: int, action: Callable[[], object], *regions: Region | None) -> None:
    def checked() -> None:
        require(all(region.backed for region in regions if region), Status.ILLEGAL_ADDRESS)
        action()

    d.context()
    d.stream(handle).context.raise_error()
    d.stream(handle).enqueue(checked)


def _rows(address: int, pitch: int, width: int, height: int) -> Any:
    span: Any = (ctypes.c_char * 2**62).from_address(address)
    return np.ndarray((height, width), np.uint8, span, strides=(pitch, 1))


def _copy(
    d: "Driver",
    to: tuple[int, int, int],
    source: tuple[int, int, int],
    width: int,
    height: int,
    stream: int,
) -> None:
    """Each side is (address, pitch, memory type)."""
    if not width * height:
        return
    target, origin = (
        d.space.resolve(address, pitch * (height - 1) + width, pageable=kind != _DEVICE)
        for address, pitch, kind in (to, source)
    )
    for trace in d.traces:
        trace.copied += width * height
    destination, data = _rows(*to[:2], width, height), _rows(*source[:2], width, height)
    if target and height == 1 and 0 < (lag := to[0] - source[0]) < width:
        # CUDA leaves this undefined; copy forwards, as hardware may, which repeats the start.
        return _queue(
            d, stream, lambda: np.copyto(destination, np.resize(data[0, :lag], width)), target
        )
    if origin is None:
        if width * height > _STAGED_UPLOAD:
            cuStreamSynchronize(d, stream)
        data = data.copy()
    _queue(d, stream, lambda: np.copyto(destination, data), target, origin)
    if target is None or not any(r and r.kind is not Kind.PINNED for r in (target, origin)):
        cuStreamSynchronize(d, stream)


def _copier(to_type: int, source_type: int, *, queued: bool) -> Callable[..., None]:
    def on_stream(d: "Driver", to: int, source: int, size: int, stream: int) -> None:
        _copy(d, (to, size, to_type), (source, size, source_type), size, 1, stream)

    def on_default_stream(d: "Driver", to: int, source: int, size: int) -> None:
        on_stream(d, to, source, size, 0)
        regions = d.space.find(to), d.space.find(source)
        if not all(region and region.kind is Kind.DEVICE for region in regions):
            cuStreamSynchronize(d, 0)

    return on_stream if queued else on_default_stream


def cuMemcpy2DAsync(d: "Driver", parameters: int, stream: int) -> None:
    width, height = get64(parameters + 2 * _SIDE.size), get64(parameters + 2 * _SIDE.size + 8)
    sides = []
    for offset in (_SIDE.size, 0):
        fields = _SIDE.unpack(ctypes.string_at(parameters + offset, _SIDE.size))
        x, y, kind, host, device, _, pitch = fields
        require(kind in (_HOST, _DEVICE, _UNIFIED) and width + x <= pitch <= MAX_PITCH)
        sides.append(((host if kind == _HOST else device) + y * pitch + x, pitch, kind))
    _copy(d, sides[0], sides[1], width, height, stream)


def _filler(unit: int, *, queued: bool) -> Callable[..., None]:
    def on_stream(d: "Driver", address: int, value: Int, count: int, stream: int) -> None:
        if count:
            require(address % unit == 0)
            region = d.space.resolve(address, count * unit, pageable=False)
            words = _rows(address, count * unit, count * unit, 1).view(f"u{unit}")
            _queue(d, stream, lambda: words.fill(value % 256**unit), region)

    def on_default_stream(d: "Driver", address: int, value: Int, count: int) -> None:
        on_stream(d, address, value, count, 0)
        if count and (region := d.space.find(address)) and region.kind is not Kind.DEVICE:
            cuStreamSynchronize(d, 0)

    return on_stream if queued else on_default_stream


def cuStreamWriteValue32(d: "Driver", stream: int, address: int, value: Int) -> None:
    _filler(4, queued=True)(d, address, value, 1, stream)


for _suffix, _queued in (("", False), ("Async", True)):
    for _name, _types in {
        "": (_UNIFIED, _UNIFIED),
        "HtoD": (_DEVICE, _HOST),
        "DtoH": (_HOST, _DEVICE),
        "DtoD": (_DEVICE, _DEVICE),
    }.items():
        globals()[f"cuMemcpy{_name}{_suffix}"] = _copier(*_types, queued=_queued)
    for _unit in (1, 2, 4):
        globals()[f"cuMemsetD{8 * _unit}{_suffix}"] = _filler(_unit, queued=_queued)
