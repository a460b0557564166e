"""Pinned host memory. It is never freed, because that would wait for every stream."""

import ctypes
import threading
from typing import Any

from cuda.bindings import driver as cu

from devarray._cuda.driver import ok, relaxed

SMALL_BUFFER, LARGE_BUFFER = 512 << 10, 2 << 20


class Pinned:
    __slots__ = ("address", "size", "raw", "view")

    @relaxed
    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(ok(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))
        self.raw: Any = (ctypes.c_char * size).from_address(self.address)  # its slices are bytes
        self.view = memoryview(self.raw).cast("B")


class Staging:
    """Buffers and streams on loan. Each transfer takes its own, so none waits for another.

    That covers a finalizer that starts a transfer in the middle of one.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[Pinned]] = {SMALL_BUFFER: [], LARGE_BUFFER: []}
        self.streams: list[cu.CUstream] = []
        self.helpers = threading.Lock()  # held by the one transfer that uses threads

    def take(self, size: int) -> Pinned:
        """A buffer of `size` bytes or more, up to LARGE_BUFFER. Needs the device current."""
        size = SMALL_BUFFER if size <= SMALL_BUFFER else LARGE_BUFFER
        try:
            return self._free[size].pop()
        except IndexError:
            return Pinned(size)

    def give(self, buffer: Pinned) -> None:
        """Take back a buffer that no copy is using."""
        self._free[buffer.size].append(buffer)
