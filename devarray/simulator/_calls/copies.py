"""Copies, and when each kind returns to its caller."""

import ctypes
import math
import struct
from collections.abc import Callable

import numpy as np

from devarray.simulator._abi import unpack
from devarray.simulator._calls.pointers import DEVICE, HOST, UNIFIED
from devarray.simulator._driver import Driver
from devarray.simulator._memory import Kind
from devarray.simulator._model import MAX_PITCH
from devarray.simulator._operands import Bytes, Operand, Shape
from devarray.simulator._scheduler import Stream
from devarray.simulator._status import require

# A larger upload from pageable memory waits for its stream, until only its tail is in flight.
_STAGED_UPLOAD, _STAGED_TAIL = 1 << 20, 64 << 10
_ON_HOST = (None, Kind.PINNED)
# One side of a CUDA_MEMCPY2D: x, y, memory type, host pointer, device pointer, array, pitch.
_SIDE_2D = struct.Struct("NNiPPPN")
# Of a CUDA_MEMCPY3D: x, y, z, LOD, type, host, device, array, reserved, pitch, height.
_SIDE_3D = struct.Struct("NNNNiPPPPNN")


def _move(target: Operand, source: Operand) -> None:
    to, origin = target.host_address(), source.host_address()
    size = target.shape[2]
    if not (to and origin and target.span == source.span == size):
        target.write(source.read())
    elif 0 < (lag := to - origin) < size:
        # CUDA leaves this undefined; copy forwards, as hardware may, which repeats the start.
        target.write(np.resize(source.read()[..., :lag], target.shape))
    else:
        ctypes.memmove(to, origin, size)


def _upload(d: Driver, stream: Stream, target: Operand, data: Bytes) -> None:
    """Pageable memory is read before the call returns, but may reach the device later."""
    if data.size > _STAGED_UPLOAD:
        stream.finish()
        if target.span == target.shape[2]:
            head = target.span - _STAGED_TAIL
            Operand(d, target.address, (1, 1, head)).write(data[..., :head])
            target, data = Operand(d, target.address + head, (1, 1, _STAGED_TAIL)), data[..., head:]
    staged = data.copy()
    stream.enqueue(d.scheduler.unless_ruined(target.write, staged))


def _copy(d: Driver, target: Operand, source: Operand, handle: int, *, blocking: bool) -> None:
    d.context()
    stream = d.stream(handle)
    capture = d.captures.recording(stream)
    for trace in d.traces:
        trace.copied += math.prod(target.shape)
    move = d.scheduler.unless_ruined(_move, target, source)
    if capture:
        capture.record(stream, lambda s: s.enqueue(move))
    # Only a blocking copy promises to have read pageable memory when it returns.
    elif source.kind is None and target.kind not in _ON_HOST and (blocking or not d.worst_case):
        if blocking:
            stream.finish()
        _upload(d, stream, target, source.read())
    else:
        stream.enqueue(move)
        within_host = target.kind in _ON_HOST and source.kind in _ON_HOST
        within_devices = target.kind is source.kind is Kind.DEVICE
        if target.kind is None or within_host or (blocking and not within_devices):
            stream.finish()


def _linear(to_type: int, source_type: int) -> tuple[Callable[..., None], Callable[..., None]]:
    def copy(d: Driver, to: int, source: int, size: int, stream: int, blocking: bool) -> None:
        if size:
            target = Operand(d, to, (1, 1, size), may_be_pageable=to_type != DEVICE)
            origin = Operand(d, source, (1, 1, size), may_be_pageable=source_type != DEVICE)
            _copy(d, target, origin, stream, blocking=blocking)

    def on_default_stream(d: Driver, to: int, source: int, size: int) -> None:
        copy(d, to, source, size, 0, True)

    def on_stream(d: Driver, to: int, source: int, size: int, stream: int) -> None:
        copy(d, to, source, size, stream, False)

    return on_default_stream, on_stream


cuMemcpy, cuMemcpyAsync = _linear(UNIFIED, UNIFIED)
cuMemcpyHtoD, cuMemcpyHtoDAsync = _linear(DEVICE, HOST)
cuMemcpyDtoH, cuMemcpyDtoHAsync = _linear(HOST, DEVICE)
cuMemcpyDtoD, cuMemcpyDtoDAsync = _linear(DEVICE, DEVICE)


def _pitched_side(d: Driver, fields: tuple[int, ...], shape: Shape) -> Operand:
    x, y, z, _, kind, host, device, _, _, pitch, slice_height = fields
    depth, height, width = shape
    require(kind in (HOST, DEVICE, UNIFIED) and width + x <= pitch <= MAX_PITCH)
    require(height + y <= slice_height or (depth == 1 and not slice_height))
    address = (host if kind == HOST else device) + (z * slice_height + y) * pitch + x
    return Operand(d, address, shape, (slice_height * pitch, pitch), may_be_pageable=kind != DEVICE)


def _pitched(d: Driver, sides: list[tuple[int, ...]], shape: Shape, stream: int) -> None:
    if all(shape):
        source, target = (_pitched_side(d, fields, shape) for fields in sides)
        _copy(d, target, source, stream, blocking=False)
        for trace in d.traces:
            trace.rows += shape[0] * shape[1]


def cuMemcpy2DAsync(d: Driver, parameters: int, stream: int) -> None:
    sides: list[tuple[int, ...]] = []
    for offset in (0, _SIDE_2D.size):
        x, y, kind, host, device, array, pitch = unpack(_SIDE_2D, parameters + offset)
        sides.append((x, y, 0, 0, kind, host, device, array, 0, pitch, 0))
    width, height = unpack(struct.Struct("NN"), parameters + 2 * _SIDE_2D.size)
    _pitched(d, sides, (1, height, width), stream)


def cuMemcpy3DAsync(d: Driver, parameters: int, stream: int) -> None:
    sides = [unpack(_SIDE_3D, parameters + offset) for offset in (0, _SIDE_3D.size)]
    width, height, depth = unpack(struct.Struct("NNN"), parameters + 2 * _SIDE_3D.size)
    _pitched(d, sides, (depth, height, width), stream)
