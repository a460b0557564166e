"""Blocks that no array refers to, and which of them are due for release."""

from devarray._memory.block import CLOSED, NEVER, Block

LIMIT = 192 << 20
_MOST_BLOCKS = 1024
# A sweep leaves the latest drops, because `f(a().data_ptr(), b().data_ptr())` is common.
_SPARED_BLOCKS = 64

Queue = dict[Block, int]  # oldest first, each with the bytes that it counts for


class Quarantine:
    """The heap's lock guards it."""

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

    def add(self, block: Block) -> None:
        placement = block.placement
        if block.checked == NEVER and placement.quiet:
            queue = self.unused
        elif placement.prompt:
            queue = self.prompt
        else:
            queue = self._closed if block.state is CLOSED else self._dropped
        # A borrowed block counts for its producer's allocation, which may be a whole pool.
        size = block.size if placement.owned else min(block.size, self.limit)
        queue[block] = size = size + self._charge
        self.size += size

    def remove(self, block: Block) -> bool:
        """False if it is not here, as another thread is releasing it."""
        for queue in self._queues:
            if block in queue:
                self.size -= queue.pop(block)
                return True
        return False

    def take(self, queue: Queue) -> list[Block]:
        blocks = list(queue)
        self.size -= sum(queue.values())
        queue.clear()
        return blocks

    def take_all(self) -> list[Block]:
        return [block for queue in self._queues for block in self.take(queue)]

    def take_older(self) -> list[Block]:
        """All but the latest. Closed blocks come last, as no caller may be using them."""
        blocks, budget = self.take(self.unused), self.limit * 3 // 4
        for queue in self._queues[1:]:
            spared: list[tuple[Block, int]] = []
            while (
                queue and len(spared) < _SPARED_BLOCKS and next(reversed(queue.values())) <= budget
            ):
                spared.append(queue.popitem())
                budget -= spared[-1][1]
            blocks += self.take(queue)
            queue.update(reversed(spared))
        return blocks
