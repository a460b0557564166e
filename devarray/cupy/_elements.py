"""Which elements an index selects, and their transfer, at a cost that follows their number."""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from devarray import DeviceArray, _extend
from devarray.cupy.cuda._stream import turn

__tracebackhide__ = True
# Kernels on one stream run in turn, so no write may fall between another's download and upload.
WRITING = threading.RLock()
# Nor may an array's first pointer leave while a span of it is rewritten.
REWRITING = threading.RLock()
# Elements this close move in one copy, with what lies between them.
_NEAR = 2 << 10
_WINDOW = _LARGEST_ELEMENT = _extend.LARGEST_RANGE // 2


class Selection(NamedTuple):
    shape: tuple[int, ...]
    # In C order, and a part at a time, because an offset may be far larger than its element.
    offsets: Iterator[np.ndarray]


def select(skeleton: np.ndarray, key: object) -> Selection:
    """The elements of `skeleton[key]`. Integer arrays wrap around, as in CuPy."""
    items = [_as_array(item) for item in (key if isinstance(key, tuple) else (key,))]
    if len(items) == 1 and _kind(items[0]) == "b" and items[0].shape == skeleton.shape:
        mask = items[0].ravel()
        parts = (_offsets(n[mask[n]], skeleton) for n in _counting(mask.size, skeleton))
        return Selection((int(np.count_nonzero(mask)),), parts)
    # NumPy finds all that is wrong with the key.
    shape = skeleton[tuple(np.zeros_like(x) if _kind(x) in "iu" else x for x in items)].shape
    if not any(item is ... for item in items):
        items.append(...)
    named = sum(x.ndim if _kind(x) == "b" else x is not None and x is not ... for x in items)
    axes = zip(skeleton.shape, skeleton.strides, strict=True)

    sliced: list[tuple[int, int]] = []  # the length and stride of each axis that stays
    picked = np.zeros((), np.int64)  # what all the arrays and integers add, broadcast together
    start, places = 0, {}  # for each of those in the key, how many sliced axes come before it
    for place, item in enumerate(items):
        if item is ...:
            sliced += itertools.islice(axes, skeleton.ndim - named)
        elif isinstance(item, slice):
            length, stride = next(axes)
            taken = range(length)[item]
            start += taken.start * stride
            sliced.append((len(taken), taken.step * stride))
        elif item is not None:
            places[place] = len(sliced)
            if _kind(item) != "b":
                length, stride = next(axes)
                picked = picked + np.asarray(item).astype(np.int64) % max(length, 1) * stride
            elif item.ndim:
                picked = picked + sum(index * next(axes)[1] for index in item.nonzero())
    # NumPy puts the picked axis where the arrays are, or first if anything lies between them.
    at = places[min(places)] if places and max(places) - min(places) < len(places) else 0
    lengths, strides = zip(*sliced[:at], (picked.size, 0), *sliced[at:], strict=True)
    positions = (np.unravel_index(n, lengths) for n in _counting(math.prod(shape), skeleton))
    return Selection(shape, (start + picked.take(p[at]) + _dot(p, strides) for p in positions))


def select_flat(skeleton: np.ndarray, indices: ArrayLike | slice, mode: str) -> Selection:
    """The elements with these numbers in C order."""
    if isinstance(indices, slice):
        taken = range(skeleton.size)[indices]
        shape: tuple[int, ...] = (len(taken),)
        parts = (taken.start + n * taken.step for n in _counting(len(taken), skeleton))
    else:
        numbers = in_range(indices, skeleton.size, mode)
        shape, parts = numbers.shape, (numbers.flat[n] for n in _counting(numbers.size, skeleton))
    return Selection(shape, (_offsets(part, skeleton) for part in parts))


