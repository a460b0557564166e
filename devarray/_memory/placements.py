"""Placements own addresses. Each has `place` and `free`, which need the device current."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cuda.core import MemoryResource

from devarray._cuda.pages import PAGE, Pages, Reservation
from devarray._cuda.pointers import CUDA
from devarray._cuda.sources import Recycler, Source
from devarray._errors import CudaError
from devarray._memory.plan import NO_GUARDS, Guards, Plan
from devarray._settings import STRICT_START

MARGIN = 8 << 30  # unmapped, on either side of a strict array
_GIBIBYTE = 1 << 30


class Placed(Protocol):
    """A block, as far as its placement knows."""

    home: Any  # from `place`; no two of the driver's allocations share one
    plan: Plan
    start: int
    size: int
    guards: Guards


class Placement:
    """The base, which is also the placement of arrays with no bytes."""

    resource: MemoryResource | None = None  # the `memory_resource=` for a copy
    kind = CUDA
    owned = True
    quiet = True  # `free` waits for nothing, and runs none of the caller's code
    prompt = False  # a dropped block goes at the next device-wide wait

    def place(self, plan: Plan) -> tuple[Any, int]:
        """`plan.size` bytes: what `free` will need, and their address."""
        return None, 0

    def free(self, blocks: Sequence[Placed]) -> None:
        pass

    def guards_at(self, start: int, plan: Plan) -> Guards | None:
        """The guards that the last block there left, if they suit this one."""
        return None


class Alone(Placement):
    """An allocation of its own."""

    def __init__(self, source: Source) -> None:
        self.source, self.resource, self.quiet = source, source.resource, source.quiet

    def place(self, plan: Plan) -> tuple[object, int]:
        start = self.source.take(plan.size)
        self.kind = self.source.kind
        return object(), start

    def free(self, blocks: Sequence[Placed]) -> None:
        for block in blocks:
            self.source.give(block.start, block.size)


class Recycled(Alone):
    """The same, from memory that may still have its guards, which were checked on release."""

    source: Recycler

    def free(self, blocks: Sequence[Placed]) -> None:
        for block in blocks:
            if block.guards is not NO_GUARDS:
                self.source.notes[block.start] = block.plan, block.guards
            self.source.give(block.start, block.size)

    def guards_at(self, start: int, plan: Plan) -> Guards | None:
        previous, guards = self.source.notes.pop(start, (None, None))
        return guards if previous is plan else None


class Loan(NamedTuple):
    """The home of a borrowed block."""

    producer: object
    lender: Any  # our own block, if the memory lies in one


class Borrowed(Placement):
    """Another library's memory, which goes back when its producer is let go."""

    owned, quiet, prompt = False, False, True

    def __init__(self, kind: int) -> None:
        self.kind = kind


class AtEdge(Placement):
    """At the end or the start of pages of its own, with unmapped addresses all around."""

    prompt = True
    _most_retired = 128

    def __init__(self, pages: Pages, resource: MemoryResource | None = None) -> None:
        self.pages, self.resource = pages, resource
        self.starts: dict[int, int] = {}  # of each block, by the base of its reservation
        # Their addresses stay reserved for a while, so that a stale pointer keeps faulting.
        self._retired: deque[Reservation] = deque()

    def place(self, plan: Plan) -> tuple[Reservation, int]:
        reservation = self._reserve(self._span(plan))
        try:
            start = self.starts[reservation.base] = self._map(reservation, plan)
        except BaseException:
            self.pages.clear(reservation)
            reservation.free()
            raise
        return reservation, start

    def _span(self, plan: Plan) -> int:
        return 2 * MARGIN + plan.size + -plan.size % _GIBIBYTE

    def _map(self, reservation: Reservation, plan: Plan) -> int:
        first, slack = reservation.base + MARGIN, -plan.size % PAGE
        self.pages.map(reservation, plan.size + slack, [first], self.resource is not None)
        return first if plan.checks == STRICT_START else first + slack

    def _reserve(self, size: int) -> Reservation:
        if self._retired and len(self._retired) >= self._most_retired:
            oldest = self._retired.popleft()
            if oldest.size == size:
                return oldest
            oldest.free()
        try:
            return Reservation(size)
        except CudaError:  # addresses have run out
            self.trim()
            return Reservation(size)

    def trim(self, keep: int = 0) -> None:
        while len(self._retired) > keep:
            self._retired.popleft().free()

    def free(self, blocks: Sequence[Placed]) -> None:
        for block in blocks:
            self.pages.clear(block.home)
            del self.starts[block.home.base]
            self._retired.append(block.home)
        self.trim(self._most_retired)
