"""Find, report and repair changes to spans. Every function needs the device current."""

import itertools
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from devarray._cuda import copies
from devarray._cuda.copies import WORTH_A_CALL
from devarray._cuda.devices import Gpu
from devarray._cuda.staging import Pinned
from devarray._layout import BYTE, Layout
from devarray._memory.block import Block
from devarray._memory.plan import CLOSED, NO_GUARDS, READ_ONLY, WRAPPED, Span
from devarray._patterns import tile

_CHUNK = 1 << 20  # too small for a transfer to use threads, as the heap's lock may be held
_CONTENTS = (READ_ONLY, CLOSED)
by_start = operator.attrgetter("start")
_home = operator.attrgetter("home")


def changed(blocks: list[Block], buffer: Pinned, shift: int) -> list[Block]:
    """A quick test of whole blocks, which lie in the buffer at their addresses plus `shift`.

    It may fail an intact block, but passes no damaged one.
    """
    view, found = buffer.view, []
    for block in blocks:
        start = block.start + shift
        if block.plan.guards_in(view, start) != block.guards:
            found.append(block)
        elif block.more:
            start += block.plan.front
            elements = view[start : start + block.layout.high - block.layout.low]
            # startswith() is a memcmp; == on a memoryview is a slow loop.
            if any(part.pitch or not held.startswith(elements) for part, held in block.more):
                found.append(block)
    return found


def suspects(gpu: Gpu, blocks: Iterable[Block], content_limit: float) -> list[Block]:
    """The blocks that need a closer look, found with few copies and fewer waits.

    Contents of more than `content_limit` bytes are taken on trust.
    """
    small: list[Block] = []
    large: list[Block] = []
    for block in sorted(blocks, key=by_start):
        if block.guards is not NO_GUARDS:
            (small if block.size <= WORTH_A_CALL else large).append(block)
    found = _among_small(gpu, small) if small else []
    if large:
        found += _among_large(gpu, large)
        found += [
            block
            for block in large
            for region, _ in block.more
            if region.role not in _CONTENTS or block.layout.nbytes <= content_limit
        ]
    return sorted(set(found), key=by_start) if found else found


def _among_small(gpu: Gpu, blocks: list[Block]) -> list[Block]:
    first, last = blocks[0], blocks[-1]
    size = last.start + last.size - first.start
    if first.home is last.home and size <= WORTH_A_CALL:  # as after most tests
        buffer = gpu.staging.take(size)
        try:
            copies.copy_now(gpu, buffer.address, first.start, size)
            return changed(blocks, buffer, -first.start)
        finally:
            gpu.staging.give(buffer)
    groups: list[list[Block]] = []
    for _, neighbours in itertools.groupby(blocks, _home):
        group = list(neighbours)
        is_sparse = group[-1].start - group[0].start > WORTH_A_CALL * len(group)
        groups += [[block] for block in group] if is_sparse else [group]
    ranges = [(g[0].start, g[-1].start + g[-1].size - g[0].start) for g in groups]
    found = []
    for (buffer, at), group in zip(copies.gather(gpu, ranges), groups, strict=True):
        found += changed(group, buffer, at - group[0].start)
    return found


def _among_large(gpu: Gpu, blocks: list[Block]) -> list[Block]:
    """Those with changed guards, which are all that is downloaded."""
    guards = [(block, *guard) for block in blocks for guard in block.placed_guards]
    fetched = copies.gather(gpu, [(address, len(guard)) for _, address, guard in guards])
    return [
        block
        for (buffer, at), (block, _, guard) in zip(fetched, guards, strict=True)
        if buffer.raw[at : at + len(guard)] != guard
    ]


def _chunks(span: Span) -> Iterator[tuple[int, Layout, np.ndarray]]:
    """The parts of a span: each one's offset, its rows of bytes, and what they must hold."""
    region, pattern = span
    together = max(1, _CHUNK // (region.size or 1))
    for row in range(0, region.count, together):
        for column in range(0, region.size, _CHUNK):
            shape = min(together, region.count - row), min(_CHUNK, region.size - column)
            expected = tile(pattern, row * region.size + column, shape[0] * shape[1])
            offset = region.offset + row * region.pitch + column
            layout = Layout(shape, BYTE, (region.pitch, 1))
            yield offset, layout, np.frombuffer(expected, BYTE).reshape(shape)


def write(gpu: Gpu, address: int, span: Span) -> None:
    """Give a span its bytes. `address` is that of the block's first element."""
    for offset, layout, expected in _chunks(span):
        copies.upload(gpu, address + offset, layout, expected)


def repair(gpu: Gpu, block: Block) -> list[str]:
    """Restore what was overwritten, so that it is reported once, and return the reports."""
    damage: dict[str, list[int]] = {}
    for span in block.spans:
        for offset, layout, expected in _chunks(span):
            found = np.empty_like(expected)
            copies.download(gpu, block.address + offset, layout, found)
            if (wrong := found != expected).any():
                rows, columns = np.nonzero(wrong)
                first, last = (offset + rows[[0, -1]] * span[0].pitch + columns[[0, -1]]).tolist()
                count, lowest, highest = damage.get(span[0].role, (0, first, last))
                damage[span[0].role] = [count + len(rows), min(lowest, first), max(highest, last)]
                copies.upload(gpu, block.address + offset, layout, expected)
    return [_report(block, role, *numbers) for role, numbers in damage.items()]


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
