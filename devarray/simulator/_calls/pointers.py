"""Questions about a pointer, and the handles that are made from one."""

import ctypes
import enum

from devarray.simulator._abi import Int, get32, get64, put32, put64
from devarray.simulator._driver import Driver
from devarray.simulator._memory import Kind, Pool
from devarray.simulator._model import TEXTURE_ALIGNMENT
from devarray.simulator._operands import access_from
from devarray.simulator._scheduler import Context
from devarray.simulator._status import Status, require

# CUmemorytype
HOST, DEVICE, UNIFIED = 1, 2, 4
_NO_DEVICE = -2
_LINEAR = 2  # CU_RESOURCE_TYPE_LINEAR


class _Name(enum.IntEnum):
    CONTEXT = 1
    MEMORY_TYPE = 2
    DEVICE_POINTER = 3
    HOST_POINTER = 4
    SYNC_MEMOPS = 6
    BUFFER_ID = 7
    IS_MANAGED = 8
    DEVICE_ORDINAL = 9
    IS_LEGACY_CUDA_IPC_CAPABLE = 10
    RANGE_START_ADDR = 11
    RANGE_SIZE = 12
    MAPPED = 13
    IS_GPU_DIRECT_RDMA_CAPABLE = 15
    ACCESS_FLAGS = 16
    MEMPOOL_HANDLE = 17
    MAPPING_SIZE = 18
    MAPPING_BASE_ADDR = 19


def _put8(address: int, value: int) -> None:
    ctypes.c_uint8.from_address(address).value = value


_WRITERS = dict.fromkeys(map(int, _Name), put64) | {
    _Name.MEMORY_TYPE: put32,
    _Name.IS_MANAGED: put32,
    _Name.DEVICE_ORDINAL: put32,
    _Name.ACCESS_FLAGS: put32,
    # Callers pass a zeroed bool or int for these, and one byte suits both.
    _Name.SYNC_MEMOPS: _put8,
    _Name.IS_LEGACY_CUDA_IPC_CAPABLE: _put8,
    _Name.MAPPED: _put8,
    _Name.IS_GPU_DIRECT_RDMA_CAPABLE: _put8,
}


def _describe(d: Driver, address: int) -> dict[int, int]:
    """The attributes of `address`, but for some that are 0; none if the driver does not know it."""
    region = d.regions.find(address)
    if region and region.allocated and address < region.address + region.size:
        whole = mapped = region.address, region.size
        ipc = rdma = region.kind is Kind.DEVICE and isinstance(region.owner, Context)
    elif mappings := d.virtual.mappings(address, 1):
        mapping, reservation = mappings[0], d.virtual.reservation(address)
        whole, mapped = (reservation.address, reservation.size), (mapping.address, mapping.size)
        region, ipc, rdma = mapping.memory.region, False, mapping.memory.for_rdma
    elif reserved := d.virtual.find(address):  # only MAPPED tells it from usable memory
        whole = reserved.address, reserved.size
        return {
            _Name.MEMORY_TYPE: DEVICE,
            _Name.RANGE_START_ADDR: whole[0],
            _Name.RANGE_SIZE: whole[1],
        }
    else:
        return {}
    owner, stack = region.owner, d.thread.contexts
    live_pool = isinstance(owner, Pool) and d.has_handle(owner)
    return {
        _Name.CONTEXT: d.handle(owner) if isinstance(owner, Context) else 0,
        _Name.MEMORY_TYPE: HOST if region.kind is Kind.PINNED else DEVICE,
        _Name.DEVICE_POINTER: address,
        _Name.HOST_POINTER: 0 if region.kind is Kind.DEVICE else address,
        _Name.BUFFER_ID: region.buffer_id,
        _Name.IS_MANAGED: region.kind is Kind.MANAGED,
        _Name.DEVICE_ORDINAL: region.device.ordinal,
        _Name.IS_LEGACY_CUDA_IPC_CAPABLE: ipc,
        _Name.RANGE_START_ADDR: whole[0],
        _Name.RANGE_SIZE: whole[1],
        _Name.MAPPED: True,
        _Name.IS_GPU_DIRECT_RDMA_CAPABLE: rdma,
        _Name.ACCESS_FLAGS: access_from(d, stack[-1], address, 1) if stack else 0,
        _Name.MEMPOOL_HANDLE: d.handle(owner) if live_pool else 0,
        _Name.MAPPING_BASE_ADDR: mapped[0],
        _Name.MAPPING_SIZE: mapped[1],
    }


def _known(d: Driver, address: int) -> dict[int, int]:
    values = _describe(d, address)
    require(values)
    return values


def _put(out: int, name: int, values: dict[int, int]) -> None:
    require(name in _WRITERS, Status.NOT_SUPPORTED)
    _WRITERS[name](out, values.get(name, 0))


def cuPointerGetAttributes(d: Driver, count: Int, names: int, outs: int, address: int) -> None:
    values = _describe(d, address) or {_Name.DEVICE_ORDINAL: _NO_DEVICE}
    for index in range(count):
        _put(get64(outs + 8 * index), get32(names + 4 * index), values)


def cuPointerGetAttribute(d: Driver, out: int, name: Int, address: int) -> None:
    _put(out, name, _known(d, address))


def cuMemGetAddressRange(d: Driver, start: int, size: int, address: int) -> None:
    values = _describe(d, address)
    require(values.get(_Name.MAPPED), Status.NOT_FOUND)
    put64(start, values[_Name.MAPPING_BASE_ADDR])
    put64(size, values[_Name.MAPPING_SIZE])


def cuIpcGetMemHandle(d: Driver, out: int, address: int) -> None:
    d.context()
    values = _known(d, address)
    require(values.get(_Name.IS_LEGACY_CUDA_IPC_CAPABLE))
    ctypes.memmove(out, values[_Name.BUFFER_ID].to_bytes(64, "little"), 64)


class _Texture:
    """No kernel samples it, so only its making is checked."""


def cuTexObjectCreate(d: Driver, out: int, resource: int) -> None:
    d.context()
    require(get32(resource) == _LINEAR, Status.NOT_SUPPORTED)
    address = get64(resource + 8)
    require(_known(d, address).get(_Name.MAPPED) and address % TEXTURE_ALIGNMENT == 0)
    put64(out, d.handle(_Texture()))


def cuTexObjectDestroy(d: Driver, texture: int) -> None:
    d.forget(d.lookup(texture, _Texture))
