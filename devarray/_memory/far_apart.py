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

from devarray._cuda.pages import PAGE, Pages
from devarray._cuda.pointers import CUDA
from devarray._errors import CudaError, LayoutError
from devarray._layout import Integers, Layout, dense_strides
from devarray._memory.block import Block, Placement
from devarray._memory.guards import (
    ALIGNMENT,
    BETWEEN,
    GUARD,
    WRAPPED,
    Plan,
    Span,
    gap_pattern,
    round_up,
    rows_of,
)

_MOST_ROWS = 1024
_WRAP = 2**32
_MARGIN = 8 << 30  # unmapped, on either side


class OutOfAddresses(LayoutError, MemoryError):
    """Releasing dropped arrays may help. If it does not, the layout cannot be served."""


def _slot(width: int, itemsize: int) -> int:
    """The physical bytes for one row and its guards."""
    return round_up(ALIGNMENT + width + GUARD, math.lcm(ALIGNMENT, itemsize))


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


def place(pages: Pages, plan: Plan) -> Block:
    """A block whose bytes have yet to be written."""
    layout = plan.layout
    width, rows, pitch = rows_of(layout)
    lead = max(_MARGIN, _WRAP * layout.dtype.itemsize // 2 + 2 * PAGE)  # for negative offsets
    addresses = lead + round_up(plan.lead + plan.size, PAGE) + _MARGIN
    try:
        buffer = pages.allocate(addresses)
    except CudaError:
        raise OutOfAddresses(
            f"the far-apart layout needs {addresses >> 30:,} GiB of addresses for {layout}, and "
            "the driver has too few left; devarray.check() releases those of dropped arrays"
        ) from None
    start, slot = int(buffer.handle) + lead, _slot(width, layout.dtype.itemsize)
    aliases = defaultdict(list)
    for row in range(rows):
        for page in _pages(row * slot, slot):
            aliases[page].append(page + row * (pitch - slot) // PAGE)
    groups = [*aliases.values()]
    # With checks off nothing fills the decoy, and a recycled page may hold the right data.
    if plan.has_guards:
        groups.append(sorted(_stray_pages(plan).difference(*groups)))
    for group in groups:
        pages.map(buffer, PAGE, [start + page * PAGE for page in group])
    block = Block(plan, Placement(CUDA), buffer, int(buffer.handle), start + plan.lead)
    block.size = len(groups) * PAGE
    if plan.has_guards:
        pattern = gap_pattern(layout)
        block.gaps = [
            *(Span(BETWEEN, pattern, at, GUARD, rows - 1, pitch) for at in (width, pitch - GUARD)),
            Span(WRAPPED, pattern, -ALIGNMENT - 2 * PAGE, PAGE),
        ]
    return block


def runs(plan: Plan) -> list[tuple[int, int]]:
    """The offset and size of a few ranges that cover the rows: each row sees its neighbours too."""
    width, rows, pitch = rows_of(plan.layout)
    slot, row, found = _slot(width, plan.layout.dtype.itemsize), 0, []
    while row < rows:
        count = min(rows, round_up((row + 1) * slot, PAGE) // slot) - row
        found.append((row * pitch, (count - 1) * slot + width))
        row += count
    return found


def _stray_pages(plan: Plan) -> set[int]:
    """Where wrong offsets lead."""
    width, rows, pitch = rows_of(plan.layout)
    # The first of these is where the checks look. The next serve code that ignores strides.
    pages = {-2, *_pages(ALIGNMENT, plan.layout.nbytes)}
    for unit in {1, plan.layout.dtype.itemsize}:
        unsigned = [row * pitch // unit % _WRAP for row in range(rows)]
        signed = [offset - _WRAP for offset in unsigned if offset >= _WRAP // 2]
        # An offset that overflows in the middle of a row goes on from the lowest.
        for offset in (*unsigned, *signed, -_WRAP // 2):
            pages.update(_pages(ALIGNMENT + offset * unit, width))
    return pages


def _pages(offset: int, size: int) -> range:
    return range(offset // PAGE, (offset + size - 1) // PAGE + 1)
