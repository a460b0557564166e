"""Where a new block goes: in a slab, in a Buffer of its own, or next to unmapped pages."""

import contextlib
import functools
import itertools
from collections import defaultdict
from typing import SupportsInt

from cuda.bindings import driver as cu
from cuda.core import Buffer, DeviceMemoryResource, MemoryResource, PinnedMemoryResource

from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok, relaxed
from devarray._cuda.pages import PAGE, Pages, can_reserve, has_pages, read_write
from devarray._cuda.pointers import CUDA, MANAGED, residence_of
from devarray._errors import CudaError, LayoutError
from devarray._memory import far_apart
from devarray._memory.block import Block, Placement
from devarray._memory.guards import ALIGNMENT, Alignment, Plan, round_up
from devarray._settings import ON, STRICT, STRICT_START

# A slab is a Buffer that small blocks of one size class share. It goes with the last of them.
_SLAB, _MOST_SLOTS = 512 << 10, 32
_POOL_KEEPS = 30 << 20  # after a test; slabs' unused slots are 18 MiB more at most
_MOST_STRICT_ARRAYS, _MOST_RETIRED = 1024, 128
# The unmapped addresses on either side of a strict array. Windows, WSL and Jetson have only 1 TiB.
_WIDE_MARGIN, _NARROW_MARGIN = 8 << 30, 64 << 20


Place = tuple[Buffer, int, int]  # a block's owner, base and start


class _PlainMemory(MemoryResource):  # type: ignore[misc]
    """cuMemAlloc memory of the current device, on which IPC, RDMA and peer access work."""

    is_device_accessible, is_host_accessible = True, False

    def allocate(self, size: int, *, stream: object) -> Buffer:
        return Buffer.from_handle(ok(cu.cuMemAlloc(size)), size, mr=self, stream=stream)

    def deallocate(self, ptr: SupportsInt, size: int, *, stream: object = None) -> None:
        ok(cu.cuMemFree(ptr))


PLAIN_MEMORY = _PlainMemory()


def _default_pool(gpu: Gpu) -> DeviceMemoryResource | None:
    """cuda.core gives only the current pool. If a library has set its own, it may destroy it."""
    if not gpu.has("MEMORY_POOLS_SUPPORTED"):
        return None
    current, default = cu.cuDeviceGetMemPool(gpu.ordinal), cu.cuDeviceGetDefaultMemPool(gpu.ordinal)
    return DeviceMemoryResource(gpu.ordinal) if int(ok(current)) == int(ok(default)) else None


