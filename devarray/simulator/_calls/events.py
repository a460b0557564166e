"""Events, in streams and in captures."""

import ctypes

from devarray.simulator._abi import Int, put64
from devarray.simulator._capture import Capture, invalidate
from devarray.simulator._driver import Driver
from devarray.simulator._graphs import Node
from devarray.simulator._scheduler import Context, Stream, Work
from devarray.simulator._status import Refusal, Status, require

_DISABLE_TIMING = 2
# Under capture, makes the record or the wait a node, where it would be an edge.
_EXTERNAL = 1


class Event:
    """It stands for `work`, or, if it was last recorded in a `capture`, for `nodes`."""

    def __init__(self, context: Context, flags: int) -> None:
        self.context, self.flags = context, flags
        self.work: list[Work] = []
        self.capture: Capture | None = None
        self.nodes: list[Node] = []

    def record(self, stream: Stream) -> None:
        self.work, self.capture, self.nodes = [stream.enqueue()], None, []


def cuEventCreate(d: Driver, out: int, flags: Int) -> None:
    put64(out, d.handle(Event(d.context(), flags)))


def cuEventDestroy(d: Driver, event: int) -> None:
    d.forget(d.lookup(event, Event))


def cuEventRecord(d: Driver, event: int, stream: int) -> None:
    cuEventRecordWithFlags(d, event, stream, 0)


def cuEventRecordWithFlags(d: Driver, event_handle: int, stream_handle: int, flags: Int) -> None:
    event, stream = d.lookup(event_handle, Event), d.stream(stream_handle)
    require(event.context is stream.context, Status.INVALID_HANDLE)
    require(flags <= _EXTERNAL)
    capture = d.captures.recording(stream)
    if not capture:
        require(not flags, Status.ILLEGAL_STATE)
        event.record(stream)
    elif flags:
        capture.record(stream, event.record)
    else:
        event.work, event.capture, event.nodes = [], capture, capture.tips[stream]


def cuStreamWaitEvent(d: Driver, stream_handle: int, event_handle: int, flags: Int) -> None:
    event, stream = d.lookup(event_handle, Event), d.stream(stream_handle)
    require(flags <= _EXTERNAL)
    capture = d.captures.recording(stream)
    if flags:
        require(capture, Status.ILLEGAL_STATE)
        d.captures.submit(stream, lambda s: s.enqueue(after=event.work))
    elif event.capture:
        require(event.capture in d.captures.active)
        require(event.capture.valid, Status.STREAM_CAPTURE_INVALIDATED)
        if capture and capture is not event.capture:
            invalidate([capture, event.capture], Status.STREAM_CAPTURE_MERGE)
        if stream is stream.context.legacy:
            invalidate([event.capture], Status.STREAM_CAPTURE_IMPLICIT)
        event.capture.follow(stream, event.nodes)
    elif not capture:
        stream.enqueue(after=event.work)
    elif event.work:
        invalidate([capture], Status.STREAM_CAPTURE_ISOLATION)


def _watched(d: Driver, handle: int) -> Event:
    """An event that the host is about to wait for, or ask about."""
    event = d.lookup(handle, Event)
    if event.capture:
        event.capture.valid = False
        raise Refusal(Status.CAPTURED_EVENT)
    d.captures.forbid_unsafe_call()
    return event


def cuEventSynchronize(d: Driver, event: int) -> None:
    d.scheduler.finish(_watched(d, event).work)


def cuEventQuery(d: Driver, event: int) -> None:
    d.scheduler.poll(_watched(d, event).work)


def cuEventElapsedTime(d: Driver, out: int, start: int, end: int) -> None:
    events = _watched(d, start), _watched(d, end)
    require(all(e.work and not e.flags & _DISABLE_TIMING for e in events), Status.INVALID_HANDLE)
    first, last = (event.work[0].finished_at for event in events)
    require(first and last, Status.NOT_READY)
    ctypes.c_float.from_address(out).value = (last - first) * 1000
