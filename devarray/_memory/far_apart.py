"""Rows so far apart that 32-bit offsets overflow, in little more memory than the rows need.

The rows lie side by side in physical pages, and each sees its pages at an address of its own:
row i is `i * jump` further on than it would be if they were packed. `jump` is an odd number of
pages, and a wrapped offset is wrong by a multiple of 2,048 pages, so with at most 1,024 rows it
never reaches the same physical page. Where it would reach no page, a decoy is mapped, so that the
test fails and the context lives.
"""

import math
from collections import defaultdict

import numpy as np

from devarray._cuda.pages import PAGE, Reservation
from devarray._cuda.sources import ALIGNMENT
from devarray._errors import LayoutError
from devarray._layout import Integers, Layout, dense_strides
from devarray._memory.placements import MARGIN, AtEdge
from devarray._memory.plan import Plan
from devarray._patterns import GUARD
from devarray._settings import OFF

_MOST_ROWS = 1024
_WRAP = 2**32


def _slot(width: int, itemsize: int) -> int:
    """The physical bytes for one row and its guards."""
    size = width + 2 * GUARD
    return size + -size % math.lcm(ALIGNMENT, itemsize)


def layout_for(shape: Integers, dtype: np.dtype) -> Layout:
    rows, itemsize = shape[0] if shape else 1, dtype.itemsize
    if not 1 < rows <= _MOST_ROWS:
        raise LayoutError(
            f"the far-apart layout needs 2 to {_MOST_ROWS:,} rows, and an array of shape {shape} "
            f"has {rows:,}"
        )
    strides = dense_strides(shape, itemsize)
    pages = max(3, -(-_WRAP * itemsize // ((rows - 1) * PAGE)))
    odd = itemsize // (itemsize & -itemsize)  # keeps the pitch a whole number of elements
    jump = (-(-pages // odd) | 1) * odd * PAGE
    return Layout(shape, dtype, (jump + _slot(strides[0], itemsize), *strides[1:]))


class FarApart(AtEdge):
    prompt = False
    _most_retired = 0  # each may be terabytes, which the rest of the process needs

    def _lead(self, plan: Plan) -> int:
        """Room for the offsets that wrap to below zero."""
        return max(MARGIN, _WRAP * plan.layout.dtype.itemsize // 2 + 2 * PAGE)

    def _span(self, plan: Plan) -> int:
        return self._lead(plan) + plan.size + -plan.size % PAGE + MARGIN

    def _map(self, reservation: Reservation, plan: Plan) -> int:
        start = reservation.base + self._lead(plan)
        slot = _slot(plan.width, plan.layout.dtype.itemsize)
        aliases = defaultdict(list)
        for row in range(plan.rows):
            for page in _pages(row * slot, slot):
                aliases[page].append(page + row * (plan.pitch - slot) // PAGE)
        groups = [*aliases.values()]
        # With checks off nothing fills the decoy, and a recycled page may hold the right data.
        if plan.checks != OFF:
            groups.append(sorted(_stray_pages(plan).difference(*groups)))
        for pages in groups:
            self.pages.map(reservation, PAGE, [start + page * PAGE for page in pages])
        return start


def _stray_pages(plan: Plan) -> set[int]:
    """Where wrong offsets lead."""
    # The first of these is where the checks look. The next serve code that ignores strides.
    pages = {-2, *_pages(plan.first, plan.layout.nbytes)}
    for unit in {1, plan.layout.dtype.itemsize}:
        unsigned = [row * plan.pitch // unit % _WRAP for row in range(plan.rows)]
        signed = [offset - _WRAP for offset in unsigned if offset >= _WRAP // 2]
        # An offset that overflows in the middle of a row goes on from the lowest.
        for offset in (*unsigned, *signed, -_WRAP // 2):
            pages.update(_pages(plan.first + offset * unit, plan.width))
    return pages


def _pages(offset: int, size: int) -> range:
    return range(offset // PAGE, (offset + size - 1) // PAGE + 1)
