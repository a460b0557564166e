"""All that a layer over DeviceArray needs beyond the public names. devarray.cupy is one."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Event, EventOptions, MemoryResource, Stream

from devarray import _layout, _views
from devarray._array import (
    Array,
    DeviceArray,
    Shape,
    as_device_array,
    came_from_empty,
    shares_padding,
)
from devarray._compare import describe_unwritten, holds_poison, plainly_equal, poison_report
from devarray._cuda import streams
from devarray._cuda.devices import current_ordinal, gpu_for
from devarray._cuda.driver import ok, require_devices
from devarray._cuda.elements import LARGEST_ELEMENT
from devarray._cuda.sources import PLAIN_MEMORY, Resource
from devarray._cuda.streams import StreamLike, stream_for, stream_handle
from devarray._errors import CudaError
from devarray._exchange.foreign import Foreign
from devarray._layout import parse_shape
from devarray._memory.block import Holder
from devarray._memory.heaps import heaps, in_use
from devarray._memory.placements import Loan
from devarray._memory.plan import dense_plan

__all__ = [
    "PLAIN_MEMORY", "Allocation", "CudaError", "Shape", "StreamLike", "activate", "address_of",
    "allocation_of", "as_device_array", "came_from_empty", "current_ordinal", "describe_unwritten",
    "holds_poison", "in_context", "live_sizes", "new_array", "new_event", "new_stream",
    "ok", "ordinal_of", "parse_shape", "plainly_equal", "poison_report", "read_elements",
    "relayout", "release_holds", "release_memory", "require_devices", "skeleton", "stream_for",
    "stream_handle", "view", "wait", "wrap_pointer", "write", "write_elements",
]  # fmt: skip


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
    return cls._borrow(Foreign(address, layout, readonly, None), owner)


# Facts


class Allocation(NamedTuple):
    """The memory that an array and its views share, without guards."""

    start: int
    size: int
    claim: object  # keeps the memory alive
    source: object  # the `owner` of a resource's Buffer, or the producer of borrowed memory


def ordinal_of(a: DeviceArray) -> int:
    """The number of the array's device."""
    return a._open().heap.gpu.ordinal


def address_of(a: DeviceArray) -> int:
    """The address of the first element, for arithmetic only: the data may not be there yet."""
    a._open()
    return a._address


def allocation_of(a: DeviceArray) -> Allocation:
    """The memory that `a` lies in."""
    claim = Holder()
    claim.block = block = a._open()
    block.heap.claim(claim, block)
    if isinstance(block.home, Loan):
        source = block.home.producer
    else:
        given = getattr(block.placement, "source", None)
        source = given.buffer.owner if isinstance(given, Resource) and given.buffer else None
    return Allocation(
        block.address + block.layout.low, block.layout.high - block.layout.low, claim, source
    )


# Moving


def new_array(
    cls: type[Array],
    shape: tuple[int, ...],
    dtype: np.dtype,
    order: str,
    contents: np.ndarray | DeviceArray | bytes | None,
    stream: StreamLike | None,
    resource: MemoryResource | None,
) -> Array:
    """What the constructors make, from arguments that are already parsed and agree.

    `contents` is a host array, a `cls` on the current device, one element, or None for poison.
    """
    ref = stream_for(stream)
    if isinstance(contents, DeviceArray):
        return cast(Array, contents._copy(order, ref, resource))
    array, plan = object.__new__(cls), dense_plan(shape, dtype, order)
    return array._bind(heaps[ref.gpu].allocate(array, ref, plan, contents, resource, depth=4))


def write(a: DeviceArray, source: np.ndarray | DeviceArray) -> None:
    """Store an array of the same shape and dtype, from the host or from the same device."""
    a._write(source)


def read_elements(a: DeviceArray, byte_offsets: np.ndarray) -> np.ndarray:
    """Download only the elements at these 1-d int64 offsets from the first."""
    __tracebackhide__ = True
    block = a._open()
    if 0 < a.itemsize <= LARGEST_ELEMENT and len(byte_offsets):
        return block.heap.read_elements(block, a._address + byte_offsets, a.dtype)
    values = np.empty(len(byte_offsets), a.dtype)
    for index, element in enumerate(_each(a, byte_offsets)):
        element.to_numpy(out=values[index, ...])
    return values


def write_elements(a: DeviceArray, byte_offsets: np.ndarray, values: np.ndarray) -> None:
    """Write only the elements at these 1-d int64 offsets from the first. Later ones win."""
    block, steps = a._writable(), np.diff(byte_offsets)
    if len(steps) > 1 and abs(steps[0]) >= a.itemsize and (steps == steps[0]).all():
        layout = _layout.strided(values.shape, a.dtype, (int(steps[0]),))
        with a._view(int(byte_offsets[0]), layout)._temporary() as evenly_spaced:
            evenly_spaced._write(values)
    elif shares_padding(block, a.dtype):
        for name in a.dtype.names or ():
            field = a.dtype[name]
            start, _ = _views.index(a._layout, name) or (0, None)
            inner = np.arange(field.itemsize // (field.base.itemsize or 1)) * field.base.itemsize
            offsets = (byte_offsets[:, None] + inner).ravel()
            write_elements(view(a, skeleton(a), field.base, start), offsets, values[name].ravel())
    elif 0 < a.itemsize <= LARGEST_ELEMENT and len(byte_offsets):
        block.heap.write_elements(block, a._address + byte_offsets, values)
    else:
        for index, element in enumerate(_each(a, byte_offsets)):
            element._write(values[index, ...])


def _each(a: DeviceArray, byte_offsets: np.ndarray) -> Iterator[DeviceArray]:
    layout = _layout.Layout((), a.dtype, ())
    return (a._view(offset, layout) for offset in byte_offsets.tolist())


# The current device


def activate(ordinal: int) -> None:
    """Make a device current on this thread."""
    ok(cu.cuCtxSetCurrent(gpu_for(ordinal).context))


@contextlib.contextmanager
def in_context() -> Iterator[None]:
    """Make the current device's context current, for driver and cuda.core calls."""
    gpu = gpu_for(None)
    with gpu.current() as previous, gpu.stream_scope(previous):
        yield


def new_stream(*, nonblocking: bool, priority: int | None = None) -> Stream:
    """A stream of the current device."""
    return streams.new_stream(gpu_for(None), nonblocking, priority)


def new_event(options: EventOptions) -> Event:
    """An event of the current device that has not been recorded."""
    with streams.bound_device(gpu_for(None)) as device:
        return device.create_event(options)


def release_holds() -> None:
    """Let every held stream go."""
    if in_use:
        in_use[0].release_holds()


def wait(stream: int | None) -> None:
    """End all holds, then wait for the stream with this handle, or for the current device."""
    heaps[gpu_for(None)].wait(stream)


def release_memory() -> None:
    """Give the driver all memory of the current device that no array uses."""
    heaps[gpu_for(None)].drain(keep_spares=False)


def live_sizes() -> list[int]:
    """Release dropped arrays, and give the size of each allocation left on the current device."""
    return heaps[gpu_for(None)].live_sizes()
