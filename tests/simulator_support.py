"""Driver calls that the simulator's own tests share. They use no DeviceArray."""

import contextlib
import ctypes

import numpy as np
from cuda.bindings import driver as cu
from support import ok

PAGE = 2 << 20
_ON_DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def status(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def attribute(address, name):
    which = getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(ok(cu.cuPointerGetAttribute(which, address)))


def host_bytes(address, count):
    return np.frombuffer((ctypes.c_char * count).from_address(int(address)), "u1")


def location(device):
    where = cu.CUmemLocation()
    where.type, where.id = _ON_DEVICE, device
    return where


def grant(device, flags=3):
    description = cu.CUmemAccessDesc()
    description.location.type, description.location.id = _ON_DEVICE, device
    description.flags = cu.CUmemAccess_flags(flags)
    return [description]


def pinned_pool():
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
    return ok(cu.cuMemPoolCreate(properties))


def page_properties():
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = _ON_DEVICE
    return properties


def map_page(address):
    """Map one new page, which device 0 may write and which lives as long as its mapping."""
    handle = ok(cu.cuMemCreate(PAGE, page_properties(), 0))
    ok(cu.cuMemMap(address, PAGE, 0, handle, 0))
    ok(cu.cuMemRelease(handle))
    ok(cu.cuMemSetAccess(address, PAGE, grant(0), 1))


@contextlib.contextmanager
def mapped_pages(count):
    """The address of `count` pages, each its own mapping, with 8 GiB unmapped on either side."""
    size = (16 << 30) + count * PAGE
    start = int(ok(cu.cuMemAddressReserve(size, 0, 0, 0)))
    address = start + (8 << 30)
    for page in range(count):
        map_page(address + page * PAGE)
    try:
        yield address
    finally:
        ok(cu.cuCtxSynchronize())
        ok(cu.cuMemUnmap(address, count * PAGE))
        ok(cu.cuMemAddressFree(start, size))


@contextlib.contextmanager
def allocated(size):
    """Zeroed memory from cuMemAlloc."""
    address = int(ok(cu.cuMemAlloc(size)))
    ok(cu.cuMemsetD8(address, 0, size))
    ok(cu.cuCtxSynchronize())
    try:
        yield address
    finally:
        ok(cu.cuMemFree(address))


def new_context():
    """Create a context on device 0, and make it current."""
    return ok(cu.cuCtxCreate(None, 0, 0) if cu.CUDA_VERSION >= 13000 else cu.cuCtxCreate(0, 0))
