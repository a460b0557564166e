"""The life of one allocation: made or borrowed, read, then dropped or closed."""

import gc
import os
import sys
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Buffer

from devarray import _checks, _settings, _transfer
from devarray._block import Block
from devarray._context import CUDA, LOCK, Gpu, Lane, residence_of
from devarray._driver import ok
from devarray._errors import OutOfMemoryError
from devarray._heap import BLOCK_CHARGE, HELD_BACK_LIMIT, Heap, heap_of, heaps, raise_faults
from devarray._hold import Hold, hold_on, holds
from devarray._layout import Layout, opaque, words
from devarray._patterns import GUARD, guard_tape, poison, tile
from devarray._slabs import SLAB, SMALL, UNIT
from devarray._staging import CHUNK, SMALL_MAILBOX, mailbox

_PACKAGE = os.path.dirname(__file__) + os.sep
_DEMO = _PACKAGE + "__main__.py"
_serial = 0


class Lease:
    """Arrays, views and capsules share one. When the last lets go, the block is dropped."""

    __slots__ = ("block",)

    def __init__(self, block: Block) -> None:
        self.block = block

    def __del__(self, charge: int = BLOCK_CHARGE) -> None:
        # No lock and no CUDA call: this runs on any thread, inside graph capture, and at exit.
        block = self.block
        if block.closing:
            block.closed = True
            return
        if not (block.owned or block.exposed):  # no kernel got it from us: free the producer now
            block.memory, block.end = None, block.start
        block.heap.held_back += block.end - block.start + charge
        block.heap.dropped.append(block)


def _new_block(lane: Lane, layout: Layout) -> Block:
    heap = heaps.get(lane.gpu) or heap_of(lane.gpu)
    if heap.held_back > HELD_BACK_LIMIT:
        heap.sweep()
    block = Block(heap, lane, layout, _settings.current_test)
    frame: Any = sys._getframe(3)
    while (
        (path := frame.f_code.co_filename).startswith(_PACKAGE) and path != _DEMO and frame.f_back
    ):
        frame = frame.f_back
    block.code, block.line = frame.f_code, frame.f_lineno
    return block


def allocate(
    lane: Lane, layout: Layout, source: np.ndarray | None, resource: Any, readonly: bool = False
) -> Lease:
    """Memory for a dense layout that holds `source`, or else poison."""
    global _serial
    if resource is not None and not getattr(resource, "is_device_accessible", False):
        raise TypeError(
            f"memory_resource is {resource!r}; pass a cuda.core.MemoryResource whose memory "
            "a device can access"
        )
    nbytes = layout.nbytes
    if holds and nbytes and source is not None and (hold := hold_on(lane)):
        return _allocate_behind(hold, lane, layout, source, resource, readonly)
    block = _new_block(lane, layout)
    block.resource = resource
    lease = Lease(block)
    if not nbytes:
        return lease
    tape = content = b""
    if _settings.checks:
        tape, cuts = guard_tape(layout.dtype)
        _serial += 1
        block.cut = cuts[_serial % len(cuts)]
        if readonly and source is not None:
            content = opaque(source).tobytes(layout.order)
            source = layout.over(content)
    if tape and resource is None and nbytes <= SMALL - 2 * GUARD:
        if source is None:
            data = tile(poison(layout.dtype), 0, nbytes)
        else:
            data = opaque(source).tobytes(layout.order)
        _carve(block, tape, data)
    else:
        with lane.gpu.current():
            _allocate_alone(block, tape, source, resource)
    block.content, block.tape = content, tape
    return lease


def _carve(block: Block, tape: bytes, data: bytes) -> None:
    heap, slabs = block.heap, block.heap.slabs
    size = len(data) + -len(data) % UNIT + 2 * GUARD
    while True:
        with LOCK:
            if slabs.next + size <= slabs.end or slabs.find_run(size):
                start = slabs.next
                if start != heap.batch_end or start + size - heap.batch_start > SMALL_MAILBOX:
                    with heap.gpu.current():
                        heap.flush()
                    heap.batch_start = heap.batch_end = start
                block.start, block.end = start, start + size
                block.address, block.data_end = start + GUARD, start + GUARD + len(data)
                front, back = block.guards(tape)
                # No calls between these lines, so Ctrl-C cannot separate them.
                heap.batch += front, data, back
                slabs.next = heap.batch_end = start + size
                block.memory = slabs.slab
                heap.blocks[block.address] = block
                return
        with heap.gpu.current():
            buffer = _obtain(heap.gpu, heap.gpu.resource, SLAB, block.layout)
        with LOCK:
            slabs.add(buffer)


