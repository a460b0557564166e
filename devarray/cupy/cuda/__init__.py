"""cupy.cuda: devices, streams, events and memory."""

# ruff: noqa: I001
from devarray import is_available
from devarray.cupy import _stand_in
from devarray.cupy.cuda import _memory, _runtime
from devarray.cupy.cuda._device import Device, get_device_id
from devarray.cupy.cuda._memory import (
    BaseMemory, Memory, MemoryAsyncPool, MemoryPointer, MemoryPool, UnownedMemory, alloc,
    get_allocator, malloc_async, malloc_managed, set_allocator, using_allocator,
)  # fmt: skip
from devarray.cupy.cuda._pinned_memory import (
    PinnedMemoryPool, alloc_pinned_memory, set_pinned_memory_allocator,
)  # fmt: skip
from devarray.cupy.cuda._stream import (
    Event, ExternalStream, Graph, Stream, get_current_stream, get_elapsed_time,
)  # fmt: skip

device = _stand_in.module("cuda.device", Device, get_device_id=get_device_id)
graph = _stand_in.module("cuda.graph", Graph)
memory = _stand_in.module(
    "cuda.memory", BaseMemory, Memory, MemoryAsyncPool, MemoryPointer, MemoryPool, UnownedMemory,
    _memory.OutOfMemoryError, alloc, get_allocator, malloc_async, malloc_managed, set_allocator,
)  # fmt: skip
pinned_memory = _stand_in.module(
    "cuda.pinned_memory", PinnedMemoryPool, alloc_pinned_memory, set_pinned_memory_allocator
)
stream = _stand_in.module(
    "cuda.stream", Event, ExternalStream, Stream, get_current_stream, get_elapsed_time
)
runtime = _stand_in.module(
    "cuda.runtime",
    CUDARuntimeError=_runtime.CUDARuntimeError,
    **_stand_in.defined_in(_runtime),
    **_runtime._ATTRIBUTES,
)


def _nothing(*args: object, **kwargs: object) -> None:
    """The stand-in does not mark a profile."""


_MARKS = "Mark", "MarkC", "RangeEnd", "RangePop", "RangePush", "RangePushC", "RangeStart"
nvtx = _stand_in.module("cuda.nvtx", available=True, **dict.fromkeys(_MARKS, _nothing))

__getattr__ = _stand_in.missing(__name__)
__all__ = [
    "BaseMemory", "Device", "Event", "ExternalStream", "Graph", "Memory", "MemoryAsyncPool",
    "MemoryPointer", "MemoryPool", "PinnedMemoryPool", "Stream", "UnownedMemory", "alloc",
    "alloc_pinned_memory", "device", "get_allocator", "get_current_stream", "get_device_id",
    "get_elapsed_time", "graph", "is_available", "malloc_async", "malloc_managed", "memory", "nvtx",
    "pinned_memory", "runtime", "set_allocator", "set_pinned_memory_allocator", "stream",
    "using_allocator",
]  # fmt: skip
