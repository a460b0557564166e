"""Functions that give views. NumPy works them out on a skeleton, so no data moves."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray import _extend
from devarray.cupy import _creation, _host, _ndarray


def on_skeleton(function: Callable) -> Callable:
    def view(*args: Any, **kwargs: Any) -> Any:
        a, *args = args or [kwargs.pop(next(iter(inspect.signature(function).parameters)))]  # type: ignore[assignment]
        a = a if isinstance(a, _ndarray.ndarray) else _creation.asarray(a)
        mirrors = _host.Mirrors()
        named = {name: mirrors.download(value) for name, value in kwargs.items()}
        made = function(_extend.skeleton(a), *mirrors.download(args), **named)
        if isinstance(made, list):
            return [_extend.view(a, part) for part in made]
        return _extend.view(a, made)

    return view


def as_strided(x: Any, shape: Any = None, strides: Any = None) -> Any:
    strides = x.strides if strides is None else strides
    return _ndarray.ndarray(x.shape if shape is None else shape, x.dtype, x.data, strides)


def _at_least(function: Callable) -> Callable:
    def each(*arrays: Any) -> Any:
        views = tuple(map(on_skeleton(function), arrays))
        return views[0] if len(views) == 1 else views

    return each


def _broadcast_arrays(*arrays: Any) -> tuple:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(FUNCTIONS["broadcast_to"](array, shape) for array in arrays)


def _diag(v: Any, k: int = 0) -> Any:
    return FUNCTIONS["diagonal"](v, k) if np.ndim(v) == 2 else _host.call(np.diag, v, k)


def _reshape(
    a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: bool | None = None
) -> Any:
    return _creation.asarray(a).reshape(
        newshape if shape is None else shape, order=order, copy=copy
    )


def byte_offsets(a: Any) -> np.ndarray:
    """Where each element of `a` lies, relative to the first."""
    grids = np.indices(a.shape, np.int64, sparse=True)
    return np.asarray(sum(grid * stride for grid, stride in zip(grids, a.strides, strict=True)))


def _bounds(a: Any) -> tuple[int, int]:
    low, high = np.lib.array_utils.byte_bounds(skeleton := _extend.skeleton(a))
    shift = _extend.address_of(a) - skeleton.ctypes.data
    return low + shift, high + shift + a.itemsize


def _may_share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    return bool(a.size and b.size) and a_low < b_high and b_low < a_high


def _shares_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    if not _may_share_memory(a, b):
        return False
    ours, theirs = (np.sort(byte_offsets(x) + _extend.address_of(x), None) for x in (a, b))
    first = np.searchsorted(theirs, ours - b.itemsize, "right")
    return bool((first < np.searchsorted(theirs, ours + a.itemsize)).any())


# A function listed here must never read an element of its first argument.
FUNCTIONS: dict[str, Callable] = {
    name: on_skeleton(getattr(np, name))
    for name in (
        "array_split", "broadcast_to", "diagonal", "dsplit", "expand_dims", "fliplr", "flipud",
        "hsplit", "matrix_transpose", "moveaxis", "permute_dims", "rollaxis", "rot90",
        "split", "squeeze", "swapaxes", "transpose", "vsplit",
    )
}  # fmt: skip
FUNCTIONS |= {f"atleast_{n}d": _at_least(getattr(np, f"atleast_{n}d")) for n in (1, 2, 3)}
FUNCTIONS |= {
    "astype": lambda x, dtype, /, *, copy=True: x.astype(dtype, copy=copy),
    "broadcast_arrays": _broadcast_arrays,
    "diag": _diag,
    "flip": on_skeleton(lambda m, axis=None: np.flip(m, axis) if m.ndim else m),
    "imag": lambda val: _creation.asarray(val).imag,
    "real": lambda val: _creation.asarray(val).real,
    "isfortran": lambda a: a.flags.f_contiguous and not a.flags.c_contiguous,
    "may_share_memory": _may_share_memory,
    "shares_memory": _shares_memory,
    "ravel": lambda a, order="C": _creation.asarray(a).ravel(order),
    "reshape": _reshape,
    "unstack": lambda x, /, *, axis=0: tuple(FUNCTIONS["moveaxis"](x, axis, 0)),
}
