"""Blocks that no array refers to, held back because a kernel may still be using them."""

import itertools
from collections import deque

from devarray._memory.block import Block, LeaseRef
from devarray._memory.findings import locked

_LIMIT = 192 << 20
_MOST_BLOCKS = 1024
# A sweep spares the latest drops, because `f(a().data_ptr(), b().data_ptr())` is common.
_SPARED_BLOCKS = 64


class Quarantine:
    def __init__(self, device_memory: int) -> None:
        # Past this many bytes, the next read or write sweeps: it releases the older blocks.
        self.limit = min(_LIMIT, device_memory // 4)
        # An allocation sweeps only past this many, as its wait would invalidate a graph capture.
        self.hard_limit = max(self.limit, device_memory // 8)
        self._share = self.limit // _MOST_BLOCKS  # for each block, to bound the host's memory too
        self.size = 0
        self.dropped: deque[LeaseRef] = deque()  # leases that have died, and wait for `admit`
        self.blocks: dict[Block, int] = {}  # oldest first, with the bytes that each counts for
        self.unused: set[Block] = set()  # those that need no wait: their addresses never left
        self.due_at_wait: set[Block] = set()  # those that go at the next wait for the device
        self._lent: set[int] = set()  # the producers' allocations that have been counted

    @locked
    def admit(self) -> None:
        dropped = self.dropped
        while dropped:
            block = dropped[0].block
            if not (block.released or block in self.blocks):
                placement, size = block.placement, block.size
                if not (block.exported or placement.may_wait):
                    self.unused.add(block)
                elif placement.due_at_wait:
                    self.due_at_wait.add(block)
                    size = self._once(block) if placement.borrowed else size
                self.blocks[block] = size = size + self._share
                self.size += size
            del dropped[0]  # only now, so that Ctrl-C loses no block

    def _once(self, block: Block) -> int:
        """Many borrowed blocks may lie in one large allocation, such as a pool's. Count it once."""
        size = 0 if block.base in self._lent else min(block.size, self.limit)
        self._lent.add(block.base)
        return size

    def remove(self, blocks: list[Block]) -> None:
        """Needs the lock."""
        self.unused.difference_update(blocks)
        self.due_at_wait.difference_update(blocks)
        removed = sum(map(self.blocks.pop, blocks, itertools.repeat(0)))
        self.size = self.size - removed if self.blocks else 0  # which also mends it after Ctrl-C
        if self._lent:
            self._lent.difference_update(block.base for block in blocks)

    @locked
    def borrowers_of(self, lender: Block) -> list[Block]:
        self.admit()
        start = lender.address + lender.layout.low
        return [b for b in self.due_at_wait if b.placement.borrowed and b.base == start]

    @locked
    def everything(self) -> list[Block]:
        self.admit()
        return list(self.blocks)

    @locked
    def older(self, spare_closed: bool = True) -> list[Block]:
        """All but the latest that fit. Closed ones come last, as no caller may be using them."""
        self.admit()
        older, room = dict(self.blocks), self.limit * 3 // 4
        for closed in (False, True) if spare_closed else (False,):
            latest = (b for b in reversed(self.blocks) if b.closed == closed and b.exported)
            for block in itertools.islice(latest, _SPARED_BLOCKS):
                if block.size <= room:
                    room -= block.size
                    del older[block]
        return list(older)
