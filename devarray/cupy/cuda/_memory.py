"""CuPy's pointers, allocators and pools. Raw memory is a DeviceArray of bytes, so it is checked."""

import contextlib
import copy
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import SupportsInt

from cuda.bindings import driver as cu
from cuda.core import Buffer, MemoryResource

from devarray import DeviceArray, _extend
from devarray import OutOfMemoryError as OutOfMemoryError
from devarray._extend import PLAIN_MEMORY, StreamLike, current_ordinal
from devarray.cupy.cuda import _runtime as runtime
from devarray.cupy.cuda._device import Device
from devarray.cupy.cuda._stream import get_current_stream, handle_of

Allocator = Callable[[int], "MemoryPointer"]
Address = SupportsInt | ctypes.c_void_p
_POOL_UNIT = 512


class _Located:
    ptr: int
    device_id: int

    @property
    def device(self) -> Device:
        """The device that holds the memory."""
        return Device(self.device_id)

    def __int__(self) -> int:
        return self.ptr


class BaseMemory(_Located):
    """`size` bytes at `ptr` on device `device_id`."""

    size: int
    _readonly = False


class UnownedMemory(BaseMemory):
    """Memory that `owner` keeps alive. Its device is looked up unless it is given."""

    def __init__(self, ptr: int, size: int, owner: object, device_id: int = -1) -> None:
        self.ptr, self.size, self._owner = int(ptr), size, owner
        if device_id < 0 and self.ptr:
            device_id = runtime.pointerGetAttributes(self.ptr).device
        self.device_id = current_ordinal() if device_id < 0 else device_id


class Memory(UnownedMemory):
    """New memory on the current device."""

    def __init__(self, size: int, *, _resource: MemoryResource | None = PLAIN_MEMORY) -> None:
        array = DeviceArray.empty(size, "uint8", memory_resource=_resource)
        super().__init__(array.data_ptr(), size, array, current_ordinal())


class MemoryPointer(_Located):
    """The address `ptr`, `offset` bytes into `mem`, which it keeps alive."""

    _claim: object = None  # for an array's pointer, what keeps the array's memory alive

    def __init__(self, mem: BaseMemory, offset: int) -> None:
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset: int) -> "MemoryPointer":
        moved = copy.copy(self)
        moved.ptr += offset
        return moved

    __radd__ = __add__

    def __sub__(self, offset: int) -> "MemoryPointer":
        return self + -offset

    def copy_from(self, mem: Address, size: int) -> None:
        """Copy `size` bytes here from the host or a device."""
        runtime.memcpy(self.ptr, _address(mem), size, runtime.memcpyDefault)

    copy_from_device = copy_from_host = copy_from

    def copy_to_host(self, mem: Address, size: int) -> None:
        """Copy `size` bytes from here."""
        runtime.memcpy(_address(mem), self.ptr, size, runtime.memcpyDefault)

    def memset(self, value: int, size: int) -> None:
        """Set `size` bytes."""
        runtime.memset(self.ptr, value, size)

    def copy_from_async(self, mem: Address, size: int, stream: StreamLike | None = None) -> None:
        """Queue `copy_from` on `stream`, by default the current one."""
        runtime.memcpyAsync(self.ptr, _address(mem), size, runtime.memcpyDefault, handle_of(stream))

    copy_from_device_async = copy_from_host_async = copy_from_async

    def copy_to_host_async(self, mem: Address, size: int, stream: StreamLike | None = None) -> None:
        """Queue `copy_to_host` on `stream`, by default the current one."""
        runtime.memcpyAsync(_address(mem), self.ptr, size, runtime.memcpyDefault, handle_of(stream))

    def memset_async(self, value: int, size: int, stream: StreamLike | None = None) -> None:
        """Queue `memset` on `stream`, by default the current one."""
        runtime.memsetAsync(self.ptr, value, size, handle_of(stream))


def _address(pointer: Address) -> int:
    return pointer.value or 0 if isinstance(pointer, ctypes.c_void_p) else int(pointer)


def pointer_to(array: DeviceArray) -> MemoryPointer:
    """`array.data`."""
    address, (start, size, claim, given) = array.data_ptr(), _extend.allocation_of(array)
    # An allocator's pointer, or the memptr that the array was made from.
    if address and isinstance(given, MemoryPointer):
        mem = given.mem
    else:
        mem = UnownedMemory(start if address else 0, size, claim, _extend.ordinal_of(array))
        mem._readonly = array.readonly
    pointer = MemoryPointer(mem, address - mem.ptr)
    pointer._claim = claim
    return pointer


class _ManagedResource(MemoryResource):  # type: ignore[misc]
    """cuda.core's own needs CUDA 13."""

    is_device_accessible = is_host_accessible = is_managed = True

    def allocate(self, size: int, *, stream: object = None) -> Buffer:
        everywhere = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
        return Buffer.from_handle(runtime._call(cu.cuMemAllocManaged, size, everywhere), size, self)

    def deallocate(self, ptr: SupportsInt, size: int, *, stream: object = None) -> None:
        _extend.ok(cu.cuMemFree(ptr))


