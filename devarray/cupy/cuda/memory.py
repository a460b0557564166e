"""CuPy's pointers, allocators and pools. Raw memory is a DeviceArray of bytes, so it is checked."""

import contextlib
import copy
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.core import Buffer, LegacyPinnedMemoryResource, ManagedMemoryResource

from devarray import DeviceArray, _extend
from devarray import OutOfMemoryError as OutOfMemoryError
from devarray._extend import current_ordinal, stream_handle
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
    def __init__(self, size: int, *, _resource: Any = _extend.PLAIN_MEMORY) -> None:
        array = DeviceArray.empty(size, "uint8", memory_resource=_resource)
        super().__init__(array.data_ptr(), size, array)


class MemoryPointer:
    _claim: object = None

    def __init__(self, mem: BaseMemory, offset: int) -> None:
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    @property
    def device(self) -> Device:
        return Device(self.device_id)

    def __int__(self) -> int:
        return self.ptr

    def __add__(self, offset: int) -> "MemoryPointer":
        moved = copy.copy(self)
        moved.ptr += offset
        return moved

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

    def copy_from_async(self, mem: Any, size: int, stream: Any = None) -> None:
        runtime.memcpyAsync(self.ptr, _address(mem), size, runtime.memcpyDefault, _handle(stream))

    copy_from_device_async = copy_from_host_async = copy_from_async

    def copy_to_host_async(self, mem: Any, size: int, stream: Any = None) -> None:
        runtime.memcpyAsync(_address(mem), self.ptr, size, runtime.memcpyDefault, _handle(stream))

    def memset_async(self, value: int, size: int, stream: Any = None) -> None:
        runtime.memsetAsync(self.ptr, value, size, _handle(stream))


def _handle(stream: Any) -> int:
    return stream_handle(stream or get_current_stream())


def _address(pointer: Any) -> int:
    return int(getattr(pointer, "value", pointer))  # ctypes.c_void_p has a value


def pointer_to(array: DeviceArray) -> MemoryPointer:
    address, (start, size, claim, given) = array.data_ptr(), _extend.allocation_of(array)
    if address and isinstance(given, MemoryPointer):
        pointer = MemoryPointer(given.mem, address - given.mem.ptr)
        pointer._claim = claim
        return pointer
    start = start if address else 0
    mem = UnownedMemory(start, size, claim, _extend.ordinal_of(array))
    mem.readonly = array.readonly
    return MemoryPointer(mem, address - start)


def malloc_async(size: int) -> MemoryPointer:
    return MemoryPointer(Memory(size), 0)


def malloc_managed(size: int) -> MemoryPointer:
    with _extend.in_context():
        return MemoryPointer(Memory(size, _resource=ManagedMemoryResource()), 0)


def alloc_pinned_memory(size: int) -> Any:
    """Host memory with the buffer protocol and a `ptr`."""
    mem = Memory(max(size, 1), _resource=LegacyPinnedMemoryResource())
    buffer: Any = (ctypes.c_char * size).from_address(mem.ptr)
    buffer.mem, buffer.ptr = mem, mem.ptr
    return buffer


class MemoryPool:
    """It counts what it gives out. devarray does the recycling, after its checks."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        self._allocator = allocator or malloc_async
        self._given: weakref.WeakSet[BaseMemory] = weakref.WeakSet()

    def malloc(self, size: int) -> MemoryPointer:
        pointer = self._allocator(size)
        self._given.add(pointer.mem)
        return pointer

    def free_all_blocks(self, stream: object = None) -> None:
        _extend.release_memory()

    def used_bytes(self) -> int:
        return sum(-(-size // _POOL_UNIT) * _POOL_UNIT for size in self._sizes())

    total_bytes = used_bytes

    def free_bytes(self) -> int:
        return 0

    n_free_blocks = free_bytes

    def _sizes(self) -> list[int]:
        sizes = _extend.live_sizes()
        if self is _default_pool:
            return sizes
        return [mem.size for mem in self._given if mem.device_id == current_ordinal()]


class MemoryAsyncPool(MemoryPool):
    def __init__(self, pool_handles: object = "current") -> None:
        if pool_handles not in ("current", "default"):
            raise NotImplementedError("only the device's own pool is supported; pass 'current'")
        super().__init__()


class PinnedMemoryPool:
    """It keeps nothing that is freed."""

    malloc = staticmethod(alloc_pinned_memory)

    def free_all_blocks(self) -> None:
        pass

    def n_free_blocks(self) -> int:
        return 0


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
    return _extend.PLAIN_MEMORY if allocator is malloc_async else _AllocatorResource(allocator)
