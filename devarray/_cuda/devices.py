"""Devices: what `device=` means, and which context is current."""

import contextlib
import functools
import operator
import threading
from typing import TypeAlias

from cuda.bindings import driver as cu
from cuda.core import Device

from devarray._cuda.driver import RELAXED, ok, require_devices
from devarray._cuda.staging import Outbox, Staging

DeviceLike: TypeAlias = Device | int | None


class Scope:
    """For a `with` block: a context is current, and our calls leave any graph capture valid.

    The block's value is the context that was current before, or 0.
    """

    __slots__ = ("context", "sticks", "relaxed", "previous", "mode")

    def __init__(self, context: int, sticks: bool = False, relaxed: bool = True) -> None:
        self.context, self.sticks, self.relaxed = context, sticks, relaxed

    def __enter__(self) -> int:
        self.previous = previous = int(cu.cuCtxGetCurrent()[1] or 0)
        if previous != self.context:
            ok(cu.cuCtxSetCurrent(self.context))
        self.mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1] if self.relaxed else None
        return previous

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.mode is not None:
            cu.cuThreadExchangeStreamCaptureMode(self.mode)
        if self.previous != self.context and (self.previous or not self.sticks):
            cu.cuCtxSetCurrent(self.previous)


class Gpu:
    """A device's primary context, the private stream that carries our own work, and its staging."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = ok(cu.cuDevicePrimaryCtxRetain(ordinal))
        self.context = int(self._handle)
        self._unchanged = contextlib.nullcontext(self.context)
        self.memory: int = ok(cu.cuDeviceTotalMem(ordinal))
        with self.scope():
            self.stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.outbox = Outbox(self.stream)
        self.staging = Staging()
        # Waits for the private stream. Ctrl-C could stop a Python function before it began to.
        self.finish = functools.partial(cu.cuStreamSynchronize, self.stream)

    def scope(self) -> Scope:
        """For our own work."""
        # A thread with no context is on device 0 already, and its next CUDA call needs one.
        return Scope(self.context, not self.ordinal)

    def current(self) -> contextlib.AbstractContextManager[int]:
        """A quicker `scope`, for calls that no capture minds, or that follow a device-wide wait."""
        if cu.cuCtxGetCurrent()[1] == self._handle:
            return self._unchanged
        return Scope(self.context, not self.ordinal, relaxed=False)

    def context_for(self, caller: int) -> int:
        """The context whose default streams a caller means: its own, if that is on this device."""
        if caller in _by_context or not caller:
            return self.context
        with Scope(caller):
            return caller if current_ordinal() == self.ordinal else self.context

    def stream_scope(self, caller: int) -> contextlib.AbstractContextManager:
        """Within `scope`, whose value is `caller`: for calls on that caller's streams."""
        context = self.context_for(caller)
        return self._unchanged if context == self.context else Scope(context, relaxed=False)

    def fatal_error(self) -> str | None:
        """The name of the error that has ruined the context, if one has."""
        with self.scope():
            (status,) = cu.cuStreamQuery(self.stream)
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
        if gpu := _only or (_gpus and _by_context.get(int(cu.cuCtxGetCurrent()[1] or 0))):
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
    if _only:
        return 0
    start_driver()
    # compute-sanitizer counts a failing call as an error, so do not ask without a context.
    return int(ok(cu.cuCtxGetDevice())) if int(cu.cuCtxGetCurrent()[1] or 0) else 0


def ordinal_of(device: object) -> int:
    if type(device) is int:
        return device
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
