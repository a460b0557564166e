"""Transfers of any size and layout, cut into pieces that fit a staging buffer."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from devarray._cuda import system
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok, relaxed
from devarray._cuda.staging import LARGE_BUFFER, Pinned
from devarray._layout import Integers, Layout, dense_strides, words

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

# Reading the gaps too is faster than a strided copy until they are this much of the span.
WORTH_READING_GAPS = 8
WORTH_THREADS = 12 << 20
_BYTES_PER_THREAD = 4 << 20
_MAX_THREADS = 8
# Rows further apart are copied one by one: they are few, and unmapped pages may lie between them.
_MAX_PITCH = 4 << 20
_UNIFIED = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED


class _Axis(NamedTuple):
    length: int
    device: int  # the stride there
    staged: int


class _Piece:
    """Part of a transfer: `host`, its place on the device, and its strides in a pinned buffer."""

    def __init__(
        self, address: int, strides: Integers, host: np.ndarray, staged: Integers, upload: bool
    ) -> None:
        self.address, self.strides, self.host, self.staged = address, strides, host, staged
        self.upload = upload
        self.size = _span(host, staged)

    def split(self) -> Iterator["_Piece"]:
        if self.size <= LARGE_BUFFER:
            yield self
            return
        row_size = self.size - (len(self.host) - 1) * self.staged[0]
        step = (LARGE_BUFFER - row_size) // self.staged[0] + 1
        for start in range(0, len(self.host), max(step, 1)):
            if step > 0:
                strides, host, staged = self.strides, self.host[start : start + step], self.staged
            else:
                strides, host, staged = self.strides[1:], self.host[start], self.staged[1:]
            address = self.address + start * self.strides[0]
            yield from _Piece(address, strides, host, staged, self.upload).split()

    def on_host(self, buffer: Pinned) -> None:
        pinned = np.ndarray(self.host.shape, self.host.dtype, buffer.view, 0, self.staged)
        np.copyto(*((pinned, self.host) if self.upload else (self.host, pinned)))

    def on_device(self, buffer: Pinned, stream: cu.CUstream) -> None:
        axes, width = [], self.size
        if self.staged != self.strides:
            axes, width = _merged(self.host.shape, self.strides, self.staged), self.host.itemsize
            if axes and axes[-1].device == width:
                width *= axes.pop().length
        inner = _best_for_one_call(axes, width)
        plan = self._pitched_copy(width, *inner) if inner else None
        for axis in inner:
            axes.remove(axis)
        for index in itertools.product(*(range(axis.length) for axis in axes)):
            device, pinned = self.address, buffer.address
            for position, axis in zip(index, axes, strict=True):
                device += position * axis.device
                pinned += position * axis.staged
            to, source = (device, pinned) if self.upload else (pinned, device)
            if plan is None:
                ok(cu.cuMemcpyAsync(to, source, width, stream))
            else:
                plan.dstDevice, plan.srcDevice = to, source
                ok((cu.cuMemcpy3DAsync if inner[1:] else cu.cuMemcpy2DAsync)(plan, stream))

    def _pitched_copy(self, width: int, rows: _Axis, planes: _Axis | None = None) -> Any:
        plan = cu.CUDA_MEMCPY3D() if planes else cu.CUDA_MEMCPY2D()
        way = 1 if self.upload else -1
        plan.srcMemoryType = plan.dstMemoryType = _UNIFIED
        plan.dstPitch, plan.srcPitch = (rows.device, rows.staged)[::way]
        plan.WidthInBytes, plan.Height = width, rows.length
        if planes:
            heights = planes.device // rows.device, planes.staged // rows.staged
            plan.dstHeight, plan.srcHeight = heights[::way]
            plan.Depth = planes.length
        return plan


def _span(host: np.ndarray, strides: Integers) -> int:
    return host.itemsize + sum((n - 1) * s for n, s in zip(host.shape, strides, strict=True))


def _merged(shape: Integers, strides: Integers, staged: Integers) -> list[_Axis]:
    """The axes, joining those that run on evenly."""
    axes: list[_Axis] = []
    for length, stride, pinned in zip(shape, strides, staged, strict=True):
        if axes and axes[-1].device == length * stride:
            length *= axes.pop().length
        axes.append(_Axis(length, stride, pinned))
    return axes


def _best_for_one_call(axes: list[_Axis], width: int) -> tuple[_Axis, ...]:
    """The rows, and perhaps planes, that let one driver call move the most."""
    usable = [axis for axis in axes if width <= axis.device <= _MAX_PITCH]
    choices: list[tuple[_Axis, ...]] = [(), *((axis,) for axis in usable)]
    choices += [
        (rows, planes)
        for planes, rows in itertools.combinations(usable, 2)
        if planes.device % rows.device == planes.staged % rows.staged == 0
        and planes.device >= rows.length * rows.device
    ]
    return max(choices, key=lambda choice: math.prod(axis.length for axis in choice))


def move(
    gpu: Gpu, address: int, layout: Layout, host: np.ndarray, *, upload: bool, held: bool
) -> None:
    """Transfer `host` and wait. On return, by any route, nothing is still copying."""
    pieces = deque(_whole(address, layout, words(host), upload).split())
    total = sum(piece.size for piece in pieces)
    # Streams share a few hardware queues, so another of ours could be stuck behind a held one.
    if total < WORTH_THREADS or held or not gpu.staging.helpers.acquire(blocking=False):
        return _run(gpu, gpu.stream, pieces)
    try:
        ok(cu.cuStreamSynchronize(gpu.stream))
        threads = min(total // _BYTES_PER_THREAD, system.usable_cores(), _MAX_THREADS)
        streams = gpu.staging.streams
        while len(streams) < threads - 1:
            streams.append(ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        _run_together(gpu, streams[: threads - 1], pieces)
    finally:
        gpu.staging.helpers.release()


def _whole(address: int, layout: Layout, host: np.ndarray, upload: bool) -> _Piece:
    # Reorder both sides alike until the device's strides are positive and descending.
    cuts: list[Any] = []
    kept = []
    for length, stride in zip(host.shape, (*layout.strides, host.itemsize), strict=True):
        if length == 1 or (upload and stride == 0):
            cuts.append(-1)
        else:
            cuts.append(slice(None, None, -1 if stride < 0 else 1))
            address += min(0, (length - 1) * stride)
            kept.append(abs(stride))
    order = sorted(range(len(kept)), key=kept.__getitem__, reverse=True)
    host = host[(*cuts, ...)].transpose(order)
    strides = tuple(kept[axis] for axis in order)
    with_gaps = not upload and _span(host, strides) <= WORTH_READING_GAPS * host.nbytes
    staged = strides if with_gaps else dense_strides(host.shape, host.itemsize)
    return _Piece(address, strides, host, staged, upload)


def _run(gpu: Gpu, stream: cu.CUstream, queue: deque[_Piece]) -> None:
    """Move pieces until none is left. The host copies one while the device copies another."""
    size = LARGE_BUFFER if len(queue) > 1 else max((piece.size for piece in list(queue)), default=0)
    buffers: list[Pinned] = []
    arriving: tuple[_Piece, Pinned] | None = None
    try:
        for turn in itertools.count():
            try:
                piece = queue.popleft()
            except IndexError:
                break
            if turn < 2:
                buffers.append(gpu.staging.take(size))
            buffer = buffers[turn % 2]
            if piece.upload:
                piece.on_host(buffer)
            if turn:
                ok(cu.cuStreamSynchronize(stream))
            piece.on_device(buffer, stream)
            if arriving:
                arriving[0].on_host(arriving[1])
            arriving = None if piece.upload else (piece, buffer)
        ok(cu.cuStreamSynchronize(stream))
        if arriving:
            arriving[0].on_host(arriving[1])
    except BaseException:
        queue.clear()
        cu.cuStreamSynchronize(stream)
        raise
    finally:
        for buffer in buffers:
            gpu.staging.give(buffer)


@functools.cache
def _helpers() -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(_MAX_THREADS - 1, "devarray")


def _run_together(gpu: Gpu, streams: list[cu.CUstream], queue: deque[_Piece]) -> None:
    @relaxed
    def help_out(stream: cu.CUstream) -> None:
        with gpu.scope():
            _run(gpu, stream, queue)

    futures, errors = [], []
    try:
        with contextlib.suppress(RuntimeError):  # no threads start while Python exits
            for stream in streams:
                futures.append(_helpers().submit(help_out, stream))
        _run(gpu, gpu.stream, queue)
    except BaseException as error:
        errors.append(error)
    queue.clear()
    while futures:
        try:
            if not futures[-1].cancel() and (failure := futures[-1].exception()):
                errors.append(failure)
            futures.pop()
        except KeyboardInterrupt as error:
            errors.append(error)
    if errors:
        try:
            raise errors[0]
        finally:
            failure = None
            errors.clear()  # the traceback refers to this list, and would keep the arrays alive
