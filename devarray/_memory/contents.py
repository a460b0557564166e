"""A block's elements: what they must hold, and moving them. Needs the device current."""

import functools
import zlib

import numpy as np

from devarray._cuda import copies
from devarray._cuda.devices import Gpu
from devarray._layout import Layout, opaque, words
from devarray._memory import damage
from devarray._memory.block import Block
from devarray._memory.plan import CLOSED, READ_ONLY, Span, elements_of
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
    return elements_of(layout, READ_ONLY), host, 0


def closed(layout: Layout) -> Span:
    pattern = poison(layout.dtype)
    count = min(layout.size, copies.WORTH_A_CALL // len(pattern) + 1)  # enough for a quick test
    return elements_of(layout, CLOSED), repeated(pattern, 0, count * len(pattern)), 0


def is_read_only(block: Block) -> bool:
    return bool(block.spans) and block.spans[-1][0].role is READ_ONLY


def fill(gpu: Gpu, address: int, layout: Layout, pattern: bytes) -> None:
    """Queue a pattern for the elements of a block, and nothing between them."""
    if layout.high - layout.low == layout.nbytes:
        copies.fill(gpu, address + layout.low, layout.nbytes, pattern)
    else:
        damage.write(gpu, address, (elements_of(layout, CLOSED), pattern, 0))


def read(gpu: Gpu, block: Block, address: int, layout: Layout, host: np.ndarray) -> bool:
    """Download a view of a block. False if the block needs a closer look."""
    if not block.spans:
        copies.download(gpu, address, layout, host, held=False)
        return True
    if copies.fits_one_fetch(block.size, layout.nbytes):  # the guards come in the same copy
        buffer = copies.fetch(gpu, block.start, block.size)
        image = buffer.view
        (opaque(host) if layout.is_record else host)[...] = layout.over(
            image, address - block.start
        )
        intact = damage.is_intact(block, image, block.address - block.start)
        gpu.staging.give(buffer)
        return intact
    download = functools.partial(copies.download, gpu, address, layout, host, held=False)
    if not guards_are_intact(gpu, block, download) or not block.layout.contiguous:
        return False
    if not is_read_only(block):
        return True
    return np.array_equal(
        words(host), words(layout.over(block.spans[-1][1], address - block.address))
    )


def guards_are_intact(gpu: Gpu, block: Block, meanwhile: functools.partial | None = None) -> bool:
    guards = [span for span in block.spans[:2] if span[0].size]
    ranges = [(block.address + region.offset, region.size) for region, _, _ in guards]
    pairs = zip(copies.gather(gpu, ranges, meanwhile), guards, strict=True)
    return all([pattern.startswith(image, phase) for image, (_, pattern, phase) in pairs])


def digest(gpu: Gpu, block: Block) -> int:
    """A number that changes with the elements."""
    layout = block.layout
    if not 0 < layout.nbytes <= layout.high - layout.low:  # a broadcast may be of any size
        return 0
    host = np.empty(layout.shape, layout.dtype, layout.order)
    copies.download(gpu, block.address, layout, host)
    return zlib.crc32(opaque(host).ravel("K").view(np.uint8).data)
