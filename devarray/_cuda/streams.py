"""Callers' streams: what `stream=` means, and how to order them, capture or not."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from cuda.bindings import driver as cu
from cuda.core import Device, Stream, StreamOptions

from devarray._cuda.devices import DeviceLike, Gpu, Scope, gpu_for, gpu_of, ordinal_of, start_driver
from devarray._cuda.driver import DURING_CAPTURE, ok, relaxed
from devarray._errors import CaptureError

LEGACY, PER_THREAD = 1, 2
WHOLE_DEVICE = -1  # in place of a stream, where a producer names none
_UNUSABLE = -1
_ACTIVE = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_IMPLICIT = cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
NO_TIMING = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class StreamLike(Protocol):
    """A cuda.core.Stream, or any other object with the stream protocol."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class StreamRef:
    """A caller's stream, with a reference of our own that keeps it valid after they close it."""

    __slots__ = ("gpu", "handle", "source", "stream", "is_apart", "__weakref__")

    def __init__(self, gpu: Gpu, handle: int, source: object = None, context: int = 0) -> None:
        self.gpu, self.handle, self.source = gpu, handle, source
        self.stream = Stream.from_handle(handle)  # shares the ownership of a cuda.core stream
        self.is_apart = context not in (0, gpu.context)  # a device-wide wait may miss it

    def public(self) -> Stream:
        """A Stream that the caller may close without harming us."""
        if not isinstance(self.source, Stream) and self.source is not None:
            return _create(self.gpu, self, None)  # keeps the foreign owner alive
        if self.source is None or self.source.is_closed:
            return Stream.from_handle(self.handle)
        return self.source

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


# By id() of the caller's stream, which the StreamRef keeps alive.
_refs: dict[int, weakref.ref[StreamRef]] = {}
# Streams that are sure to be valid while they are open. A caller's may be a destroyed raw handle.
_visible: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


@functools.cache
def default_stream(gpu: Gpu, handle: int | None = None) -> StreamRef:
    """The legacy or per-thread default stream; with no handle, the one that cuda.core uses."""
    if handle is None:
        return default_stream(gpu, int(Device(gpu.ordinal).default_stream.handle))
    return StreamRef(gpu, handle)


def stream_handle(stream: Any) -> int:
    try:
        version, handle = stream.__cuda_stream__()
    except (AttributeError, TypeError):
        raise TypeError(
            f"stream is {stream!r}; pass a cuda.core.Stream or an object with a __cuda_stream__ "
            "method (wrap a raw handle with cuda.core.Stream.from_handle)"
        ) from None
    except RuntimeError:
        if getattr(stream, "is_closed", False):
            raise ValueError("the stream is closed; pass an open stream") from None
        raise
    if version != 0 or type(handle) is not int or handle < 0:
        raise TypeError(f"__cuda_stream__ gave {(version, handle)}; it must return (0, handle)")
    return handle


def stream_for(stream: Any, device: DeviceLike = None) -> StreamRef:
    """What `stream=` and `device=` mean. `stream` may be a StreamRef already."""
    if stream is None:
        return default_stream(gpu_for(device))
    ref = stream if type(stream) is StreamRef else _ref_to(stream, device)
    if device is not None and (ordinal := ordinal_of(device)) != ref.gpu.ordinal:
        raise ValueError(
            f"the stream is on device {ref.gpu.ordinal} but the array is on device {ordinal}; "
            f"pass a stream of device {ordinal}"
        )
    return ref


def _ref_to(stream: Any, device: DeviceLike) -> StreamRef:
    known = _refs.get(id(stream))
    ref = known() if known else None
    if ref and type(stream) is Stream and not stream.is_closed:  # its handle cannot change
        return ref
    if (handle := stream_handle(stream)) <= PER_THREAD:
        return default_stream(gpu_for(device), handle or LEGACY)
    if ref is None or ref.handle != handle:
        start_driver()
        context = context_of(handle)
        ref = StreamRef(gpu_of(context), handle, stream, context)
        _refs[id(stream)] = weakref.ref(ref, functools.partial(_refs.pop, id(stream)))
    return ref


def context_of(handle: int) -> int:
    return int(ok(cu.cuStreamGetCtx(handle)))


def new_stream(gpu: Gpu, nonblocking: bool, priority: int | None) -> Stream:
    """A cuda.core stream, from any thread."""
    stream = _create(gpu, None, StreamOptions(nonblocking=nonblocking, priority=priority))
    return make_visible(stream)


def make_visible(stream: Stream) -> Stream:
    """Have `is_capturing` ask this stream for as long as it is open."""
    _visible[id(stream)] = stream
    return stream


def _create(gpu: Gpu, wrapped: StreamLike | None, options: StreamOptions | None) -> Stream:
    with bound_device(gpu) as device:
        return device.create_stream(wrapped, options)


@contextlib.contextmanager
def bound_device(gpu: Gpu) -> Iterator[Device]:
    """This thread's Device, ready to make streams and events."""
    with gpu.callers_scope():
        device = Device(gpu.ordinal)
        try:
            device.context  # noqa: B018
        except Exception:
            # Each thread's Device refuses to work before this, which would rebind one that does.
            with gpu.scope():
                device.set_current()
        yield device


def visible_handles() -> list[int]:
    """The default streams, and the open ones that devarray made or is capturing."""
    handles = [LEGACY, PER_THREAD]
    for known in _visible.valuerefs():
        if (stream := known()) and not stream.is_closed:
            handles.append(int(stream.handle))
    return handles


def callers_handles() -> list[int]:
    return [ref.handle for known in _refs.copy().values() if (ref := known())]


def is_capturing(handles: Iterable[int]) -> bool:
    """Whether one of these streams or a visible one is being captured. Needs a context.

    CUDA cannot say so of all streams. The legacy stream answers for every blocking one.
    """
    return any(map(capture_of, {*visible_handles(), *handles} - {WHOLE_DEVICE}))


def capture_of(handle: int) -> int:
    """The id of the stream's capture; 0 if it has none, -1 if a capture makes it unusable."""
    status, state = cu.cuStreamIsCapturing(handle)
    if status:
        return _UNUSABLE if status == _IMPLICIT else 0
    if not state:
        return 0
    return int(cu.cuStreamGetCaptureInfo(handle)[2]) if state == _ACTIVE else _UNUSABLE


def refuse_capture(handle: int) -> None:
    """Raise before a wait would invalidate the stream's capture."""
    if capture_of(handle):
        raise CaptureError(DURING_CAPTURE)


def order(first: int, then: int) -> bool:
    """Make the stream `then` wait for what is queued on `first`. Needs the caller's context.

    False if that would break a capture, and the host must wait for `first` instead.
    """
    captures = capture_of(first), capture_of(then)
    if captures[0] != captures[1] or _UNUSABLE in captures:
        return bool(captures[0])  # captured work has not started, so nothing can wait for it
    with Scope(context_of(first)):  # an event records only in its own context
        event = ok(cu.cuEventCreate(NO_TIMING))
    try:
        ok(cu.cuEventRecord(event, first))
        ok(cu.cuStreamWaitEvent(then, event, 0))
    finally:
        cu.cuEventDestroy(event)
    return True


@relaxed
def end_captures(handles: Iterable[int]) -> None:
    """Abandon the capture of each stream that has one. Needs a context."""
    for handle in handles:
        if handle != LEGACY and capture_of(handle):
            status, graph = cu.cuStreamEndCapture(handle)
            if not status:
                cu.cuGraphDestroy(graph)
