"""Which host values an array accepts. Nothing is cast or broadcast behind the caller's back."""

import cmath
import itertools
import numbers
import reprlib
from typing import Any

import numpy as np

from devarray._layout import Layout, has_gaps
from devarray._patterns import is_float


def host_array(value: Any, caller: str) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(
            f"{caller}: expected a NumPy array but got {type(value).__name__}; convert host data "
            "with np.asarray(), or wrap device memory with DeviceArray.from_dlpack()"
        )
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{caller}: a masked array would lose its mask; pass array.filled(value)")
    return np.asarray(value)


def same_dtype(first: np.dtype, second: np.dtype) -> bool:
    """Equal, but for byte order and padding, which change no value."""
    return first == second or np.can_cast(first, second, "equiv")


def require_match(other: Any, layout: Layout, caller: str, role: str = "the source") -> None:
    _require_dtype(other.dtype, layout.dtype, caller, role)
    if other.shape != layout.shape:
        raise ValueError(
            f"{caller}: {role} has shape {other.shape} but the array has shape {layout.shape}; "
            "reshape it or use np.broadcast_to() first"
        )


def _require_dtype(given: np.dtype, dtype: np.dtype, caller: str, role: str) -> None:
    if not same_dtype(given, dtype):
        spelling = dtype if dtype.names else f'"{dtype}"'
        raise TypeError(
            f"{caller}: {role} is {given} but the array is {dtype}; "
            f"convert it first with .astype({spelling})"
        )


def is_scalar(value: Any, dtype: np.dtype) -> bool:
    if isinstance(value, tuple):
        return dtype.names is not None
    return not isinstance(value, np.ndarray | list | range)


def source_for(value: Any, layout: Layout, caller: str) -> np.ndarray:
    """`value` as an array of exactly this shape and dtype."""
    if isinstance(value, np.ndarray | np.generic):
        source = host_array(value, caller)
    elif hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        raise TypeError(
            f"{caller}: the source is a {type(value).__name__}; assign a device array with "
            "array[...] = source, or convert host data with np.asarray()"
        )
    else:
        source = convert(value, layout.dtype, caller)
    require_match(source, layout, caller)
    return source.astype(layout.dtype, copy=False)


def destination_for(out: Any, layout: Layout) -> np.ndarray:
    """`out` if its bytes can be overwritten as they are; else an array to assign to it."""
    host = host_array(out, "to_numpy")
    require_match(host, layout, "to_numpy", "out")
    if not (isinstance(out, np.ndarray) and host.flags.writeable):
        raise ValueError("to_numpy: out is read-only; pass a writable array")
    if host.dtype == layout.dtype and not has_gaps(host.dtype):
        return host
    return layout.empty()


def element_for(value: Any, dtype: np.dtype, caller: str) -> np.ndarray:
    """`value` as a 0-d array of exactly this dtype."""
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        element = host_array(value, caller)
        _require_dtype(element.dtype, dtype, caller, "the value")
    else:
        element = convert(value, dtype, caller)
    if element.ndim:
        raise ValueError(
            f"{caller}: the value has shape {element.shape}; pass one scalar, or use from_numpy() "
            "or copy_from_host() for an array"
        )
    return element.astype(dtype)


def convert(value: Any, dtype: np.dtype, caller: str) -> np.ndarray:
    """A Python scalar or list as `dtype`. Floats may round; nothing else may change."""
    try:
        with np.errstate(all="ignore"):
            stored = np.array(value, dtype)
            if _fits(value, stored[()]):
                return stored
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise ValueError(
        f"{caller}: {reprlib.repr(value)} does not fit {dtype}; pass a value that does, "
        "or convert it yourself with NumPy"
    )


def _fits(value: Any, stored: Any) -> bool:
    if isinstance(stored, np.ndarray) or stored.dtype.names is not None:
        nested = isinstance(value, list | tuple | range | np.ndarray | np.void)
        return all(map(_fits, value if nested else itertools.repeat(value), stored))
    if isinstance(value, np.generic) and value.dtype == stored.dtype:
        return True
    kind = stored.dtype.kind
    if kind in "mM":
        return bool(isinstance(value, int) or np.isnat(stored) or type(stored)(value) == stored)
    if is_float(stored.dtype) and not isinstance(value, numbers.Integral):
        same_class = (test(value) == test(complex(stored)) for test in (cmath.isnan, cmath.isinf))
        return all(same_class) and (kind == "c" or not value.imag) and bool(stored) == bool(value)
    if isinstance(value, numbers.Integral) and is_float(stored.dtype):  # == would round it first
        real = stored.real if kind == "c" else stored
        return bool(np.isfinite(real)) and int(real if kind in "fc" else float(real)) == int(value)
    if isinstance(stored, np.bytes_ | np.void):
        raw = value.encode() if isinstance(value, str) else value
        return isinstance(raw, bytes) and raw.rstrip(b"\0") == stored.tobytes().rstrip(b"\0")
    return bool(stored.item() == value)
