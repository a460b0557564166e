"""Copies and fills of any layout, without kernels.

Every function needs the device current, and works on its private stream. `fill` and `start`
only queue their work. The rest return when it is finished, even by an exception. `held` says that a
stream may be held.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from cuda.bindings import driver as cu

from devarray._cuda import pieces
from devarray._cuda.devices import LARGEST_SEND, Gpu
from devarray._cuda.driver import ok
from devarray._cuda.staging import LARGE_BUFFER, SMALL_BUFFER, Pinned
from devarray._layout import Layout, address_of, opaque
from devarray._patterns import tile

# From these sizes until threads pay, the driver moves pageable memory faster than we stage it.
_DIRECT_UPLOAD, _DIRECT_DOWNLOAD = 64 << 10, LARGE_BUFFER
# A driver call and its Python take as long as moving this many bytes.
WORTH_A_CALL = 132 << 10
_SEED = 16 << 10
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}

Range = tuple[int, int]  # address, size


def copy_now(gpu: Gpu, to: int, source: int, size: int) -> None:
    try:
        ok(cu.cuMemcpyAsync(to, source, size, gpu.stream))
    finally:
        ok(gpu.finish())


def start(gpu: Gpu, to: int, source: int, size: int) -> None:
    """Queue a copy. Call `gpu.finish` first thing in a `finally`, or it may outlast its buffer."""
    ok(cu.cuMemcpyAsync(to, source, size, gpu.stream))


def gather(gpu: Gpu, ranges: Sequence[Range]) -> Iterator[tuple[Pinned, int]]:
    """Download each range, of up to SMALL_BUFFER bytes, with as few waits as fit.

    Each result, a buffer and an offset, is valid until the next is asked for.
    """
    buffer = gpu.staging.take(SMALL_BUFFER)
    try:
        for batch in _batches(ranges):
            try:
                for address, size, at in batch:
                    start(gpu, buffer.address + at, address, size)
            finally:
                ok(gpu.finish())
            for _, _, at in batch:
                yield buffer, at
    finally:
        gpu.staging.give(buffer)


def scatter(gpu: Gpu, ranges: Sequence[Range], data: memoryview) -> None:
    """Upload consecutive parts of `data` to each range, of up to SMALL_BUFFER bytes."""
    buffer = gpu.staging.take(SMALL_BUFFER)
    try:
        for batch in _batches(ranges):
            total = sum(batch[-1][1:])
            buffer.view[:total], data = data[:total], data[total:]
            try:
                for address, size, at in batch:
                    start(gpu, address, buffer.address + at, size)
            finally:
                ok(gpu.finish())
    finally:
        gpu.staging.give(buffer)


def _batches(ranges: Sequence[Range]) -> Iterator[list[tuple[int, int, int]]]:
    """Each range with its offset in a buffer, a bufferful at a time."""
    batch: list[tuple[int, int, int]] = []
    at = 0
    for address, size in ranges:
        if at + size > SMALL_BUFFER:
            yield batch
            batch, at = [], 0
        batch.append((address, size, at))
        at += size
    if batch:
        yield batch


def _lie_alike(layout: Layout, other: Layout | np.ndarray) -> bool:
    flags = other if isinstance(other, Layout) else other.flags
    return (layout.c_contiguous and flags.c_contiguous) or (
        layout.f_contiguous and flags.f_contiguous
    )


def upload(gpu: Gpu, address: int, layout: Layout, host: np.ndarray, held: bool = True) -> None:
    """Write `host`, which has the layout's shape and dtype."""
    if not (size := layout.nbytes):
        return
    if not layout.contiguous:
        return pieces.move(gpu, address, layout, host, upload=True, held=held)
    if layout.size > 1 and not any(host.strides):
        fill(gpu, address, size, opaque(host)[(0,) * host.ndim + (...,)].tobytes())
        gpu.flush()
    # While a stream is held, a large pageable copy may block.
    elif _DIRECT_UPLOAD < size < pieces.WORTH_THREADS and not held and _lie_alike(layout, host):
        copy_now(gpu, address, address_of(host), size)
    elif size <= LARGE_BUFFER:
        buffer = gpu.staging.take(size)
        try:
            layout.over(buffer.view)[...] = opaque(host)
            copy_now(gpu, address, buffer.address, size)
        finally:
            gpu.staging.give(buffer)
    else:
        pieces.move(gpu, address, layout, host, upload=True, held=held)


def fits_one_fetch(span: int, wanted: int) -> bool:
    """Whether to download all of `span` bytes at once for the sake of `wanted` among them."""
    return span <= WORTH_A_CALL or span <= min(LARGE_BUFFER, pieces.WORTH_READING_GAPS * wanted)


def download(gpu: Gpu, address: int, layout: Layout, host: np.ndarray, held: bool = True) -> None:
    """Read into `host`, which has the layout's shape and dtype."""
    size, span = layout.nbytes, layout.high - layout.low
    if not size:
        return
    if fits_one_fetch(span, size):
        buffer = gpu.staging.take(span)
        try:
            copy_now(gpu, buffer.address, address + layout.low, span)
            opaque(host)[...] = layout.over(buffer.view, -layout.low)
        finally:
            gpu.staging.give(buffer)
    elif _DIRECT_DOWNLOAD < size < pieces.WORTH_THREADS and not held and _lie_alike(layout, host):
        copy_now(gpu, address_of(host), address, size)
    else:
        pieces.move(gpu, address, layout, host, upload=False, held=held)


def fill(gpu: Gpu, address: int, size: int, pattern: bytes) -> None:
    """Queue the repetition of `pattern` over contiguous bytes."""
    for unit, memset in _MEMSETS.items():
        if not (address | size) % unit and pattern == pattern[:unit] * (len(pattern) // unit):
            ok(memset(address, int.from_bytes(pattern[:unit], "little"), size // unit, gpu.stream))
            break
    else:  # upload a few repetitions, and double them on the device
        done = min(size, max(1, _SEED // len(pattern)) * len(pattern))
        for at in range(0, done, LARGEST_SEND):
            gpu.send(address + at, tile(pattern, at, min(LARGEST_SEND, done - at)))
        while done < size:
            start(gpu, address + done, address, min(done, size - done))
            done *= 2
    gpu.queued[object()] = None


def copy(gpu: Gpu, address: int, layout: Layout, origin: int, origin_layout: Layout) -> None:
    """Copy between device arrays of one shape and dtype, which may overlap."""
    if _lie_alike(layout, origin_layout) and 0 < layout.nbytes <= abs(address - origin):
        return copy_now(gpu, address, origin, layout.nbytes)
    # The driver may refuse a pitched copy within a device, and can neither reverse nor transpose.
    host = layout.empty()
    download(gpu, origin, origin_layout, host, held=False)
    upload(gpu, address, layout, host, held=False)
