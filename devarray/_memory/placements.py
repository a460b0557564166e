"""Placements own addresses. Each has `place` and `free`, which need the device current."""

from collections import deque
from typing import Any, NamedTuple

from cuda.core import MemoryResource

from devarray._cuda.pages import PAGE, Pages, Reservation
from devarray._cuda.pointers import CUDA
from devarray._cuda.sources import Source
from devarray._memory.plan import Plan
from devarray._settings import STRICT_START

MARGIN = 8 << 30  # unmapped, on either side of a strict array
_GIBIBYTE = 1 << 30
_RETIRED = 128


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

    def free(self, home: Any, start: int, size: int) -> None:
        pass


class Alone(Placement):
    """An allocation of its own."""

    def __init__(self, source: Source) -> None:
        self.source, self.resource, self.quiet = source, source.resource, source.quiet

    def place(self, plan: Plan) -> tuple[object, int]:
        start = self.source.take(plan.size)
        self.kind = self.source.kind
        return object(), start

    def free(self, home: object, start: int, size: int) -> None:
        self.source.give(start, size)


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

    def __init__(self, pages: Pages) -> None:
        self.pages = pages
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
        self.pages.map(reservation, plan.size + slack, [first])
        return first if plan.checks == STRICT_START else first + slack

    def _reserve(self, size: int) -> Reservation:
        if len(self._retired) >= _RETIRED:
            oldest = self._retired.popleft()
            if oldest.size == size:
                return oldest
            oldest.free()
        return Reservation(size)

    def free(self, home: Reservation, start: int, size: int) -> None:
        self.pages.clear(home)
        del self.starts[home.base]
        self._retired.append(home)
        while len(self._retired) > _RETIRED:
            self._retired.popleft().free()
