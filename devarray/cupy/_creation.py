"""Make arrays, and convert to and from the host."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import DTypeLike

from devarray._extend import Shape, StreamLike, parse_shape
from devarray.cupy import _host
from devarray.cupy._arithmetic import cast, supported
from devarray.cupy._names import require_on_device
from devarray.cupy._ndarray import array, ndarray, shaped_like
from devarray.cupy._placement import create, on_device, order_of

__tracebackhide__ = True


def empty(shape: Shape, dtype: DTypeLike | None = float, order: str | None = "C") -> ndarray:
    """An array that holds poison until something writes to it."""
    return create(ndarray, parse_shape(shape), supported(dtype), order_of(order), None)


def zeros(shape: Shape, dtype: DTypeLike | None = float, order: str | None = "C") -> ndarray:
    """An array of zeros."""
    return create(ndarray, parse_shape(shape), supported(dtype), order_of(order), b"\0")


def ones(shape: Shape, dtype: DTypeLike | None = float, order: str | None = "C") -> ndarray:
    """An array of ones."""
    return full(shape, 1, np.dtype(dtype), order)


def full(
    shape: Shape, fill_value: Any, dtype: DTypeLike | None = None, order: str | None = "C"
) -> ndarray:
    """An array of `fill_value`, which is cast and broadcast."""
    shape, value = parse_shape(shape), _host.download(fill_value)
    if np.size(value) != 1:
        require_on_device("full", [fill_value])
    value = np.asarray(value) if dtype is None else cast(value, np.dtype(dtype))
    if value.ndim:
        return array(np.broadcast_to(value, shape), order=order_of(order))
    return create(ndarray, shape, supported(value.dtype), order_of(order), value.tobytes())


def like(
    make: Callable[..., ndarray],
    a: object,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    subok: None = None,
    shape: Shape | None = None,
) -> ndarray:
    """`make`, with another array's shape, dtype and layout."""
    if subok is not None:
        raise TypeError("subok is not supported, as in CuPy; leave it out")
    model = np.asarray(a) if isinstance(a, np.ndarray | np.generic) else on_device(ndarray, a)
    if model is None:
        raise TypeError(f"the model is {type(a)}; as in CuPy, pass an array")
    make = functools.partial(make, dtype=model.dtype if dtype is None else dtype)
    shape = model.shape if shape is None else parse_shape(shape)
    return shaped_like(model, shape, order_of(order, "K"), make)


def full_like(a: object, fill_value: Any, *args: Any, **kwargs: Any) -> ndarray:
    if np.size(fill_value) == 1:
        return like(functools.partial(full, fill_value=fill_value), a, *args, **kwargs)
    result = like(empty, a, *args, **kwargs)
    result[...] = fill_value
    return result


def asarray(
    a: object,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    blocking: bool = False,
) -> ndarray:
    """`a` on the current device, copied only if it has to be."""
    return array(a, dtype, copy, order)


asanyarray = asarray


def require(
    a: object, dtype: DTypeLike | None = None, requirements: Iterable[str] | None = None
) -> ndarray:
    """`a`, contiguous if there are any requirements: 'C' or 'F' for an order, 'O' for a copy."""
    wanted = {requirement[0].upper() for requirement in requirements or ()}
    if not wanted <= set("CFO") or wanted >= set("CF"):
        raise ValueError(f"requirements is {requirements!r}; pass 'C' or 'F', and 'O' if you like")
    order = next(iter(wanted - {"O"}), "A" if wanted else "K")
    return array(a, dtype, "O" in wanted or None, order)


def asnumpy(
    a: object,
    stream: StreamLike | None = None,
    order: Any = "C",
    out: np.ndarray | None = None,
    *,
    blocking: bool = True,
) -> np.ndarray:
    """`a` on the host, wherever it is now."""
    if (source := on_device(ndarray, a)) is not None:
        return source.get(stream, order, out)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def from_dlpack(
    x: object, /, *, device: SupportsInt | None = None, copy: bool | None = None
) -> ndarray:
    """The memory of a DLPack object or capsule, as an array."""
    borrowed = ndarray.from_dlpack(x)
    if device is not None and int(device) != borrowed.device.id:
        raise BufferError(
            f"the tensor is on {borrowed.device}; use cp.asarray() under `with device:`"
        )
    return borrowed.__deepcopy__({}) if copy else borrowed
