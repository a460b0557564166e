"""Put new arrays where CuPy would: on the current device and stream, by the current allocator."""

from typing import Any, TypeVar

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy._arithmetic import NUMBERS, supported
from devarray.cupy.cuda import memory, stream

Array = TypeVar("Array", bound=DeviceArray)
Values = np.ndarray | DeviceArray | bytes | None


def create(cls: type[Array], shape: tuple, dtype: np.dtype, order: str, values: Values) -> Array:
    """A new array with the values of another, or one element's bytes repeated, or else poison."""
    current = stream.current()
    ref = current and (current.ref or current)
    array = _extend.new_array(cls, shape, dtype, order, values, ref, memory.current_resource())
    if memory.default_pool.limits:
        memory.default_pool.admit(array)
    if current is not None and current.captured is not None:
        # CuPy's graph would write the first contents on each launch, and its pool keeps the memory.
        current.captured.append(array)
        if array.size and not _extend.came_from_empty(array):
            first = _extend.new_array(cls, shape, dtype, order, values, None, _extend.PLAIN_MEMORY)
            current.captured.append(first)
            memory.pointer_to(array).copy_from_async(first.data_ptr(), array.nbytes, current)
    return array


def upload(cls: type[Array], host: np.ndarray, *, any_dtype: bool = False) -> Array:
    if host.dtype not in NUMBERS:
        native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
        host = host.astype(native if any_dtype else supported(native), copy=False)
    return create(cls, host.shape, host.dtype, "F" if host.flags.fnc else "C", host)


def on_device(cls: type[Array], value: object) -> Array | None:
    """`value` as a `cls` with the same memory; None if it is not in device memory."""
    if isinstance(value, cls):
        return value
    if isinstance(value, (np.ndarray, np.generic, list, tuple, int, float)):
        return None
    return _extend.as_device_array(value, cls)


def order_of(order: str | None, default: str = "C") -> Any:
    if order not in _ORDERS:
        raise ValueError(f"order not understood: {order!r}; pass 'C', 'F', 'A' or 'K'")
    return _ORDERS[order] or default


_ORDERS: dict[str | None, str] = {None: "", **{order: order.upper() for order in "CFAKcfak"}}
