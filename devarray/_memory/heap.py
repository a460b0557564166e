"""One device's blocks, from allocation to release.

An array, its views and its capsules share a *lease*: an object of which the block has only a weak
reference. When the lease dies, the block is queued for the quarantine. Once the device has been
waited for, the block is checked for damage and lets go of its Buffer.

Methods are called in the caller's context. They wait first, and only then switch to the device's.
"""

import functools
import gc
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import MemoryResource

from devarray import _settings
from devarray._cuda import copies
from devarray._cuda.copies import WORTH_A_CALL
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import is_out_of_memory, relaxed
from devarray._cuda.streams import WHOLE_DEVICE, StreamRef
from devarray._errors import CaptureError, LayoutError, OutOfMemoryError
from devarray._layout import BYTE, Layout
from devarray._memory import damage, findings, guards, waits
from devarray._memory.block import Block, LeaseRef, Origin, callers_origin
from devarray._memory.findings import locked
from devarray._memory.guards import ALIGNMENT, LARGEST_SLOT, Plan, dense_plan
from devarray._memory.placements import Placements
from devarray._memory.quarantine import Quarantine

# What a new block holds: an array, a pattern of bytes to repeat, None for poison, or UNFILLED.
Values = np.ndarray | bytes | None
UNFILLED = b""

# A caller may keep a pointer, so this many older blocks are checked after each test too, and
# their contents up to this size.
_RECENT, _RECENT_CONTENTS = 64, 1 << 20
_EARLIER = "\n  it was last checked before this test began, so an earlier test may be at fault"

in_use: list["Heap"] = []


