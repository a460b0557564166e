"""Pinned host memory. It is never freed, because that would wait for every stream."""

import ctypes
import threading

import numpy as np
from cuda.bindings import driver as cu

from devarray._cuda.driver import ok

SMALL_BUFFER, LARGE_BUFFER = 512 << 10, 2 << 20


class Pinned:
    __slots__ = ("address", "size", "view")

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(ok(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))
        self.view = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")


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

    Its caller provides the lock. A finalizer may `flush` in the middle of any method.
    """

    __slots__ = ("stream", "buffer", "room", "runs", "home", "end", "pending")

    def __init__(self, stream: cu.CUstream) -> None:
        self.stream = stream
        self.buffer, self.room = Pinned(SMALL_BUFFER), SMALL_BUFFER
        self.runs: list[list[int]] = []  # device address, offset in the buffer, size
        self.home: object = None
        self.end = 0
        self.pending = False  # the stream has work that nobody has waited for

    def put(
        self,
        home: object,
        address: int,
        size: int,
        front: bytes,
        data: bytes | np.ndarray = b"",
        back: bytes = b"",
    ) -> None:
        """Have three parts written in turn to the `size` bytes at `address`, which must fit.

        `home` stands for the driver's allocation there, as one copy cannot span two.
        """
        view, at = self.buffer.view, SMALL_BUFFER - self.room
        middle = at + len(front)
        view[at:middle] = front
        if isinstance(data, bytes):
            end = middle + len(data)
            view[middle:end] = data
        else:
            end = middle + data.nbytes
            order = "F" if data.flags.fnc else "C"
            np.ndarray(data.shape, data.dtype, view, middle, None, order)[...] = data  # type: ignore[arg-type]
        view[end : end + len(back)] = back
        # No call before the last line, so Ctrl-C cannot leave this half done.
        joins = self.runs and address == self.end and home is self.home
        self.room, self.pending = SMALL_BUFFER - at - size, True
        self.home, self.end = home, address + size
        if joins:
            self.runs[-1][2] += size
        else:
            self.runs.append([address, at, size])

    def send(self) -> None:
        """Queue the copies. Needs the device current."""
        runs = self.runs
        while runs:
            address, at, size = runs[0]
            result = cu.cuMemcpyAsync(address, self.buffer.address + at, size, self.stream)
            if result[0]:
                ok(result)
            del runs[:1]

    def flush(self) -> None:
        """Finish all work on the stream. Needs the device current."""
        self.send()
        if (result := cu.cuStreamSynchronize(self.stream))[0]:
            ok(result)
        self.room, self.pending = SMALL_BUFFER, False
