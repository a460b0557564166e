"""Pinned host memory. It is never freed, because that would wait for every stream."""

import ctypes
import threading
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from devarray._cuda.driver import RELAXED, ok

SMALL_BUFFER, LARGE_BUFFER = 512 << 10, 2 << 20


class Pinned:
    __slots__ = ("address", "size", "raw", "view")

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
        self._small: list[Pinned] = []
        self._large: list[Pinned] = []
        self.streams: list[cu.CUstream] = []
        self.helpers = threading.Lock()  # held by the one transfer that uses threads

    def take(self, size: int) -> Pinned:
        """A buffer of `size` bytes or more, up to LARGE_BUFFER. Needs the device current."""
        small = size <= SMALL_BUFFER
        try:
            return (self._small if small else self._large).pop()
        except IndexError:
            return Pinned(SMALL_BUFFER if small else LARGE_BUFFER)

    def give(self, buffer: Pinned) -> None:
        """Take back a buffer that no copy is using."""
        (self._small if buffer.size == SMALL_BUFFER else self._large).append(buffer)


class Outbox:
    """Bytes on their way to new allocations. Neighbours share a copy, and all share one wait.

    Write to `view[used:]`, then call `commit`. The caller provides the lock. A finalizer may
    `flush` in between, or in the middle of any method.
    """

    def __init__(self, stream: cu.CUstream) -> None:
        buffer = Pinned(SMALL_BUFFER)
        self.view, self.used = buffer.view, 0
        self.pending = False  # the stream has work that nobody has waited for
        self._stream, self._address = stream, buffer.address
        self._runs: list[list[int]] = []  # device address, offset in the buffer, size
        self._home: object = None
        self._end = 0
        self._flushing = False

    def commit(self, at: int, size: int, home: object, address: int) -> None:
        """Have `view[at : at + size]` go to `address`.

        `home` stands for the driver's allocation there, as one copy cannot span two.
        """
        run = [address, at, size]
        # From here to the last line, neither Ctrl-C nor the collector can come in between.
        self.used = at + size
        self.pending = True
        if address == self._end and home is self._home and self._runs:
            self._end += size
            self._runs[-1][2] += size
        else:
            self._home = home
            self._end = address + size
            self._runs.append(run)

    def send(self, parts: Iterable[tuple[int, bytes]]) -> None:
        """Queue a copy of some bytes to each address. Needs the device current."""
        for address, data in parts:
            if self.used + len(data) > SMALL_BUFFER:
                self.flush()
            if data:
                at = self.used
                self.view[at : at + len(data)] = data
                self.commit(at, len(data), object(), address)
        self.flush(wait=False)

    def flush(self, wait: bool = True) -> None:
        """Queue the copies, and finish all work on the stream. Needs the device current."""
        interrupts, runs = self._flushing, self._runs
        try:
            self._flushing = True
            while runs:
                address, at, size = runs[0]
                if (result := cu.cuMemcpyAsync(address, self._address + at, size, self._stream))[0]:
                    ok(result)
                del runs[:1]
        finally:
            self._flushing = interrupts
        if not wait:
            return
        mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1]  # or it would end a capture
        try:
            result = cu.cuStreamSynchronize(self._stream)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
        if result[0]:
            ok(result)
        if not interrupts:  # else a copy from the buffer may be about to start
            self.used = 0
            self.pending = False
