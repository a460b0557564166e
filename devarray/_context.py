"""Devices and streams: what `device=` and `stream=` mean, and which context is current."""

import contextlib
import functools
import operator
import threading
import weakref
from typing import Any, NamedTuple, Protocol

from cuda.bindings import driver as cu
from cuda.core import Device, Stream, StreamOptions

from devarray._driver import ok, require_devices

LEGACY, PER_THREAD = 1, 2
# DLPack's codes for where memory lives.
CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13

# Guards all shared state. Only a hold's release waits for a caller's work under it.
LOCK = threading.RLock()
# The streams that are being held, as _hold.Hold objects.
holds: list[Any] = []


class StreamLike(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class Lane:
    """A caller's stream, with a reference of our own that keeps it valid after they close it."""

    __slots__ = ("gpu", "handle", "source", "stream", "__weakref__")

    def __init__(self, gpu: "Gpu", source: object, stream: Stream) -> None:
        self.gpu, self.source, self.stream = gpu, source, stream
        self.handle = int(stream.handle)

    def public_stream(self) -> Stream:
        """A Stream that the caller may close without harming us."""
        if isinstance(self.source, Stream) and not self.source.is_closed:
            return self.source
        return self.gpu.create_stream(self.stream)

    def precede(self, consumer: int) -> None:
        """Make the stream `consumer` wait for what is queued here."""
        if consumer != self.handle:
            with self.gpu.current():
                Stream.from_handle(consumer).wait(self.stream)


class Gpu:
    """A device's primary context, and the private stream that carries devarray's own work."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.context = int(ok(cu.cuDevicePrimaryCtxRetain(ordinal)))
        self.stream = self.create_stream()
        with self.current():
            device = Device(ordinal)
            self.resource = device.memory_resource
        self.handle = self.stream.handle
        self.own = Lane(self, None, self.stream)
        legacy, per_thread = (Lane(self, None, Stream.from_handle(h)) for h in (LEGACY, PER_THREAD))
        self.defaults = (legacy, legacy, per_thread)  # by handle: 0, 1, 2
        self.default = self.defaults[int(device.default_stream.handle)]

    def current(self) -> contextlib.AbstractContextManager:
        """Make this device current for a `with` block."""
        previous = int(cu.cuCtxGetCurrent()[1] or 0)
        if previous == self.context:
            return _UNCHANGED
        return _switch(self, previous)

    def create_stream(self, wrapped: Any = None, **options: Any) -> Stream:
        """A new stream, or a new reference to `wrapped`, from any thread."""
        with self.current():
            device = Device(self.ordinal)
            device.set_current()  # each thread's Device refuses to work before this
            return device.create_stream(wrapped, StreamOptions(**options) if options else None)


class _Unchanged:
    __enter__ = __exit__ = "".format  # does nothing, like nullcontext, but in C


_UNCHANGED: Any = _Unchanged()
_gpus: dict[int, Gpu] = {}
_gpus_by_context: dict[int, Gpu] = {}
# By id() of the caller's stream, which the lane keeps alive.
_lanes: dict[int, weakref.ref[Lane]] = {}


@contextlib.contextmanager
def _switch(gpu: Gpu, previous: int) -> Any:
    try:
        ok(cu.cuCtxSetCurrent(gpu.context))
        yield
    finally:
        # A thread with no context is on device 0 already, and its next CUDA call needs one.
        if previous or gpu.ordinal:
            ok(cu.cuCtxSetCurrent(previous))


def gpu_for(device: Device | int | None) -> Gpu:
    if device is None:
        context = int(cu.cuCtxGetCurrent()[1] or 0) if _gpus else 0
        if gpu := _gpus_by_context.get(context):
            return gpu
        device = current_ordinal()
    ordinal = ordinal_of(device)
    if ordinal not in _gpus:
        with LOCK:
            if ordinal not in _gpus:
                gpu = Gpu(_existing(ordinal))
                _gpus[ordinal] = _gpus_by_context[gpu.context] = gpu
    return _gpus[ordinal]


def current_ordinal() -> int:
    if not _gpus:
        require_devices()
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def ordinal_of(device: Any) -> int:
    if isinstance(device, Device):
        return device.device_id
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(f"device is {device!r}; pass a cuda.core.Device or an ordinal")
    return operator.index(device)


def _existing(ordinal: int) -> int:
    if not 0 <= ordinal < (count := require_devices()):
        raise ValueError(f"there is no device {ordinal}; choose from 0 to {count - 1}")
    return ordinal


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


def lane_for(stream: Any, device: Device | int | None = None) -> Lane:
    if stream is None:
        return gpu_for(device).default
    known = _lanes.get(id(stream))
    lane = known() if known else None
    if lane is None or type(stream) is not Stream or stream.is_closed:
        handle = stream_handle(stream)
        if handle <= PER_THREAD:
            return gpu_for(device).defaults[handle]
        if lane is None or lane.handle != handle:
            lane = _new_lane(stream, handle)
    if device is not None and (ordinal := ordinal_of(device)) != lane.gpu.ordinal:
        raise ValueError(
            f"the stream is on device {lane.gpu.ordinal} but the array is on device {ordinal}; "
            f"pass a stream of device {ordinal}"
        )
    return lane


def _new_lane(stream: StreamLike, handle: int) -> Lane:
    if not _gpus:
        require_devices()
    gpu, key = gpu_for(Stream.from_handle(handle).device), id(stream)
    lane = Lane(gpu, stream, gpu.create_stream(stream))
    _lanes[key] = weakref.ref(lane, functools.partial(_lanes.pop, key))
    return lane


def compute_capability(device: Device | int | None = None) -> tuple[int, int]:
    """(major, minor) of `device`, by default the current one."""
    ordinal = current_ordinal() if device is None else ordinal_of(device)
    return Device(_existing(ordinal)).compute_capability


class Residence(NamedTuple):
    """What the driver knows of the allocation around an address."""

    kind: int
    ordinal: int
    start: int
    end: int


_RESIDENCE = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE")
]


def residence_of(address: int) -> Residence:
    values = ok(cu.cuPointerGetAttributes(len(_RESIDENCE), _RESIDENCE, address))
    memory_type, managed, ordinal, start, size = map(int, values)
    kind = MANAGED if managed else {0: CPU, 1: PINNED}.get(memory_type, CUDA)
    return Residence(kind, ordinal, start, start + size)
