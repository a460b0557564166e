"""The state behind the simulated driver, and the handles that name its objects."""

import ctypes
import itertools
import threading
from dataclasses import dataclass, field
from typing import TypeVar

from devarray.simulator._capture import Captures
from devarray.simulator._graphs import GraphMemory
from devarray.simulator._memory import Device, Regions
from devarray.simulator._scheduler import Context, Scheduler, Stream
from devarray.simulator._status import Refusal, Status, require
from devarray.simulator._virtual import VirtualSpace

T = TypeVar("T")
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


@dataclass(eq=False)
class Trace:
    """What the driver was asked to do.

    `calls` has the function names in order, and `failed` those that returned an error other than
    NOT_READY. `copied` and `pinned` count bytes, and `rows` the rows of 2D and 3D copies.
    """

    calls: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    copied: int = 0
    pinned: int = 0
    rows: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []
        self.streams: dict[Context, Stream] = {}


class Driver:
    def __init__(self, installed: int, memory: int, worst_case: bool) -> None:
        self.installed, self.memory, self.worst_case = installed, memory, worst_case
        self.lock = threading.RLock()
        self.scheduler = Scheduler(threading.Condition(self.lock), worst_case)
        self.regions = Regions()
        # With 40 bits, a pool's reservation of twice its device's memory matters.
        self.virtual = VirtualSpace(2**40 - 2 * memory * installed if worst_case else 2**47)
        self.captures = Captures()
        self.graph_memory: dict[int, GraphMemory] = {}  # by buffer id
        self.thread = _Thread()
        self.traces: list[Trace] = []
        self.null_stream = LEGACY_STREAM
        # cuInit sets the next three.
        self.init_refusal: Status | None = None
        self.devices: list[Device] = []
        self.primaries: list[Context] = []
        self.retained: set[Context] = set()
        self.error_texts = {0: ctypes.create_string_buffer(b"CUDA_SUCCESS")} | {
            status: ctypes.create_string_buffer(f"CUDA_ERROR_{status.name}".encode(), 256)
            for status in Status
        }
        self.objects: dict[int, object] = {}
        self._handles: dict[object, int] = {}
        self._next_handle = itertools.count(0x10000, 0x100)

    def handle(self, thing: object) -> int:
        if thing not in self._handles:
            self._handles[thing] = handle = next(self._next_handle)
            self.objects[handle] = thing
        return self._handles[thing]

    def has_handle(self, thing: object) -> bool:
        return thing in self._handles

    def lookup(self, handle: int, kind: type[T]) -> T:
        thing = self.objects.get(handle)
        if not isinstance(thing, kind):
            raise Refusal(Status.INVALID_CONTEXT if kind is Context else Status.INVALID_HANDLE)
        return thing

    def forget(self, thing: T) -> T:
        """Make the handle of `thing` invalid."""
        self.objects.pop(self._handles.pop(thing, 0), None)
        return thing

    def device(self, ordinal: int) -> Device:
        require(ordinal < len(self.devices), Status.INVALID_DEVICE)
        return self.devices[ordinal]

    def context(self, handle: int = 0) -> Context:
        """The context with this handle, or the current one."""
        if handle:
            context = self.lookup(handle, Context)
        elif stack := self.thread.contexts:
            context = stack[-1]
        else:
            raise Refusal(Status.INVALID_CONTEXT)
        if context.destroyed:
            raise Refusal(Status.CONTEXT_IS_DESTROYED)
        return context

    def stream(self, handle: int) -> Stream:
        handle = handle or self.null_stream
        if handle == LEGACY_STREAM:
            return self.context().legacy
        if handle == PER_THREAD_STREAM:
            context = self.context()
            return self.thread.streams.setdefault(context, Stream(context, blocking=True))
        stream = self.lookup(handle, Stream)
        if stream.context.destroyed:
            raise Refusal(Status.CONTEXT_IS_DESTROYED)
        return stream
