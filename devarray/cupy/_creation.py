"""Make arrays on the current device and stream, and convert to and from the host."""

from typing import Any

import numpy as np

from devarray import DeviceArray
from devarray._extend import as_device_array, current_ordinal, parse_shape
from devarray.cupy import _host, _indexing, _ndarray
from devarray.cupy.cuda import memory, stream


def _place() -> dict[str, Any]:
    return {"stream": stream.current(), "memory_resource": memory.current_resource()}


def on_device(value: Any) -> Any:
    """`value` as a cupy array with the same memory; None if it is not in device memory."""
    if type(value) is _ndarray.ndarray:
        return value
    if isinstance(value, np.ndarray | list):
        return None
    return as_device_array(value, _ndarray.ndarray)


def upload(host: np.ndarray) -> "_ndarray.ndarray":
    if host.dtype.hasobject:
        raise ValueError(f"Unsupported dtype {host.dtype}; convert the data to a numeric dtype")
    if not host.dtype.isnative:
        host = host.astype(host.dtype.newbyteorder("="))
    return _ndarray.ndarray.from_numpy(host, **_place())


def cast(host: Any, dtype: Any) -> np.ndarray:
    """Convert as a GPU does: floats saturate at the limits of 32- and 64-bit integers."""
    dtype = np.dtype(dtype)
    with np.errstate(all="ignore"):
        result = np.asarray(host, dtype)
    if getattr(host, "dtype", dtype).kind == "f" and dtype.kind in "iu" and dtype.itemsize >= 4:
        limits, wide = np.iinfo(dtype), np.asarray(host, np.float64)
        result[wide >= limits.max], result[wide <= limits.min] = limits.max, limits.min
    return result


def _order(order: str | None) -> Any:
    return (order or "C").upper()


def empty(shape: Any, dtype: Any = float, order: str = "C") -> "_ndarray.ndarray":
    return _ndarray.ndarray.empty(shape, np.dtype(dtype), order=_order(order), **_place())


def zeros(shape: Any, dtype: Any = float, order: str = "C") -> "_ndarray.ndarray":
    return _ndarray.ndarray.zeros(shape, np.dtype(dtype), order=_order(order), **_place())


def ones(shape: Any, dtype: Any = float, order: str = "C") -> "_ndarray.ndarray":
    return full(shape, 1, np.dtype(dtype), order)


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> "_ndarray.ndarray":
    value = _host.Mirrors().download(fill_value)
    value = np.asarray(value) if dtype is None else cast(value, dtype)
    if value.ndim:
        return array(np.broadcast_to(value, parse_shape(shape)), order=_order(order))
    return _ndarray.ndarray.full(shape, value, value.dtype, order=_order(order), **_place())


def axes_by_stride(a: Any, order: str | None) -> list[int]:
    """The axes of `a`, slowest first, in a new array of this order."""
    order, axes = _order(order), list(range(a.ndim))
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order is {order!r}; pass 'C', 'F', 'A' or 'K'")
    if order == "C" or (order != "F" and a.flags.c_contiguous):
        return axes
    if order == "F" or a.flags.f_contiguous:
        return axes[::-1]
    return axes if order == "A" else sorted(axes, key=lambda axis: -abs(a.strides[axis]))


def _like(make: Any, a: Any, dtype: Any, order: str, subok: Any, shape: Any) -> Any:
    if subok is not None:
        raise TypeError("subok is not supported, as in CuPy; leave it out")
    if not isinstance(a, DeviceArray | np.ndarray):
        a = asarray(a)
    dtype = a.dtype if dtype is None else dtype
    shape = a.shape if shape is None else parse_shape(shape)
    axes = axes_by_stride(a, order)
    if len(shape) != a.ndim or axes in (sorted(axes), sorted(axes)[::-1]):
        in_f_order = _order(order) == "F" or (len(shape) == a.ndim and axes != sorted(axes))
        return make(shape, dtype=dtype, order="F" if in_f_order else "C")
    return make([shape[axis] for axis in axes], dtype=dtype).transpose(np.argsort(axes))


def empty_like(
    prototype: Any, dtype: Any = None, order: str = "K", subok: None = None, shape: Any = None
) -> Any:
    return _like(empty, prototype, dtype, order, subok, shape)


def zeros_like(
    a: Any, dtype: Any = None, order: str = "K", subok: None = None, shape: Any = None
) -> Any:
    return _like(zeros, a, dtype, order, subok, shape)


def ones_like(
    a: Any, dtype: Any = None, order: str = "K", subok: None = None, shape: Any = None
) -> Any:
    return _like(ones, a, dtype, order, subok, shape)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: None = None,
    shape: Any = None,
) -> Any:
    if np.ndim(fill_value):
        result = empty_like(a, dtype, order, subok, shape)
        result[...] = fill_value
        return result
    return _like(lambda shape, **how: full(shape, fill_value, **how), a, dtype, order, subok, shape)


def array(
    obj: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    *,
    blocking: bool = False,
) -> "_ndarray.ndarray":
    if subok:
        raise NotImplementedError("subok is not supported, as in CuPy; leave it out")
    order = _order(order or "K")
    source = on_device(obj)
    if source is None:
        host = obj if type(obj) is np.ndarray else _host.Mirrors().download(obj)
        result = None if copy is False else upload(np.asarray(host, dtype, order))
    else:
        suits = {"C": source.flags.c_contiguous, "F": source.flags.f_contiguous}.get(order, True)
        suits &= source.device.id == current_ordinal() and (dtype is None or source.dtype == dtype)
        if suits and not copy:
            result = source
        else:
            result = None if copy is False else empty_like(source, dtype, order)
            if result is not None:
                _indexing.assign(result, source)
    if result is None:
        raise ValueError("Unable to avoid copy while creating an array as requested; use copy=None")
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


array.__module__ = "devarray.cupy"  # pickles name this function, so give its public home


def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    blocking: bool = False,
) -> "_ndarray.ndarray":
    if type(a) is np.ndarray and dtype is None and order is None and copy is None:
        return upload(a)
    return array(a, dtype, copy, order)


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: Any = None) -> "_ndarray.ndarray":
    return array(a, dtype, None, "C", ndmin=1)


def asfortranarray(a: Any, dtype: Any = None) -> "_ndarray.ndarray":
    return array(a, dtype, None, "F", ndmin=1)


def require(a: Any, dtype: Any = None, requirements: Any = None) -> "_ndarray.ndarray":
    wanted = {requirement[0].upper() for requirement in requirements or ()}
    if not wanted <= set("CFO") or wanted >= set("CF"):
        raise ValueError(f"requirements is {requirements!r}; pass 'C' or 'F', and 'O' if you like")
    a, order = asarray(a), next(iter(wanted - {"O"}), "A")
    return array(a, dtype, ("O" in wanted and not a.owns_data) or None, order)


def copy(a: Any, order: str = "K") -> "_ndarray.ndarray":
    return array(a, order=order)


def asnumpy(
    a: Any, stream: Any = None, order: Any = "C", out: Any = None, *, blocking: bool = True
) -> np.ndarray:
    __tracebackhide__ = True
    if (source := on_device(a)) is not None:
        return source.get(stream, order, out)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> "_ndarray.ndarray":
    borrowed = _ndarray.ndarray.from_dlpack(x)
    if device is not None and int(device) != borrowed.device.id:
        raise BufferError(
            f"the tensor is on {borrowed.device}; use cp.asarray() under `with device:`"
        )
    with borrowed.device:
        return borrowed.copy("K") if copy else borrowed


fromDlpack = from_dlpack