def _allocate_alone(block: Block, tape: bytes, source: np.ndarray | None, resource: Any) -> None:
    gpu, layout = block.heap.gpu, block.layout
    guard = GUARD if tape else 0
    slack = UNIT - 1 if tape and resource is not None else 0  # it may not align as CUDA does
    size = layout.nbytes + 2 * guard + slack
    block.memory = _obtain(gpu, gpu.resource if resource is None else resource, size, layout)
    base = int(block.memory.handle)
    block.start = base + (-base % UNIT if slack else 0)
    block.address = block.start + guard
    block.data_end = block.address + layout.nbytes
    block.end = block.data_end + guard
    if resource is not None:
        block.kind, ordinal, _, _ = residence_of(base)
        if block.kind == CUDA and ordinal != gpu.ordinal:
            raise ValueError(
                f"memory_resource allocates on device {ordinal} but the array is on device "
                f"{gpu.ordinal}; pass device={ordinal}"
            )
    front, back = block.guards(tape) if tape else (b"", b"")
    if source is not None:
        _transfer.upload(gpu, block.address, layout, source, front, back)
    elif tape:
        _transfer.fill(gpu, block.address, layout.nbytes, poison(layout.dtype), front, back)
    else:
        ok(cu.cuStreamSynchronize(gpu.handle))
    with LOCK:
        block.heap.blocks[block.address] = block


def _allocate_behind(
    hold: Hold, lane: Lane, layout: Layout, source: np.ndarray, resource: Any, readonly: bool
) -> Lease:
    """Poison now, and the values once the held stream moves. An upload there would block."""
    lease = allocate(lane, layout, None, resource)
    staging = allocate(lane.gpu.own, layout, source, None, readonly)
    block, content = lease.block, staging.block.content
    with LOCK, lane.gpu.current():
        block.heap.flush()
        ok(cu.cuMemcpyAsync(block.address, staging.block.address, layout.nbytes, lane.handle))
        hold.mark()
        if hold in holds:
            hold.on_release.append(lambda: setattr(block, "content", content))
            return lease
    hold.marker.sync()  # released while we allocated
    block.content = content
    return lease


def _obtain(gpu: Gpu, resource: Any, size: int, layout: Layout) -> Buffer:
    for last_try in (False, True):
        try:
            return resource.allocate(size, stream=gpu.stream)
        except Exception as error:
            if not isinstance(error, MemoryError) and "OUT_OF_MEMORY" not in str(error):
                raise
        if not last_try:
            gc.collect()
            for heap in list(heaps.values()):
                heap.drain(keep_spares=False)
    _, free, total = cu.cuMemGetInfo()
    raise OutOfMemoryError(
        f"cannot allocate {layout.nbytes:,} bytes for {layout}: device {gpu.ordinal} has "
        f"{free:,} of {total:,} bytes free; close arrays that you no longer need"
    )


def borrow(lane: Lane, layout: Layout, address: int, kind: int, producer: object) -> Lease:
    block = _new_block(lane, layout)
    block.owned, block.kind, block.memory, block.address = False, kind, producer, address
    block.start, block.end = (address + offset for offset in layout.bounds)
    return Lease(block)


def read(block: Block, address: int, layout: Layout, host: np.ndarray) -> None:
    """Download a view and check its block. Needs the device current and waited for."""
    __tracebackhide__ = True
    heap, size = block.heap, block.end - block.start
    intact = True
    if not layout.nbytes:
        pass
    elif size <= SMALL or size <= min(CHUNK, _transfer.WORTH_READING_GAPS * layout.nbytes):
        with LOCK:  # data and guards in one copy
            image = mailbox.fetch(heap.gpu, ((block.start, size),), size)
            opaque(host)[...] = layout.over(image, address - block.start)
            intact = not block.tape or _checks.is_intact(block, image, 0)
    else:
        _transfer.download(heap.gpu, address, layout, host)
        if block.exposed:
            heap.inspect([block], content_limit=0)
            if block.content:
                uploaded = layout.over(block.content, address - block.address)
                intact = np.array_equal(words(host), words(uploaded))
    if not intact:
        heap.inspect([block])
    raise_faults()


def close(holder: list[Any]) -> None:
    """Empty `holder`, a lease first. If that was the last, nothing may use the memory again."""
    block = holder[0].block
    # A finalizer may call this in the middle of a transfer; then it is only a drop.
    block.closing = not LOCK._is_owned()  # type: ignore[attr-defined]
    holder.clear()
    block.closing = False
    if not block.closed:
        return
    heap, charge = block.heap, block.end - block.start + BLOCK_CHARGE
    block.closed = False
    heap.held_back += charge
    if not block.tape or charge > HELD_BACK_LIMIT:
        return heap.release([block])
    try:
        if heap.held_back > HELD_BACK_LIMIT:
            heap.sweep()
        if block.exposed:
            _poison_closed(heap, block)
    finally:
        heap.dropped.append(block)


def _poison_closed(heap: Heap, block: Block) -> None:
    with heap.gpu.current():
        heap.wait()  # work queued before close() is legal
        with LOCK:
            if block.content:
                heap.inspect([block])
            block.content = b""
            pattern = poison(block.layout.dtype)
            _transfer.fill(heap.gpu, block.address, block.layout.nbytes, pattern)
            block.content, block.closed = pattern, True
