"""Streams, events and graphs. As in CuPy, each thread has a current stream for each device."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

from cuda.bindings import driver as cu

from devarray import DeviceArray, _extend
from devarray._extend import StreamLike, current_ordinal, stream_handle
from devarray.cupy.cuda import _runtime as runtime

_PER_THREAD = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")) != 0
_DEFAULT_HANDLE = runtime.streamPerThread if _PER_THREAD else runtime.streamLegacy


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.previous: list[dict[int, Stream]] = []


_current = _Current()


def get_current_stream(device_id: int = -1) -> "Stream":
    """This thread's stream for a device, by default the current one."""
    # Asking for the device costs two driver calls, and matters only once a stream is chosen.
    ordinal = current_ordinal() if device_id == -1 and _current.streams else device_id
    return _current.streams.get(ordinal, Stream.ptds if _PER_THREAD else Stream.null)


def turn(array: DeviceArray, stream: StreamLike | None = None) -> StreamLike:
    """What a read or write of the array waits for: `stream`, by default the current one."""
    return _extend.in_turn(array, stream or get_current_stream(_extend.ordinal_of(array)))


def handle_of(stream: StreamLike | None) -> int:
    """The handle of `stream`, by default the current one."""
    return stream_handle(stream) if stream else get_current_stream().ptr or _DEFAULT_HANDLE


