"""One device's placements: which of them a new block gets, and which holds an address."""

import contextlib

from cuda.core import MemoryResource, Stream

from devarray._cuda import sources
from devarray._cuda.devices import Gpu
from devarray._cuda.pages import PAGE, Pages
from devarray._cuda.sources import ALIGNMENT, PLAIN_MEMORY
from devarray._errors import CudaError, LayoutError
from devarray._memory.far_apart import FarApart
from devarray._memory.placements import Alone, AtEdge, Placement, Recycled
from devarray._memory.plan import Plan, plan_for
from devarray._memory.slabs import Carver, Slabs
from devarray._settings import OFF, ON

_MOST_STRICT_ARRAYS = 1024
_NOWHERE = Placement()

# A placement, the plan that it followed, and what `place` gave.
Spot = tuple[Placement, Plan, object, int]


class Stock:
    """Every method needs the device current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, Stream.from_handle(int(gpu.stream))
        self._pool = sources.Pool(gpu) if gpu.has("MEMORY_POOLS_SUPPORTED") else None
        backings = self._pool or sources.Plain(), sources.Plain()
        # Each pair is for ordinary arrays, and for those that ask for plain memory.
        self._recyclers = usual, plain = [sources.Recycler(backing) for backing in backings]
        self.carver = Carver(gpu.outbox, Slabs(usual), Slabs(plain))
        self._recycled = Recycled(usual), Recycled(plain)
        self._exact = [Alone(backing) for backing in backings]  # a sanitizer must see each free
        self._pages = Pages(gpu)
        self._at_edge = AtEdge(self._pages), AtEdge(self._pages, PLAIN_MEMORY)
        self._far_apart = FarApart(self._pages)
        self._strict_budget = min(_MOST_STRICT_ARRAYS, gpu.memory // 4 // PAGE)
        self.fallbacks = 0  # arrays that got only guards under strict checks

    def place(self, plan: Plan, resource: MemoryResource | None) -> Spot:
        """A place outside the slabs. It may take fewer checks than the plan has."""
        layout, checks = plan.layout, plan.checks
        ours = resource is None or resource is PLAIN_MEMORY
        if not (ours or getattr(resource, "is_device_accessible", False)):
            raise TypeError(
                f"memory_resource is {resource!r}; pass a cuda.core.MemoryResource whose memory "
                "a device can access"
            )
        strict = checks not in (OFF, ON)
        guarded = plan_for(layout, ON, plan.alignment) if strict else plan
        if not layout.nbytes:
            return _place(_NOWHERE, plan)
        if plan.far_apart:
            return self._place_far_apart(guarded, ours)
        if not ours:
            slack = 0 if checks == OFF else ALIGNMENT - 1  # it may not align as CUDA does
            source = sources.Resource(self._gpu, resource, self._stream, slack)
            return _place(Alone(source), guarded)
        if strict and self._pages.supported and self._has_strict_budget():
            with contextlib.suppress(CudaError):  # addresses can run out before memory does
                return _place(self._at_edge[resource is not None], plan)
        placements = self._exact if checks == OFF else self._recycled
        spot = _place(placements[resource is not None], guarded)
        self.fallbacks += strict
        return spot

    def _has_strict_budget(self) -> bool:
        return sum(len(placement.starts) for placement in self._at_edge) < self._strict_budget

    def _place_far_apart(self, plan: Plan, ours: bool) -> Spot:
        if not ours:
            raise LayoutError("the far-apart layout maps pages of its own; pass no memory_resource")
        if not self._pages.supported:
            raise LayoutError("the far-apart layout needs virtual memory, which this device lacks")
        return _place(self._far_apart, plan)

    def start_of(self, address: int, base: int) -> int:
        """Where our block around `address` would start, given the driver's allocation there."""
        return (
            self.carver.start_of(address, base)
            or self._at_edge[0].starts.get(base)
            or self._at_edge[1].starts.get(base)
            or self._far_apart.starts.get(base)
            or base + -base % ALIGNMENT
        )

    @property
    def spare_bytes(self) -> int:
        return self._recyclers[0].spare_bytes + self._recyclers[1].spare_bytes

    def trim_spares(self, keep: int) -> None:
        """It may wait for the device."""
        if self.spare_bytes <= keep // 2:
            return
        for recycler in self._recyclers:
            recycler.trim(keep // 2 if all(r.spare_bytes for r in self._recyclers) else keep)

    def trim(self, keep: int) -> None:
        """Give the driver what no block uses, down to `keep` bytes of each kind. It may wait."""
        if not keep:
            self._pages.trim()
            for placement in self._at_edge:
                placement.trim()
        self.trim_spares(keep)
        if self._pool:
            self._pool.trim(keep)


def _place(placement: Placement, plan: Plan) -> Spot:
    return placement, plan, *placement.place(plan)