class Placements:
    """One device's sources of memory. Every method needs the device current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pool = _default_pool(gpu)
        self._pool_has = 0  # at most this many bytes that we have freed
        self._usual = Placement(CUDA, may_wait=self._pool is None)
        self._plain = Placement(CUDA, PLAIN_MEMORY, may_wait=True)
        # The slots that no block has had yet, by resource and size class: a slab and an address.
        self._slots: defaultdict[tuple[object, int], list[tuple[Buffer, int]]] = defaultdict(list)
        self._has_pages = has_pages(gpu)
        self._far_apart = Pages(gpu, retire=0)
        self.fallbacks = 0  # arrays that got only guards under strict checks

    def place(self, plan: Plan, resource: MemoryResource | None) -> Block:
        """A block whose bytes have yet to be written."""
        is_ours = resource is None or resource is PLAIN_MEMORY
        placement = self._usual if resource is None else self._plain
        if is_ours and plan.slot:
            while True:
                try:  # one step, on any thread and in any finalizer
                    slab, base = self._slots[resource, plan.slot].pop()
                    return Block(plan, placement, slab, base, base + plan.lead)
                except IndexError:
                    pass
                self._add_slab(resource, plan.slot)
        if not (is_ours or getattr(resource, "is_device_accessible", False)):
            raise TypeError(
                f"memory_resource is {resource!r}; pass a cuda.core.MemoryResource whose memory "
                "a device can access"
            )
        if not plan.layout.nbytes:
            return Block(plan, Placement(CUDA), None, 0, 0)
        is_far_apart = plan.alignment is Alignment.FAR_APART
        if plan.checks in (STRICT, STRICT_START):
            if wants_pages := is_ours and not is_far_apart:
                with contextlib.suppress(CudaError):  # addresses can run out before memory does
                    if self._has_strict_budget():
                        return self._at_edge(plan, resource)
            block = self.place(Plan(plan.layout, ON, plan.alignment), resource)
            self.fallbacks += wants_pages
            return block
        if is_far_apart:
            return self._in_far_apart_pages(plan, is_ours)
        if not is_ours:
            return self._in_callers_memory(plan, resource)
        return Block(
            plan,
            placement,
            *self._buffer(resource, plan.size, plan.lead if plan.has_guards else None),
        )

    @relaxed
    def _buffer(self, resource: MemoryResource | None, size: int, lead: int | None) -> Place:
        """A Buffer with room for `size` bytes, which begin `lead` after an aligned address.

        A pool promises less alignment than we do. With checks off there is no `lead`, as
        compute-sanitizer must see each allocation at its exact size.
        """
        resource = resource or self._pool or PLAIN_MEMORY
        slack = 0 if lead is None else ALIGNMENT
        buffer = resource.allocate(size + slack, stream=self._gpu.core_stream)
        base = int(buffer.handle)
        return buffer, base, base if lead is None else base + (lead - base) % ALIGNMENT

    def _add_slab(self, resource: MemoryResource | None, slot: int) -> None:
        size = min(_MOST_SLOTS, _SLAB // slot) * slot
        slab, _, first = self._buffer(resource, size, lead=0)
        starts = reversed(range(first, first + size, slot))
        self._slots[resource, slot].extend(zip(itertools.repeat(slab), starts))

    @relaxed
    def _in_callers_memory(self, plan: Plan, resource: MemoryResource) -> Block:
        if isinstance(resource, PinnedMemoryResource):
            # cuda.core 1.2 gives no device access to the pool, and a kernel would fault.
            ok(cu.cuMemPoolSetAccess(resource.handle, [read_write(self._gpu.ordinal)], 1))
        buffer, base, start = self._buffer(
            resource, plan.size, plan.lead if plan.has_guards else None
        )
        kind, ordinal, *_ = residence_of(start)
        if getattr(resource, "is_managed", False):  # some drivers call a managed pool pinned
            kind = MANAGED
        if kind == CUDA and ordinal != self._gpu.ordinal:
            buffer.close()
            raise ValueError(
                f"memory_resource allocates on device {ordinal} but the array is on device "
                f"{self._gpu.ordinal}; pass device={ordinal}"
            )
        return Block(plan, Placement(kind, resource, may_wait=True), buffer, base, start)

    @functools.cached_property
    def _margin(self) -> int:
        has_room = can_reserve(_MOST_STRICT_ARRAYS * 2 * _WIDE_MARGIN)
        return _WIDE_MARGIN if has_room else _NARROW_MARGIN

    @functools.cached_property
    def _strict(self) -> Pages:
        return Pages(self._gpu, retire=_MOST_RETIRED * (2 * self._margin + PAGE))

    def _has_strict_budget(self) -> bool:
        budget = min(_MOST_STRICT_ARRAYS, self._gpu.memory // 4 // PAGE)
        return self._has_pages and len(self._strict.mappings) < budget

    @relaxed
    def _at_edge(self, plan: Plan, resource: MemoryResource | None) -> Block:
        """At the end or the start of pages of its own, with unmapped addresses all around."""
        size = round_up(plan.size, PAGE)
        buffer = self._strict.allocate(size + 2 * self._margin)
        first = int(buffer.handle) + self._margin
        self._strict.map(buffer, size, [first], for_peers=resource is PLAIN_MEMORY)
        start = first if plan.checks == STRICT_START else first + size - plan.size
        return Block(
            plan, Placement(CUDA, resource, due_at_wait=True), buffer, int(buffer.handle), start
        )

    @relaxed
    def _in_far_apart_pages(self, plan: Plan, is_ours: bool) -> Block:
        if not is_ours:
            raise LayoutError("the far-apart layout maps pages of its own; pass no memory_resource")
        if not self._has_pages:
            raise LayoutError("the far-apart layout needs virtual memory, which this device lacks")
        return far_apart.place(self._far_apart, plan)

    def free(self, blocks: list[Block], is_last: bool) -> None:
        """Not under the lock: a Buffer, a producer or a stream may run the caller's code."""
        for block in blocks:
            if block.placement is self._usual:
                self._pool_has += block.plan.slot or block.size
            block.owner = block.stream = block.contents = block.lease = None
        # The pool keeps all that is freed, which other processes may need.
        if is_last and self._pool_has > _POOL_KEEPS:
            self._trim(0)
        elif self._pool_has > self._gpu.memory // 8:
            self._trim(self._gpu.memory // 8)

    def give_back(self) -> None:
        """Let each slab go with its last block, even with unused slots, and empty the pool."""
        self._slots.clear()
        self._trim(0)

    def _trim(self, keep: int) -> None:
        self._pool_has = keep
        if self._pool:
            self._gpu.flush()  # a free counts once it has run
            used = self._pool.attributes.used_mem_current
            ok(cu.cuMemPoolTrimTo(self._pool.handle, used + keep))