class Heap:
    @relaxed
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        with gpu.scope():
            self.placements = Placements(gpu)
        # All that have not been released. Those with guards can be looked up by their base.
        self._blocks: dict[int | Block, Block] = {}
        self._test: str | None = None  # the latest that allocated
        self._of_test: dict[Block, None] = {}  # those that it made
        self._quarantine = Quarantine(gpu.memory)
        # A round is the time between two checks by a test runner.
        self._round = 0
        self._fresh: dict[Block, None] = {}  # exported in this round
        self._recent: list[Block] = []  # the latest of earlier rounds
        self.exports: deque[Block] = deque(maxlen=1024)  # of this round, for a fault's report
        self.on_export: Callable[[Block], None] | None = None
        waits.gpus.append(gpu)
        in_use.append(self)

    # Making

    def allocate(
        self,
        plan: Plan,
        values: Values,
        stream: StreamRef,
        origin: Origin,
        resource: MemoryResource | None = None,
        readonly: bool = False,
        swept: bool = False,
    ) -> tuple[Block, object]:
        """A new block and its lease. Its bytes are queued, and waited for at the first export."""
        gpu, contents = self.gpu, None
        if readonly and plan.has_guards and isinstance(values, np.ndarray):
            contents = plan.read_only(values)
        if len(self._quarantine.dropped) > (16 if plan.slot else 0):  # a slot is in no hurry
            self._tidy(stream, self._quarantine.hard_limit)
        data = plan.poison if values is None else values
        try:
            with gpu.scope():
                block = self.placements.place(plan, resource)
                if block.plan.is_one_copy and data is not UNFILLED:
                    gpu.send(block.start, plan.elements(data).join(block.guards))
                elif plan.layout.nbytes:
                    self._write_in_parts(block, data)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if swept:
                raise self._explain(error, plan.layout) from None
        else:
            block.contents, block.from_empty = contents, values is None
            return block, self._adopt(block, stream, origin)
        self._make_room(stream)
        return self.allocate(plan, values, stream, origin, resource, readonly, swept=True)

    @relaxed
    def _write_in_parts(self, block: Block, values: np.ndarray | bytes) -> None:
        gpu, layout = self.gpu, block.layout
        try:
            if block.plan.has_guards and not block.gaps:
                block.gaps = guards.gaps(layout)
            for span in block.guard_spans:
                gpu.send(block.address + span.offset, span.pattern)
            for span in block.gaps:
                damage.write(gpu, block, span)
            if isinstance(values, np.ndarray):
                copies.upload(gpu, block.address, layout, values, held=bool(waits.holds))
            elif values:
                self._fill(block, values)
            else:
                gpu.queued[object()] = None  # the pool's allocation itself must be waited for
        except BaseException:
            block.owner = None  # now, and not whenever the traceback goes
            raise

    def _fill(self, block: Block, pattern: bytes) -> None:
        """Queue a pattern for the elements of a block, and nothing between them."""
        layout = block.layout
        if layout.high - layout.low == layout.nbytes:
            copies.fill(self.gpu, block.address + layout.low, layout.nbytes, pattern)
        else:
            damage.write(self.gpu, block, guards.closed(layout)._replace(pattern=pattern))

    def _make_room(self, stream: StreamRef) -> None:
        """Memory has run out, so release all but the latest drops."""
        if not waits.is_capturing(self.gpu, stream.handle):
            gc.collect()
            for heap in in_use:
                heap._release_all(functools.partial(heap._quarantine.older, spare_closed=False))
                heap.give_back()

    @relaxed
    def _explain(self, error: Exception, layout: Layout) -> Exception:
        if isinstance(error, OutOfMemoryError | LayoutError):
            return error
        with self.gpu.scope():
            _, free, total = cu.cuMemGetInfo()
        remedy = "close arrays that you no longer need"
        if held_back := sum(block.size for block in self._quarantine.everything()):
            remedy += (
                f", or call devarray.check() to release the {held_back:,} bytes of dropped arrays "
                "that a kernel may still be using"
            )
        return OutOfMemoryError(
            f"Out of memory allocating {layout.nbytes:,} bytes for {layout}: device "
            f"{self.gpu.ordinal} has {free:,} of {total:,} bytes free; {remedy}"
        )

    def _adopt(self, block: Block, stream: StreamRef, origin: Origin) -> object:
        """Keep a block and its stream until after the lease that this returns has died."""
        # The collector does not track an ndarray. So a lease dies only when it is really freed:
        # after any finalizer has used its array, and not at all if one keeps the array.
        lease = np.empty(0)
        # The callback is C code and only queues, so it is safe on any thread and in any capture.
        block.lease = ref = LeaseRef(lease, self._quarantine.dropped.append)
        ref.block = block
        block.stream, block.origin, block.test = stream, origin, _settings.test
        self._blocks[block.base if block.plan.has_guards else block] = block
        if block.test:
            if block.test != self._test:
                self._test, self._of_test = block.test, {}
            self._of_test[block] = None
        return lease

    def borrow(self, block: Block, stream: StreamRef, origin: Origin) -> object:
        """A lease on a block whose memory we did not allocate."""
        self._tidy(stream, self._quarantine.hard_limit)
        return self._adopt(block, stream, origin)

    def keep(self, stream: StreamRef) -> object:
        """A lease on nothing but a stream, which could not safely go whenever an array does."""
        return self.allocate(dense_plan((0,), BYTE, "C"), None, stream, callers_origin(1))[1]

    def block_at(self, address: int, allocation: int) -> Block | None:
        """Our guarded block around `address`, in the allocation that the driver says it is in."""
        lowest = max(allocation, address - LARGEST_SLOT)
        slots = range(address - address % ALIGNMENT, lowest - 1, -ALIGNMENT)
        block = next(
            filter(None, map(self._blocks.get, itertools.chain(slots, [allocation]))), None
        )
        return block if block and block.start <= address < block.start + block.plan.size else None

    # Using

    def export(self, block: Block, stream: StreamRef) -> None:
        """Get ready for the address of a block to leave devarray."""
        if block.pending and not waits.is_capturing(self.gpu, stream.handle, block.pending):
            waits.for_stream(self.gpu, block.pending)
            block.pending = None
        if block not in self._fresh:
            if not block.exported:
                if self.gpu.queued:
                    self.gpu.flush()
                block.exported, block.checked = True, self._round
            if self.on_export:
                self.on_export(block)
            self._fresh[block] = None
            self.exports.append(block)

    def transfer(
        self, block: Block, stream: StreamRef, wait_for: int, move: Callable[..., Any], *args: Any
    ) -> Any:
        """Wait for the stream `wait_for`, or WHOLE_DEVICE, then call `move(gpu, *args)`."""
        __tracebackhide__ = True
        if wait_for == WHOLE_DEVICE or block.pending:
            if stream.is_apart:
                waits.for_stream(self.gpu, stream.handle)
            waits.for_device(self.gpu)
            block.pending = None
        else:
            waits.for_stream(self.gpu, wait_for)
            move = relaxed(move)  # another stream may be capturing
        with self.gpu.scope():
            result = move(self.gpu, *args)
        self._tidy(stream, self._quarantine.limit, device_is_idle=wait_for == WHOLE_DEVICE)
        return result

    def read(
        self,
        block: Block,
        stream: StreamRef,
        wait_for: int,
        address: int,
        layout: Layout,
        host: np.ndarray,
    ) -> None:
        """Wait, download a view to `host`, and raise what any check has found."""
        __tracebackhide__ = True
        if not self.transfer(block, stream, wait_for, damage.read, block, address, layout, host):
            self.report(block, math.inf)
        elif findings.unreported:
            findings.raise_any()

    # Checking

    @relaxed
    def report(self, block: Block, content_limit: float) -> None:
        """Inspect a block that has been waited for, and raise what any check has found."""
        __tracebackhide__ = True
        with self.gpu.scope():
            findings.raise_any(functools.partial(self._inspect, [block], content_limit))

    @locked
    def _inspect(self, blocks: list[Block], content_limit: float = math.inf) -> None:
        """Record and repair any damage. Contents above `content_limit` bytes are trusted."""
        if self._repair(blocks, content_limit):
            # A long overrun runs on into the neighbours. That is the same fault.
            self._repair(list(self._blocks.values()), WORTH_A_CALL)

    def _repair(self, blocks: list[Block], content_limit: float) -> bool:
        is_damaged = False
        for block in damage.suspects(self.gpu, blocks, content_limit):
            note = _EARLIER if block.exported and block.checked < self._round else ""
            # Recorded before it is repaired, so that Ctrl-C loses nothing.
            for role, report in (found := damage.find(self.gpu, block)).items():
                findings.unreported.setdefault((block, role), report + note)
                is_damaged = True
            for span in block.spans:
                if span.role in found:
                    damage.write(self.gpu, block, span)
        return is_damaged

    def check(self, everything: bool, ends_round: bool) -> bool:
        """Drain, then inspect all exported blocks, or those that this round could have reached.

        False if a graph capture was in the way, so that only the other streams were waited for.
        """
        if not (waited := self.drain()):
            waits.for_uncaptured_streams(self.gpu)
        if everything or self._fresh or self._recent:
            self._inspect_exported(everything, ends_round and waited)
        if ends_round and waited:
            self._round += 1
            self.exports.clear()
        return waited

    @relaxed
    @locked
    def _inspect_exported(self, everything: bool, ends_round: bool) -> None:
        reachable = self.reachable()
        whole, recent = list(self._fresh), [b for b in reachable if b not in self._fresh]
        if everything:
            whole, recent = [b for b in list(self._blocks.values()) if b.exported], []
        with self.gpu.scope():
            self._inspect(whole)
            self._inspect(recent, _RECENT_CONTENTS)
        if ends_round:
            for block in whole + [
                b for b in recent if b.size <= _RECENT_CONTENTS or not b.contents
            ]:
                block.checked = self._round + 1
            # Fixtures' blocks are counted apart, so that tests' leaks do not push them out.
            self._recent = [block for block in reachable if not block.test][-_RECENT:]
            self._recent += [block for block in reachable if block.test][-_RECENT:]
            self._fresh.clear()

    def reachable(self) -> list[Block]:
        """The blocks that a test may have a pointer to, oldest first."""
        recent = [b for b in self._recent if not b.released and b not in self._fresh]
        return recent + list(self._fresh)

    def made_by(self, test: str) -> list[Block]:
        """The blocks of the latest test that have not been released."""
        return list(self._of_test) if test == self._test else []

    def live_sizes(self) -> list[int]:
        owned = [block for block in list(self._blocks.values()) if not block.placement.borrowed]
        return [block.layout.nbytes for block in owned if block.is_live]

    # Releasing

    def close(self, block: Block, stream: StreamRef) -> None:
        """An array has let go of its lease. If that was the last, nothing may use the memory."""
        if block.exported:
            waits.release_holds()
        if waits.is_capturing(self.gpu, stream.handle):
            return  # it is only a drop
        # Arrays that borrowed it through another library have its lease until they are released.
        while block.is_live and (borrowers := self._quarantine.borrowers_of(block)):
            waits.for_all_devices()
            self._release(borrowers)
        if block.is_live:
            return
        is_small = block.plan.has_guards and block.size <= self._quarantine.limit
        if not (block.exported or block.placement.may_wait):
            self._release([block])
        elif block.placement.due_at_wait or not is_small:
            waits.for_all_devices()  # work that was queued before close() is legal
            self._release([block])
        elif block.exported:
            waits.for_all_devices()
            self._poison(block)
            self._quarantine.admit()
            if self._quarantine.size > self._quarantine.limit:
                self._sweep(stream, [b for b in self._quarantine.older() if b is not block])

    @relaxed
    @locked
    def _poison(self, block: Block) -> None:
        if block.released or block.closed:  # another thread was quicker
            return
        closed = guards.closed(block.layout)
        with self.gpu.scope():
            if block.contents:
                self._inspect([block])
                block.contents = None
            self._fill(block, closed.pattern)
        self.gpu.flush()
        block.contents, block.closed = closed, True

    def _tidy(self, stream: StreamRef, limit: int, device_is_idle: bool = False) -> None:
        """Release what needs no wait, what is due, and the older blocks if over `limit`."""
        quarantine = self._quarantine
        if quarantine.dropped:
            quarantine.admit()
        if quarantine.unused:
            self._release(list(quarantine.unused))
        due = list(quarantine.due_at_wait) if device_is_idle else []
        if quarantine.size > limit:
            due += quarantine.older()
        if due:
            self._sweep(stream, due)

    def _sweep(self, stream: StreamRef, blocks: list[Block]) -> None:
        """Wait and release, unless that would end a hold or a capture that we can see."""
        is_holding = any(hold.in_force for hold in waits.holds[:])
        if not is_holding and not waits.is_capturing(self.gpu, stream.handle):
            waits.for_all_devices()
            self._release(blocks)

    def wait(self, stream: StreamRef, wait_for: int) -> None:
        """A wait that the caller asked for, after which dropped memory may go."""
        waits.for_stream(self.gpu, wait_for)
        self._tidy(stream, self._quarantine.limit, device_is_idle=wait_for == WHOLE_DEVICE)

    def unmap_dropped(self, stream: StreamRef) -> None:
        """Wait for the device if strict checks have dropped arrays to unmap."""
        if due := [b for b in list(self._quarantine.due_at_wait) if not b.placement.borrowed]:
            self._sweep(stream, due)

    def drain(self) -> bool:
        """Wait for every device and release the whole quarantine. False during a graph capture."""
        try:
            if waits.is_capturing(self.gpu):
                return False
            self._release_all(self._quarantine.everything)
        except CaptureError:  # on a stream that we could not see; the wait has invalidated it
            return False
        return True

    def _release_all(self, choose: Callable[[], list[Block]]) -> None:
        waits.release_holds()  # they have leases too
        while True:
            blocks = choose()
            waits.for_all_devices()
            self._release(blocks, is_last=True)
            # A producer or a caller's resource may have kept further arrays alive.
            if not (self._quarantine.dropped and any(block.placement.may_wait for block in blocks)):
                return

    @relaxed
    def give_back(self) -> None:
        """Give the driver all memory that no block uses. Call it after a wait for the device."""
        with self.gpu.scope():
            self.placements.give_back()

    @relaxed
    def _release(self, blocks: list[Block], is_last: bool = False) -> None:
        """Check and free blocks whose leases died before the last wait, or that need no wait.

        `is_last` says that no more allocations are expected soon, as at the end of a test.
        """
        with self.gpu.scope():
            self.placements.free(self._take_out(blocks), is_last)

    @locked
    def _take_out(self, blocks: list[Block]) -> list[Block]:
        """Whoever takes a block out owns it. It stays until it is checked, in case of Ctrl-C."""
        if exported := [block for block in blocks if block.exported]:
            self._inspect(exported)
        taken = [block for block in blocks if not block.released]
        for block in taken:
            block.released = True
            self._blocks.pop(block.base if block.plan.has_guards else block, None)
            self._fresh.pop(block, None)
            if block.test:
                self._of_test.pop(block, None)
        self._quarantine.remove(blocks)
        return taken
