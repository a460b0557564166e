"""Streams and events. As in CuPy, each thread has a current stream for each device."""

import threading
import weakref
from typing import Any, ClassVar, Self

from cuda.bindings import driver as cu

from devarray import _extend
from devarray._extend import StreamLike, current_ordinal, ok, release_holds, stream_handle
from devarray.cupy.cuda import runtime


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.previous: list[dict[int, Stream]] = []


_current = _Current()


def current(ordinal: int | None = None) -> "Stream | None":
    """None unless this thread has chosen a stream."""
    if not _current.streams:
        return None
    return _current.streams.get(current_ordinal() if ordinal is None else ordinal)


def get_current_stream(device_id: int = -1) -> "Stream":
    return current(None if device_id == -1 else device_id) or Stream.null


def _finished(query: Any, handle: Any) -> bool:
    with _extend.in_context():
        result = query(handle)
    if result[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
        ok(result)
    return not result[0]


class Stream:
    null: ClassVar["Stream"]
    ptds: ClassVar["Stream"]

    def __init__(
        self,
        null: bool = False,
        non_blocking: bool = False,
        ptds: bool = False,
        priority: int | None = None,
    ) -> None:
        self.ptr, self.device_id = runtime.streamPerThread if ptds and not null else 0, -1
        self._owner: object = None
        if not (null or ptds):
            self._owner = _extend.new_stream(nonblocking=non_blocking, priority=priority)
            self.ptr, self.device_id = stream_handle(self._owner), current_ordinal()

    @classmethod
    def from_external(cls, obj: StreamLike) -> "Stream":
        stream = ExternalStream(stream_handle(obj))
        stream._owner = obj
        return stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def use(self) -> Self:
        ordinal = current_ordinal()
        if self.device_id not in (-1, ordinal):
            raise RuntimeError(
                f"the stream is on device {self.device_id} but device {ordinal} is current; "
                "use it under `with cp.cuda.Device(...)`"
            )
        _current.streams = _current.streams | {ordinal: self}
        return self

    def __enter__(self) -> Self:
        previous = _current.streams
        self.use()
        _current.previous.append(previous)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.streams = _current.previous.pop()

    def synchronize(self) -> None:
        runtime.streamSynchronize(self.ptr)

    def record(self, event: "Event | None" = None) -> "Event":
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        runtime._call(cu.cuStreamWaitEvent, self.ptr, event.ptr, 0)

    @property
    def done(self) -> bool:
        return _finished(cu.cuStreamQuery, self.ptr)

    @property
    def is_non_blocking(self) -> bool:
        return bool(runtime._call(cu.cuStreamGetFlags, self.ptr))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self) -> int:
        return hash(self.ptr)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.ptr} (device {self.device_id})>"


class ExternalStream(Stream):
    def __init__(self, ptr: int, device_id: int = -1) -> None:
        self.ptr, self.device_id = int(ptr), device_id


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


class Event:
    def __init__(
        self, block: bool = False, disable_timing: bool = False, interprocess: bool = False
    ) -> None:
        self.ptr = int(
            runtime._call(cu.cuEventCreate, block | disable_timing << 1 | interprocess << 2)
        )
        weakref.finalize(self, cu.cuEventDestroy, self.ptr).atexit = False

    def record(self, stream: StreamLike | None = None) -> None:
        runtime._call(cu.cuEventRecord, self.ptr, stream_handle(stream or get_current_stream()))

    def synchronize(self) -> None:
        release_holds()
        runtime._call(cu.cuEventSynchronize, self.ptr)

    @property
    def done(self) -> bool:
        return _finished(cu.cuEventQuery, self.ptr)


def get_elapsed_time(start_event: Event, end_event: Event) -> float:
    """In milliseconds."""
    return runtime._call(cu.cuEventElapsedTime, start_event.ptr, end_event.ptr)
