"""Small arrays are carved from slabs, so that making one needs no driver call."""

from collections.abc import Sequence

from cuda.core import MemoryResource

from devarray._cuda.sources import ALIGNMENT, Recycler
from devarray._cuda.staging import Outbox
from devarray._memory.placements import Placed, Placement

# Small, because one live array keeps its whole slab.
SLAB = 512 << 10

Hole = tuple[int, int]  # start, end


class Slab:
    __slots__ = ("base", "taken")

    def __init__(self, base: int) -> None:
        self.base = base
        self.taken: dict[int, int] = {}  # the size of each block, by its start

    def holes(self) -> list[Hole]:
        """The free runs, highest first."""
        holes, end = [], self.base + SLAB
        for start, size in [*sorted(self.taken.items(), reverse=True), (self.base, 0)]:
            if start + size < end:
                holes.append((start + size, end))
            end = start
        return holes


class Slabs(Placement):
    """Hands out the holes of one slab, then looks for another. The heap's lock guards it."""

    def __init__(self, source: Recycler) -> None:
        self.source, self.resource = source, source.resource
        self.slab = Slab(0)
        self.holes: list[Hole] = []  # in that slab, the next one last
        self._slabs: dict[int, Slab] = {}
        self._with_holes: dict[Slab, None] = {}

    def take_hole(self, size: int) -> Hole:
        """One of `size` bytes or more. Enter each block that is carved from it in `slab.taken`."""
        while True:
            while self.holes:
                start, end = hole = self.holes.pop()
                if start + size <= end:
                    return hole
            self._leave_slab()
            if self._with_holes:
                self.slab = self._with_holes.popitem()[0]
            else:
                base = self.source.take(SLAB)
                self.source.notes.pop(base, None)
                self.slab = self._slabs[base] = Slab(base)
            self.holes = self.slab.holes()

    def _leave_slab(self) -> None:
        slab, self.slab, self.holes = self.slab, Slab(0), []
        if slab.base and not slab.taken:
            self._give_back(slab)

    def free(self, blocks: Sequence[Placed]) -> None:
        for block in blocks:
            del block.home.taken[block.start]
        for slab in {block.home for block in blocks}:
            if slab.taken or slab is self.slab:
                self._with_holes[slab] = None
            else:
                self._give_back(slab)

    def _give_back(self, slab: Slab) -> None:
        self._with_holes.pop(slab, None)
        del self._slabs[slab.base]
        self.source.give(slab.base, SLAB)

    def trim(self) -> None:
        if not self.slab.taken:
            self._leave_slab()

    def start_of(self, address: int, base: int) -> int | None:
        """The start of the nearest block at or below `address`, if `base` is that of a slab."""
        if slab := self._slabs.get(base):
            nearby = range(address - address % ALIGNMENT, base - 1, -ALIGNMENT)
            return next(filter(slab.taken.__contains__, nearby), None)
        return None


class Carver:
    """Keeps the outbox aimed at a hole in `slabs.slab`. The heap's lock guards it."""

    def __init__(self, outbox: Outbox, usual: Slabs, plain: Slabs) -> None:
        self._outbox, self._usual, self._plain = outbox, usual, plain
        self.slabs = usual
        self.resource: MemoryResource | None = None  # the one that asks for those slabs

    def make_room(self, resource: MemoryResource | None, size: int) -> None:
        """For a block of this size. Needs the device current."""
        outbox = self._outbox
        if resource is not self.resource or outbox.next + size > outbox.end:
            self._let_go()
            self.slabs, self.resource = self._usual if resource is None else self._plain, resource
            outbox.aim(*self.slabs.take_hole(size))
        if outbox.next + size > outbox.limit:
            outbox.flush()
            outbox.rewind()

    def _let_go(self) -> None:
        rest = self._outbox.next, self._outbox.end
        self._outbox.aim(0, 0)
        if rest[0] < rest[1]:
            self.slabs.holes.append(rest)

    def trim(self) -> None:
        """Give back the current slabs, if they are empty."""
        self._let_go()
        self._usual.trim()
        self._plain.trim()

    def start_of(self, address: int, base: int) -> int | None:
        return self._usual.start_of(address, base) or self._plain.start_of(address, base)
