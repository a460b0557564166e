"""Shape, strides and dtype: where each element lies. No CUDA, and no memory."""

import math
import operator
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

MAX_BYTES = 2**59
MAX_AXES = 64
BYTE = np.dtype(np.uint8)

Integers = tuple[int, ...]


class Layout:
    """Where each element lies, relative to the first. Immutable, so arrays share them."""

    __slots__ = (
        "shape", "dtype", "strides", "size", "nbytes", "c_contiguous", "f_contiguous",
        "contiguous", "order", "low", "high", "is_record",
    )  # fmt: skip

    def __init__(self, shape: Integers, dtype: np.dtype, strides: Integers) -> None:
        self.shape, self.dtype, self.strides = shape, dtype, strides
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.is_record = dtype.names is not None
        # The lowest byte offset, and one past the highest.
        low, high = 0, dtype.itemsize
        in_c_order = in_f_order = True
        inner, outer = self.nbytes, dtype.itemsize
        for axis, length in enumerate(shape) if self.size else ():
            if length > 1:
                stride = strides[axis]
                inner //= length
                in_c_order &= stride == inner
                in_f_order &= stride == outer
                outer *= length
                if stride < 0:
                    low += (length - 1) * stride
                else:
                    high += (length - 1) * stride
        self.low, self.high = (low, high) if self.nbytes else (0, 0)
        self.c_contiguous, self.f_contiguous = in_c_order, in_f_order
        self.contiguous = in_c_order or in_f_order
        self.order = order_of(self)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def empty(self) -> np.ndarray:
        """A new host array for these elements."""
        return np.empty(self.shape, self.dtype, self.order)

    def over(self, buffer: bytes | memoryview, offset: int = 0) -> np.ndarray:
        """These elements as they lie in a host buffer, with records `opaque`."""
        dtype = np.dtype((np.void, self.dtype.itemsize)) if self.is_record else self.dtype
        return np.ndarray(self.shape, dtype, buffer, offset, self.strides)


def order_of(array: Layout | np.ndarray) -> Literal["C", "F"]:
    """The order for a copy. One row or column is in both, so there its strides decide."""
    if len(shape := array.shape) < 2:
        return "C"
    flags = array if isinstance(array, Layout) else array.flags
    if not (flags.f_contiguous and flags.c_contiguous):
        return "F" if flags.f_contiguous else "C"
    in_f_order, in_c_order = (dense_strides(shape, array.dtype.itemsize, order) for order in "FC")
    return "F" if array.strides == in_f_order != in_c_order else "C"


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def opaque(array: np.ndarray) -> np.ndarray:
    """A view that NumPy copies byte for byte; it skips the padding of a record."""
    return array if array.dtype.names is None else array.view((np.void, array.itemsize))


def words(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, with a last axis that runs through each element."""
    return array[..., None].view(f"u{math.gcd(array.itemsize, 8)}")


def dense_strides(shape: Integers, itemsize: int, order: str = "C") -> Integers:
    strides = []
    for length in shape if order == "F" else shape[::-1]:
        strides.append(itemsize)
        itemsize *= length or 1
    return tuple(strides if order == "F" else strides[::-1])


def has_gaps(dtype: np.dtype) -> bool:
    """Whether some bytes of a record may belong to no field."""
    if dtype.names is None:
        return False
    end = 0
    for field, offset, *_ in sorted((dtype.fields[n] for n in dtype.names), key=lambda f: f[1]):  # type: ignore[index]
        if offset > end or has_gaps(field.base):
            return True
        end = max(end, offset + field.itemsize)
    return end < dtype.itemsize


def parse_dtype(spelling: DTypeLike | None) -> np.dtype:
    if spelling is None:
        raise TypeError("dtype is None; name one, such as 'float32'")
    dtype = np.dtype(spelling)
    if dtype.itemsize == 0 and dtype.kind in "SU":
        raise TypeError(f"dtype {dtype} has no length; give one, as in '{dtype.kind}8'")
    return dtype


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = shape if isinstance(shape, tuple) or np.iterable(shape) else (shape,)
        return tuple(map(operator.index, lengths))
    except TypeError:
        raise TypeError(f"shape is {shape!r}; pass an integer or a tuple of integers") from None


def strided(shape: Integers, dtype: np.dtype, strides: Integers | None) -> Layout:
    """A layout from a caller's numbers, or an error. No strides means C order."""
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds Python objects, which cannot go to a device; "
            "convert the data to a fixed-size dtype with .astype()"
        )
    if len(shape) > MAX_AXES:
        raise ValueError(f"the shape has {len(shape)} axes; use at most {MAX_AXES}")
    if shape and min(shape) < 0:
        raise ValueError(f"shape {shape}: negative dimensions are not allowed; use 0 or more")
    if 0 in shape:
        layout = Layout(shape, dtype, (0,) * len(shape))
    else:
        layout = Layout(shape, dtype, strides or dense_strides(shape, dtype.itemsize))
    nbytes = math.prod(filter(None, shape)) * (dtype.itemsize or 1)
    if max(nbytes, layout.high - layout.low, *map(abs, strides or ())) > MAX_BYTES:
        with_strides = f" with strides {strides}" if strides else ""
        raise ValueError(
            f"shape {shape}{with_strides} of {dtype} overflows the address space; use a smaller one"
        )
    return layout


def dense(shape: Integers, dtype: np.dtype, order: str) -> Layout:
    """The layout of a new array."""
    if order not in ("C", "F"):
        raise ValueError(f"order is {order!r}; pass 'C' or 'F'")
    while dtype.subdtype:
        shape, dtype = shape + dtype.shape, dtype.base
    return strided(shape, dtype, dense_strides(shape, dtype.itemsize, order))
