"""Shape, strides and dtype, with no CUDA. NumPy works out views on a placeholder."""

import ctypes
import math
import operator
from functools import cached_property
from typing import Any, Literal

import numpy as np

MAX_BYTES = 2**59
_FIRST_ADDRESS = 16
# No memory can be here, so a placeholder that is read by mistake fails at once.
NOWHERE = 2**60


class _AddressSpace(ctypes.c_char * 2**62):  # type: ignore[misc]
    owner: object


_EVERYWHERE = _AddressSpace.from_address(_FIRST_ADDRESS)


class Placeholder(np.ndarray):
    """An ndarray over memory that the host must not read, not even to print a traceback."""

    def __repr__(self) -> str:
        return f"<placeholder {self.dtype}{list(self.shape)}>"

    __str__ = __repr__


def placeholder(
    shape: Any, dtype: np.dtype, strides: Any, address: int = NOWHERE, owner: object = None
) -> np.ndarray:
    space = _EVERYWHERE
    if owner is not None:
        space = _AddressSpace.from_address(_FIRST_ADDRESS)
        space.owner = owner
    return Placeholder(shape, dtype, space, address - _FIRST_ADDRESS, strides)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


class Layout:
    """Where each element lies, relative to the first. Immutable, so arrays share them."""

    # Worked out by their users on first need, and kept here because they are needed often.
    interface: dict[str, Any] | None = None
    marks: tuple[bytes, list[tuple[bytes, bytes]]] | None = None

    def __init__(self, template: np.ndarray) -> None:
        self.template = template
        self.shape, self.strides, self.dtype = template.shape, template.strides, template.dtype
        self.nbytes = template.nbytes

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @cached_property
    def origin(self) -> int:
        return address_of(self.template)

    @cached_property
    def order(self) -> Literal["C", "F"]:
        return "F" if self.template.flags.fnc else "C"

    @cached_property
    def contiguous(self) -> bool:
        return self.template.flags.forc

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The lowest byte offset, and one past the highest."""
        return bounds(self.shape, self.strides, self.dtype.itemsize) if self.nbytes else (0, 0)

    @cached_property
    def opaque(self) -> np.dtype:
        """A dtype that NumPy copies byte for byte; it skips the padding of a record."""
        return self.dtype if self.dtype.names is None else np.dtype((np.void, self.dtype.itemsize))

    def over(self, buffer: Any, offset: int = 0) -> np.ndarray:
        """These elements as they lie in a host buffer."""
        return np.ndarray(self.shape, self.opaque, buffer, offset, self.strides)


def opaque(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.names is None else array.view((np.void, array.itemsize))


def words(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, with a last axis that runs through each element."""
    return array[..., None].view(f"u{math.gcd(array.itemsize, 8)}")


def bounds(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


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


def parse_dtype(spelling: Any) -> np.dtype:
    if spelling is None:
        raise TypeError("dtype is None; name one, such as 'float32'")
    dtype = np.dtype(spelling)
    if dtype.itemsize == 0 and dtype.kind in "SU":
        raise TypeError(f"dtype {dtype} has no length; give one, as in '{dtype.kind}8'")
    return dtype


def parse_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is int:
        return (shape,)
    try:
        lengths = shape if type(shape) is tuple or np.iterable(shape) else (shape,)
        return tuple(map(operator.index, lengths))
    except TypeError:
        raise TypeError(f"shape is {shape!r}; pass an integer or a tuple of integers") from None


def strided(shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None) -> Layout:
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds Python objects, which cannot go to a device; "
            "convert the data to a fixed-size dtype with .astype()"
        )
    if any(length < 0 for length in shape):
        raise ValueError(f"shape {shape} has a negative length; lengths must be 0 or more")
    low, high = bounds(shape, strides, 0) if strides and all(shape) else (0, 0)
    nbytes = math.prod(filter(None, shape)) * max(dtype.itemsize, 1)
    if max(nbytes, high - low, *map(abs, strides or ())) > MAX_BYTES:
        with_strides = f" with strides {strides}" if strides else ""
        raise ValueError(
            f"shape {shape}{with_strides} of {dtype} overflows the address space; use a smaller one"
        )
    return Layout(placeholder(shape, dtype, strides if all(shape) else (0,) * len(shape)))


_dense: dict[tuple, tuple[Layout, np.dtype]] = {}


def dense(shape: tuple[int, ...], dtype: np.dtype, order: str) -> Layout:
    """The layout of a new array."""
    # By identity, as equal dtypes may differ in alignment or metadata. The entry pins the id.
    key = shape, id(dtype), order
    if entry := _dense.get(key):
        return entry[0]
    if order not in ("C", "F"):
        raise ValueError(f"order is {order!r}; pass 'C' or 'F'")
    layout = strided(shape, dtype, None)
    if order == "F" and all(layout.shape):
        layout = Layout(placeholder(layout.shape[::-1], layout.dtype, None).T)
    if len(_dense) > 1024:
        _dense.clear()
    _dense[key] = layout, dtype
    return layout


def basic_index(key: Any) -> Any | None:
    """`key` in a form that gives a view and reads no element; None if it is not basic."""
    if isinstance(key, slice | str):
        return key
    if isinstance(key, list) and key and all(isinstance(name, str) for name in key):
        return key
    items = []
    for item in key if isinstance(key, tuple) else (key,):
        if not (item is None or item is ... or type(item) in (int, slice)):
            if isinstance(item, bool | np.bool_) or getattr(item, "shape", None):
                return None
            try:
                item = operator.index(item)
            except TypeError:
                return None
        items.append(item)
    return tuple(items) if ... in items else (*items, ...)
