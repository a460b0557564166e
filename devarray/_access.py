"""Read and write the elements of a block, with its checks and holds."""

import math

import numpy as np

from devarray import _checks, _transfer
from devarray._block import Block
from devarray._context import LOCK, holds
from devarray._layout import Layout, opaque, words
from devarray._patterns import GUARD
from devarray._slabs import SMALL
from devarray._staging import CHUNK, mailbox


def read(block: Block, address: int, layout: Layout, host: np.ndarray) -> None:
    """Download a view and check its block. Needs the device current and waited for."""
    __tracebackhide__ = True
    heap, size = block.heap, block.size
    if not layout.nbytes:
        pass
    elif size <= SMALL or size <= min(CHUNK, _transfer.WORTH_READING_GAPS * layout.nbytes):
        if block.guards:  # they come in the same copy
            start, size = block.address - GUARD, block.layout.nbytes + 2 * GUARD
        else:
            low, high = block.layout.bounds
            start, size = block.address + low, high - low
        with LOCK:
            image = mailbox.fetch(heap.gpu, start, size)
            opaque(host)[...] = layout.over(image, address - start)
            if block.guards and not _checks.is_intact(block, image, 0):
                _report(block, math.inf)
    else:
        _transfer.download(heap.gpu, address, layout, host)
        if block.exposed:
            changed = block.content and not np.array_equal(
                words(host), words(layout.over(block.content, address - block.address))
            )
            _report(block, math.inf if changed else 0)
    _checks.raise_faults()


def _report(block: Block, content_limit: float) -> None:
    __tracebackhide__ = True
    with LOCK:  # so that no other thread raises what this one finds
        block.heap.inspect([block], content_limit)
        _checks.raise_faults()


def write(
    block: Block, address: int, layout: Layout, source: np.ndarray, stream: int | None
) -> None:
    """Wait, then upload to a view. Needs the device current."""
    if not (holds and layout.nbytes and _write_behind(block, address, layout, source)):
        block.heap.wait(stream)
        if layout.nbytes:
            _transfer.upload(block.heap.gpu, address, layout, source)


def _write_behind(block: Block, address: int, layout: Layout, source: np.ndarray) -> bool:
    """Change what a held stream will deliver, so that setting a test up does not end the hold."""
    with LOCK:
        hold = next((hold for hold in holds if block in hold.staged), None)
        if hold is None or block.exposed:
            return False
        address += hold.staged[block].block.address - block.address
        _transfer.upload(block.heap.gpu, address, layout, source)
        return not hold.gate.value  # after a time-out, it may have been too late