def _malloc(size: int) -> MemoryPointer:
    return MemoryPointer(Memory(size), 0)


def malloc_async(size: int) -> MemoryPointer:
    """An allocator of memory from the device's stream-ordered pool."""
    return MemoryPointer(Memory(size, _resource=None), 0)


def malloc_managed(size: int) -> MemoryPointer:
    """An allocator of managed memory."""
    return MemoryPointer(Memory(size, _resource=_ManagedResource()), 0)


class MemoryPool:
    """It counts and limits what it gives out. devarray does the recycling, after its checks."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        self._allocator = allocator or _malloc
        self._given: weakref.WeakSet[BaseMemory] = weakref.WeakSet()
        self._limits: dict[int, int] = {}  # by device

    def malloc(self, size: int) -> MemoryPointer:
        """The pool's allocator."""
        self._require_room(size)
        pointer = self._allocator(size)
        self._given.add(pointer.mem)
        return pointer

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Refuse to hold more than this of the current device's memory. 0 means no limit."""
        if None not in (size, fraction) or (size or 0) < 0 or not 0 <= (fraction or 0) <= 1:
            raise ValueError("memory limit out of range; pass either bytes or a fraction up to 1")
        self._limits.pop(current_ordinal(), None)
        if limit := int(fraction * runtime.memGetInfo()[1] if fraction else size or 0):
            self._limits[current_ordinal()] = limit

    def get_limit(self) -> int:
        """The limit on the current device, in bytes."""
        return self._limits.get(current_ordinal(), 0)

    def free_all_blocks(self, stream: object = None) -> None:
        """Give the driver all memory that no array uses."""
        _extend.release_memory()

    def used_bytes(self) -> int:
        """What is in use on the current device, in units of 512 bytes."""
        sizes = _extend.live_sizes()  # the default pool's arrays take their memory from the core
        if self is not _default_pool:
            sizes = [mem.size for mem in self._given if mem.device_id == current_ordinal()]
        return sum(map(_rounded, sizes))

    total_bytes = used_bytes

    def free_bytes(self) -> int:
        """0: the pool keeps nothing that is freed."""
        return 0

    n_free_blocks = free_bytes

    def _require_room(self, size: int) -> None:
        if self._limits and (limit := self.get_limit()):
            others = self.used_bytes()
            if size and others + _rounded(size) > limit:
                raise OutOfMemoryError(
                    f"Out of memory allocating {_rounded(size):,} bytes (allocated so far: "
                    f"{others:,} bytes, limit set to: {limit:,} bytes)"
                )


def _rounded(size: int) -> int:
    return -(-size // _POOL_UNIT) * _POOL_UNIT


class MemoryAsyncPool(MemoryPool):
    """A MemoryPool over the device's stream-ordered pool."""

    def __init__(self, pool_handles: object = "current") -> None:
        if pool_handles not in ("current", "default"):
            raise NotImplementedError("only the device's own pool is supported; pass 'current'")
        super().__init__(malloc_async)


class _AllocatorResource:
    is_device_accessible = True

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator

    def allocate(self, size: int, *, stream: object) -> Buffer:
        pointer, current = self.allocator(size), get_current_stream()
        # An allocator is ordered on the current stream, and devarray fills on its own.
        if not current.is_capturing():
            current.synchronize()
        return Buffer.from_handle(pointer.ptr, size, owner=pointer)


class _Choice(threading.local):
    allocator: Allocator | None = None  # this thread's, from using_allocator()


_default_pool = MemoryPool()
_allocator: Allocator = _default_pool.malloc
_choice = _Choice()


def get_default_memory_pool() -> MemoryPool:
    """The pool that arrays come from unless an allocator is chosen."""
    return _default_pool


def get_allocator() -> Allocator:
    """The allocator of this thread's new arrays."""
    return _choice.allocator or _allocator


def set_allocator(allocator: Allocator | None = None) -> None:
    """Choose the allocator for all threads. None means no pool."""
    global _allocator
    if _choice.allocator is not None:
        raise ValueError("Can't change the global allocator inside `using_allocator`")
    _allocator = allocator or _malloc


@contextlib.contextmanager
def using_allocator(allocator: Allocator | None = None) -> Iterator[None]:
    """Choose this thread's allocator for a block."""
    previous, _choice.allocator = _choice.allocator, allocator or _malloc
    try:
        yield
    finally:
        _choice.allocator = previous


def alloc(size: int) -> MemoryPointer:
    """Memory from the current allocator."""
    return get_allocator()(size)


def resource_for(size: int) -> MemoryResource | None:
    """The current allocator, as the `memory_resource=` of an array of `size` bytes."""
    allocator = get_allocator()
    if allocator == _default_pool.malloc:
        _default_pool._require_room(size)
    elif allocator is not _malloc:
        return None if allocator is malloc_async else _AllocatorResource(allocator)
    return PLAIN_MEMORY
