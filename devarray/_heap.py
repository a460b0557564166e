"""One device's blocks: when they are uploaded, checked and released."""

import itertools
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from devarray import _checks
from devarray._block import Block
from devarray._context import LOCK, Gpu
from devarray._driver import ok
from devarray._errors import MemoryCheckError
from devarray._hold import holds, release_holds
from devarray._patterns import GUARD
from devarray._slabs import SMALL, UNIT, Slab, Slabs
from devarray._staging import mailbox

HELD_BACK_LIMIT = 192 << 20
# Added to each dropped block's size, so that no more than about 1,000 wait on the host either.
BLOCK_CHARGE = HELD_BACK_LIMIT // 1024
# A caller may keep a pointer, so older blocks are checked after each test too, up to these limits.
_RECENT_BLOCKS = 64
_RECENT_CONTENT = 1 << 20

heaps: dict[Gpu, "Heap"] = {}
_faults: list[str] = []


class Heap:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.slabs = Slabs()
        self.blocks: dict[int, Block] = {}  # owned memory, by data address
        self.dropped: deque[Block] = deque()
        self.held_back = 0
        self.freed = 0
        self.watched: dict[Block, None] = {}
        # Those that tests made are kept apart, so that leaks do not push out fixtures' arrays.
        self.recent: tuple[dict[Block, None], ...] = ({}, {})
        # New small blocks lie side by side, so one copy uploads all of them when one is needed.
        self.batch: list[bytes] = []
        self.batch_start = self.batch_end = 0

    def flush(self) -> None:
        """Finish devarray's own work. Needs the device current."""
        with LOCK:
            if self.batch:
                image = b"".join(self.batch)
                mailbox.send(self.gpu, ((self.batch_start, len(image)),), image)
                self.batch, self.batch_start = [], self.batch_end

    def expose(self, block: Block) -> None:
        """Prepare for the address of `block` to leave devarray."""
        with LOCK:
            if self.batch and self.batch_start <= block.start < self.batch_end:
                with self.gpu.current():
                    self.flush()
            block.exposed = block.watched = True
            if block.tape:
                self.watched[block] = None

    def wait(self, stream: int | None = None) -> None:
        """Wait for our work and for `stream`, by default the device. Needs the device current."""
        if stream is None and self.held_back > HELD_BACK_LIMIT:
            return self.sweep()
        self._synchronize(stream)

    def _synchronize(self, stream: int | None) -> None:
        if self.batch:
            self.flush()
        if holds:
            release_holds()
        ok(cu.cuCtxSynchronize() if stream is None else cu.cuStreamSynchronize(stream))

    def sweep(self, *, keep_spares: bool = True) -> None:
        """Release all that has been dropped so far."""
        with LOCK:
            blocks = [self.dropped.popleft() for _ in range(len(self.dropped))]
        self.release(blocks, keep_spares=keep_spares)

    def release(self, blocks: list[Block], *, keep_spares: bool = True) -> None:
        """Wait for the device, then check and free blocks that no array refers to."""
        with self.gpu.current():
            try:
                self._synchronize(None)
                self.inspect(block for block in blocks if block.exposed)
            except BaseException:
                self.dropped.extend(blocks)
                raise
            buffers, others = self._forget(blocks)
            with LOCK:
                buffers += self.slabs.remove_unused(keep_spares=keep_spares)
            for buffer in buffers:
                self.freed += buffer.size
                buffer.close()
            others.clear()  # producers and streams go here, with the device current and no lock

    def _forget(self, blocks: list[Block]) -> tuple[list[Any], list[object]]:
        buffers: list[Any] = []
        others: list[object] = []
        with LOCK:
            for block in blocks:
                memory = block.memory
                self.held_back -= block.end - block.start + BLOCK_CHARGE
                if block.owned and memory is not None:
                    self.blocks.pop(block.address, None)
                    if type(memory) is Slab:
                        self.slabs.free(memory, block.start, block.end)
                    else:
                        buffers.append(memory)
                if block.exposed:
                    self.watched.pop(block, None)
                    self.recent[block.test is None].pop(block, None)
                others += memory, block.lane
                block.memory, block.tape, block.content, block.lane = None, b"", b"", self.gpu.own
        return buffers, others

    def drain(self, *, keep_spares: bool = True) -> None:
        """Sweep until nothing is held back; releasing a producer can drop further arrays."""
        self.sweep(keep_spares=keep_spares)
        for _ in range(8):
            if self.dropped:
                self.sweep(keep_spares=keep_spares)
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
            reported = len(_faults)
            self._repair(blocks, content_limit)
            if len(_faults) > reported:
                # A long overrun runs on into the neighbours. That is the same fault.
                self._repair(self.blocks.values(), SMALL)

    def _repair(self, blocks: Iterable[Block], content_limit: float) -> None:
        damaged = list(_checks.suspects(self.gpu, blocks, content_limit))
        for block in sorted(damaged, key=lambda block: block.start):
            _faults.extend(_checks.repair(self.gpu, block))

    def inspect_recent(self) -> None:
        """Check the blocks that a test could reach, at a cost that earlier tests do not raise."""
        with LOCK:
            fresh, self.watched = self.watched, {}
            for block in fresh:
                block.watched = False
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
        if self.dropped:
            self.drain()
        with LOCK:
            latest = itertools.takewhile(
                lambda block: block.test in (test, None), reversed(self.blocks.values())
            )
            return [block for block in latest if block.test == test][::-1]

    def block_at(self, address: int) -> Block | None:
        """The small block of ours that holds `address`; to the driver, it is all one slab."""
        top = address - address % UNIT + GUARD
        for start in range(top, top - SMALL - UNIT, -UNIT):
            if (block := self.blocks.get(start)) and block.start <= address < block.end:
                return block
        return None


def heap_of(gpu: Gpu) -> Heap:
    return heaps.get(gpu) or heaps.setdefault(gpu, Heap(gpu))


def raise_faults() -> None:
    __tracebackhide__ = True
    if _faults:
        with LOCK:
            reports = _faults[:]
            _faults.clear()
        if len(reports) > 10:
            reports[10:] = [f"... and {len(reports) - 10} more"]
        if reports:
            raise MemoryCheckError("\n".join(reports))


def check() -> None:
    """Wait for every device in use, check every array, and release what was held back."""
    __tracebackhide__ = True
    check_arrays(everything=True)


def check_arrays(*, everything: bool) -> None:
    __tracebackhide__ = True
    release_holds()
    for heap in list(heaps.values()):
        heap.drain()
        with heap.gpu.current():
            if everything:
                heap.inspect(heap.blocks.values())
            else:
                heap.inspect_recent()
    raise_faults()
