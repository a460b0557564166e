"""Pinned host memory. It is never freed, because that would wait for every stream."""

import ctypes
import threading
from collections.abc import Callable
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
    """Buffers, streams and events on loan. Each transfer takes its own, so none waits for another.

    That covers a finalizer that starts a transfer in the middle of one.
    """

    def __init__(self) -> None:
        self._small: list[Pinned] = []
        self._large: list[Pinned] = []
        self.streams: list[cu.CUstream] = []
        self.events: list[cu.CUevent] = []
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

    It is aimed at a window of free device memory. To fill the window from `next` on, and up to
    `limit` at most, write to `view[next - shift:]`, move `next` and set `pending`.

    The caller provides the lock, and the context for any method that copies. A finalizer may
    `flush` at any point.
    """

    def __init__(self, stream: cu.CUstream) -> None:
        buffer = Pinned(SMALL_BUFFER)
        self._stream, self._address, self.view = stream, buffer.address, buffer.view
        self.pending: object = False  # true if there is work that nobody has waited for
        self.next = self.limit = self.shift = 0
        self._unsent = self.end = 0

    def aim(self, start: int, end: int) -> None:
        """Send what is in the window, and take another."""
        self.start()
        shift = self.shift + start - self.next
        limit = min(end, shift + SMALL_BUFFER)
        self.next, self._unsent, self.end = start, start, end
        self.shift, self.limit = shift, limit

    def rewind(self) -> None:
        """Use the buffer from its beginning again. Call it right after `flush`."""
        self.shift, self.limit = self.next, min(self.end, self.next + SMALL_BUFFER)

    def send(self, address: int, data: bytes) -> None:
        """Queue a copy to an address outside the window."""
        self.start()
        if self.next - self.shift + len(data) > SMALL_BUFFER:
            self.flush()
            self.rewind()
        at, shift = self.next - self.shift, self.shift - len(data)
        self.shift, self.limit = shift, min(self.end, shift + SMALL_BUFFER)
        self.view[at : at + len(data)] = data
        try:
            ok(cu.cuMemcpyAsync(address, self._address + at, len(data), self._stream))
        finally:
            self.pending = True

    def start(self) -> None:
        """Queue what is in the window."""
        if (address := self._unsent) != (end := self.next):
            # No call comes first, or a finalizer's write to these arrays could be overwritten.
            source = self._address + address - self.shift
            if (result := cu.cuMemcpyAsync(address, source, end - address, self._stream))[0]:
                ok(result)
            self._unsent = end

    def start_and_mark(self) -> object:
        """`start`, for a caller that will wait for the stream itself and then `note_finished`."""
        self.start()
        self.pending = mark = object()
        return mark

    def note_finished(self, mark: object) -> None:
        if self.pending is mark:  # nothing has been added since
            self.pending = False

    def flush(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Finish all that is pending."""
        if not self.pending:
            return
        self.start()
        mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1]  # or it would end a capture
        try:
            if meanwhile:
                meanwhile()
            result = cu.cuStreamSynchronize(self._stream)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
        if result[0]:
            ok(result)
        self.pending = False
