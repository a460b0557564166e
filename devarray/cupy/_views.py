"""Functions that give or compare views. NumPy works them out on a skeleton, so no data moves."""

import contextlib
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devarray import _extend
from devarray._extend import Shape
from devarray.cupy._creation import asarray
from devarray.cupy._ndarray import call, ndarray
from devarray.cupy._placement import on_device


def in_place(a: object) -> ndarray:
    """Unlike asarray, this does not copy an array from another device."""
    return asarray(a) if (found := on_device(ndarray, a)) is None else found


def on_skeleton(function: Callable) -> Callable:
    def view(*args: Any, **kwargs: Any) -> ndarray | list[ndarray]:
        if not args:
            args = (kwargs.pop(next(iter(inspect.signature(function).parameters))),)
        a = in_place(args[0])
        skeleton = _extend.skeleton(a)
        made = function(skeleton, *args[1:], **kwargs)
        if isinstance(made, list):
            return [_extend.view(a, part) for part in made]
        return a if made is skeleton else _extend.view(a, made)

    return view


def as_strided(
    x: ndarray, shape: Shape | None = None, strides: Sequence[int] | None = None
) -> ndarray:
    """A view with any shape and strides that stay within the allocation."""
    strides = x.strides if strides is None else strides
    return ndarray(x.shape if shape is None else shape, x.dtype, x.data, strides)


def _at_least(function: Callable) -> Callable:
    def each(*arrays: object) -> object:
        views = list(map(on_skeleton(function), arrays))
        return views[0] if len(views) == 1 else views

    return each


def _broadcast_arrays(*arrays: Any) -> tuple[ndarray, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(FUNCTIONS["broadcast_to"](array, shape) for array in arrays)


def _reshape(a: ndarray, shape: Any = None, order: str = "C", **options: Any) -> ndarray:
    return a.reshape(options.pop("newshape", shape), order=order, **options)


def _einsum(*operands: Any, **options: Any) -> ndarray:
    if len(operands) == 2 and isinstance(a := operands[1], ndarray) and a.ndim:
        with contextlib.suppress(TypeError):  # it has to compute, which a skeleton cannot
            return _extend.view(a, np.einsum(operands[0], _extend.skeleton(a), **options))
    return call(np.einsum, *operands, **options)


def _trim_zeros(filt: ndarray, trim: Any = "fb") -> ndarray:
    host = filt.get()
    start = len(host) - len(np.trim_zeros(host, "f")) if "f" in trim.lower() else 0
    return filt[start : start + len(np.trim_zeros(host, trim))]


def _real_if_close(a: ndarray, tol: float = 100) -> ndarray:
    return a.real if np.isrealobj(np.real_if_close(a.get(), tol)) else a


def _at_its_address(value: object) -> object:
    """A host array over a device array's addresses. To read or print it is to crash."""
    a = in_place(value)
    interface = {"shape": a.shape, "strides": a.strides, "typestr": f"V{a.itemsize}", "version": 3}
    interface["data"] = _extend.address_of(a) or 1, True
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _shares_memory(a: object, b: object, max_work: object = None) -> bool:
    compare = np.may_share_memory if max_work == "MAY_SHARE_BOUNDS" else np.shares_memory
    return compare(_at_its_address(a), _at_its_address(b))


FUNCTIONS: dict[str, Callable] = {
    name: on_skeleton(getattr(np, name))
    for name in (
        "array_split", "broadcast_to", "diagonal", "dsplit", "expand_dims", "fliplr", "flipud",
        "hsplit", "matrix_transpose", "moveaxis", "permute_dims", "rollaxis", "rot90", "split",
        "squeeze", "swapaxes", "transpose", "vsplit",
    )
}  # fmt: skip
FUNCTIONS |= {f"atleast_{n}d": _at_least(getattr(np, f"atleast_{n}d")) for n in (1, 2, 3)}
FUNCTIONS |= {
    "broadcast_arrays": _broadcast_arrays,
    "einsum": _einsum,
    "flip": on_skeleton(lambda m, axis=None: np.flip(m, axis) if m.ndim else m),
    "imag": lambda val: in_place(val).imag,
    "isfortran": lambda a: a.flags.f_contiguous and not a.flags.c_contiguous,
    "linalg.matrix_transpose": FUNCTIONS["matrix_transpose"],
    "may_share_memory": lambda a, b, max_work=None: _shares_memory(a, b, "MAY_SHARE_BOUNDS"),
    "ravel": lambda a, order="C": in_place(a).ravel(order),
    "real": lambda val: in_place(val).real,
    "real_if_close": _real_if_close,
    "reshape": _reshape,
    "shares_memory": _shares_memory,
    "trim_zeros": _trim_zeros,
}
