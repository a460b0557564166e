"""The layouts of views. NumPy works them out, on arrays that have no byte to read."""

import operator
import types
from typing import Any

import numpy as np

from devarray._layout import Layout, address_of, dense_strides

# A view of a layout: the byte offset of its first element, and its own layout.
View = tuple[int, Layout]
Fields = str | list[str]

_NO_BYTES = np.dtype([])
_ORIGIN = 2**60  # far enough from both ends of the address space for any stride


def skeleton(layout: Layout) -> np.ndarray:
    """An array with this shape and these strides whose elements have no size.

    It is safe to print, and to pass to any function.
    """
    interface = {
        "version": 3, "typestr": "|V0", "data": (_ORIGIN, False), "shape": layout.shape,
        "strides": layout.strides,
    }  # fmt: skip
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(_NO_BYTES)


def part_of_skeleton(part: np.ndarray, dtype: np.dtype) -> View:
    return address_of(part) - _ORIGIN, Layout(part.shape, dtype, part.strides)


def index(layout: Layout, key: object) -> View | None:
    """None unless `key` is made of integers, slices, None and ..., or names fields."""
    if isinstance(key, str) or (
        isinstance(key, list) and key and all(isinstance(name, str) for name in key)
    ):
        return _fields(layout, key)
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if not (item is None or item is ... or type(item) in (int, slice)):
            if isinstance(item, bool | np.bool_) or getattr(item, "shape", None):
                return None
            try:
                item = operator.index(item)
            except TypeError:
                return None
        items.append(item)
    if ... not in items:
        items.append(...)  # so that one element is a 0-d view
    return part_of_skeleton(skeleton(layout)[tuple(items)], layout.dtype)


def _fields(layout: Layout, names: Fields) -> View:
    element = np.empty(1, layout.dtype)
    part = element[names]
    shape, strides = layout.shape + part.shape[1:], layout.strides + part.strides[1:]
    return address_of(part) - address_of(element), Layout(shape, part.dtype, strides)


def transposed(layout: Layout, *axes: Any) -> Layout:
    part = skeleton(layout).transpose(*axes)
    return Layout(part.shape, layout.dtype, part.strides)


def reshaped(layout: Layout, shape: tuple[Any, ...], order: Any) -> Layout | None:
    """None if only a copy can have that shape. `shape` is the arguments of `ndarray.reshape`."""
    if order in ("A", "a"):
        order = "F" if layout.f_contiguous and not layout.c_contiguous else "C"
    try:
        part = skeleton(layout).reshape(*shape, order=order, copy=False)
    except ValueError as error:
        if "copy" not in str(error):
            raise
        return None
    strides, order = part.strides, "F" if order in ("F", "f") else "C"
    is_dense = layout.f_contiguous if order == "F" else layout.c_contiguous
    # The skeleton cannot tell that it is dense. NumPy keeps the strides for the very same shape.
    if is_dense and (part.shape != layout.shape or -1 in np.ravel(shape)):
        strides = dense_strides(part.shape, layout.dtype.itemsize, order)
    return Layout(part.shape, layout.dtype, strides)


def retyped(layout: Layout, dtype: np.dtype) -> Layout:
    """The same bytes as another dtype, as by `ndarray.view`."""
    shape, strides, itemsize = layout.shape, layout.strides, layout.dtype.itemsize
    if not shape:
        probe = np.empty((), layout.dtype).view(dtype)
        return Layout(probe.shape, probe.dtype, probe.strides)
    if dtype.itemsize != itemsize:
        if layout.size and shape[-1] != 1 and strides[-1] != itemsize:
            raise ValueError(
                "To change to a dtype of a different size, the last axis must be contiguous; "
                "call .copy() first"
            )
        strides = (*strides[:-1], dtype.itemsize)
    probe = np.empty((0, shape[-1]), layout.dtype).view(dtype)
    inner = dense_strides(probe.shape[2:], probe.itemsize)
    return Layout(shape[:-1] + probe.shape[1:], probe.dtype, strides + inner)
