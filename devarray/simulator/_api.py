"""The state behind the simulated driver, and the path from a C call to its Python function."""

import ctypes
import itertools
import sys
import threading
import traceback
from dataclasses import dataclass, field
from typing import Any, TypeVar

from devarray.simulator import _control_calls, _memory_calls
from devarray.simulator._abi import Int, put32, put64
from devarray.simulator._memory import AddressSpace, Device
from devarray.simulator._scheduler import Context, Stream
from devarray.simulator._status import Refusal, Status, require

T = TypeVar("T")
# From these CUDA versions on, the plain name stands for a function with another signature.
_V2_SINCE = {"cuCtxGetDevice": 13000, "cuCtxSynchronize": 13000, "cuStreamGetCtx": 12050}


@dataclass(eq=False)
class Trace:
    """What the driver was asked to do: function names in order, and bytes copied and pinned."""

    calls: list[str] = field(default_factory=list)
    copied: int = 0
    pinned: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []
        self.streams: dict[Context, Stream] = {}


def cuGetProcAddress(
    d: "Driver", name: int, out: int, version: Int, flags: int, found: int
) -> None:
    text = ctypes.string_at(name).decode()
    if text in _V2_SINCE and version >= _V2_SINCE[text]:
        text += "_v2"
    d.null_stream = 2 if flags == 2 else d.null_stream
    put64(out, d.stubs.get(text) or d.refuser(text))
    put32(found, 0)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Driver:
    def __init__(self, shim: ctypes.CDLL, devices: int, memory: int) -> None:
        self.lock = threading.RLock()
        pause = threading.Condition(self.lock)
        self.space = AddressSpace()
        self.devices = [Device(ordinal, memory, self.space) for ordinal in range(devices)]
        self.contexts = [Context(ordinal, pause) for ordinal in range(devices)]
        self.thread = _Thread()
        self.traces: list[Trace] = []
        self.initialized = False
        self.null_stream = 1
        self.objects: dict[int, Any] = {}
        self.handles: dict[object, int] = {}
        self.error_texts = {0: ctypes.create_string_buffer(b"CUDA_SUCCESS")} | {
            status: ctypes.create_string_buffer(f"CUDA_ERROR_{status.name}".encode(), 256)
            for status in Status
        }
        self._refusers: list[Any] = []
        self._next_handle = itertools.count(0x10000, 0x100)

        functions: dict[str, Any] = {"cuGetProcAddress": cuGetProcAddress}
        for module in (_control_calls, _memory_calls):
            functions |= {name: f for name, f in vars(module).items() if name.startswith("cu")}
        self._table = [
            (name, f, [kind is Int for kind in f.__annotations__.values()][1:-1])
            for name, f in functions.items()
        ]
        stubs = (ctypes.c_uint64 * 256).in_dll(shim, "stubs")
        self.stubs = {name: stubs[number] for number, name in enumerate(functions)}
        self.stubs["cuDevicePrimaryCtxRelease"] = _address(shim.release_context)
        self._callback = self._dispatch  # C holds no reference
        ctypes.c_void_p.in_dll(shim, "dispatch").value = id(self._callback)

    def _dispatch(self, number: int, *words: int) -> int:
        try:
            name, function, narrow = self._table[number]
            arguments = [w & 0xFFFFFFFF if n else w for w, n in zip(words, narrow, strict=False)]
            with self.lock:
                for trace in self.traces:
                    trace.calls.append(name)
                allowed = self.initialized or name.startswith(("cuGet", "cuInit", "cuDriver"))
                require(allowed, Status.NOT_INITIALIZED)
                function(self, *arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except KeyboardInterrupt:
            raise
        except BaseException:  # a fault of ours, which cannot pass through C
            traceback.print_exc()
            return Status.UNKNOWN
        return 0

    def refuser(self, name: str) -> int:
        """A function that fails and names itself. cuda.core will not start on null pointers."""

        def refuse() -> int:
            reason = f"the devarray simulator does not implement {name}"
            print(reason, file=sys.stderr)
            self.error_texts[
                Status.NOT_SUPPORTED
            ].value = f"CUDA_ERROR_NOT_SUPPORTED ({reason})".encode()
            return Status.NOT_SUPPORTED

        self._refusers.append(ctypes.CFUNCTYPE(ctypes.c_int)(refuse))
        return _address(self._refusers[-1])

    def handle(self, thing: object) -> int:
        if thing not in self.handles:
            self.handles[thing] = handle = next(self._next_handle)
            self.objects[handle] = thing
        return self.handles[thing]

    def lookup(self, handle: int, kind: type[T]) -> T:
        status = Status.INVALID_CONTEXT if kind is Context else Status.INVALID_HANDLE
        require(isinstance(self.objects.get(handle), kind), status)
        return self.objects[handle]

    def destroy(self, handle: int, kind: type) -> None:
        del self.handles[self.lookup(handle, kind)], self.objects[handle]

    def device(self, ordinal: int) -> Device:
        require(ordinal < len(self.devices), Status.INVALID_DEVICE)
        return self.devices[ordinal]

    def context(self, handle: int = 0) -> Context:
        if handle:
            return self.lookup(handle, Context)
        require(self.thread.contexts, Status.INVALID_CONTEXT)
        return self.thread.contexts[-1]

    def stream(self, handle: int) -> Stream:
        handle = handle or self.null_stream
        if handle > 2:
            return self.lookup(handle, Stream)
        context = self.context()
        if handle == 1:
            return context.legacy
        return self.thread.streams.setdefault(context, Stream(context, blocking=True))
