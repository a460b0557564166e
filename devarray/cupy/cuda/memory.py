"""CuPy's pointers, allocators and pools. Raw memory is a DeviceArray of bytes, so it is checked."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cuda.core import Buffer, ManagedMemoryResource

from devarray._array import DeviceArray
from devarray._context import current_ordinal, gpu_for
from devarray._errors import OutOfMemoryError as OutOfMemoryError
from devarray._heap import heap_of
from devarray.cupy.cuda import runtime
from devarray.cupy.cuda.device import Device
from devarray.cupy.cuda.stream import get_current_stream

Allocator = Callable[[int], "MemoryPointer"]
_POOL_UNIT = 512


class BaseMemory:
    ptr: int
    size: int
    device_id: int
    readonly = False

    @property
    def device(self) -> Device:
        return Device(self.device_id)

    def __int__(self) -> int:
        return self.ptr


class UnownedMemory(BaseMemory):
    def __init__(self, ptr: int, size: int, owner: object, device_id: int = -1) -> None:
        self.ptr, self.size, self._owner = int(ptr), size, owner
        self.device_id = current_ordinal() if device_id < 0 else device_id


class Memory(UnownedMemory):
    def __init__(self, size: int, *, _resource: Any = None) -> None:
        array = DeviceArray.empty(size, "uint8", memory_resource=_resource)
        super().__init__(array.data_ptr(), size, array)


class MemoryPointer:
    def __init__(self, mem: BaseMemory, offset: int) -> None:
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    @property
    def device(self) -> Device:
        return Device(self.device_id)

    def __int__(self) -> int:
        return self.ptr

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    __radd__ = __add__

    def __sub__(self, offset: int) -> "MemoryPointer":
        return self + -offset

    def copy_from(self, mem: Any, size: int) -> None:
        runtime.memcpy(self.ptr, _address(mem), size, runtime.memcpyDefault)

    copy_from_device = copy_from_host = copy_from

    def copy_to_host(self, mem: Any, size: int) -> None:
        runtime.memcpy(_address(mem), self.ptr, size, runtime.memcpyDefault)

    def memset(self, value: int, size: int) -> None:
        runtime.memset(self.ptr, value, size)


def _address(pointer: Any) -> int:
    return int(getattr(pointer, "value", pointer))  # ctypes.c_void_p has a value


def pointer_to(array: DeviceArray) -> MemoryPointer:
    address, lease = array.data_ptr(), array._open()
    block = lease.block
    low, high = block.layout.bounds
    start = block.address + low if address else 0
    mem = UnownedMemory(start, high - low, lease, block.heap.gpu.ordinal)
    mem.readonly = array.readonly
    return MemoryPointer(mem, address - start)


def malloc_async(size: int) -> MemoryPointer:
    return MemoryPointer(Memory(size), 0)


def malloc_managed(size: int) -> MemoryPointer:
    with gpu_for(None).current():
        return MemoryPointer(Memory(size, _resource=ManagedMemoryResource()), 0)


class MemoryPool:
    """All pools are views of devarray's memory on the current device."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        self.malloc = allocator or malloc_async

    def free_all_blocks(self, stream: object = None) -> None:
        heap_of(gpu_for(None)).drain(keep_spares=False)

    def used_bytes(self) -> int:
        heap = heap_of(gpu_for(None))
        return _pool_bytes(set(heap.blocks.copy().values()).difference(heap.dropped.copy()))

    def total_bytes(self) -> int:
        return _pool_bytes(heap_of(gpu_for(None)).blocks.copy().values())

    def free_bytes(self) -> int:
        return self.total_bytes() - self.used_bytes()


class MemoryAsyncPool(MemoryPool):
    def __init__(self, pool_handles: object = "current") -> None:
        if pool_handles not in ("current", "default"):
            raise NotImplementedError("only the device's own pool is supported; pass 'current'")
        super().__init__()


class PinnedMemoryPool:
    """No array's memory comes from it, so it is always empty."""

    def free_all_blocks(self) -> None:
        pass

    def n_free_blocks(self) -> int:
        return 0


def _pool_bytes(blocks: Any) -> int:
    return sum(-(-block.layout.nbytes // _POOL_UNIT) * _POOL_UNIT for block in blocks)


class _Choice(threading.local):
    allocator: Allocator | None = None  # this thread's, from using_allocator()


class _AllocatorResource:
    is_device_accessible = True

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator

    def allocate(self, size: int, *, stream: object) -> Buffer:
        pointer = self.allocator(size)
        # An allocator is ordered on the current stream, and devarray fills on its own.
        runtime.streamSynchronize(get_current_stream().ptr)
        return Buffer.from_handle(pointer.ptr, size, owner=pointer)


_choice = _Choice()
_allocator: Allocator = malloc_async
_default_pool, _default_pinned_pool = MemoryPool(), PinnedMemoryPool()


def get_default_memory_pool() -> MemoryPool:
    return _default_pool


def get_default_pinned_memory_pool() -> PinnedMemoryPool:
    return _default_pinned_pool


def get_allocator() -> Allocator:
    return _choice.allocator or _allocator


def set_allocator(allocator: Allocator | None = None) -> None:
    global _allocator
    _allocator = allocator or malloc_async


@contextlib.contextmanager
def using_allocator(allocator: Allocator | None = None) -> Iterator[None]:
    previous, _choice.allocator = _choice.allocator, allocator or malloc_async
    try:
        yield
    finally:
        _choice.allocator = previous


def alloc(size: int) -> MemoryPointer:
    return get_allocator()(size)


def current_resource() -> _AllocatorResource | None:
    allocator = get_allocator()
    return None if allocator is malloc_async else _AllocatorResource(allocator)
