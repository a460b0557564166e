"""Streams, waits for them, and the host's part in their work."""

import ctypes

from devarray.simulator._abi import HostFunction, Int, put32, put64, signed
from devarray.simulator._driver import Driver
from devarray.simulator._model import HIGHEST_PRIORITY
from devarray.simulator._operands import Operand
from devarray.simulator._scheduler import Context, Stream
from devarray.simulator._status import Refusal, Status, require

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)


def new_stream(d: Driver, context: Context, flags: int, priority: int) -> int:
    clamped = max(HIGHEST_PRIORITY, min(signed(priority), 0))
    return d.handle(Stream(context, blocking=not flags & 1, priority=clamped))


def cuStreamCreate(d: Driver, out: int, flags: Int) -> None:
    cuStreamCreateWithPriority(d, out, flags, 0)


def cuStreamCreateWithPriority(d: Driver, out: int, flags: Int, priority: Int) -> None:
    put64(out, new_stream(d, d.context(), flags, priority))


def cuStreamDestroy(d: Driver, handle: int) -> None:
    stream = d.lookup(handle, Stream)
    require(not stream.context.destroyed, Status.CONTEXT_IS_DESTROYED)
    d.forget(stream)
    if (capture := d.captures.of(stream)) and capture.origin is stream:
        d.captures.active.remove(capture)


def cuStreamGetFlags(d: Driver, handle: int, out: int) -> None:
    stream = d.stream(handle)
    put32(out, not stream.blocking and stream is not stream.context.legacy)


def cuStreamGetPriority(d: Driver, stream: int, out: int) -> None:
    put32(out, d.stream(stream).priority)


def cuStreamGetId(d: Driver, stream: int, out: int) -> None:
    put64(out, d.stream(stream).id)


def cuStreamGetCtx(d: Driver, stream: int, out: int) -> None:
    put64(out, d.handle(d.stream(stream).context))


def cuStreamGetDevice(d: Driver, stream: int, out: int) -> None:
    put32(out, d.stream(stream).context.ordinal)


def _watched(d: Driver, handle: int) -> Stream:
    """A stream that the host is about to wait for, or ask about."""
    stream = d.stream(handle)
    if d.captures.active:
        d.captures.forbid_on(stream)
        d.captures.forbid_unsafe_call()
    return stream


def cuStreamSynchronize(d: Driver, stream: int) -> None:
    _watched(d, stream).finish()


def cuStreamQuery(d: Driver, stream: int) -> None:
    d.scheduler.poll(_watched(d, stream).outstanding())


def cuStreamWaitValue32(d: Driver, stream: int, address: int, value: Int, flags: Int) -> None:
    operand = Operand(d, address, (1, 1, 4))
    require(address % 4 == 0)
    require(flags < 4, Status.NOT_SUPPORTED)

    def is_open() -> bool:
        try:
            word = int.from_bytes(operand.read().tobytes(), "little")
        except Refusal:  # the memory has gone; the read below faults
            return True
        at_least = (word - value) % 2**32 < 2**31
        return bool((at_least, word == value, word & value, ~(word | value) % 2**32)[flags])

    d.captures.submit(d.stream(stream), lambda s: s.enqueue(operand.read, gate=is_open))


def cuLaunchHostFunc(d: Driver, stream: int, function: int, argument: int) -> None:
    run = d.scheduler.unless_ruined(HostFunction(function), argument)
    d.captures.submit(d.stream(stream), lambda s: s.enqueue(run))


def cuStreamAddCallback(d: Driver, handle: int, function: int, argument: int, flags: Int) -> None:
    stream = d.stream(handle)
    require(not flags)
    d.captures.forbid_on(stream)
    stream.enqueue(lambda: _Callback(function)(handle, d.scheduler.fault or 0, argument))
