"""Indexing and assignment with CuPy's rules. Only the selected elements move."""

from typing import Any, Generic, Self

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy import _arithmetic, _elements, _host, _names, _placement, _selection
from devarray.cupy._placement import Array
from devarray.cupy.cuda._stream import turn

__tracebackhide__ = True
_BASIC = (int, slice, type(None), type(...), str, np.integer)


def _gives_view(key: object) -> bool:
    if isinstance(key, tuple):
        return all(isinstance(item, _BASIC) and type(item) is not bool for item in key)
    if isinstance(key, list):
        return bool(key) and all(isinstance(name, str) for name in key)
    return isinstance(key, _BASIC) and type(key) is not bool


def get_item(a: Array, key: object) -> Array:
    key = _host.download(key)
    return DeviceArray.__getitem__(a, key) if _gives_view(key) else _gather(a, _offsets(a, key))


def set_item(a: DeviceArray, key: object, value: object) -> None:
    key = _host.download(key)
    if _gives_view(key):
        return assign(DeviceArray.__getitem__(a, key), value)
    offsets = _offsets(a, key)
    _scatter(a, offsets, _broadcast(host_values(value, a.dtype), offsets.shape))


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
    with _host.WRITING:
        _extend.write(target, source, turn(target))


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


def take(a: Array, indices: Any, axis: int | None, out: Array | None, mode: str = "wrap") -> Array:
    skeleton, indices = np.atleast_1d(_extend.skeleton(a)), _host.download(indices)
    if axis is None:
        offsets = _selection.select_flat(skeleton, indices, mode)
    else:
        axis = np.lib.array_utils.normalize_axis_index(axis, skeleton.ndim)
        indices = _selection.in_range(indices, skeleton.shape[axis], mode)
        offsets = _selection.select(skeleton, (*[slice(None)] * axis, indices))
    if out is None:
        return _gather(a, offsets)
    out.copy_from_host(_read(a, offsets), stream=turn(out))
    return out


def put(a: DeviceArray, indices: Any, values: object, mode: str) -> None:
    offsets = _selection.select_flat(_extend.skeleton(a), _host.download(indices), mode)
    if (host := host_values(values, a.dtype)).size:
        _scatter(a, offsets, np.resize(host, offsets.shape))


def apply_at(ufunc: np.ufunc, a: DeviceArray, key: object, *operand: object) -> None:
    """`ufunc.at`."""
    selected = _offsets(a, key)
    offsets, positions = np.unique(selected, return_inverse=True)
    # Flat, because NumPy misreads an operand that it has to broadcast to the indices.
    operands = [
        _broadcast(np.asarray(x), selected.shape).ravel() if np.ndim(x) else x
        for x in _host.download(operand)
    ]
    with _host.WRITING, np.errstate(all="ignore"):
        values = _read(a, offsets)
        ufunc.at(values, positions.ravel(), *operands)
        _scatter(a, offsets, values)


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
        return take(self.base, self._indices(key), None, None, "raise")

    def __setitem__(self, key: object, value: object) -> None:
        put(self.base, self._indices(key), value, "raise")

    def copy(self) -> Array:
        """The elements in a new 1-d array."""
        return self[:]

    def _indices(self, key: object) -> np.ndarray:
        if key is ...:
            key = slice(None)
        if isinstance(key, slice):
            return np.arange(*key.indices(len(self)))
        if not isinstance(key, int | np.integer) or isinstance(key, bool):
            raise IndexError("unsupported iterator index; pass an integer or a slice, as in CuPy")
        return np.asarray(key)


def _offsets(a: DeviceArray, key: object) -> np.ndarray:
    items = _host.download(key if isinstance(key, tuple) else (key,))
    _host.require_written(items)
    return _selection.select(_extend.skeleton(a), items)


def _read(a: DeviceArray, offsets: np.ndarray) -> np.ndarray:
    return _elements.read(a, offsets.ravel()).reshape(offsets.shape)


def _gather(a: Array, offsets: np.ndarray) -> Array:
    return _placement.upload(type(a), _read(a, offsets))


def _scatter(a: DeviceArray, offsets: np.ndarray, values: np.ndarray) -> None:
    with _host.WRITING:
        _elements.write(a, offsets.ravel(), values.ravel())


def _broadcast(host: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    while host.ndim > len(shape) and len(host) == 1:
        host = host[0, ...]
    try:
        return np.broadcast_to(host, shape)
    except ValueError:
        raise ValueError(
            f"could not broadcast input array from shape {host.shape} into shape {shape}"
        ) from None
