"""All that a layer over DeviceArray needs beyond the public names. devarray.cupy is one."""

import contextlib
import types
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Device, Event, EventOptions, MemoryResource, Stream

from devarray import _borrow, _layout, _memory
from devarray._array import DeviceArray, as_device_array, came_from_empty
from devarray._compare import describe_unwritten, holds_poison, plainly_equal, poison_report
from devarray._context import (
    PER_THREAD,
    Lane,
    StreamLike,
    current_ordinal,
    gpu_for,
    lane_for,
    stream_handle,
)
from devarray._driver import ok, require_devices
from devarray._errors import CudaError
from devarray._heap import heap_of
from devarray._hold import release_holds
from devarray._layout import parse_shape

__all__ = [
    "PLAIN_MEMORY",
    "Allocation",
    "CudaError",
    "ExtensibleArray",
    "StreamLike",
    "activate",
    "address_of",
    "allocation_of",
    "as_device_array",
    "came_from_empty",
    "copy_of",
    "current_ordinal",
    "describe_unwritten",
    "holds_poison",
    "in_context",
    "live_sizes",
    "new_event",
    "new_stream",
    "ok",
    "ordinal_of",
    "parse_shape",
    "plainly_equal",
    "poison_report",
    "read_elements",
    "relayout",
    "release_holds",
    "release_memory",
    "require_devices",
    "skeleton",
    "stream_handle",
    "view",
    "wait",
    "wrap_pointer",
    "write",
    "write_elements",
]  # fmt: skip

Array = TypeVar("Array", bound=DeviceArray)

# As `memory_resource=`, this asks for cuMemAlloc memory, on which IPC and peer access work.
PLAIN_MEMORY: MemoryResource | None = None

_NO_BYTES = np.dtype([])


class ExtensibleArray(DeviceArray):
    """A DeviceArray whose subclass says which stream its exports name."""

    __slots__ = ()

    def _export_stream(self) -> int:
        """The handle, never 0, of the stream that a consumer must wait for."""
        return super()._export_lane().handle

    def _export_lane(self) -> Lane:
        gpu, handle = (self._lease or self._open()).block.heap.gpu, self._export_stream()
        if handle <= PER_THREAD:
            return gpu.defaults[handle]
        return Lane(gpu, None, Stream.from_handle(handle))


# Views


