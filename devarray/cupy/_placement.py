"""Put new arrays where CuPy would: on the current device and stream, by the current allocator."""

import math
import weakref
from typing import Any

import numpy as np

from devarray import DeviceArray, _extend
from devarray._extend import Array, Values
from devarray.cupy._arithmetic import supported
from devarray.cupy.cuda import _memory, _runtime, _stream


def create(cls: type[Array], shape: tuple, dtype: np.dtype, order: str, values: Values) -> Array:
    """A new array with the values of another, or one element's bytes repeated, or else poison."""
    current = _stream.get_current_stream()
    resource = _memory.resource_for(math.prod(shape) * dtype.itemsize)
    array = _extend.new_array(cls, shape, dtype, order, values, current, resource)
    if current.ptr > _runtime.streamLegacy and current.is_capturing():
        if current._captured is not None:  # CuPy's pool would keep the memory for the graph
            current._captured.append(array)
        if array.size and not _extend.came_from_empty(array):
            # Each launch writes the first contents again, from a copy that lasts as the array does.
            first = _extend.new_array(cls, shape, dtype, order, values, None, _extend.PLAIN_MEMORY)
            pointer = _memory.pointer_to(array)
            weakref.finalize(pointer._claim, list.clear, [first])
            pointer.copy_from_async(first.data_ptr(), array.nbytes, current)
    return array


def upload(cls: type[Array], host: np.ndarray, *, any_dtype: bool = False) -> Array:
    native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
    host = host.astype(native if any_dtype else supported(native), copy=False)
    return create(cls, host.shape, host.dtype, "F" if host.flags.fnc else "C", host)


def on_device(cls: type[Array], value: object) -> Array | None:
    """`value` as a `cls` with the same memory; None if it is not in device memory."""
    if type(value) is DeviceArray:  # it has a stream, which CuPy's import would wait for
        current = _stream.get_current_stream(_extend.ordinal_of(value))
        return cls.from_cuda_array_interface(value, stream=current)
    return _extend.as_device_array(value, cls)


def order_of(order: str | None, default: str = "C") -> Any:
    if order is not None and order not in tuple("CFAKcfak"):
        raise ValueError(f"order not understood: {order!r}; pass 'C', 'F', 'A' or 'K'")
    return (order or default).upper()
