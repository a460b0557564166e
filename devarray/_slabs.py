"""Small arrays are carved from slabs, so that making one needs no driver call."""

from cuda.core import Buffer

from devarray._block import Block
from devarray._patterns import GUARD

UNIT = 256
SLAB = 4 << 20
# The largest block that a slab takes; the unusable tail of a slab is then under a unit per block.
SMALL = 32 << 10
_SPARE_SLABS = 2


class Slab:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.handle, self.size = buffer, int(buffer.handle), SLAB
        self.taken = bytearray(SLAB // UNIT)

    def mark(self, start: int, end: int, taken: bytes) -> None:
        first, last = (start - self.handle) // UNIT, (end - self.handle) // UNIT
        self.taken[first:last] = taken * (last - first)


class Slabs:
    """Hands out consecutive blocks from one free run, then looks for another. Use under LOCK."""

    def __init__(self) -> None:
        self.roomy: dict[Slab, None] = {}
        self.slab: Slab | None = None
        self.next = self.room = 0

    def add(self, buffer: Buffer) -> None:
        self.roomy[Slab(buffer)] = None

    def find_run(self, size: int) -> bool:
        """Point `next` at `size` free bytes or more. False if a new slab is needed."""
        self._leave_run()
        for slab in list(self.roomy):
            first = slab.taken.find(bytes(size // UNIT))
            if first < 0:
                del self.roomy[slab]
                continue
            last = slab.taken.find(1, first)
            start = slab.handle + first * UNIT
            room = (SLAB if last < 0 else last * UNIT) - first * UNIT
            slab.mark(start, start + room, b"\1")
            self.slab, self.next, self.room = slab, start, room
            return True
        return False

    def free(self, blocks: list[Block]) -> None:
        """Faster if they are in address order, as neighbours are then marked together."""
        slab, start, end = None, 0, 0
        for block in blocks:
            if block.address != end or block.memory is not slab:
                self._free_range(slab, start - GUARD, end - GUARD)
                slab, start = block.memory, block.address
            end = block.address + block.size
        self._free_range(slab, start - GUARD, end - GUARD)

    def _free_range(self, slab: Slab | None, start: int, end: int) -> None:
        if slab:
            slab.mark(start, end, b"\0")
            self.roomy[slab] = None

    def remove_unused(self, *, keep_spares: bool) -> list[Buffer]:
        if not keep_spares:
            self._leave_run()
        unused = [slab for slab in self.roomy if 1 not in slab.taken][_SPARE_SLABS * keep_spares :]
        for slab in unused:
            del self.roomy[slab]
        return [slab.buffer for slab in unused]

    def _leave_run(self) -> None:
        slab, start, end = self.slab, self.next, self.next + self.room
        self.slab, self.room = None, 0
        self._free_range(slab, start, end)
