"""Small arrays are carved from slabs, so that making one needs no driver call."""

from cuda.core import Buffer

UNIT = 256
SLAB = 4 << 20
# The largest block that a slab takes; the unusable tail of a slab is then under a unit per block.
SMALL = 32 << 10
_SPARE_SLABS = 2


class Slab:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.address = buffer, int(buffer.handle)
        self.taken = bytearray(SLAB // UNIT)

    def mark(self, start: int, end: int, taken: bytes) -> None:
        first, last = (start - self.address) // UNIT, (end - self.address) // UNIT
        self.taken[first:last] = taken * (last - first)


class Slabs:
    """Hands out consecutive blocks from one free run, then looks for another. Use under LOCK."""

    def __init__(self) -> None:
        self.roomy: dict[Slab, None] = {}
        self.slab: Slab | None = None
        self.next = self.end = 0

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
            self.slab, self.next = slab, slab.address + first * UNIT
            self.end = slab.address + (SLAB if last < 0 else last * UNIT)
            slab.mark(self.next, self.end, b"\1")
            return True
        return False

    def free(self, slab: Slab, start: int, end: int) -> None:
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
        slab, start, end = self.slab, self.next, self.end
        self.slab, self.next, self.end = None, 0, 0
        if slab:
            self.free(slab, start, end)
