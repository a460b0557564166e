"""Transfers of scattered elements, at a cost that follows their number."""

import numpy as np

from devarray._cuda import copies
from devarray._cuda.devices import Gpu
from devarray._cuda.staging import SMALL_BUFFER
from devarray._layout import BYTE

# Elements this close are read in one copy, with what lies between them.
_NEAR = 2 << 10
_WINDOW = SMALL_BUFFER // 2
LARGEST_ELEMENT = SMALL_BUFFER - _WINDOW


def _runs(addresses: np.ndarray, itemsize: int, gap: int) -> tuple[list[int], list[copies.Range]]:
    """Split ascending addresses where they are far apart: each run's first index, and its range."""
    steps = np.diff(addresses)
    breaks = (steps > itemsize + gap) | (np.diff(addresses // _WINDOW) > 0)
    if not gap:
        breaks |= steps < itemsize
    firsts = np.flatnonzero(np.concatenate([[True], breaks]))
    lasts = np.append(firsts[1:], len(addresses)) - 1
    sizes = addresses[lasts] - addresses[firsts] + itemsize
    return firsts.tolist(), list(zip(addresses[firsts].tolist(), sizes.tolist(), strict=True))


def read(gpu: Gpu, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The element at each address. Needs the device current."""
    addresses, positions = np.unique(addresses, return_inverse=True)
    raw = np.dtype((np.void, dtype.itemsize))
    values = np.empty(len(addresses), raw)
    firsts, ranges = _runs(addresses, dtype.itemsize, _NEAR)
    ends = [*firsts[1:], len(addresses)]
    for (buffer, at), first, end in zip(copies.gather(gpu, ranges), firsts, ends, strict=True):
        at_each_byte = np.ndarray(buffer.size - at - raw.itemsize + 1, raw, buffer.view, at, (1,))
        values[first:end] = at_each_byte[addresses[first:end] - addresses[first]]
    return values[positions].view(dtype)


def write(gpu: Gpu, addresses: np.ndarray, values: np.ndarray) -> None:
    """Store each value at its address, and touch nothing else. Of duplicates, the last wins."""
    addresses, positions = np.unique(addresses[::-1], return_index=True)
    data = values.view((np.void, values.itemsize))[::-1][positions].view(BYTE)
    copies.scatter(gpu, _runs(addresses, values.itemsize, 0)[1], data.data)
