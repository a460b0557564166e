"""Transfers of scattered elements, at a cost that follows their number."""

import math

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy.cuda._stream import turn

__tracebackhide__ = True
# Elements this close are read in one copy, with what lies between them.
_NEAR = 2 << 10
_WINDOW = _LARGEST_ELEMENT = _extend.LARGEST_RANGE // 2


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


def read(a: DeviceArray, offsets: np.ndarray) -> np.ndarray:
    """Download only the elements at these 1-d int64 byte offsets from the first."""
    if not (0 < a.itemsize <= _LARGEST_ELEMENT and len(offsets)):
        each = np.empty(len(offsets), a.dtype)
        for index, offset in enumerate(offsets.tolist()):
            _spaced(a, offset, (), ()).to_numpy(out=each[index, ...], stream=turn(a))
        return each
    addresses, positions = np.unique(_extend.address_of(a) + offsets, return_inverse=True)
    values = np.empty(len(addresses), (np.void, a.itemsize))
    firsts, ranges = _runs(addresses, a.itemsize, _NEAR)
    ends = [*firsts[1:], len(addresses)]

    def pick(run: int, data: memoryview) -> None:
        first, end = firsts[run], ends[run]
        at_each_byte = np.ndarray(len(data) - a.itemsize + 1, values.dtype, data, 0, (1,))
        values[first:end] = at_each_byte[addresses[first:end] - addresses[first]]

    _extend.gather(a, ranges, pick, turn(a))
    return values[positions].view(a.dtype)


def write(a: DeviceArray, offsets: np.ndarray, values: np.ndarray) -> None:
    """Write only the elements at these offsets. Of duplicates, the last wins."""
    steps = np.diff(offsets)
    if len(steps) > 1 and abs(steps[0]) >= a.itemsize and (steps == steps[0]).all():
        _extend.write(_spaced(a, int(offsets[0]), values.shape, (int(steps[0]),)), values, turn(a))
    elif _extend.has_shared_padding(a):
        for name in a.dtype.names or ():
            field = DeviceArray.__getitem__(a, name)
            inner = np.arange(math.prod(a.dtype[name].shape)) * field.itemsize
            write(field, (offsets[:, None] + inner).ravel(), values[name].ravel())
    elif 0 < a.itemsize <= _LARGEST_ELEMENT and len(offsets):
        addresses, positions = np.unique(_extend.address_of(a) + offsets[::-1], return_index=True)
        data = values.view((np.void, a.itemsize))[::-1][positions].view(np.uint8)
        _extend.scatter(a, _runs(addresses, a.itemsize, 0)[1], data.data, turn(a))
    elif a.readonly or len(offsets):
        _extend.scatter(a, [], memoryview(b""), turn(a))  # refuses a read-only array
        for index, offset in enumerate(offsets.tolist()):
            _extend.write(_spaced(a, offset, (), ()), values[index, ...], turn(a))


def _spaced(a: DeviceArray, offset: int, shape: tuple, strides: tuple) -> DeviceArray:
    part = np.lib.stride_tricks.as_strided(_extend.skeleton(a), shape, strides)
    return _extend.view(a, part, offset=offset)
