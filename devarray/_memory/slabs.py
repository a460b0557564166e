"""Small arrays are carved from slabs, so that making one needs no driver call."""

from collections.abc import Sequence

from devarray._cuda.sources import ALIGNMENT, Recycler
from devarray._memory.placements import Placed, Placement
from devarray._memory.plan import Plan

# Small, because one live array keeps its whole slab.
SLAB = 512 << 10


class Slab:
    __slots__ = ("base", "taken")

    def __init__(self, base: int) -> None:
        self.base = base
        self.taken: dict[int, int] = {}  # the size of each block, by its start

    def holes(self) -> list[tuple[int, int]]:
        """(start, size) of each free run, highest first."""
        holes, end = [], self.base + SLAB
        for start, size in [*sorted(self.taken.items(), reverse=True), (self.base, 0)]:
            if start + size < end:
                holes.append((start + size, end - start - size))
            end = start
        return holes


class Slabs(Placement):
    """Hands out consecutive blocks from one free run, then looks for another.

    The heap's lock guards it.
    """

    def __init__(self, source: Recycler) -> None:
        self.source, self.resource = source, source.resource
        self.room = 0  # in the current run
        self._next = 0
        self._slab = Slab(0)
        self._holes: list[tuple[int, int]] = []  # the rest of those in that slab
        self._slabs: dict[int, Slab] = {}
        self._with_holes: dict[Slab, None] = {}

    def place(self, plan: Plan) -> tuple[Slab, int]:
        """Call `find_room` first, if `room` is too little."""
        slab, start, size = self._slab, self._next, plan.size
        slab.taken[start] = size
        self._next = start + size
        self.room -= size
        return slab, start

    def find_room(self, size: int) -> None:
        while size > self.room:
            if self._holes:
                self._next, self.room = self._holes.pop()
                continue
            self._leave_slab()
            if self._with_holes:
                self._slab = self._with_holes.popitem()[0]
            else:
                base = self.source.take(SLAB)
                self.source.notes.pop(base, None)
                self._slab = self._slabs[base] = Slab(base)
            self._holes = self._slab.holes()

    def _leave_slab(self) -> None:
        slab, self._slab, self.room, self._holes = self._slab, Slab(0), 0, []
        if slab.base and not slab.taken:
            self._give_back(slab)

    def free(self, blocks: Sequence[Placed]) -> None:
        for block in blocks:
            del block.home.taken[block.start]
        for slab in {block.home for block in blocks}:
            if slab.taken or slab is self._slab:
                self._with_holes[slab] = None
            else:
                self._give_back(slab)

    def _give_back(self, slab: Slab) -> None:
        self._with_holes.pop(slab, None)
        del self._slabs[slab.base]
        self.source.give(slab.base, SLAB)

    def trim(self) -> None:
        if not self._slab.taken:
            self._leave_slab()

    def start_of(self, address: int, base: int) -> int | None:
        """The start of the nearest block at or below `address`, if `base` is that of a slab."""
        if slab := self._slabs.get(base):
            nearby = range(address - address % ALIGNMENT, base - 1, -ALIGNMENT)
            return next(filter(slab.taken.__contains__, nearby), None)
        return None
