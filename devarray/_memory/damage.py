"""Find, report and repair changes to spans. Every function needs the device current."""

import operator
from collections.abc import Iterable, Iterator

import numpy as np

from devarray._cuda import copies
from devarray._cuda.copies import WORTH_A_CALL
from devarray._cuda.devices import Gpu
from devarray._cuda.staging import SMALL_BUFFER
from devarray._layout import BYTE, Layout
from devarray._memory.block import Block
from devarray._memory.plan import CLOSED, READ_ONLY, WRAPPED, Span
from devarray._patterns import WIDEST_GUARD, tile

_CHUNK = 1 << 20  # too small for a transfer to use threads, as the heap's lock may be held
_CONTENTS = (READ_ONLY, CLOSED)
by_start = operator.attrgetter("start")


def is_intact(block: Block, image: memoryview, first: int) -> bool:
    """A quick test of a whole block, whose first element is at `image[first]`.

    It may fail an intact block, but passes no damaged one.
    """
    for region, pattern, phase in block.spans:
        at = first + region.offset
        # startswith() is a memcmp; == on a memoryview is a slow loop.
        if region.pitch or not pattern.startswith(image[at : at + region.size], phase):
            return False
    return True


def suspects(gpu: Gpu, blocks: Iterable[Block], content_limit: float) -> list[Block]:
    """The blocks that need a closer look, found with few copies and fewer waits.

    Contents of more than `content_limit` bytes are taken on trust.
    """
    found: dict[Block, None] = {}
    ranges: list[list[int]] = []
    # For each range, the whole blocks in it and the single spans.
    parts: list[tuple[list[Block], list[tuple[Block, Span]]]] = []
    home, reach = None, 0
    for block in sorted(blocks, key=by_start):
        if not block.spans:
            continue
        if block.size <= WORTH_A_CALL:
            start = block.start
            if start > reach or block.home is not home:
                ranges.append([start, 0])
                parts.append(([], []))
            home, reach = block.home, start + block.size + WORTH_A_CALL
            ranges[-1][1] = start + block.size
            parts[-1][0].append(block)
            continue
        for span in sorted(block.spans, key=lambda span: span[0].offset):
            region = span[0]
            start = block.address + region.offset
            if region.role in _CONTENTS and region.size * region.count > content_limit:
                continue
            if region.pitch or region.size > WIDEST_GUARD + WORTH_A_CALL:
                found[block] = None
            elif region.size:
                joins = start <= reach and block.home is home
                if not joins or start + region.size - ranges[-1][0] > SMALL_BUFFER:
                    ranges.append([start, 0])
                    parts.append(([], []))
                home, reach = block.home, start + region.size + WORTH_A_CALL
                ranges[-1][1] = start + region.size
                parts[-1][1].append((block, span))
    images = copies.gather(gpu, [(start, end - start) for start, end in ranges])
    for image, (start, _), (whole, single) in zip(images, ranges, parts, strict=True):
        for block in whole:
            if not is_intact(block, image, block.address - start):
                found[block] = None
        for block, (region, pattern, phase) in single:
            at = block.address + region.offset - start
            if not pattern.startswith(image[at : at + region.size], phase):
                found[block] = None
    return sorted(found, key=by_start)


def _chunks(span: Span) -> Iterator[tuple[int, Layout, np.ndarray]]:
    """The parts of a span: each one's offset, its rows of bytes, and what they must hold."""
    region, pattern, phase = span
    together = max(1, _CHUNK // (region.size or 1))
    for row in range(0, region.count, together):
        for column in range(0, region.size, _CHUNK):
            shape = min(together, region.count - row), min(_CHUNK, region.size - column)
            expected = tile(pattern, phase + row * region.size + column, shape[0] * shape[1])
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
