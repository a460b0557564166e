"""Devices: what `device=` means, and which context is current."""

import contextlib
import functools
import operator
import threading
from typing import Any, TypeAlias

from cuda.bindings import driver as cu
from cuda.core import Device, Stream

from devarray._cuda.driver import ok, relaxed, require_devices
from devarray._cuda.staging import Pinned, Staging
from devarray._errors import CudaError

DeviceLike: TypeAlias = Device | int | None

LARGEST_SEND = 128 << 10
_MOST_QUEUED = 4  # bounds the pinned memory that waits to be copied


def current_context() -> int:
    """0 if this thread has none."""
    return int(cu.cuCtxGetCurrent()[1] or 0)


class Scope:
    """Makes a context current for a `with` block. If it `sticks`, a thread with none keeps it."""

    def __init__(self, context: int, sticks: bool = False) -> None:
        self._context, self._sticks = context, sticks

    def __enter__(self) -> None:
        self._outer = current_context()
        if self._outer != self._context:
            ok(cu.cuCtxSetCurrent(self._context))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._outer != self._context and (self._outer or not self._sticks):
            cu.cuCtxSetCurrent(self._outer)


class _NoSwitch:
    """A `nullcontext` that runs no Python, for the usual case: the context is current already."""

    __enter__ = __exit__ = "".format  # takes any arguments, and gives a false value


_NO_SWITCH: Any = _NoSwitch()


class Gpu:
    """A device's primary context, and the private stream that carries devarray's own work."""

    @relaxed
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = ok(cu.cuDevicePrimaryCtxRetain(ordinal))
        self.context = int(self.handle)
        self.memory: int = ok(cu.cuDeviceTotalMem(ordinal))
        with self.scope():
            self.stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.core_stream = Stream.from_handle(int(self.stream))
        self.staging = Staging()
        # An entry for each copy or fill that nobody has waited for: the buffer that it reads.
        self.queued: dict[object, Pinned | None] = {}
        self._send_buffers: list[Pinned] = []
        # Waits for the private stream. Ctrl-C could stop a Python function before it began to.
        self.finish = functools.partial(cu.cuStreamSynchronize, self.stream)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """For our own work."""
        if cu.cuCtxGetCurrent()[1] == self.handle:
            return _NO_SWITCH
        # A thread with no context is on device 0 already, and its next CUDA call needs one.
        return Scope(self.context, not self.ordinal)

    def callers_context(self) -> int:
        """The context whose default streams a caller means: its own, if that is on this device."""
        context = current_context()
        is_callers_own = context and context not in _by_context
        return context if is_callers_own and current_ordinal() == self.ordinal else self.context

    def callers_scope(self) -> contextlib.AbstractContextManager[None]:
        """For calls on the caller's streams."""
        return self.scope() if self.callers_context() == self.context else _NO_SWITCH

    def send(self, address: int, data: bytes) -> None:
        """Queue an upload of up to LARGEST_SEND bytes. Needs the device current."""
        if len(self.queued) >= _MOST_QUEUED:
            self.flush()
        try:
            buffer = self._send_buffers.pop()
        except IndexError:
            buffer = Pinned(LARGEST_SEND)
        try:
            buffer.view[: len(data)] = data
            ok(cu.cuMemcpyAsync(address, buffer.address, len(data), self.stream))
        finally:
            self.queued[object()] = buffer

    @relaxed
    def flush(self) -> None:
        """Wait for what is `queued`. Other threads may queue more meanwhile."""
        entries = list(self.queued)
        with self.scope():
            ok(self.finish())
        for entry in entries:
            if buffer := self.queued.pop(entry, None):
                self._send_buffers.append(buffer)

    @relaxed
    def fatal_error(self) -> str | None:
        """The name of the error that has ruined the context, if one has."""
        try:
            with self.scope():
                (status,) = cu.cuStreamQuery(self.stream)
        except CudaError as error:  # a ruined context may refuse to become current
            return str(error).partition(":")[0]
        return status.name if status and status != cu.CUresult.CUDA_ERROR_NOT_READY else None

    def has(self, attribute: str) -> bool:
        name = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return bool(ok(cu.cuDeviceGetAttribute(name, self.ordinal)))


_lock = threading.RLock()
_gpus: dict[int, Gpu] = {}
_by_context: dict[int, Gpu] = {}
_only: Gpu | None = None  # where there is one device, no need to ask which is current


def gpu_for(device: DeviceLike) -> Gpu:
    global _only
    if device is None:
        if gpu := _only or (_gpus and _by_context.get(current_context())):
            return gpu
        device = current_ordinal()
    ordinal = ordinal_of(device)
    if ordinal not in _gpus:
        with _lock:
            if ordinal not in _gpus:
                gpu = Gpu(_existing(ordinal))
                _gpus[ordinal] = _by_context[gpu.context] = gpu
                _only = gpu if require_devices() == 1 else None
    return _gpus[ordinal]


def gpu_of(context: int) -> Gpu:
    if context in _by_context:
        return _by_context[context]
    with Scope(context):
        return gpu_for(current_ordinal())


def start_driver() -> None:
    """Start the driver, or say that there is none."""
    if not _gpus:
        require_devices()


def current_ordinal() -> int:
    start_driver()
    # compute-sanitizer counts a failing call as an error, so do not ask without a context.
    return int(ok(cu.cuCtxGetDevice())) if current_context() else 0


def ordinal_of(device: object) -> int:
    if isinstance(device, Device):
        return device.device_id
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(f"device is {device!r}; pass a cuda.core.Device or an ordinal")
    return operator.index(device)


def _existing(ordinal: int) -> int:
    count = require_devices()
    if not 0 <= ordinal < count:
        raise ValueError(f"there is no device {ordinal}; choose from 0 to {count - 1}")
    return ordinal


def compute_capability(device: DeviceLike = None) -> tuple[int, int]:
    """(major, minor) of `device`, by default the current one."""
    ordinal = current_ordinal() if device is None else ordinal_of(device)
    return Device(_existing(ordinal)).compute_capability
