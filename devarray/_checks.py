"""Find, describe and repair damage to blocks. Call under LOCK, with the device current."""

import operator
from collections.abc import Iterable, Iterator

import numpy as np

from devarray import _transfer
from devarray._block import Block
from devarray._context import Gpu
from devarray._patterns import GUARD, tile
from devarray._slabs import SMALL
from devarray._staging import CHUNK, SMALL_MAILBOX, mailbox


def is_intact(block: Block, image: memoryview, at: int) -> bool:
    """Check a whole block, downloaded to `image[at:]`."""
    back = at + block.data_end - block.start
    if block.content and not tile(block.content, 0, back - at - GUARD).startswith(
        image[at + GUARD : back]
    ):
        return False
    return _guards_intact(block, image, at, back)


def _guards_intact(block: Block, image: memoryview, front: int, back: int) -> bool:
    tape, cut = block.tape, block.cut
    return tape.startswith(image[front : front + GUARD], cut - GUARD) and tape.startswith(
        image[back : back + block.end - block.data_end], cut
    )


def suspects(gpu: Gpu, blocks: Iterable[Block], content_limit: float) -> Iterator[Block]:
    """The blocks that need a closer look, found with few copies: neighbours share one."""
    spans: list[list[int]] = []
    placed: list[tuple[Block, int]] = []
    total = 0

    def failures() -> list[Block]:
        image = mailbox.fetch(gpu, spans, total)
        return [
            block
            for block, at in placed
            if not (
                is_intact(block, image, at)
                if block.end - block.start <= SMALL
                else _guards_intact(block, image, at, at + GUARD)
            )
        ]

    for block in sorted(blocks, key=operator.attrgetter("start")):
        size = block.end - block.start
        if not block.tape:
            continue
        if size > SMALL and block.content and size <= content_limit:
            yield block
            continue
        if total + 2 * SMALL > SMALL_MAILBOX:
            yield from failures()
            spans, placed, total = [], [], 0
        if size > SMALL:
            spans += [block.start, GUARD], [block.data_end, block.end - block.data_end]
            size -= block.data_end - block.address
        elif (
            placed
            and placed[-1][0].memory is block.memory
            and (gap := block.start - placed[-1][0].end) <= SMALL
        ):
            spans[-1][1] += gap + size
            total += gap
        else:
            spans.append([block.start, size])
        placed.append((block, total))
        total += size
    if placed:
        yield from failures()


def repair(gpu: Gpu, block: Block) -> list[str]:
    """Restore what was overwritten, so that it is reported once, and return the reports."""
    front, back = block.guards(block.tape)
    regions = [
        (block.start, block.address, front, f"before the start of {block.layout}"),
        (block.data_end, block.end, back, f"past the end of {block.layout}"),
    ]
    if block.content:
        where = (
            f"to {block.layout} after close()" if block.closed else f"to read-only {block.layout}"
        )
        regions.append((block.address, block.data_end, block.content, where))
    reports = []
    for start, end, pattern, where in regions:
        count, edges = 0, []
        for address in range(start, end, CHUNK):
            size = min(CHUNK, end - address)
            expected = tile(pattern, address - start, size)
            found = mailbox.fetch(gpu, [(address, size)], size)[:size]
            if not expected.startswith(found):
                wrong = np.flatnonzero(np.frombuffer(found, "u1") != np.frombuffer(expected, "u1"))
                count += len(wrong)
                edges += [address - block.address + int(wrong[i]) for i in (0, -1)]
                _transfer.write_bytes(gpu, address, expected)
        if count:
            first, last, itemsize = edges[0], edges[-1], block.layout.dtype.itemsize
            reports.append(
                f"{'1 byte was' if count == 1 else f'{count} bytes were'} written {where} "
                f"({_range('element', first // itemsize, last // itemsize)}), "
                f"at {_range('byte offset', first, last)}\n  {block.origin()}"
            )
    return reports


def _range(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"