def _counting(count: int, skeleton: np.ndarray) -> Iterator[np.ndarray]:
    """The numbers below `count`, in parts that are small beside the array, and not many."""
    step = max(1 << 18, skeleton.size // 64)
    return (np.arange(first, min(first + step, count)) for first in range(0, count, step))


def _offsets(numbers: np.ndarray, skeleton: np.ndarray) -> np.ndarray:
    skeleton = np.atleast_1d(skeleton)
    return _dot(np.unravel_index(numbers, skeleton.shape), skeleton.strides)


def _dot(position: Sequence[np.ndarray], strides: Sequence[int]) -> Any:
    return sum(index * stride for index, stride in zip(position, strides, strict=True))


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
    if isinstance(item, bool | np.bool_ | list | tuple | range):
        array = np.asarray(item)
        return array if array.size else array.astype(np.int64)
    return item


def _kind(item: object) -> str:
    return item.dtype.kind if isinstance(item, np.ndarray) else "-"


def write(a: DeviceArray, selection: Selection, values: np.ndarray) -> None:
    """Store values of the selection's shape. Of duplicates, the last wins."""
    with WRITING:
        for part, offsets in parts(selection):
            write_at(a, offsets, values.flat[part])


def parts(selection: Selection) -> Iterator[tuple[slice, np.ndarray]]:
    """Each part's place among all that is selected, and its offsets."""
    done = 0
    for offsets in filter(len, selection.offsets):
        yield slice(done, done + len(offsets)), offsets
        done += len(offsets)


def _runs(addresses: np.ndarray, itemsize: int, gap: int) -> tuple[list[int], list[tuple]]:
    """Split ascending addresses where they are far apart: each run's first index, and its range."""
    steps = np.diff(addresses)
    breaks = (steps > itemsize + gap) | (np.diff(addresses // _WINDOW) > 0)
    if not gap:
        breaks |= steps < itemsize
    firsts = np.flatnonzero(np.concatenate([[True], breaks]))
    lasts = np.append(firsts[1:], len(addresses)) - 1
    sizes = addresses[lasts] - addresses[firsts] + itemsize
    return firsts.tolist(), list(zip(addresses[firsts].tolist(), sizes.tolist(), strict=True))


def read_at(a: DeviceArray, offsets: np.ndarray) -> np.ndarray:
    """Download the elements at these byte offsets from the first."""
    if not 0 < a.itemsize <= _LARGEST_ELEMENT:
        each = [_spaced(a, offset).to_numpy(stream=turn(a)) for offset in offsets.tolist()]
        return np.array(each, a.dtype)
    addresses, positions = np.unique(_extend.address_of(a) + offsets, return_inverse=True)
    values = np.empty(len(addresses), (np.void, a.itemsize))
    firsts, ranges = _runs(addresses, a.itemsize, _NEAR)
    ends = [*firsts[1:], len(addresses)]

    def pick(run: int, data: memoryview) -> None:
        first, end = firsts[run], ends[run]
        values[first:end] = _at_each_byte(a, data)[addresses[first:end] - addresses[first]]

    _extend.gather(a, ranges, pick, turn(a))
    return values[positions].view(a.dtype)


def write_at(a: DeviceArray, offsets: np.ndarray, values: np.ndarray) -> None:
    """Change the elements at these offsets, and no other that a kernel may be writing."""
    steps = np.diff(offsets)
    if len(steps) > 1 and abs(steps[0]) >= a.itemsize and (steps == steps[0]).all():
        _extend.write(_spaced(a, int(offsets[0]), values.shape, (int(steps[0]),)), values, turn(a))
    elif _extend.has_shared_padding(a) or not 0 < a.itemsize <= _LARGEST_ELEMENT:
        for index, offset in enumerate(offsets.tolist()):
            _extend.write(_spaced(a, offset), values[index, ...], turn(a))
    elif not _rewrite_span(a, offsets, values):
        addresses, positions = np.unique(_extend.address_of(a) + offsets[::-1], return_index=True)
        data = values.view((np.void, a.itemsize))[::-1][positions].view(np.uint8)
        _extend.scatter(a, _runs(addresses, a.itemsize, 0)[1], data.data, turn(a))


def _rewrite_span(a: DeviceArray, offsets: np.ndarray, values: np.ndarray) -> bool:
    """Read, change and write back all between dense offsets, if no kernel can be using `a`."""
    low = int(offsets.min())
    span = int(offsets.max()) + a.itemsize - low
    with REWRITING:
        if span > _NEAR * len(offsets) or not _extend.is_private(a):
            return False
        around = _spaced(a, low, (span,), (1,), np.dtype(np.uint8))
        data = around.to_numpy(stream=turn(a))
        _at_each_byte(a, data.data)[offsets - low] = values.view((np.void, a.itemsize))
        _extend.write(around, data, turn(a))
    return True


def _at_each_byte(a: DeviceArray, data: memoryview) -> np.ndarray:
    """The raw element that would start at each byte of `data`."""
    return np.ndarray(len(data) - a.itemsize + 1, (np.void, a.itemsize), data, 0, (1,))


def _spaced(
    a: DeviceArray, offset: int, shape: tuple = (), strides: tuple = (), dtype: Any = None
) -> DeviceArray:
    part = np.lib.stride_tricks.as_strided(_extend.skeleton(a), shape, strides)
    return _extend.view(a, part, dtype, offset)