def _is_done(query: Callable, handle: int) -> bool:
    with _extend.in_context():
        result = query(handle)
    if result[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
        _extend.ok(result)
    return not result[0]


# Host functions by id(). A queued one lives until it has run, a captured one as long as its graph.
_host_functions: "weakref.WeakValueDictionary[int, Callable]" = weakref.WeakValueDictionary()
_queued: set[Callable] = set()


def _run_host_function(key: int) -> None:
    function = _host_functions[key]
    _queued.discard(function)
    function()


_HOST_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(_run_host_function)


class Stream:
    """A new stream, or one of the default streams. `with stream:` makes it current."""

    null: ClassVar["Stream"]
    ptds: ClassVar["Stream"]
    _captured: list[object] | None = None  # during our capture, what its graph must keep alive

    def __init__(
        self,
        null: bool = False,
        non_blocking: bool = False,
        ptds: bool = False,
        priority: int | None = None,
    ) -> None:
        self.ptr, self.device_id = runtime.streamPerThread if ptds and not null else 0, -1
        if not (null or ptds):
            if priority is not None:  # the runtime clamps it, and cuda.core would refuse it
                with _extend.in_context():
                    _, lowest, highest = cu.cuCtxGetStreamPriorityRange()
                priority = max(highest, min(priority, lowest))
            self._owner: Any = _extend.new_stream(nonblocking=non_blocking, priority=priority)
            self.ptr, self.device_id = stream_handle(self._owner), current_ordinal()

    @classmethod
    def from_external(cls, obj: StreamLike) -> "Stream":
        """Wrap an object that has `__cuda_stream__`, and keep it alive."""
        stream = ExternalStream(stream_handle(obj))
        stream._owner = obj
        return stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def use(self) -> Self:
        """Make this the current stream."""
        ordinal = current_ordinal()
        if self.device_id not in (-1, ordinal):
            raise RuntimeError(
                f"the stream is on device {self.device_id}, which does not match with the current "
                f"device ({ordinal}); use it under `with cp.cuda.Device(...)`"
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
        """Wait for all that is queued."""
        runtime.streamSynchronize(self.ptr)

    def record(self, event: "Event | None" = None) -> "Event":
        """Record `event`, or a new one, after all that is queued."""
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Have later work wait for `event`."""
        runtime._call(cu.cuStreamWaitEvent, self.ptr, event.ptr, 0)

    def launch_host_func(self, callback: Callable[[Any], object], arg: object) -> None:
        """Queue `callback(arg)`, which runs on a thread of the driver and must not call CUDA."""
        function = functools.partial(callback, arg)
        _host_functions[id(function)] = function
        if self._captured is not None:
            self._captured.append(function)
        elif self.is_capturing():
            raise RuntimeError("a host function needs a capture begun by this Stream object")
        else:
            _queued.add(function)
        entry = cu.CUhostFn(ctypes.cast(_HOST_ENTRY, ctypes.c_void_p).value)
        runtime._call(cu.cuLaunchHostFunc, self.ptr, entry, id(function))

    def begin_capture(self, mode: int | None = None) -> None:
        """Record work in a graph instead of running it. `mode` is a `streamCaptureMode`."""
        if self.ptr in (0, runtime.streamLegacy):
            raise RuntimeError("cannot capture on the default (legacy) stream; make a Stream")
        # Not cuda.core's GraphBuilder: in 1.2 it cannot end a capture that has failed.
        mode = runtime.streamCaptureModeRelaxed if mode is None else mode
        runtime._call(cu.cuStreamBeginCapture, self.ptr, cu.CUstreamCaptureMode(mode))
        self._captured = []

    def end_capture(self) -> "Graph":
        """The work that was recorded since begin_capture()."""
        captured, self._captured = self._captured, None
        return Graph(int(runtime._call(cu.cuStreamEndCapture, self.ptr)), captured)

    def is_capturing(self) -> bool:
        """Whether work is being recorded, by any library."""
        return bool(runtime._call(cu.cuStreamIsCapturing, self.ptr))

    @property
    def done(self) -> bool:
        """Whether all that was queued has finished."""
        return _is_done(cu.cuStreamQuery, self.ptr)

    @property
    def is_non_blocking(self) -> bool:
        """Whether the stream runs apart from the legacy default stream."""
        return runtime._call(cu.cuStreamGetFlags, self.ptr) == runtime.streamNonBlocking

    @property
    def priority(self) -> int:
        """Lower numbers run first."""
        return runtime._call(cu.cuStreamGetPriority, self.ptr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self) -> int:
        return hash(self.ptr)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.ptr} (device {self.device_id})>"


class ExternalStream(Stream):
    """A stream that something else owns, given by its handle."""

    def __init__(self, ptr: int, device_id: int = -1) -> None:
        self.ptr, self.device_id = int(ptr), device_id


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


class Graph:
    """Work that Stream.end_capture() recorded."""

    def __init__(self, graph: int, captured: object) -> None:
        self.graph, self._captured = graph, captured
        weakref.finalize(self, cu.cuGraphDestroy, graph).atexit = False
        self.graphExec = int(runtime._call(cu.cuGraphInstantiate, graph, 0))
        weakref.finalize(self, cu.cuGraphExecDestroy, self.graphExec).atexit = False

    def launch(self, stream: StreamLike | None = None) -> None:
        """Queue the work on `stream`, by default the current one."""
        runtime._call(cu.cuGraphLaunch, self.graphExec, handle_of(stream))


class Event:
    """A point in a stream's work."""

    def __init__(
        self, block: bool = False, disable_timing: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess and not disable_timing:
            raise ValueError("Timing must be disabled for interprocess events")
        flags = 1 * block + 2 * disable_timing + 4 * interprocess  # CUevent_flags
        self.ptr = int(runtime._call(cu.cuEventCreate, flags))
        weakref.finalize(self, cu.cuEventDestroy, self.ptr).atexit = False

    def record(self, stream: StreamLike | None = None) -> None:
        """Mark the end of what is queued on `stream`, by default the current one."""
        runtime._call(cu.cuEventRecord, self.ptr, handle_of(stream))

    def synchronize(self) -> None:
        """Wait for the marked work."""
        _extend.release_holds()
        runtime._call(cu.cuEventSynchronize, self.ptr)

    @property
    def done(self) -> bool:
        """Whether the marked work has finished."""
        return _is_done(cu.cuEventQuery, self.ptr)


def get_elapsed_time(start_event: Event, end_event: Event) -> float:
    """The milliseconds between two events, once both have finished."""
    start_event.synchronize()
    end_event.synchronize()
    return runtime._call(cu.cuEventElapsedTime, start_event.ptr, end_event.ptr)
