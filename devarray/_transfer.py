"""Copies and fills of any layout, without kernels.

Every function needs the device to be current, and returns when its work is finished.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from devarray import _staging
from devarray._context import LOCK, Gpu
from devarray._driver import ok
from devarray._layout import Layout, bounds, opaque, words
from devarray._patterns import tile
from devarray._staging import CHUNK, Pinned, mailbox

# Reading the gaps too is faster than a strided copy until they are this much of the span.
WORTH_READING_GAPS = 8
_MAX_PITCH = 2**31 - 1
_SEED = 64 << 10
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}

Strides = tuple[int, ...]


def upload(
    gpu: Gpu, address: int, layout: Layout, host: np.ndarray, front: bytes = b"", back: bytes = b""
) -> None:
    """Write `host`. `front` and `back` go right before and after a contiguous layout."""
    size = len(front) + layout.nbytes + len(back)
    uniform = not any(host.strides) and host.size > 1
    if layout.contiguous and size <= CHUNK and not uniform:
        with LOCK:
            buffer = mailbox.open(gpu, size)
            view = buffer.view
            view[: len(front)] = front
            layout.over(view, len(front))[...] = opaque(host)
            view[size - len(back) : size] = back
            mailbox.finish(cu.cuMemcpyAsync(address - len(front), buffer.address, size, gpu.handle))
        return
    if uniform and layout.contiguous:
        element = opaque(host)[(0,) * host.ndim + (...,)]
        return fill(gpu, address, layout.nbytes, element.tobytes(), front, back)
    _surround(gpu, address, layout.nbytes, front, back)
    _move(gpu, address, layout, host, upload=True)


def download(gpu: Gpu, address: int, layout: Layout, host: np.ndarray) -> None:
    _move(gpu, address, layout, host, upload=False)


def _surround(gpu: Gpu, address: int, size: int, front: bytes, back: bytes) -> None:
    """Write the edges, if any, and wait for all that is on our stream."""
    if not front:
        ok(cu.cuStreamSynchronize(gpu.handle))
        return
    with LOCK:
        buffer = mailbox.open(gpu, len(front) + len(back))
        buffer.view[: len(front) + len(back)] = front + back
        ok(cu.cuMemcpyAsync(address - len(front), buffer.address, len(front), gpu.handle))
        back_at = buffer.address + len(front)
        mailbox.finish(cu.cuMemcpyAsync(address + size, back_at, len(back), gpu.handle))


def fill(
    gpu: Gpu, address: int, size: int, pattern: bytes, front: bytes = b"", back: bytes = b""
) -> None:
    """Repeat `pattern` over contiguous bytes."""
    for unit, memset in _MEMSETS.items():
        word = pattern[:unit] if len(pattern) % unit == 0 else b""
        if word * (len(pattern) // unit) == pattern and not (address | size) % unit:
            ok(memset(address, int.from_bytes(word, "little"), size // unit, gpu.handle))
            break
    else:
        done = min(size, max(1, _SEED // len(pattern)) * len(pattern))
        if done == size:
            return write_bytes(gpu, address - len(front), front + tile(pattern, 0, size) + back)
        write_bytes(gpu, address, tile(pattern, 0, done))
        while done < size:
            ok(cu.cuMemcpyAsync(address + done, address, min(done, size - done), gpu.handle))
            done *= 2
    _surround(gpu, address, size, front, back)


def write_bytes(gpu: Gpu, address: int, data: bytes) -> None:
    for start in range(0, len(data), CHUNK):
        with LOCK:
            mailbox.send(gpu, address + start, data[start : start + CHUNK])


def copy(gpu: Gpu, address: int, layout: Layout, origin: int, origin_layout: Layout) -> None:
    """Copy between device arrays of one shape and dtype, which may overlap."""
    alike = layout.contiguous and origin_layout.contiguous and layout.order == origin_layout.order
    if alike and abs(address - origin) >= layout.nbytes:
        ok(cu.cuMemcpyAsync(address, origin, layout.nbytes, gpu.handle))
        ok(cu.cuStreamSynchronize(gpu.handle))
        return
    # The driver may refuse a pitched copy within a device, and can neither reverse nor transpose.
    host = np.empty(layout.shape, layout.dtype, layout.order)
    download(gpu, origin, origin_layout, host)
    upload(gpu, address, layout, host)


class _Piece:
    """Part of a transfer: `host`, its place on the device, and its strides in a pinned buffer."""

    def __init__(
        self, address: int, strides: Strides, host: np.ndarray, staged: Strides, upload: bool
    ) -> None:
        self.address, self.strides, self.host, self.staged = address, strides, host, staged
        self.upload = upload
        self.size = bounds(host.shape, staged, host.itemsize)[1]

    def split(self) -> Iterator["_Piece"]:
        if self.size <= CHUNK:
            yield self
            return
        row_size = self.size - (len(self.host) - 1) * self.staged[0]
        step = (CHUNK - row_size) // self.staged[0] + 1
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

    def on_device(self, buffer: Pinned, stream: Any) -> None:
        axes = _merged(self.host.shape, self.strides, self.staged)
        width = self.host.itemsize
        if self.staged == self.strides:
            axes, width = [], self.size
        elif axes and axes[-1][1] == width:
            width *= axes.pop()[0]
        pitched = [axis for axis in axes if width <= axis[1] <= _MAX_PITCH]
        rows = axes.pop(axes.index(max(pitched))) if pitched else None
        for index in itertools.product(*(range(axis[0]) for axis in axes)):
            device = self.address + sum(i * axis[1] for i, axis in zip(index, axes, strict=True))
            pinned = buffer.address + sum(i * axis[2] for i, axis in zip(index, axes, strict=True))
            to, source = (device, pinned) if self.upload else (pinned, device)
            if rows is None:
                ok(cu.cuMemcpyAsync(to, source, width, stream))
                continue
            plan = cu.CUDA_MEMCPY2D()
            plan.srcMemoryType = plan.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
            plan.dstDevice, plan.srcDevice = to, source
            plan.dstPitch, plan.srcPitch = rows[1:] if self.upload else rows[:0:-1]
            plan.WidthInBytes, plan.Height = width, rows[0]
            ok(cu.cuMemcpy2DAsync(plan, stream))


def _move(gpu: Gpu, address: int, layout: Layout, host: np.ndarray, *, upload: bool) -> None:
    host = words(host)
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

    staged = tuple(host.itemsize * math.prod(host.shape[i + 1 :]) for i in range(host.ndim))
    span = bounds(host.shape, strides, host.itemsize)[1]
    if not upload and span <= WORTH_READING_GAPS * host.nbytes:
        staged = strides
    _staging.move(gpu, list(_Piece(address, strides, host, staged, upload).split()), upload)


def _merged(shape: Strides, strides: Strides, staged: Strides) -> list[tuple[int, int, int]]:
    """(length, device stride, pinned stride) of each axis, joining those that run on evenly."""
    axes: list[tuple[int, int, int]] = []
    for length, stride, pinned in zip(shape, strides, staged, strict=True):
        if axes and axes[-1][1] == length * stride:
            length *= axes.pop()[0]
        axes.append((length, stride, pinned))
    return axes
