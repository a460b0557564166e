"""Find, report and repair damage to blocks."""

import bisect
import operator
from collections.abc import Iterable

import numpy as np

from devarray import _settings, _transfer
from devarray._block import Block
from devarray._context import LOCK, Gpu
from devarray._errors import MemoryCheckError
from devarray._patterns import GUARD, tile
from devarray._slabs import SMALL
from devarray._staging import CHUNK, SMALL_MAILBOX, mailbox

by_address = operator.attrgetter("address")
_faults: list[str] = []


def inspect(gpu: Gpu, blocks: Iterable[Block], content_limit: float) -> bool:
    """Repair any damage and queue its report. Call under LOCK, with the device current."""
    damaged = sorted(_suspects(gpu, blocks, content_limit), key=by_address)
    reports = [report for block in damaged for report in _repair(gpu, block)]
    _faults.extend(reports)
    return bool(reports)


def raise_faults() -> None:
    __tracebackhide__ = True
    if _faults:
        with LOCK:
            reports = _faults[:]
            _faults.clear()
        if len(reports) > 10:
            reports[10:] = [f"... and {len(reports) - 10} more"]
        if reports:
            raise _announced(MemoryCheckError("\n".join(reports)))


def _announced(error: MemoryCheckError) -> MemoryCheckError:
    if listener := _settings.listener:
        listener(error)
    return error


def is_intact(block: Block, image: memoryview, at: int) -> bool:
    """Check a whole block, downloaded to `image[at:]`."""
    front, back = block.guards
    start = at + GUARD
    end = start + block.layout.nbytes
    # startswith() is a memcmp; == on a memoryview is a slow loop.
    return (
        front.startswith(image[at:start])
        and back.startswith(image[end : end + GUARD])
        and (not block.content or tile(block.content, 0, end - start).startswith(image[start:end]))
    )


def _suspects(gpu: Gpu, blocks: Iterable[Block], content_limit: float) -> list[Block]:
    """The blocks that need a closer look, found with few copies."""
    small, large, found = [], [], []
    for block in blocks:
        if not block.guards:
            continue
        if block.size <= SMALL:
            small.append(block)
        elif block.content and block.layout.nbytes <= content_limit:
            found.append(block)
        else:
            large.append(block)
    return found + _small_suspects(gpu, small) + _large_suspects(gpu, large)


def _small_suspects(gpu: Gpu, blocks: list[Block]) -> list[Block]:
    blocks.sort(key=by_address)
    found, first = [], 0
    while first < len(blocks):
        spans, runs, total = [], [], 0
        while first < len(blocks) and total + SMALL <= SMALL_MAILBOX:
            # Neighbours in one slab share a copy.
            origin, memory = blocks[first].address, blocks[first].memory
            reach = min(origin + SMALL_MAILBOX - SMALL - total, int(memory.handle) + memory.size)
            run = blocks[first : bisect.bisect(blocks, reach, first, key=by_address)]
            size = run[-1].address - origin + run[-1].layout.nbytes + 2 * GUARD
            spans.append((origin - GUARD, size))
            runs.append((run, origin - total))
            first, total = first + len(run), total + size
        image = mailbox.gather(gpu, spans)
        for run, origin in runs:
            found += [block for block in run if not is_intact(block, image, block.address - origin)]
    return found


def _large_suspects(gpu: Gpu, blocks: list[Block]) -> list[Block]:
    found, step = [], SMALL_MAILBOX // (2 * GUARD)
    for first in range(0, len(blocks), step):
        group = blocks[first : first + step]
        spans = [(b.address + edge, GUARD) for b in group for edge in (-GUARD, b.layout.nbytes)]
        image = mailbox.gather(gpu, spans)
        for index, block in enumerate(group):
            if not b"".join(block.guards).startswith(image[2 * GUARD * index :][: 2 * GUARD]):
                found.append(block)
    return found


def _repair(gpu: Gpu, block: Block) -> list[str]:
    """Restore what was overwritten, so that it is reported once, and return the reports."""
    front, back = block.guards
    data_end = block.address + block.layout.nbytes
    regions = [
        (block.address - GUARD, block.address, front, f"before the start of {block.layout}"),
        (data_end, data_end + GUARD, back, f"past the end of {block.layout}"),
    ]
    if block.content:
        where = (
            f"to {block.layout} after close()" if block.closed else f"to read-only {block.layout}"
        )
        regions.append((block.address, data_end, block.content, where))
    reports = []
    for start, end, pattern, where in regions:
        count, edges = 0, []
        for address in range(start, end, CHUNK):
            size = min(CHUNK, end - address)
            expected = tile(pattern, address - start, size)
            found = mailbox.fetch(gpu, address, size)[:size]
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
