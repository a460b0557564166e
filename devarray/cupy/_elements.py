"""Transfers of scattered elements, at a cost that follows their number."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy._selection import Selection
from devarray.cupy.cuda._stream import turn

__tracebackhide__ = True
# Elements this close move in one copy, with what lies between them.
_NEAR = 2 << 10
_WINDOW = _LARGEST_ELEMENT = _extend.LARGEST_RANGE // 2


def read(a: DeviceArray, selection: Selection) -> np.ndarray:
    """Download the selected elements."""
    values = np.empty(math.prod(selection.shape), a.dtype)
    for part, offsets in parts(selection):
        values[part] = read_at(a, offsets)
    return values.reshape(selection.shape)


def write(a: DeviceArray, selection: Selection, values: np.ndarray) -> None:
    """Store values of the selection's shape. Of duplicates, the last wins."""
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
    steps, low = np.diff(offsets), int(offsets.min())
    span = int(offsets.max()) + a.itemsize - low
    if len(steps) > 1 and abs(steps[0]) >= a.itemsize and (steps == steps[0]).all():
        _extend.write(_spaced(a, int(offsets[0]), values.shape, (int(steps[0]),)), values, turn(a))
    elif _extend.has_shared_padding(a):
        for name in a.dtype.names or ():
            field = DeviceArray.__getitem__(a, name)
            inner = np.arange(math.prod(a.dtype[name].shape)) * field.itemsize
            if inner.size:
                write_at(field, (offsets[:, None] + inner).ravel(), values[name].ravel())
    elif not 0 < a.itemsize <= _LARGEST_ELEMENT:
        for index, offset in enumerate(offsets.tolist()):
            _extend.write(_spaced(a, offset), values[index, ...], turn(a))
    elif span <= _NEAR * len(offsets) and _extend.is_private(a):
        around = _spaced(a, low, (span,), (1,), np.dtype(np.uint8))
        data = around.to_numpy(stream=turn(a))
        _at_each_byte(a, data.data)[offsets - low] = values.view((np.void, a.itemsize))
        _extend.write(around, data, turn(a))
    else:
        addresses, positions = np.unique(_extend.address_of(a) + offsets[::-1], return_index=True)
        data = values.view((np.void, a.itemsize))[::-1][positions].view(np.uint8)
        _extend.scatter(a, _runs(addresses, a.itemsize, 0)[1], data.data, turn(a))


def _at_each_byte(a: DeviceArray, data: memoryview) -> np.ndarray:
    """The raw element that would start at each byte of `data`."""
    return np.ndarray(len(data) - a.itemsize + 1, (np.void, a.itemsize), data, 0, (1,))


def _spaced(
    a: DeviceArray, offset: int, shape: tuple = (), strides: tuple = (), dtype: Any = None
) -> DeviceArray:
    part = np.lib.stride_tricks.as_strided(_extend.skeleton(a), shape, strides)
    return _extend.view(a, part, dtype, offset)
