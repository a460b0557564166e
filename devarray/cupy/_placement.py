"""Put new arrays where CuPy would: on the current device and stream, by the current allocator."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy._arithmetic import NUMBERS, supported
from devarray.cupy.cuda import memory, stream

Array = TypeVar("Array", bound=DeviceArray)


def nothing_is_chosen() -> bool:
    """Whether create() would only pass PLAIN_MEMORY. Skipping it then saves 0.6 µs of 4.6."""
    return stream.current() is None and memory.is_plain_and_unlimited()


def create(make: Callable[..., Array], *args: Any, **options: Any) -> Array:
    """Call a constructor that takes `stream=` and `memory_resource=`."""
    current = stream.current()
    array = make(*args, **options, stream=current, memory_resource=memory.current_resource())
    if memory.default_pool.limits:
        memory.default_pool.admit(array)
    if current is not None and current.captured is not None:
        # CuPy's graph would write the first contents on each launch, and its pool keeps the memory.
        current.captured.append(array)
        if array.size and not _extend.came_from_empty(array):
            first = make(*args, **options, stream=None, memory_resource=_extend.PLAIN_MEMORY)
            current.captured.append(first)
            memory.pointer_to(array).copy_from_async(first.data_ptr(), array.nbytes, current)
    return array


def upload(cls: type[Array], host: np.ndarray, *, any_dtype: bool = False) -> Array:
    if host.dtype not in NUMBERS:
        native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
        host = host.astype(native if any_dtype else supported(native), copy=False)
    return create(cls.from_numpy, host)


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
