"""Which elements an index selects, as byte offsets, at a cost that follows their number."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def select(skeleton: np.ndarray, key: object) -> np.ndarray:
    """The offset of each element of `skeleton[key]`. Integer arrays wrap around, as in CuPy."""
    items = [_as_array(item) for item in (key if isinstance(key, tuple) else (key,))]
    # NumPy finds all that is wrong with the key.
    skeleton[tuple(np.zeros_like(item) if _kind(item) in "iu" else item for item in items)]
    if not any(item is ... for item in items):
        items.append(...)
    named = sum(x.ndim if _kind(x) == "b" else x is not None and x is not ... for x in items)
    axes = zip(skeleton.shape, skeleton.strides, strict=True)

    # Shrink each axis to what is taken from it, and let NumPy lay out the result. All arrays are
    # broadcast together, so one axis carries their sum and the others have one element.
    tables: list[np.ndarray] = []
    shrunk: list[Any] = []
    picked, carrier = np.zeros((), np.int64), None
    for item in items:
        if item is None:
            shrunk.append(None)
        elif item is ...:
            whole = itertools.islice(axes, skeleton.ndim - named)
            tables += [np.arange(length) * stride for length, stride in whole]
            shrunk.append(...)
        elif isinstance(item, slice):
            length, stride = next(axes)
            tables.append(np.arange(*item.indices(length)) * stride)
            shrunk.append(slice(None))
        else:
            if _kind(item) != "b":
                length, stride = next(axes)
                picked = picked + np.asarray(item).astype(np.int64) % max(length, 1) * stride
            elif item.ndim:
                picked = picked + sum(index * next(axes)[1] for index in item.nonzero())
            else:
                picked = picked + np.zeros(int(item), np.int64)
            carrier = len(tables), len(shrunk)
            tables.append(np.zeros(1, np.int64))
            shrunk.append(0)
    if carrier:
        tables[carrier[0]] = picked.ravel()
        shrunk[carrier[1]] = np.arange(picked.size).reshape(picked.shape)
    return np.asarray(np.asarray(sum(np.ix_(*tables)), np.int64)[tuple(shrunk)])


def select_flat(skeleton: np.ndarray, indices: ArrayLike, mode: str) -> np.ndarray:
    """The offsets of the elements with these numbers in C order."""
    skeleton, numbers = np.atleast_1d(skeleton), in_range(indices, skeleton.size, mode)
    if not numbers.size:
        return numbers
    position = zip(np.unravel_index(numbers, skeleton.shape), skeleton.strides, strict=True)
    return np.asarray(sum(index * stride for index, stride in position))


def in_range(indices: ArrayLike, length: int, mode: str) -> np.ndarray:
    """Indices from 0 up to `length`, by one of the modes of `take` and `put`."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode not understood: {mode!r}; pass 'raise', 'wrap' or 'clip'")
    numbers = np.asarray(_as_array(indices)).astype(np.int64, casting="same_kind")
    outside = numbers[(numbers < -length) | (numbers >= length)]
    if outside.size and (mode == "raise" or not length):
        raise IndexError(f"index {outside[0]} is out of bounds for size {length}")
    return np.asarray(numbers.clip(0, length - 1) if mode == "clip" else numbers % max(length, 1))


def _as_array(item: Any) -> Any:
    if isinstance(item, bool | np.bool_):
        return np.asarray(item)
    if isinstance(item, list | tuple | range):
        array = np.asarray(item)
        return array if array.size else array.astype(np.int64)
    return item


def _kind(item: object) -> str:
    return item.dtype.kind if isinstance(item, np.ndarray) else "-"
