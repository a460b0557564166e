"""cupy.cuda: devices, streams, events and memory."""

from devarray import is_available
from devarray.cupy.cuda import device, memory, pinned_memory, runtime, stream
from devarray.cupy.cuda.device import Device, get_device_id
from devarray.cupy.cuda.memory import (
    BaseMemory,
    Memory,
    MemoryAsyncPool,
    MemoryPointer,
    MemoryPool,
    OutOfMemoryError,
    UnownedMemory,
    alloc,
    get_allocator,
    malloc_async,
    malloc_managed,
    set_allocator,
    using_allocator,
)
from devarray.cupy.cuda.pinned_memory import (
    PinnedMemoryPool,
    alloc_pinned_memory,
    set_pinned_memory_allocator,
)
from devarray.cupy.cuda.stream import (
    Event,
    ExternalStream,
    Graph,
    Stream,
    get_current_stream,
    get_elapsed_time,
)

__all__ = [
    "BaseMemory", "Device", "Event", "ExternalStream", "Graph", "Memory", "MemoryAsyncPool",
    "MemoryPointer", "MemoryPool", "OutOfMemoryError", "PinnedMemoryPool", "Stream",
    "UnownedMemory", "alloc", "alloc_pinned_memory", "device", "get_allocator",
    "get_current_stream", "get_device_id", "get_elapsed_time", "is_available", "malloc_async",
    "malloc_managed", "memory", "pinned_memory", "runtime", "set_allocator",
    "set_pinned_memory_allocator", "stream", "using_allocator",
]  # fmt: skip


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"devarray.cupy.cuda has no {name!r}; use cuda.core or cuda.bindings, or real CuPy"
    )
