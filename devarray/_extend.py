"""All that a layer over DeviceArray needs beyond the public names. devarray.cupy is one."""

# ruff: noqa: I001
import contextlib
from collections.abc import Callable
from typing import cast

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import MemoryResource, Stream

from devarray import _views
from devarray._array import (
    Array, DeviceArray, Shape, allocate, as_device_array, came_from_empty, made_on_hold,
    shares_padding,
)  # fmt: skip
from devarray._compare import (
    MADE_ON_HOLD, describe_unwritten, holds_poison, plainly_equal, poison_report,
)  # fmt: skip
from devarray._cuda import copies, streams
from devarray._cuda.copies import Range
from devarray._cuda.devices import Gpu, current_ordinal, gpu_for
from devarray._cuda.driver import ok, require_devices
from devarray._cuda.staging import SMALL_BUFFER as LARGEST_RANGE
from devarray._cuda.streams import LEGACY, WHOLE_DEVICE, StreamLike, stream_for, stream_handle
from devarray._errors import CudaError
from devarray._exchange.foreign import Foreign
from devarray._layout import Layout, dense, parse_shape, strided
from devarray._memory import waits
from devarray._memory.guards import dense_plan
from devarray._memory.heaps import heaps
from devarray._memory.placements import PLAIN_MEMORY
from devarray._memory.waits import release_holds

# What it passes on as it is.
__all__ = [
    "LARGEST_RANGE", "MADE_ON_HOLD", "PLAIN_MEMORY", "Array", "CudaError", "Shape", "StreamLike",
    "as_device_array", "came_from_empty", "current_ordinal", "dense", "describe_unwritten",
    "holds_poison", "made_on_hold", "ok", "parse_shape", "plainly_equal", "poison_report",
    "release_holds", "require_devices", "stream_handle", "strided",
]  # fmt: skip
# A host array, an array on the current device, one element's bytes, or None for poison.
Values = np.ndarray | DeviceArray | bytes | None


# Views


def skeleton(a: DeviceArray) -> np.ndarray:
    """The shape and strides of `a`, in elements of no size, so that nothing can be read."""
    return _views.skeleton(a._layout)


def view(a: Array, part: np.ndarray, dtype: np.dtype | None = None, offset: int = 0) -> Array:
    """The view of `a` that `part` is of its skeleton, as `dtype` and `offset` bytes further on."""
    start, layout = _views.part_of_skeleton(part, a.dtype if dtype is None else dtype)
    return a._view(start + offset, layout)


def relayout(a: DeviceArray, view: DeviceArray) -> None:
    """Give `a` the shape and strides of a view of it that starts at the same element."""
    a._layout = view._layout


def wrap_pointer(
    cls: type[Array], address: int, layout: Layout, readonly: bool, owner: object
) -> Array:
    """Borrow memory that `owner` keeps alive, without waiting."""
    return cls._borrow(Foreign(address, layout, readonly, None), owner)


# Facts


def ordinal_of(a: DeviceArray) -> int:
    """The number of the array's device."""
    a._open()
    return a._heap.gpu.ordinal


def address_of(a: DeviceArray) -> int:
    """The address of the first element, for arithmetic only: the data may not be there yet."""
    a._open()
    return a._address


def allocation_of(a: DeviceArray) -> tuple[int, int, object, object]:
    """The start and size of the memory that `a` lies in, what keeps it alive, and who gave it."""
    block = a._open()
    source = block.owner if block.placement.borrowed else getattr(block.owner, "owner", None)
    layout = block.layout
    return block.address + layout.low, layout.high - layout.low, a._lease, source


def is_private(a: DeviceArray) -> bool:
    """Whether no kernel can know its address, and all between its elements is plain data."""
    block = a._open()
    is_dense = block.layout.high - block.layout.low == block.layout.nbytes
    return is_dense and not (block.exported or block.placement.borrowed)


def has_shared_padding(a: DeviceArray) -> bool:
    """Whether the gaps in its records may hold other fields, so that a write must skip them."""
    return shares_padding(a._open(), a.dtype)


# Moving


def in_turn(a: DeviceArray, stream: StreamLike) -> StreamLike:
    """`stream`, such that a wait for it covers all that a copy queued on it would follow.

    A blocking stream follows the legacy one only from its next work on, so this gives it some.
    """
    if (handle := a._handle(stream)) != LEGACY:
        waits.order(a._heap.gpu, handle, handle)
    return stream


def new_array(
    cls: type[Array],
    shape: tuple[int, ...],
    dtype: np.dtype,
    order: str,
    contents: Values,
    stream: StreamLike | None,
    resource: MemoryResource | None,
) -> Array:
    """What the constructors make, from arguments that are already parsed and agree."""
    ref = stream_for(stream)
    if isinstance(contents, DeviceArray):
        return cast(Array, contents._copy(order, ref, resource, in_turn(contents, ref)))
    return allocate(cls, dense_plan(shape, dtype, order), contents, ref, resource)


def write(a: DeviceArray, source: np.ndarray | DeviceArray, stream: StreamLike) -> None:
    """Store an array of the same shape and dtype, from the host or from the same device."""
    a._write(source, stream)


def gather(
    a: DeviceArray, ranges: list[Range], use: Callable[[int, memoryview], None], stream: StreamLike
) -> None:
    """Download ranges of addresses within `a`, and call `use` with the number and bytes of each."""
    __tracebackhide__ = True

    def download(gpu: Gpu) -> None:
        for index, (buffer, at) in enumerate(copies.gather(gpu, ranges)):
            use(index, buffer.view[at : at + ranges[index][1]])

    a._transfer(stream, download)
    a._heap.report(a._open(), 0)


def scatter(a: DeviceArray, ranges: list[Range], data: memoryview, stream: StreamLike) -> None:
    """Upload consecutive parts of `data` to ranges of addresses within `a`."""
    a._writable().from_empty = False
    a._transfer(stream, copies.scatter, ranges, data)


def unmap_dropped(a: DeviceArray) -> None:
    """After a read, wait for the device if strict checks have dropped arrays to unmap."""
    a._heap.unmap_dropped(a._stream)


# The current device


def activate(ordinal: int) -> None:
    """Make a device current on this thread."""
    ok(cu.cuCtxSetCurrent(gpu_for(ordinal).context))


def in_context() -> contextlib.AbstractContextManager:
    """Make the current device's context current, for driver and cuda.core calls."""
    return gpu_for(None).callers_scope()


def new_stream(*, nonblocking: bool, priority: int | None = None) -> Stream:
    """A stream of the current device."""
    return streams.new_stream(gpu_for(None), nonblocking, priority)


def wait(stream: int | None) -> None:
    """End all holds, then wait for the stream with this handle, or for the current device."""
    ref = stream_for(None)
    heaps[ref.gpu].wait(ref, WHOLE_DEVICE if stream is None else stream)


def release_memory() -> None:
    """Give the driver all memory of the current device that no array uses."""
    heap = heaps[gpu_for(None)]
    if heap.drain():
        heap.give_back()


def live_sizes() -> list[int]:
    """Release dropped arrays, and give the size of each allocation left on the current device."""
    heap = heaps[gpu_for(None)]
    heap.drain()
    return heap.live_sizes()
