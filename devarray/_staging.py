"""Pinned host memory, through which every byte passes between NumPy and a device.

Only these buffers ever meet DMA and they are never freed, so an interrupted transfer cannot write
to memory that Python has released.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from cuda.bindings import driver as cu

from devarray._context import LOCK, Gpu, holds
from devarray._driver import ok

CHUNK = 2 << 20
SMALL_MAILBOX = 256 << 10
_BYTES_PER_THREAD = 4 << 20  # below this a thread costs more than it saves
_MAX_THREADS = 8


class Pinned:
    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(ok(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))
        self.view = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")


class Piece(Protocol):
    """At most CHUNK bytes of a transfer."""

    size: int

    def on_host(self, buffer: Pinned) -> None: ...
    def on_device(self, buffer: Pinned, stream: Any) -> None: ...


class _Mailbox:
    """One buffer for transfers that need a single round trip. Use it under LOCK."""

    def __init__(self) -> None:
        self.buffer: Any = None
        self.in_flight: Any = None  # the stream that may still be using the buffer

    def open(self, gpu: Gpu, size: int) -> Pinned:
        """Start a transfer. End it with `finish`."""
        if self.in_flight is not None:  # the last one was interrupted
            cu.cuStreamSynchronize(self.in_flight)
        if self.buffer is None or self.buffer.size < size:
            self.buffer = Pinned(SMALL_MAILBOX if size <= SMALL_MAILBOX else CHUNK)
        self.in_flight = gpu.handle
        return self.buffer

    def finish(self, queued: tuple = (0,)) -> None:
        """Wait. `queued` is the result of the last driver call."""
        if queued[0] or (queued := cu.cuStreamSynchronize(self.in_flight))[0]:
            ok(queued)
        self.in_flight = None

    def send(self, gpu: Gpu, address: int, data: bytes) -> None:
        size = len(data)
        buffer = self.open(gpu, size)
        buffer.view[:size] = data
        self.finish(cu.cuMemcpyAsync(address, buffer.address, size, gpu.handle))

    def fetch(self, gpu: Gpu, address: int, size: int) -> memoryview:
        """The result is valid until LOCK is released."""
        buffer = self.open(gpu, size)
        self.finish(cu.cuMemcpyAsync(buffer.address, address, size, gpu.handle))
        return buffer.view

    def gather(self, gpu: Gpu, spans: Iterable[tuple[int, int]]) -> memoryview:
        """Fetch each (address, size), one after another, up to SMALL_MAILBOX bytes in all."""
        buffer = self.open(gpu, SMALL_MAILBOX)
        host = buffer.address
        for address, size in spans:
            ok(cu.cuMemcpyAsync(host, address, size, gpu.handle))
            host += size
        self.finish()
        return buffer.view

    def move(self, gpu: Gpu, piece: Piece, upload: bool) -> None:
        buffer = self.open(gpu, piece.size)
        if upload:
            piece.on_host(buffer)
        piece.on_device(buffer, gpu.handle)
        self.finish()
        if not upload:
            piece.on_host(buffer)


class _Channel:
    """Two buffers and a stream: the host copies one piece while the device copies another."""

    def __init__(self) -> None:
        self.busy = threading.RLock()
        self.buffers = Pinned(CHUNK), Pinned(CHUNK)
        self.streams: dict[Gpu, Any] = {}

    def run(self, gpu: Gpu, pieces: Iterator[Piece], upload: bool) -> None:
        if gpu not in self.streams:
            self.streams[gpu] = gpu.create_stream()
        stream = self.streams[gpu].handle
        arriving: tuple[Piece, Pinned] | None = None
        for turn, piece in enumerate(pieces):
            buffer = self.buffers[turn % 2]
            if upload:
                piece.on_host(buffer)
            ok(cu.cuStreamSynchronize(stream))
            piece.on_device(buffer, stream)
            if arriving:
                arriving[0].on_host(arriving[1])
            arriving = None if upload else (piece, buffer)
        ok(cu.cuStreamSynchronize(stream))
        if arriving:
            arriving[0].on_host(arriving[1])

    def settle(self, gpu: Gpu) -> None:
        with self.busy:
            if gpu in self.streams:
                cu.cuStreamSynchronize(self.streams[gpu].handle)


mailbox = _Mailbox()
_channels: list[_Channel] = []
_pipeline_lock = threading.Lock()


@functools.cache
def _helpers() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(_MAX_THREADS - 1, "devarray")


def move(gpu: Gpu, pieces: list[Piece], upload: bool) -> None:
    """Transfer every piece and wait. On return, by any route, nothing is still copying."""
    # Streams share a few hardware queues, so one of ours could be stuck behind a held one.
    if len(pieces) == 1 or holds:
        for piece in pieces:
            with LOCK:
                mailbox.move(gpu, piece, upload)
        return
    total = sum(piece.size for piece in pieces)
    threads = max(1, min(total // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MAX_THREADS))
    with _pipeline_lock:
        while len(_channels) < threads:
            _channels.append(_Channel())
        _run_pipeline(gpu, deque(pieces), _channels[:threads], upload)


def _run_pipeline(gpu: Gpu, queue: deque[Piece], channels: list[_Channel], upload: bool) -> None:
    errors: list[BaseException] = []

    def take() -> Iterator[Piece]:
        with contextlib.suppress(IndexError):
            while not errors:
                yield queue.popleft()

    def work(channel: _Channel) -> None:
        with channel.busy:
            try:
                if queue and not errors:  # a helper may start after the transfer has ended
                    with gpu.current():
                        channel.run(gpu, take(), upload)
            except BaseException as error:
                errors.append(error)

    try:
        with contextlib.suppress(RuntimeError):  # no threads start while Python exits
            for channel in channels[1:]:
                _helpers().submit(work, channel)
        work(channels[0])
    except BaseException as error:
        errors.append(error)
    while channels:
        try:
            channels[-1].settle(gpu)
            channels.pop()
        except KeyboardInterrupt as error:
            errors.append(error)
    if errors:
        try:
            raise errors[0]
        finally:
            queue.clear()
            errors.clear()  # the traceback refers to this list, and would keep the arrays alive