def skeleton(a: DeviceArray) -> np.ndarray:
    """The shape and strides of `a`, in elements of no size, so that nothing can be read."""
    interface = {
        "version": 3,
        "typestr": "|V0",
        "data": (_layout.NOWHERE, False),
        "shape": a.shape,
        "strides": a.strides,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(_NO_BYTES)


def view(a: Array, part: np.ndarray, dtype: np.dtype | None = None, offset: int = 0) -> Array:
    """The view of `a` that `part` is of its skeleton, as `dtype` and `offset` bytes further on."""
    offset += _layout.address_of(part) - _layout.NOWHERE
    return _view(a, part.shape, a.dtype if dtype is None else dtype, part.strides, offset)


def _view(a: Array, shape: tuple[int, ...], dtype: np.dtype, strides: Any, offset: int) -> Array:
    return a._view(_layout.placeholder(shape, dtype, strides, a._layout.origin + offset))


def relayout(a: DeviceArray, view: DeviceArray) -> None:
    """Give `a` the shape and strides of a view of it that starts at the same element."""
    a._layout = view._layout


def wrap_pointer(
    cls: type[Array],
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    strides: tuple[int, ...] | None,
    readonly: bool,
    owner: object,
) -> Array:
    """Borrow memory that `owner` keeps alive, without waiting. No strides means C order."""
    layout = _layout.strided(shape, dtype, strides)
    return cls._from_foreign(_borrow.Foreign(address, layout, readonly, None), owner)


# Facts


class Allocation(NamedTuple):
    """The memory that an array and its views share, without guards."""

    start: int
    size: int
    claim: object  # keeps the memory alive
    source: object  # the `owner` of a resource's Buffer, or the producer of borrowed memory


def ordinal_of(a: DeviceArray) -> int:
    """The number of the array's device."""
    return a._open().block.heap.gpu.ordinal


def address_of(a: DeviceArray) -> int:
    """The address of the first element, for arithmetic only: the data may not be there yet."""
    a._open()
    return a._address


def allocation_of(a: DeviceArray) -> Allocation:
    """The memory that `a` lies in."""
    lease = a._open()
    block = lease.block
    low, high = block.layout.bounds
    source = getattr(block.memory, "owner", None) if block.owned else block.memory
    return Allocation(block.address + low, high - low, lease, source)


# Moving


def copy_of(
    a: Array, order: str, stream: StreamLike | None, memory_resource: MemoryResource | None
) -> Array:
    """A copy in order 'C' or 'F' on the current device, which must be that of `a`."""
    layout = _layout.dense(a.shape, a.dtype, order)
    copy = a._wrap(_memory.allocate(lane_for(stream), layout, None, memory_resource))
    copy._write(a)
    return copy


def write(a: DeviceArray, source: np.ndarray | DeviceArray) -> None:
    """Store an array of the same shape and dtype, from the host or from the same device."""
    a._write(source)


def read_elements(a: DeviceArray, byte_offsets: np.ndarray) -> np.ndarray:
    """Download only the elements at these 1-d int64 offsets from the first."""
    __tracebackhide__ = True
    offsets, positions = np.unique(byte_offsets, return_inverse=True)
    values = np.empty(len(offsets), a.dtype)
    for run, elements in _runs(a, offsets):
        elements.to_numpy(out=values[run])
    return values[positions]


def write_elements(a: DeviceArray, byte_offsets: np.ndarray, values: np.ndarray) -> None:
    """Write only the elements at these 1-d int64 offsets from the first. Later ones win."""
    a._writable()
    offsets, positions = np.unique(byte_offsets[::-1], return_index=True)
    values = values[::-1][positions]
    for run, elements in _runs(a, offsets):
        elements._write(values[run])


def _runs(a: DeviceArray, offsets: np.ndarray) -> list[tuple[slice, DeviceArray]]:
    """Split ascending offsets into runs of neighbours, each with its view."""
    starts = np.flatnonzero(np.diff(offsets, prepend=offsets[:1]) != a.itemsize).tolist()
    return [
        (slice(start, end), _view(a, (end - start,), a.dtype, None, int(offsets[start])))
        for start, end in zip(starts, [*starts[1:], len(offsets)], strict=False)
    ]


# The current device


def activate(ordinal: int) -> None:
    """Make a device current on this thread."""
    ok(cu.cuCtxSetCurrent(gpu_for(ordinal).context))


def in_context() -> contextlib.AbstractContextManager:
    """Make the current device's context current, for driver and cuda.core calls."""
    return gpu_for(None).current()


def new_stream(*, nonblocking: bool, priority: int | None = None) -> Stream:
    """A stream of the current device."""
    return gpu_for(None).create_stream(nonblocking=nonblocking, priority=priority)


def new_event(options: EventOptions) -> Event:
    """An event of the current device that has not been recorded."""
    with in_context():
        device = Device(current_ordinal())
        device.set_current()  # each thread's Device refuses to work before this
        return device.create_event(options)


def wait(stream: int | None) -> None:
    """End all holds, then wait for the stream with this handle, or for the current device."""
    gpu = gpu_for(None)
    with gpu.current():
        heap_of(gpu).wait(stream)


def release_memory() -> None:
    """Give the driver all memory of the current device that no array uses."""
    heap_of(gpu_for(None)).drain(keep_spares=False)


def live_sizes() -> list[int]:
    """Release dropped arrays, and give the size of each allocation left on the current device."""
    heap = heap_of(gpu_for(None))
    heap.drain()
    return [block.layout.nbytes for block in heap.blocks.copy().values()]
