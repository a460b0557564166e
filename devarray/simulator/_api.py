"""The path from a C call to its Python function."""

import ctypes
import gc
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devarray.simulator._abi import Int, put32, put64
from devarray.simulator._calls import FUNCTIONS
from devarray.simulator._driver import PER_THREAD_STREAM, Driver
from devarray.simulator._status import Refusal, Status

_STUBS = 256
# From each of these CUDA versions on, the plain name stands for a function with another signature.
_SUFFIXES = {
    "cuCtxCreate": {11040: "_v3", 12050: "_v4"},
    "cuCtxGetDevice": {13000: "_v2"},
    "cuCtxSynchronize": {13000: "_v2"},
    "cuMemPrefetchAsync": {12020: "_v2"},
    "cuStreamGetCaptureInfo": {12030: "_v3"},
    "cuStreamGetCtx": {12050: "_v2"},
}
_BEFORE_INIT = ("cuGet", "cuInit", "cuDriver")
# The calls that ask nothing of a context, and so still work after a fault.
_AFTER_FAULT = (
    *_BEFORE_INIT,
    "cuCtxDestroy",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuDeviceCanAccessPeer",
    "cuDeviceGet",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxReset",
    "cuDeviceTotalMem",
)
_USUALLY_AFTER_FAULT = "cuCtxSetCurrent", "cuThreadExchangeStreamCaptureMode"


class Entry(NamedTuple):
    """A driver function. `narrow` has the positions of its 32-bit parameters."""

    name: str
    function: Callable[..., None]
    arity: int
    narrow: list[int]
    needs_init: bool
    needs_health: bool

    @classmethod
    def of(cls, name: str, function: Callable[..., None]) -> "Entry":
        kinds = list(function.__annotations__.values())[1:-1]
        narrow = [position for position, kind in enumerate(kinds) if kind is Int]
        needs = not name.startswith(_BEFORE_INIT), not name.startswith(_AFTER_FAULT)
        return cls(name, function, len(kinds), narrow, *needs)


def call(d: Driver, entry: Entry, words: Sequence[int]) -> int:
    """Make one driver call, and return its status."""
    name, function, arity, narrow, needs_init, needs_health = entry
    arguments = list(words[:arity])
    for position in narrow:
        arguments[position] &= 0xFFFFFFFF
    with d.lock:
        # A real driver runs no finalizer in a call. One that did could deadlock with `d.lock`.
        # By the threshold, because other threads use gc.disable() and would undo ours.
        threshold = gc.get_threshold()[0]
        try:
            if threshold:
                gc.set_threshold(0)
            for trace in d.traces:
                trace.calls.append(name)
            if needs_init and not d.devices:
                raise Refusal(Status.NOT_INITIALIZED)
            is_spared = name in _USUALLY_AFTER_FAULT and not d.worst_case
            if needs_health and d.scheduler.fault and not is_spared:
                raise Refusal(d.scheduler.fault)
            function(d, *arguments)
        except Refusal as refusal:
            if (status := refusal.args[0]) != Status.NOT_READY:
                for trace in d.traces:
                    trace.failed.append(name)
            return status
        finally:
            if threshold:
                gc.set_threshold(threshold)
    return 0


class Exports:
    """Serves `driver` through the shim, for as long as this object lives."""

    def __init__(self, shim: ctypes.CDLL, driver: Driver) -> None:
        self.driver = driver
        functions = {"cuGetProcAddress": self._get_proc_address, **FUNCTIONS}
        self._entries = [Entry.of(name, function) for name, function in functions.items()]
        stubs = (ctypes.c_uint64 * _STUBS).in_dll(shim, "stubs")
        self._addresses = {name: stubs[number] for number, name in enumerate(functions)}
        self._addresses["cuDevicePrimaryCtxRelease"] = _address(shim.release_context)
        self._refusers: list[Callable[[], int]] = []
        self._callback = self._dispatch  # C holds no reference
        ctypes.c_void_p.in_dll(shim, "dispatch").value = id(self._callback)

    def _dispatch(self, number: int, *words: int) -> int:
        try:
            return call(self.driver, self._entries[number], words)
        except KeyboardInterrupt:
            raise
        except BaseException:  # a fault of ours, which cannot pass through C
            traceback.print_exc()
            return Status.UNKNOWN

    def _get_proc_address(
        self, d: Driver, name: int, out: int, version: Int, flags: int, found: int
    ) -> None:
        text = ctypes.string_at(name).decode()
        suffixes = [suffix for since, suffix in _SUFFIXES.get(text, {}).items() if version >= since]
        text += suffixes[-1] if suffixes else ""
        if flags == 2:  # CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
            d.null_stream = PER_THREAD_STREAM
        put64(out, self._addresses.get(text) or self._refuser(text))
        put32(found, 0)

    def _refuser(self, name: str) -> int:
        """A function that fails and names itself. cuda.core will not start on null pointers."""

        def refuse(d: Driver) -> None:
            reason = f"the devarray simulator does not implement {name}"
            print(reason, file=sys.stderr)
            text = f"CUDA_ERROR_NOT_SUPPORTED ({reason})"
            d.error_texts[Status.NOT_SUPPORTED].value = text.encode()
            raise Refusal(Status.NOT_SUPPORTED)

        prototype = ctypes.CFUNCTYPE(ctypes.c_int)
        self._refusers.append(prototype(lambda: call(self.driver, Entry.of(name, refuse), ())))
        return _address(self._refusers[-1])


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
