"""The life of one allocation: made or borrowed, then dropped or closed."""

import gc
import itertools
import os
import sys
from typing import Any

from cuda.bindings import driver as cu
from cuda.core import Buffer

from devarray import _settings, _transfer
from devarray._block import Block
from devarray._context import CUDA, LOCK, MANAGED, Gpu, Lane, holds, residence_of
from devarray._driver import ok
from devarray._errors import OutOfMemoryError
from devarray._heap import BLOCK_CHARGE, HELD_BACK_LIMIT, heap_of, heaps, wait_for_all_devices
from devarray._hold import Hold, hold_on, is_holding
from devarray._layout import Layout, opaque
from devarray._patterns import GUARD, guard_pairs, poison, tile
from devarray._slabs import SLAB, SMALL, UNIT
from devarray._staging import SMALL_MAILBOX

Source = Any  # an ndarray, a pattern of bytes to repeat, or None

_LARGEST_CARVED = SMALL - 2 * GUARD
_FULL_BATCH = SMALL_MAILBOX - SMALL
_PADDING = [bytes(size) for size in range(UNIT)]
_serial = itertools.count()


class _Files(dict[str, bool]):
    """Whether a file is part of devarray, so that a report should name its caller instead."""

    def __missing__(self, path: str) -> bool:
        inside = path.startswith(os.path.dirname(__file__) + os.sep)
        self[path] = ours = inside and not path.endswith("__main__.py")
        return ours


_is_ours = _Files()


class Lease:
    """Arrays, views and capsules share one. When the last lets go, the block is dropped."""

    __slots__ = ("block",)
    block: Block

    def __del__(self, charge: int = BLOCK_CHARGE) -> None:
        # No lock and no CUDA call: this runs on any thread, inside graph capture, and at exit.
        block = self.block
        if block.closing:
            block.closed = True
            return
        heap = block.heap
        heap.held_back += block.size + charge
        (heap.dropped if block.owned else heap.dropped_borrowed).append(block)


def _new_lease(lane: Lane, layout: Layout) -> Lease:
    heap = heaps.get(lane.gpu) or heap_of(lane.gpu)
    if heap.held_back > HELD_BACK_LIMIT and not is_holding():  # a sweep would end the hold
        heap.sweep()
    frame: Any = sys._getframe(3)
    while _is_ours[frame.f_code.co_filename] and frame.f_back:
        frame = frame.f_back
    block = Block()
    block.heap = heap
    block.lane = lane
    block.layout = layout
    block.test = _settings.current_test
    block.code = frame.f_code
    block.instruction = frame.f_lasti
    lease = Lease()
    lease.block = block
    return lease


def allocate(
    lane: Lane, layout: Layout, source: Source, resource: Any, readonly: bool = False
) -> Lease:
    """Memory for a dense layout that holds an array, a repeated pattern, or else poison."""
    if resource is not None and not getattr(resource, "is_device_accessible", False):
        raise TypeError(
            f"memory_resource is {resource!r}; pass a cuda.core.MemoryResource whose memory "
            "a device can access"
        )
    nbytes = layout.nbytes
    if holds and nbytes and (source is not None or _settings.checks) and (hold := hold_on(lane)):
        return _allocate_behind(hold, lane, layout, source, resource, readonly)
    lease = _new_lease(lane, layout)
    block = lease.block
    if not nbytes:
        return lease
    if not _settings.checks:
        with lane.gpu.current():
            _allocate_alone(block, (), source, resource)
        return lease
    if layout.marks is None:
        layout.marks = poison(layout.dtype), guard_pairs(layout.dtype)
    pattern, pairs = layout.marks
    guards = pairs[next(_serial) % len(pairs)]
    if resource is not None or nbytes > _LARGEST_CARVED:
        with lane.gpu.current():
            _allocate_alone(block, guards, pattern if source is None else source, resource)
        if readonly:
            block.content = opaque(source).tobytes("A")
        return lease

    if source is None or type(source) is bytes:
        data = tile(source or pattern, 0, nbytes)
    else:
        data = opaque(source).tobytes("A")
        if readonly:
            block.content = data
    padding = _PADDING[-nbytes % UNIT]
    size = nbytes + len(padding) + 2 * GUARD
    heap = block.heap
    slabs = heap.slabs
    while True:
        with LOCK:
            if (size <= slabs.room and heap.batch_size < _FULL_BATCH) or heap.make_room(size):
                # No calls from here on, so Ctrl-C cannot leave the work half done.
                address = block.address = slabs.next + GUARD
                block.size = size
                block.memory = slabs.slab
                block.guards = guards
                slabs.next += size
                slabs.room -= size
                heap.batch += guards[0], data, guards[1], padding
                heap.batch_size += size
                heap.blocks[address] = block
                return lease
        _add_slab(block)


