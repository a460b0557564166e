"""Page-locked host memory."""

import ctypes
from collections.abc import Callable

from cuda.core import LegacyPinnedMemoryResource

from devarray.cupy.cuda._memory import Memory

Allocator = Callable[[int], object]


def _malloc(size: int) -> object:
    mem = Memory(max(size, 1), _resource=LegacyPinnedMemoryResource())
    buffer = (ctypes.c_char * size).from_address(mem.ptr)
    vars(buffer).update(mem=mem, ptr=mem.ptr)
    return buffer


class PinnedMemoryPool:
    """It keeps nothing that is freed."""

    def __init__(self, allocator: Allocator = _malloc) -> None:
        self._allocator = allocator

    def malloc(self, size: int) -> object:
        """The pool's allocator."""
        return self._allocator(size)

    def free_all_blocks(self) -> None:
        """There are none to free."""

    def n_free_blocks(self) -> int:
        """0."""
        return 0


_default_pool = PinnedMemoryPool()
_allocator: Allocator = _default_pool.malloc


def get_default_pinned_memory_pool() -> PinnedMemoryPool:
    """The pool that alloc_pinned_memory() uses unless an allocator is chosen."""
    return _default_pool


def set_pinned_memory_allocator(allocator: Allocator | None = None) -> None:
    """Choose what alloc_pinned_memory() calls. Transfers use devarray's own staging buffers."""
    global _allocator
    _allocator = allocator or _malloc


def alloc_pinned_memory(size: int) -> object:
    """Host memory with the buffer protocol and a `ptr`."""
    return _allocator(size)
