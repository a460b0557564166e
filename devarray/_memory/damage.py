"""Write a block's spans, and find and describe changes to them. Needs the device current."""

import itertools
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from devarray._cuda import copies
from devarray._cuda.copies import WORTH_A_CALL
from devarray._cuda.devices import Gpu
from devarray._cuda.staging import Pinned
from devarray._layout import BYTE, Layout, opaque, words
from devarray._memory.block import Block
from devarray._memory.guards import WRAPPED, Span
from devarray._patterns import tile

_CHUNK = 1 << 20  # too small for a transfer to use threads, as the heap's lock may be held
_start = operator.attrgetter("start")


def write(gpu: Gpu, block: Block, span: Span) -> None:
    """Give a span its bytes."""
    for offset, layout, expected in _chunks(span):
        copies.upload(gpu, block.address + offset, layout, expected)


def read(gpu: Gpu, block: Block, address: int, layout: Layout, host: np.ndarray) -> bool:
    """Download a view to `host`. True if that showed its block to be intact."""
    if not (block.plan.has_guards and layout.nbytes):
        copies.download(gpu, address, layout, host, held=False)
        return True
    start, size = block.start, block.plan.size
    if copies.fits_one_fetch(size, layout.nbytes):
        buffer = gpu.staging.take(size)
        try:
            copies.copy_now(gpu, buffer.address, start, size)
            opaque(host)[...] = layout.over(buffer.view, address - start)
            return not _changed_in(buffer, -start, [block])
        finally:
            gpu.staging.give(buffer)
    copies.download(gpu, address, layout, host, held=False)
    if block.gaps or _with_changed_guards(gpu, [block]):
        return False
    if not block.contents:
        return True
    expected = layout.over(block.contents.pattern, address - block.address - block.layout.low)
    return np.array_equal(words(host), words(expected))


def suspects(gpu: Gpu, blocks: Iterable[Block], content_limit: float) -> list[Block]:
    """The blocks that `find` must look at, chosen with few copies and fewer waits.

    Contents of more than `content_limit` bytes are taken on trust.
    """
    small: list[Block] = []
    large: list[Block] = []
    for block in sorted(blocks, key=_start):
        if block.plan.has_guards and not block.released:
            (small if block.size <= WORTH_A_CALL else large).append(block)
    found = _among_small(gpu, small)
    if large:
        found += _with_changed_guards(gpu, large)
        found += [b for b in large if b.gaps or (b.contents and b.layout.nbytes <= content_limit)]
    return sorted(set(found), key=_start)


def _among_small(gpu: Gpu, blocks: list[Block]) -> list[Block]:
    """Download the blocks whole, with one copy for the neighbours in a slab."""
    groups: list[list[Block]] = []
    for _, neighbours in itertools.groupby(blocks, operator.attrgetter("owner")):
        group = list(neighbours)
        is_sparse = group[-1].start - group[0].start > WORTH_A_CALL * len(group)
        groups += [[block] for block in group] if is_sparse else [group]
    ranges = [(g[0].start, g[-1].start + g[-1].size - g[0].start) for g in groups]
    found = []
    for (buffer, at), group in zip(copies.gather(gpu, ranges), groups, strict=True):
        found += _changed_in(buffer, at - group[0].start, group)
    return found


def _changed_in(buffer: Pinned, shift: int, blocks: list[Block]) -> list[Block]:
    """A quick test of blocks that lie in the buffer at their addresses plus `shift`.

    It may fail an intact block, but passes no damaged one.
    """
    found = []
    for block in blocks:
        plan, at = block.plan, block.start + shift
        if plan.guards_in(buffer.view, at) != block.guards or block.gaps:
            found.append(block)
        elif block.contents:
            elements = buffer.raw[at + plan.front : at + plan.size - plan.back]
            if elements != tile(block.contents.pattern, 0, len(elements)):
                found.append(block)
    return found


def _with_changed_guards(gpu: Gpu, blocks: list[Block]) -> list[Block]:
    """Download only the guards."""
    guards = [(block, span) for block in blocks for span in block.guard_spans]
    ranges = [(block.address + span.offset, span.size) for block, span in guards]
    return [
        block
        for (buffer, at), (block, span) in zip(copies.gather(gpu, ranges), guards, strict=True)
        if buffer.raw[at : at + span.size] != span.pattern
    ]


def find(gpu: Gpu, block: Block) -> dict[str, str]:
    """A report for each role whose spans have changed."""
    damage: dict[str, tuple[int, int, int]] = {}
    for span in block.spans:
        for offset, layout, expected in _chunks(span):
            found = np.empty_like(expected)
            copies.download(gpu, block.address + offset, layout, found)
            if (wrong := found != expected).any():
                rows, columns = np.nonzero(wrong)
                first, last = (offset + rows[[0, -1]] * span.pitch + columns[[0, -1]]).tolist()
                count, lowest, highest = damage.get(span.role, (0, first, last))
                damage[span.role] = count + len(rows), min(lowest, first), max(highest, last)
    return {role: _report(block, role, *numbers) for role, numbers in damage.items()}


def _chunks(span: Span) -> Iterator[tuple[int, Layout, np.ndarray]]:
    """The parts of a span: each one's offset, its rows of bytes, and what they must hold."""
    together = max(1, _CHUNK // (span.size or 1))
    for row in range(0, span.rows, together):
        for column in range(0, span.size, _CHUNK):
            shape = min(together, span.rows - row), min(_CHUNK, span.size - column)
            expected = tile(span.pattern, row * span.size + column, shape[0] * shape[1])
            offset = span.offset + row * span.pitch + column
            layout = Layout(shape, BYTE, (span.pitch, 1))
            yield offset, layout, np.frombuffer(expected, BYTE).reshape(shape)


def _report(block: Block, role: str, count: int, first: int, last: int) -> str:
    layout = block.layout
    text = f"{'1 byte was' if count == 1 else f'{count} bytes were'} written {role.format(layout)}"
    if layout.contiguous:
        itemsize = layout.dtype.itemsize
        text += f" ({_range('element', first // itemsize, last // itemsize)})"
    else:
        text += f" (strides {layout.strides})"
    if role != WRAPPED:  # the decoy has many addresses
        text += f", at {_range('byte offset', first, last)}"
    return f"{text}\n  {block.describe_origin()}"


def _range(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"