def _add_slab(block: Block) -> None:
    gpu = block.heap.gpu
    with gpu.current():
        buffer = _obtain(gpu, gpu.resource, SLAB, block.layout)
    with LOCK:
        block.heap.slabs.add(buffer)


def _allocate_alone(block: Block, guards: tuple[bytes, ...], source: Source, resource: Any) -> None:
    gpu, layout = block.heap.gpu, block.layout
    slack = UNIT - 1 if guards and resource is not None else 0  # it may not align as CUDA does
    skew = getattr(resource, "devarray_skew", 0)  # cuda_any_layout asks for misalignment
    size = layout.nbytes + GUARD * len(guards) + slack + skew
    block.memory = _obtain(gpu, gpu.resource if resource is None else resource, size, layout)
    block.size, block.resource, base = size, resource, int(block.memory.handle)
    block.address = base + (GUARD if guards else 0) + (-base % UNIT if slack else 0) + skew
    if resource is not None:
        kind, ordinal, _, _ = residence_of(base)
        # Some drivers report a managed pool's memory as pinned.
        block.kind = MANAGED if getattr(resource, "is_managed", False) else kind
        if block.kind == CUDA and ordinal != gpu.ordinal:
            raise ValueError(
                f"memory_resource allocates on device {ordinal} but the array is on device "
                f"{gpu.ordinal}; pass device={ordinal}"
            )
    if source is None:
        ok(cu.cuStreamSynchronize(gpu.handle))
    elif isinstance(source, bytes):
        _transfer.fill(gpu, block.address, layout.nbytes, source, *guards)
    else:
        _transfer.upload(gpu, block.address, layout, source, *guards)
    with LOCK:
        block.guards = guards
        block.heap.blocks[block.address] = block


def _allocate_behind(
    hold: Hold, lane: Lane, layout: Layout, source: Source, resource: Any, readonly: bool
) -> Lease:
    """Poison now, and the contents once the held stream moves, over whatever came too early.

    They wait on the device, because an upload to a held stream could block.
    """
    lease = allocate(lane.gpu.own, layout, None, resource)
    staging = allocate(lane.gpu.own, layout, source, None, readonly)
    block = lease.block
    block.lane = lane
    with LOCK, lane.gpu.current():
        block.heap.flush()
        ok(cu.cuMemcpyAsync(block.address, staging.block.address, layout.nbytes, lane.handle))
        hold.mark()
        if hold in holds:
            hold.staged[block] = staging
            return lease
    ok(cu.cuEventSynchronize(hold.marker.handle))  # released while we allocated
    block.content = staging.block.content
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
    lease = _new_lease(lane, layout)
    block = lease.block
    block.owned, block.kind, block.memory, block.address = False, kind, producer, address
    block.size = layout.bounds[1] - layout.bounds[0]
    return lease


def close(holder: list[Any]) -> None:
    """Empty `holder`, a lease first. If that was the last, nothing may use the memory again."""
    block = holder[0].block
    # A finalizer may call this in the middle of a transfer; then it is only a drop.
    block.closing = not LOCK._is_owned()  # type: ignore[attr-defined]
    holder.clear()
    block.closing = False
    if not block.closed:
        return
    heap, charge = block.heap, block.size + BLOCK_CHARGE
    block.closed = False
    heap.held_back += charge
    if not block.guards or charge > HELD_BACK_LIMIT:
        return heap.release([block])
    try:
        if heap.held_back > HELD_BACK_LIMIT:
            heap.drain()
        if block.exposed:
            _poison_closed(block)
    finally:
        heap.dropped.append(block)


def _poison_closed(block: Block) -> None:
    heap = block.heap
    with heap.gpu.current():
        wait_for_all_devices()  # work queued before close() is legal
        with LOCK:
            if block.content:
                heap.inspect([block])
            block.content = b""
            pattern = poison(block.layout.dtype)
            _transfer.fill(heap.gpu, block.address, block.layout.nbytes, pattern)
            block.content, block.closed = pattern, True
