"""Blocks that no array refers to, and which of them are due for release."""

from devarray._memory.block import CLOSED, NEVER, Block

LIMIT = 192 << 20
_MOST_BLOCKS = 1024
# A sweep leaves the latest drops, because `f(a().data_ptr(), b().data_ptr())` is common.
_SPARED_BLOCKS = 64

Queue = dict[Block, int]  # oldest first, each with the bytes that it counts for


class Quarantine:
    """Only a change to the heap touches it."""

    def __init__(self, device_memory: int) -> None:
        self.limit = min(LIMIT, device_memory // 4)
        # A wait would invalidate a graph capture on a stream that we cannot see. So an allocation
        # waits only at this limit, and leaves the lower one to calls that wait anyway.
        self.hard_limit = max(self.limit, device_memory // 8)
        self.size = 0
        self._charge = self.limit // _MOST_BLOCKS  # for each block, to bound the host's memory too
        self.unused: Queue = {}  # their addresses never left, so no wait is needed
        self.prompt: Queue = {}  # due at the next device-wide wait
        self._dropped: Queue = {}
        self._closed: Queue = {}
        self._queues = self.unused, self.prompt, self._dropped, self._closed
        self._lent: set[int] = set()  # the producers' allocations that have been counted

    def add(self, block: Block) -> None:
        placement, size = block.placement, block.size
        if block.checked == NEVER and placement.quiet:
            queue = self.unused
        elif not placement.prompt:
            queue = self._closed if block.state is CLOSED else self._dropped
        else:
            queue = self.prompt
            if not placement.owned:  # it counts for its producer's allocation, perhaps a pool
                size = 0 if block.start in self._lent else min(size, self.limit)
                self._lent.add(block.start)
        queue[block] = size = size + self._charge
        self.size += size

    def remove(self, block: Block) -> bool:
        """False if it is not here, as another thread is releasing it."""
        for queue in self._queues:
            if block in queue:
                self.size -= queue.pop(block)
                self._lent.discard(block.start)
                return True
        return False

    def take(self, queue: Queue) -> list[Block]:
        blocks = list(queue)
        self.size -= sum(queue.values())
        queue.clear()
        if queue is self.prompt:
            self._lent.clear()
        return blocks

    def take_all(self) -> list[Block]:
        return [block for queue in self._queues if queue for block in self.take(queue)]

    def take_older(self) -> list[Block]:
        """All but the latest that fit. Closed blocks come last, as no caller may be using them."""
        blocks, budget = self.take(self.unused), self.limit * 3 // 4
        for queue in self._queues[1:]:
            spared = []
            for block in list(queue)[: -_SPARED_BLOCKS - 1 : -1]:
                if queue[block] <= budget:
                    spared.append((block, queue.pop(block)))
                    budget -= spared[-1][1]
            blocks += self.take(queue)
            queue.update(reversed(spared))
        return blocks
