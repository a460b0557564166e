"""Indexing and assignment with CuPy's rules. Only the selected elements move."""

import math
from typing import Any, Generic, Self

import numpy as np

from devarray import DeviceArray, _extend
from devarray._extend import Array
from devarray.cupy import _arithmetic, _elements, _host, _names, _placement
from devarray.cupy._elements import WRITING, Selection
from devarray.cupy.cuda._stream import turn

__tracebackhide__ = True
_BASIC = (int, slice, type(None), type(...), str, np.integer)


def _gives_view(key: object) -> bool:
    if isinstance(key, list):
        return bool(key) and all(isinstance(name, str) for name in key)
    items = key if isinstance(key, tuple) else (key,)
    return all(isinstance(item, _BASIC) and type(item) is not bool for item in items)


def get_item(a: Array, key: object) -> Array:
    key = _host.download(key)
    return DeviceArray.__getitem__(a, key) if _gives_view(key) else _gather(a, _select(a, key))


def set_item(a: DeviceArray, key: object, value: object) -> None:
    key = _host.download(key)
    if _gives_view(key):
        return assign(DeviceArray.__getitem__(a, key), value)
    selection = _select(a, key)
    _elements.write(a, selection, _broadcast(host_values(value, a.dtype), selection.shape))


def assign(target: DeviceArray, value: object) -> None:
    """`target[...] = value`."""
    source: Any = _placement.on_device(DeviceArray, value)
    if source is None or not (
        (source.shape, source.dtype) == (target.shape, target.dtype)
        and _extend.ordinal_of(source) == _extend.ordinal_of(target)
    ):
        values = host_values(value if source is None else source, target.dtype)
        if source is None and values.ndim:
            raise ValueError(
                "non-scalar numpy.ndarray cannot be used for fill: as in CuPy, a slice takes no "
                "host data; upload it with cp.asarray(), or call .set()"
            )
        source = _broadcast(values, target.shape)
    with WRITING:
        _extend.write(target, source, turn(target))


def stored(result: Any, out: Any) -> Any:
    """`result`, or `out` holding its values. Their shapes and dtypes must agree."""
    if out is not None:
        out.set(result.get())
    return result if out is None else out


def host_values(value: Any, dtype: np.dtype | None, order: Any = None) -> np.ndarray:
    """`value` on the host. Device data is cast as a kernel does it, and the rest as NumPy does."""
    mirrors = _host.Mirrors()
    host = mirrors.download(value)
    if mirrors.pairs:
        _names.require_on_device("a list that has device arrays", [value])
        if dtype is not None:
            if dtype.kind != "b":
                _host.require_written([host])
            host = _arithmetic.cast(host, dtype)
    with np.errstate(all="ignore"):
        return np.asarray(host, dtype, order)


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: object = None) -> None:
    if isinstance(src, np.ndarray) and src.size == 1:  # CuPy takes it for a scalar
        src = src.flat[0]
    _names.require_on_device("copyto", [dst, src, where])
    if casting != "unsafe":  # NumPy says whether the cast is allowed
        sample = np.zeros((), src.dtype) if hasattr(src, "dtype") else src
        np.copyto(np.empty((), dst.dtype), sample, casting)
    source = _arithmetic.cast(src, dst.dtype) if np.isscalar(src) else src
    if where is None:
        return assign(dst, source)
    mask = np.asarray(_host.download(where)).astype(bool, casting="safe", copy=False)
    mask, values = np.broadcast_to(mask, dst.shape), host_values(source, dst.dtype)
    set_item(dst, mask, _broadcast(values, dst.shape)[mask] if values.ndim else values)


def take(a: Array, indices: Any, axis: int | None = None, out: Array | None = None) -> Array:
    """The elements at `indices` along an axis, or of the flattened array."""
    skeleton, indices = np.atleast_1d(_extend.skeleton(a)), _host.download(indices)
    if axis is None:
        return stored(_gather(a, _elements.select_flat(skeleton, indices, "wrap")), out)
    axis = np.lib.array_utils.normalize_axis_index(axis, skeleton.ndim)
    indices = _elements.in_range(indices, skeleton.shape[axis], "wrap")
    return stored(_gather(a, _elements.select(skeleton, (*[slice(None)] * axis, indices))), out)


def put(a: DeviceArray, indices: Any, values: object, mode: str = "wrap") -> None:
    """Write `values`, repeated as needed, at `indices` of the flattened array."""
    selection = _elements.select_flat(_extend.skeleton(a), _host.download(indices), mode)
    if (host := host_values(values, a.dtype).ravel()).size:
        _elements.write(a, selection, np.tile(host, -(-math.prod(selection.shape) // host.size)))


def apply_at(ufunc: np.ufunc, a: DeviceArray, key: object, *operand: object) -> None:
    """`ufunc.at`."""
    selection, operand = _select(a, _host.download(key)), _host.download(operand)
    operands: list[Any] = [_broadcast(x, selection.shape) if np.ndim(x) else x for x in operand]
    with WRITING, np.errstate(all="ignore"):
        for part, selected in _elements.parts(selection):
            offsets, positions = np.unique(selected, return_inverse=True)
            values = _elements.read_at(a, offsets)
            ufunc.at(values, positions, *(x.flat[part] if np.ndim(x) else x for x in operands))
            _elements.write_at(a, offsets, values)


class Flat(Generic[Array]):
    """`a.flat`."""

    def __init__(self, base: Array) -> None:
        self.base, self._remaining = base, iter(range(base.size))

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Array:
        return self[next(self._remaining)]

    def __getitem__(self, key: object) -> Array:
        skeleton = _extend.skeleton(self.base)
        return _gather(self.base, _elements.select_flat(skeleton, self._indices(key), "raise"))

    def __setitem__(self, key: object, value: object) -> None:
        put(self.base, self._indices(key), value, "raise")

    def copy(self) -> Array:
        """The elements in a new 1-d array."""
        return self[:]

    def _indices(self, key: Any) -> Any:
        if isinstance(key, bool) or not (key is ... or isinstance(key, int | np.integer | slice)):
            raise IndexError("unsupported iterator index; pass an integer or a slice, as in CuPy")
        return slice(None) if key is ... else key


def _select(a: DeviceArray, key: object) -> Selection:
    _host.require_written(key if isinstance(key, tuple) else (key,))
    return _elements.select(_extend.skeleton(a), key)


def _gather(a: Array, selection: Selection) -> Array:
    values = np.empty(math.prod(selection.shape), a.dtype)
    for part, offsets in _elements.parts(selection):
        values[part] = _elements.read_at(a, offsets)
    return _placement.upload(type(a), values.reshape(selection.shape))


def _broadcast(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    host = np.asarray(values)
    while host.ndim > len(shape) and len(host) == 1:
        host = host[0, ...]
    return np.broadcast_to(host, shape)
