"""A block's elements: what they must hold, and moving them. Needs the device current."""

import functools
import zlib

import numpy as np

from devarray._cuda import copies
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok
from devarray._cuda.staging import SMALL_BUFFER
from devarray._layout import Layout, opaque, words
from devarray._memory import damage
from devarray._memory.block import Block
from devarray._memory.plan import CLOSED, NO_GUARDS, READ_ONLY, Span, elements_of
from devarray._patterns import poison, tile

# What a new block holds: an array, a pattern of bytes to repeat, None for poison, or UNFILLED.
Contents = np.ndarray | bytes | None
UNFILLED = b""

repeated = functools.lru_cache(32)(tile)


def read_only(layout: Layout, host: np.ndarray | bytes) -> Span:
    """The span that keeps the elements equal to `host`, or to these bytes in memory order."""
    if not isinstance(host, bytes):
        backwards = tuple(axis for axis, stride in enumerate(layout.strides) if stride < 0)
        host = (np.flip(opaque(host), backwards) if backwards else opaque(host)).tobytes(
            layout.order
        )
    return elements_of(layout, READ_ONLY), host


def closed(layout: Layout) -> Span:
    pattern = poison(layout.dtype)
    count = min(layout.size, copies.WORTH_A_CALL // len(pattern) + 1)  # enough for a quick test
    return elements_of(layout, CLOSED), repeated(pattern, 0, count * len(pattern))


def is_read_only(block: Block) -> bool:
    return bool(block.more) and block.more[-1][0].role is READ_ONLY


def fill(gpu: Gpu, address: int, layout: Layout, pattern: bytes) -> None:
    """Queue a pattern for the elements of a block, and nothing between them."""
    if layout.high - layout.low == layout.nbytes:
        copies.fill(gpu, address + layout.low, layout.nbytes, pattern)
    else:
        damage.write(gpu, address, (elements_of(layout, CLOSED), pattern))


def read(
    gpu: Gpu, block: Block, address: int, layout: Layout, out: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """Download a view to `out` or a new array. False if its block needs a closer look."""
    size = block.size
    if block.guards is NO_GUARDS or not layout.nbytes:
        host = layout.empty() if out is None else out
        if layout.nbytes:
            copies.download(gpu, address, layout, host, held=False)
        return host, True
    if not copies.fits_one_fetch(size, layout.nbytes):
        host = layout.empty() if out is None else out
        return host, _read_beside_guards(gpu, block, address, layout, host)
    buffer = gpu.staging.take(size)
    try:
        try:  # the guards come in the same copy, and the arrays are made while it runs
            copies.start(gpu, buffer.address, block.start, size)
            host = layout.empty() if out is None else out
            image = layout.over(buffer.view, address - block.start)
        finally:
            ok(gpu.finish())
        (opaque(host) if layout.is_record else host)[...] = image
        return host, not damage.changed([block], buffer, -block.start)
    finally:
        gpu.staging.give(buffer)


def _read_beside_guards(
    gpu: Gpu, block: Block, address: int, layout: Layout, host: np.ndarray
) -> bool:
    """The same for a block that is too large to download whole. The copies share one wait."""
    span, buffer = layout.high - layout.low, gpu.staging.take(SMALL_BUFFER)
    try:
        try:
            end = 0
            for place, guard in block.placed_guards:
                copies.start(gpu, buffer.address + end, place, len(guard))
                end += len(guard)
            if is_small := span <= copies.WORTH_A_CALL:
                copies.start(gpu, buffer.address + end, address + layout.low, span)
                image = layout.over(buffer.view, end - layout.low)
            else:
                copies.download(gpu, address, layout, host, held=False)
        finally:
            ok(gpu.finish())
        if is_small:
            opaque(host)[...] = image
        if buffer.raw[:end] != b"".join(block.guards):
            return False
    finally:
        gpu.staging.give(buffer)
    if not block.more or not block.layout.contiguous:
        return not block.more
    expected = layout.over(block.more[-1][1], address - block.address)
    return np.array_equal(words(host), words(expected))


def digest(gpu: Gpu, block: Block) -> int:
    """A number that changes with the elements."""
    layout = block.layout
    if not 0 < layout.nbytes <= layout.high - layout.low:  # a broadcast may be of any size
        return 0
    host = layout.empty()
    copies.download(gpu, block.address, layout, host)
    return zlib.crc32(opaque(host).ravel("K").view(np.uint8).data)
