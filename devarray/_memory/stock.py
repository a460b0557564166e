"""One device's placements: which of them a new block gets, and which holds an address."""

import contextlib

from cuda.core import MemoryResource, Stream

from devarray._cuda import sources
from devarray._cuda.devices import Gpu
from devarray._cuda.pages import PAGE, Pages
from devarray._cuda.sources import ALIGNMENT, PLAIN_MEMORY
from devarray._errors import CudaError, LayoutError
from devarray._layout import Layout
from devarray._memory.far_apart import FarApart
from devarray._memory.placements import Alone, AtEdge, Placement
from devarray._memory.plan import Alignment, Plan, plan_for
from devarray._memory.slabs import Slabs
from devarray._settings import OFF, ON

_MOST_STRICT_ARRAYS = 1024
_NOWHERE = Placement()

# A placement, the plan that it followed, and what `place` gave.
Spot = tuple[Placement, Plan, object, int]


class Stock:
    """Every method needs the device current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, Stream.from_handle(int(gpu.stream))
        self._plain = sources.RecycledPlain()
        self._pool = sources.Pool(gpu) if gpu.has("MEMORY_POOLS_SUPPORTED") else None
        self.slabs = Slabs(self._pool or self._plain)
        self.plain_slabs = Slabs(self._plain)
        self._pages = Pages(gpu)
        self._at_edge, self._far_apart = AtEdge(self._pages), FarApart(self._pages)
        self._strict_budget = min(_MOST_STRICT_ARRAYS, gpu.memory // 4 // PAGE)
        self.fallbacks = 0  # arrays that got only guards under strict checks

    def place(
        self, layout: Layout, checks: str, alignment: Alignment, resource: MemoryResource | None
    ) -> Spot:
        """A place outside the slabs."""
        guarded = plan_for(layout, OFF if checks == OFF else ON, alignment)
        ours = resource is None or resource is PLAIN_MEMORY
        if not (ours or getattr(resource, "is_device_accessible", False)):
            raise TypeError(
                f"memory_resource is {resource!r}; pass a cuda.core.MemoryResource whose memory "
                "a device can access"
            )
        if not layout.nbytes:
            return _place(_NOWHERE, guarded)
        if guarded.far_apart:
            return self._place_far_apart(guarded, ours)
        if not ours:
            slack = 0 if checks == OFF else ALIGNMENT - 1  # it may not align as CUDA does
            return _place(
                Alone(sources.Resource(self._gpu, resource, self._stream, slack)), guarded
            )
        strict = checks not in (OFF, ON)
        if strict and self._pages.supported and len(self._at_edge.starts) < self._strict_budget:
            with contextlib.suppress(CudaError):  # addresses can run out before memory does
                return _place(self._at_edge, plan_for(layout, checks, alignment))
        plain = sources.Plain() if checks == OFF else self._plain  # a sanitizer must see the frees
        spot = _place(Alone(plain if resource is not None else self._pool or plain), guarded)
        self.fallbacks += strict
        return spot

    def _place_far_apart(self, plan: Plan, ours: bool) -> Spot:
        if not ours:
            raise LayoutError("the far-apart layout maps pages of its own; pass no memory_resource")
        if not self._pages.supported:
            raise LayoutError("the far-apart layout needs virtual memory, which this device lacks")
        return _place(self._far_apart, plan)

    def start_of(self, address: int, base: int) -> int:
        """Where our block around `address` would start, given the driver's allocation there."""
        return (
            self.slabs.start_of(address, base)
            or self.plain_slabs.start_of(address, base)
            or self._at_edge.starts.get(base)
            or self._far_apart.starts.get(base)
            or base + -base % ALIGNMENT
        )

    @property
    def spare_bytes(self) -> int:
        return self._plain.spare_bytes

    def trim_plain(self, keep: int) -> None:
        """It may wait for the device."""
        self._plain.trim(keep)

    def trim_slabs(self) -> None:
        """Needs the heap's lock."""
        self.slabs.trim()
        self.plain_slabs.trim()

    def trim(self, keep: int) -> None:
        """Give the driver what no block uses, down to `keep` bytes of each kind. It may wait."""
        if not keep:
            self._pages.trim()
        self._plain.trim(keep)
        if self._pool:
            self._pool.trim(keep)


def _place(placement: Placement, plan: Plan) -> Spot:
    return placement, plan, *placement.place(plan)
