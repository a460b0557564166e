"""One device's blocks: when they are uploaded, checked and released."""

import itertools
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from devarray import _checks
from devarray._block import Block
from devarray._context import LOCK, Gpu, holds
from devarray._driver import ok
from devarray._hold import release_holds
from devarray._patterns import GUARD
from devarray._slabs import SMALL, UNIT, Slab, Slabs
from devarray._staging import mailbox

HELD_BACK_LIMIT = 192 << 20
# Added to each dropped block's size, so that no more than about 1,000 wait on the host either.
BLOCK_CHARGE = HELD_BACK_LIMIT // 1024
# A sweep that falls due leaves the latest drops: `f(a().data_ptr(), b().data_ptr())` is common.
_SPARED_BLOCKS = 64
# A caller may keep a pointer, so older blocks are checked after each test too, up to these limits.
_RECENT_BLOCKS = 64
_RECENT_CONTENT = 1 << 20

heaps: dict[Gpu, "Heap"] = {}


class Heap:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.slabs = Slabs()
        self.blocks: dict[int, Block] = {}  # owned memory, by data address
        self.dropped: deque[Block] = deque()
        self.dropped_borrowed: deque[Block] = deque()
        self.held_back = 0
        self.freed = 0
        self.watched: dict[Block, None] = {}
        # Those that tests made are kept apart, so that leaks do not push out fixtures' arrays.
        self.recent: tuple[dict[Block, None], ...] = ({}, {})
        # New small blocks lie side by side, so one copy uploads all of them when one is needed.
        self.batch: list[bytes] = []
        self.batch_size = 0

    def flush(self) -> None:
        """Finish devarray's own work. Needs the device current."""
        with LOCK:
            if self.batch:
                mailbox.send(self.gpu, self.slabs.next - self.batch_size, b"".join(self.batch))
                self.batch, self.batch_size = [], 0

    def make_room(self, size: int) -> bool:
        """Let a block join the batch. False if that takes a new slab. Call under LOCK."""
        with self.gpu.current():
            self.flush()
        return size <= self.slabs.room or self.slabs.find_run(size)

    def expose(self, block: Block) -> None:
        """Prepare for the address of `block` to leave devarray."""
        if self.batch and not block.exposed:
            with self.gpu.current():
                self.flush()
        block.exposed = True
        self.watched[block] = None

    def wait(self, stream: int | None = None, *, may_release: bool = True) -> None:
        """Wait for our work and for `stream`, by default the device. Needs the device current."""
        if stream is None and may_release:
            if self.held_back > HELD_BACK_LIMIT:
                return self.sweep()
            if self.dropped_borrowed:
                return self.release(_take(self.dropped_borrowed))
        if self.batch:
            self.flush()
        if holds:
            release_holds()
        ok(cu.cuCtxSynchronize() if stream is None else cu.cuStreamSynchronize(stream))

    def sweep(self) -> None:
        """Release the older dropped blocks."""
        charges = [block.size + BLOCK_CHARGE for block in list(self.dropped)[-_SPARED_BLOCKS:]]
        totals = itertools.accumulate(reversed(charges))
        spared = sum(total <= HELD_BACK_LIMIT * 3 // 4 for total in totals)
        self.release(_take(self.dropped, spared) + _take(self.dropped_borrowed))

    def release(self, blocks: list[Block], *, keep_spares: bool = True) -> None:
        """Wait, then check and free blocks that no array refers to."""
        with self.gpu.current():
            try:
                wait_for_all_devices()
                blocks.sort(key=_checks.by_address)
                self.inspect([block for block in blocks if block.exposed])
            except BaseException:
                self.dropped.extend(blocks)
                raise
            with LOCK:
                buffers = self._forget(blocks)
                if not keep_spares:
                    self.flush()
                buffers += self.slabs.remove_unused(keep_spares=keep_spares)
            for buffer in buffers:
                self.freed += buffer.size
                buffer.close()
            blocks.clear()  # producers and streams go here, with the device current and no lock

    def _forget(self, blocks: list[Block]) -> list[Any]:
        """Return the blocks' slab space; the result is the buffers of the others."""
        carved, buffers, size = [], [], 0
        for block in blocks:
            size += block.size
            if block.exposed:
                self.watched.pop(block, None)
                self.recent[block.test is None].pop(block, None)
            if type(block.memory) is Slab:
                del self.blocks[block.address]
                carved.append(block)
            elif block.owned and block.memory is not None:
                self.blocks.pop(block.address, None)
                buffers.append(block.memory)
        self.held_back -= size + BLOCK_CHARGE * len(blocks)
        self.slabs.free(carved)
        return buffers

    def drain(self, *, keep_spares: bool = True) -> None:
        """Release all that is held back."""
        for _ in range(8):  # releasing a producer can drop further arrays
            blocks = _take(self.dropped) + _take(self.dropped_borrowed)
            self.release(blocks, keep_spares=keep_spares)
            if not (self.dropped or self.dropped_borrowed):
                break
        # cuda.core makes the pool keep all that is freed, which other processes may need.
        if self.freed > HELD_BACK_LIMIT // 4 or not keep_spares:
            self.freed = 0
            with self.gpu.current():
                ok(cu.cuStreamSynchronize(self.gpu.handle))
                status, pool = cu.cuDeviceGetMemPool(self.gpu.ordinal)
                if not status:
                    ok(cu.cuMemPoolTrimTo(pool, HELD_BACK_LIMIT // 4 * keep_spares))

    def inspect(self, blocks: Iterable[Block], content_limit: float = math.inf) -> None:
        """Record and repair damage to `blocks`. Needs the device current."""
        with LOCK:
            self.flush()
            if _checks.inspect(self.gpu, blocks, content_limit):
                # A long overrun runs on into the neighbours. That is the same fault.
                _checks.inspect(self.gpu, self.blocks.values(), SMALL)

    def inspect_recent(self) -> None:
        """Check the blocks that a test could reach, at a cost that earlier tests do not raise."""
        with LOCK:
            watched, self.watched = self.watched, {}
            fresh = {block: None for block in list(watched) if block.guards}
            self.inspect(fresh)
            older = [block for recent in self.recent for block in recent if block not in fresh]
            self.inspect(older, _RECENT_CONTENT)
            for block in fresh:
                recent = self.recent[block.test is None]
                recent.pop(block, None)
                recent[block] = None
                if len(recent) > _RECENT_BLOCKS:
                    del recent[next(iter(recent))]

    def survivors(self, test: object) -> list[Block]:
        """The blocks of the latest test that are still in use."""
        if self.dropped or self.dropped_borrowed:
            self.drain()
        with LOCK:
            latest = itertools.takewhile(
                lambda block: block.test in (test, None), reversed(self.blocks.values())
            )
            return [block for block in latest if block.test == test][::-1]

    def block_at(self, address: int, allocation: int) -> Block | None:
        """Our block around `address`, within the allocation that the driver knows of."""
        top = address - address % UNIT + GUARD
        nearby = range(top, max(top - SMALL, allocation), -UNIT)
        for block in filter(None, map(self.blocks.get, [allocation + GUARD, *nearby])):
            if -GUARD <= address - block.address < block.layout.nbytes + GUARD and block.guards:
                return block
        return None


def heap_of(gpu: Gpu) -> Heap:
    return heaps.get(gpu) or heaps.setdefault(gpu, Heap(gpu))


def _take(queue: deque[Block], leave: int = 0) -> list[Block]:
    with LOCK:
        return [queue.popleft() for _ in range(len(queue) - leave)]


def wait_for_all_devices() -> None:
    """Any device in use, as a kernel on one may use the memory of another."""
    for heap in list(heaps.values()):
        with heap.gpu.current():
            heap.wait(may_release=False)


def check() -> None:
    """Wait for every device in use, check every array, and release what was held back."""
    __tracebackhide__ = True
    check_arrays(everything=True)


def check_arrays(*, everything: bool) -> None:
    __tracebackhide__ = True
    for heap in list(heaps.values()):
        heap.drain()
        with heap.gpu.current(), LOCK:
            if everything:
                heap.inspect(block for block in heap.blocks.values() if block.exposed)
            else:
                heap.inspect_recent()
    _checks.raise_faults()
