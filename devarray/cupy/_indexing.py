"""Indexing and assignment with CuPy's rules."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy import _creation, _host


def _is_basic(key: Any) -> bool:
    """Whether `key` gives a view."""
    if isinstance(key, list):
        return bool(key) and all(isinstance(name, str) for name in key)
    return all(
        item is None
        or item is ...
        or type(item) is int
        or isinstance(item, slice | str | np.integer)
        for item in (key if isinstance(key, tuple) else (key,))
    )


def get(a: Any, key: Any) -> Any:
    if _is_basic(key):
        return DeviceArray.__getitem__(a, key)
    return _host.call(lambda host, key: np.array(host[_wrapped(key, host.shape)]), a, key)


def put(a: Any, key: Any, value: Any) -> None:
    if _is_basic(key):
        return assign(DeviceArray.__getitem__(a, key), value)

    def scatter(host: np.ndarray, key: Any, value: Any) -> None:
        host[_wrapped(key, host.shape)] = _creation.cast(value, host.dtype)

    _host.call(scatter, a, key, value)


def assign(target: Any, value: Any) -> None:
    source = _creation.on_device(value)
    if source is None or not (
        (source.shape, source.dtype) == (target.shape, target.dtype)
        and _extend.ordinal_of(source) == _extend.ordinal_of(target)
    ):
        host = _host.Mirrors().download(value if source is None else source)
        host = _creation.cast(host, target.dtype)
        while host.ndim > target.ndim and len(host) == 1:
            host = host[0, ...]
        source = np.broadcast_to(host, target.shape)
    with _host.WRITING:
        _extend.write(target, source)


def _wrapped(key: Any, shape: tuple[int, ...]) -> tuple:
    """`key` with its integer arrays wrapped around, which CuPy does instead of raising."""
    items = [
        np.asarray(item, None if len(item) else int) if isinstance(item, list | tuple) else item
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    widths = [
        0 if item is None or item is ... else np.ndim(item) if np.asarray(item).dtype == bool else 1
        for item in items
    ]
    axis = 0
    for position, (item, width) in enumerate(zip(items, widths, strict=True)):
        if (
            isinstance(item, np.ndarray)
            and item.dtype.kind in "iu"
            and axis < len(shape)
            and shape[axis]
        ):
            items[position] = item.astype(np.int64) % shape[axis]
        axis += max(0, len(shape) - sum(widths)) if item is ... else width
    return tuple(items)


class Flat:
    """`a.flat`."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.base.flatten())

    def __getitem__(self, key: Any) -> Any:
        return _host.call(lambda host, key: host.flat[key], self.base, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        def scatter(host: np.ndarray, key: Any, value: Any) -> None:
            host.flat[key] = value

        _host.call(scatter, self.base, key, value)

    def copy(self) -> Any:
        return self.base.flatten()
