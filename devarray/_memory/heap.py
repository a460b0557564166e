"""One device's blocks: how they are made, used, checked and released.

Public methods take the lock and switch context. Only the release of a hold waits for a caller's
work under the lock. A finalizer may run in the middle of any method and call another: it then gets
memory of its own, and releases nothing.
"""

import contextlib
import functools
import gc
import itertools
import math
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import MemoryResource

from devarray import _settings
from devarray._cuda import copies, elements, streams
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import is_out_of_memory
from devarray._cuda.pointers import CUDA, MANAGED, PINNED
from devarray._cuda.sources import PLAIN_MEMORY
from devarray._cuda.streams import LEGACY, PER_THREAD, WHOLE_DEVICE, StreamRef
from devarray._errors import (
    CaptureError,
    CudaError,
    HoldTimeoutWarning,
    MemoryCheckError,
    OutOfMemoryError,
)
from devarray._layout import Layout, opaque
from devarray._memory import contents, damage
from devarray._memory.block import (
    CLOSED,
    DROPPED,
    LIVE,
    NEVER,
    RELEASED,
    Block,
    Holder,
    Lease,
    Origin,
    caller,
)
from devarray._memory.contents import UNFILLED, Contents, repeated
from devarray._memory.holds import Gates, Hold, let_other_streams_run
from devarray._memory.placements import Borrowed, Loan
from devarray._memory.plan import Alignment, Plan, Span, plan_for
from devarray._memory.quarantine import Quarantine
from devarray._memory.slabs import Slabs
from devarray._memory.stock import Stock
from devarray._memory.watchlist import Watchlist
from devarray._patterns import poison
from devarray._settings import OFF, ON

T = TypeVar("T")

_MOST_UNSETTLED = 256
_OLDER_CONTENTS = 1 << 20  # an older block's contents are checked after each test up to this size
_SMALL_COPY = 16 << 10  # below this, tobytes() is the quickest way to copy an array
_EARLIER = "\n  it was last checked before this test began, so an earlier test may be at fault"
_BORROWED = {kind: Borrowed(kind) for kind in (CUDA, PINNED, MANAGED)}

# The collector kills weak references before it runs finalizers, which may still use the arrays.
# It calls this with each phase, which leaves the current one last. C code cannot swallow Ctrl-C.
_gc_phases = OrderedDict(start=None, stop=None)
gc.callbacks.append(_gc_phases.move_to_end)  # type: ignore[arg-type]


class Heap:
    """`peers` has the heaps of all devices in use, as a kernel on one may use another's memory."""

    def __init__(self, gpu: Gpu, peers: list["Heap"]) -> None:
        self.gpu, self._peers = gpu, peers
        with gpu.scope():
            self._stock = Stock(gpu)
        self._lock = threading.RLock()
        self._busy = False  # the lock's owner is in the middle of a change
        self._blocks: dict[int, Block] = {}  # owned memory, by start, oldest first
        self._leases: set[Lease] = set()
        self._ended: deque[Lease] = deque()
        self._on_death = self._ended.append
        self._quarantine = Quarantine(gpu.memory)
        self._watchlist = Watchlist()
        self.exposed = self._watchlist.fresh  # these need no call of `expose`
        self._unready: set[Block] = set()  # borrowed from producers that name no stream
        self._holds: list[Hold] = []
        self._gates = Gates()
        self._findings: list[str] = []
        self._digests: dict[Block, int] | None = None
        self._serials = itertools.count()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            was_busy, self._busy = self._busy, True
            try:
                yield
            finally:
                self._busy = was_busy

    # Making

    def allocate(
        self,
        holder: object,
        stream: StreamRef,
        layout: Layout,
        values: Contents,
        resource: MemoryResource | None,
        readonly: bool = False,
        alignment: Alignment = Alignment.USUAL,
    ) -> Lease:
        """A new block, claimed until `holder` dies or the lease is closed."""
        checks, test = _settings.policy
        origin, serial = caller(3, test), next(self._serials)
        plan = plan_for(layout, checks, alignment)
        if plan.carved and (resource is None or resource is PLAIN_MEMORY) and not self._holds:
            data: np.ndarray | bytes
            if isinstance(values, np.ndarray):
                data = opaque(values) if layout.is_record else values
                if readonly or layout.nbytes <= _SMALL_COPY:
                    data = data.tobytes("A")
            else:
                data = repeated(values or poison(layout.dtype), 0, layout.nbytes)
            spans = plan.guards(serial)
            (before, run, at), (after, _, to) = spans
            front, back = run[at : at + before.size], run[to : to + after.size]
            if readonly:
                spans.append(contents.read_only(layout, data))
            slabs = self._stock.slabs if resource is None else self._stock.plain_slabs
            outbox, size = self.gpu.outbox, plan.size
            while True:
                with self._lock:
                    if self._busy:
                        break
                    if size <= slabs.room and size <= outbox.room:
                        self._busy = True
                        try:
                            home, start = slabs.place(plan)
                            outbox.put(home, start, size, front, data, back)
                            block = self._blocks[start] = Block(
                                self, stream, layout, start + plan.first, slabs, home, start,
                                size, spans, origin, values is None,
                            )  # fmt: skip
                            stream.users += 1
                            return self._claim(holder, block)
                        finally:
                            self._busy = False
                with self.gpu.scope() as previous:
                    self._tidy(previous)
                    self._retrying(functools.partial(self._make_room, slabs, size), layout)
        with self.gpu.scope() as previous:
            self._tidy(previous)
            make = functools.partial(self._make, layout, alignment, serial)
            hold = self._hold_on(stream.handle, previous) if self._holds else None
            if hold and layout.nbytes and (values is not None or checks != OFF):
                lease = make(holder, stream, origin, checks, resource, None, False)
                nobody, level = (*origin[:2], None), OFF if checks == OFF else ON
                twin = Holder(), streams.default_stream(self.gpu), nobody, level, None
                twin[0].block = make(*twin, values, readonly).block
                self._deliver_behind(hold, lease.block, twin[0], plan)
            else:
                lease = make(holder, stream, origin, checks, resource, values, readonly)
            if hold:
                hold.made.append(lease.block)
            return lease

    def _make_room(self, slabs: Slabs, size: int) -> None:
        with self._changing():
            if size > self.gpu.outbox.room:
                self.gpu.outbox.flush()
            slabs.find_room(size)

    def _make(
        self,
        layout: Layout,
        alignment: Alignment,
        serial: int,
        holder: object,
        stream: StreamRef,
        origin: Origin,
        checks: str,
        resource: MemoryResource | None,
        values: Contents,
        readonly: bool,
    ) -> Lease:
        """A block outside the slabs. A caller's resource runs its own code, so take no lock yet."""
        place = functools.partial(self._stock.place, layout, checks, alignment, resource)
        placement, plan, home, start = self._retrying(place, layout)
        address, size, spans = 0, 0, []
        if layout.nbytes:
            address, size = start + plan.first, plan.footprint
            try:
                spans = [] if checks == OFF else plan.guards(serial)
                unfilled = UNFILLED if checks == OFF else poison(layout.dtype)
                self._initialise(address, layout, spans, unfilled if values is None else values)
                if readonly and spans and isinstance(values, np.ndarray):
                    spans.append(contents.read_only(layout, values))
            except BaseException:
                with contextlib.suppress(CudaError):
                    self._flush()
                    placement.free(home, start, size)
                raise
        block = Block(
            self, stream, layout, address, placement, home, start, size, spans, origin,
            values is None,
        )  # fmt: skip
        with self._lock:
            if size:
                self._blocks[start] = block
            stream.users += 1
            return self._claim(holder, block)

    def _initialise(
        self, address: int, layout: Layout, spans: list[Span], values: np.ndarray | bytes
    ) -> None:
        """Only an upload waits. All else shares the wait at the first export."""
        gpu, outbox = self.gpu, self.gpu.outbox
        if isinstance(values, bytes) and values:
            contents.fill(gpu, address, layout, values)
        with self._lock:
            rest = spans if self._busy else spans[2:]
            with self._changing():
                for region, run, at in spans[: len(spans) - len(rest)]:
                    if region.size > outbox.room:
                        outbox.flush()
                    if size := region.size:
                        outbox.put(object(), address + region.offset, size, run[at : at + size])
                outbox.send()
                outbox.pending = True
        for span in rest:
            damage.write(gpu, address, span)
        if isinstance(values, np.ndarray):
            copies.upload(gpu, address, layout, values, self._any_holds())
            self._flush()

    def _retrying(self, allocate: Callable[[], T], layout: Layout) -> T:
        for spare_latest in (True, False, None):
            try:
                return allocate()
            except Exception as error:
                is_explained = spare_latest is None and isinstance(error, OutOfMemoryError)
                if is_explained or not is_out_of_memory(error):
                    raise
            if spare_latest is not None:
                gc.collect()
                for heap in self._peers:
                    heap.drain(keep_spares=False, spare_latest=spare_latest)
        _, free, total = cu.cuMemGetInfo()
        raise OutOfMemoryError(
            f"Out of memory allocating {layout.nbytes:,} bytes for {layout}: device "
            f"{self.gpu.ordinal} has {free:,} of {total:,} bytes free; close arrays that you no "
            "longer need"
        )

    def block_at(self, address: int, allocation: int) -> Block | None:
        """Our guarded block around `address`, within the allocation that the driver knows of."""
        block = self._blocks.get(self._stock.start_of(address, allocation))
        if block and block.spans:
            end = block.address + block.layout.high + block.spans[1][0].size
            return block if block.start <= address < end else None
        return None

    def borrow(
        self,
        holder: object,
        stream: StreamRef,
        layout: Layout,
        address: int,
        kind: int,
        loan: Loan,
        size: int,
        pending: int | None,
    ) -> Lease:
        """Wrap foreign memory, in an allocation of `size` bytes, once `pending` has finished."""
        block = Block(
            self, stream, layout, address, _BORROWED[kind], loan, address, size, [],
            caller(1, None), bool(loan.lender and loan.lender.from_empty),
        )  # fmt: skip
        with self.gpu.scope() as previous:
            self._tidy(previous)
            if pending is None or not layout.nbytes:
                pass
            elif pending == WHOLE_DEVICE:
                self._unready.add(block)  # a wait now could invalidate a capture
            else:
                hold = self._hold_on(stream.handle, previous) if self._holds else None
                with self.gpu.stream_scope(previous):
                    if not (hold or streams.capture_of(pending)):
                        self._synchronize(pending, previous)
                    elif pending != stream.handle:
                        streams.order(pending, stream.handle)
                if hold:
                    hold.queue()
        with self._lock:
            stream.users += 1
            return self._claim(holder, block)

    def claim(self, holder: object, block: Block) -> Lease:
        """One more lease on a block."""
        if len(self._ended) > _MOST_UNSETTLED:
            self._settle()
        with self._lock:
            return self._claim(holder, block)

    def _claim(self, holder: object, block: Block) -> Lease:
        lease = Lease(holder, self._on_death)
        lease.block = block
        block.claims += 1
        self._leases.add(lease)
        return lease

    # Using

    def expose(self, block: Block) -> None:
        """Prepare for the address of `block` to leave devarray."""
        if block.checked == NEVER:
            if self.gpu.outbox.pending:
                with self.gpu.scope():
                    self._flush()
            block.checked = self._watchlist.round
        if block.state is RELEASED:
            raise _gone(block)
        if self._unready and block in self._unready and not self.wait_unless_capturing():
            return
        if self._digests is not None and block not in self._digests:
            with self.gpu.scope():
                self._digests[block] = contents.digest(self.gpu, block)
        self.exposed[block] = None

    def order(self, first: int, then: int) -> None:
        """Have work on the stream `then` follow what is queued on `first`."""
        with self.gpu.scope() as previous, self.gpu.stream_scope(previous):
            if not streams.order(first, then):
                self._synchronize(first, previous)

    def read(
        self, block: Block, address: int, layout: Layout, host: np.ndarray, stream: int | None
    ) -> None:
        """Wait for `stream`, by default the device, then download a view and check its block."""
        __tracebackhide__ = True
        with self.gpu.scope() as previous:
            self._wait(block, stream, previous)
            if layout.nbytes and not contents.read(self.gpu, block, address, layout, host):
                self._report(block)
            if stream is not None:
                self._sweep_if_over(self._quarantine.limit, previous)
        if self._findings:
            self._raise_findings()

    def read_elements(self, block: Block, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        __tracebackhide__ = True
        with self.gpu.scope() as previous:
            self._wait(block, None, previous)
            values = elements.read(self.gpu, addresses, dtype)
            self._report(block, content_limit=0)
        return values

    def write(
        self, block: Block, address: int, layout: Layout, host: np.ndarray, stream: int | None
    ) -> None:
        """Wait for `stream`, by default the device, then upload to a view."""
        block.from_empty = False
        with self.gpu.scope() as previous:
            if self._holds and layout.nbytes and self._write_behind(block, address, layout, host):
                return
            self._wait(block, stream, previous)
            if layout.nbytes:
                copies.upload(self.gpu, address, layout, host, held=False)
            if stream is not None:
                self._sweep_if_over(self._quarantine.limit, previous)

    def write_elements(self, block: Block, addresses: np.ndarray, values: np.ndarray) -> None:
        block.from_empty = False
        with self.gpu.scope() as previous:
            self._wait(block, None, previous)
            elements.write(self.gpu, addresses, values)

    def assign(
        self, block: Block, address: int, layout: Layout, origin: int, origin_layout: Layout
    ) -> None:
        """Wait for the device, then copy to a view from another on it."""
        block.from_empty = False
        with self.gpu.scope() as previous:
            self._wait(block, None, previous)
            if layout.nbytes:
                copies.copy(self.gpu, address, layout, origin, origin_layout)

    def copy(
        self,
        holder: object,
        stream: StreamRef,
        layout: Layout,
        resource: MemoryResource | None,
        source: tuple[Block, int, Layout],
    ) -> Lease:
        """Wait for the device, then make a new block with the values of a view."""
        with self.gpu.scope() as previous:
            self._wait(source[0], None, previous)
            lease = self.allocate(holder, stream, layout, UNFILLED, resource)
            lease.block.from_empty = source[0].from_empty
            if layout.nbytes:
                self._flush(wait=False)
                copies.copy(self.gpu, lease.block.address, layout, *source[1:])
                self._flush()
        return lease

    # Waiting

    def wait(self, stream: int | None) -> None:
        """End all holds, then wait for `stream` or for the device."""
        with self.gpu.scope() as previous:
            self._wait(None, stream, previous)

    def wait_unless_capturing(self) -> bool:
        """Wait for the device, and release nothing."""
        with self.gpu.scope() as previous:
            if self._is_capturing():
                return False
            self._synchronize(None, previous)
        return True

    def end_captures(self, others: list[int]) -> None:
        """Abandon any capture on these streams, or on another that we know of."""
        self._settle()
        with self.gpu.scope():
            for handle in {PER_THREAD, *others, *streams.known_handles()}:
                streams.end_capture(handle)

    def may_be_in_use(self, block: Block) -> bool:
        return block.checked != NEVER or not block.placement.owned or bool(self._holds)

    def _wait(self, block: Block | None, stream: int | None, previous: int) -> None:
        """A wait that the caller asked for, after which dropped memory may go."""
        if self._ended:
            self._settle()
        if stream is None or (self._unready and block in self._unready):
            stream, quarantine = None, self._quarantine
            if block and block.stream.handle != LEGACY:
                streams.refuse_capture(block.stream.handle)
            if (quarantine.prompt or quarantine.size > quarantine.limit) and self._may_release():
                with self._lock:
                    blocks = quarantine.take(quarantine.prompt)
                self._sweep(previous, blocks, quarantine.size > quarantine.limit)
        self._synchronize(stream, previous)
        if self.gpu.outbox.pending:
            self._flush()
        if block and block.state is RELEASED:
            raise _gone(block)

    def _synchronize(self, stream: int | None, previous: int) -> None:
        for heap in self._peers:
            if heap._holds:
                self.release_holds()
        unready = self._unready.copy() if self._unready and stream is None else None
        streams.synchronize(self.gpu, stream, previous)
        if unready:
            self._unready -= unready

    def _synchronize_all(self, previous: int) -> None:
        for heap in self._peers:
            with contextlib.nullcontext() if heap is self else heap.gpu.scope():
                heap._synchronize(None, previous)

    def _flush(self, wait: bool = True) -> None:
        """Finish devarray's own work, or just queue it."""
        with self._lock:
            was_busy, self._busy = self._busy, True
            try:
                self.gpu.outbox.flush() if wait else self.gpu.outbox.send()
            finally:
                self._busy = was_busy

    def _is_capturing(self) -> bool:
        for heap in self._peers:
            heap._settle()  # the stream of a dead array may have been destroyed
        return streams.is_capturing()

    # Releasing

    def _settle(self) -> None:
        """Count the leases that have ended. It makes no CUDA call."""
        ended, leases = self._ended, self._leases
        with self._lock:
            while ended:
                lease = ended.popleft()
                if lease in leases:
                    leases.remove(lease)
                    block = lease.block
                    block.claims -= 1
                    if not block.claims and block.state is LIVE:
                        block.state = DROPPED
                        block.stream.users -= 1
                        self._quarantine.add(block)

    def _may_release(self) -> bool:
        with self._lock:
            return not self._busy and next(reversed(_gc_phases)) == "stop"

    def _tidy(self, previous: int) -> None:
        """Before an allocation: free what needs no wait, and wait only as a last resort."""
        if self._ended:
            self._settle()
        quarantine = self._quarantine
        if quarantine.unused:
            self._free_unused()
        if max(quarantine.size, self._stock.spare_bytes) > quarantine.hard_limit:
            self._sweep_if_over(0, previous)

    def _free_unused(self) -> None:
        with self._lock:
            if self._may_release():
                self._free(self._quarantine.take(self._quarantine.unused))

    def _sweep_if_over(self, limit: int, previous: int) -> None:
        if self._quarantine.size >= limit and self._may_release():
            in_force = any(hold.in_force for heap in self._peers for hold in heap._holds[:])
            if not in_force and not self._is_capturing():
                self._sweep(previous, [])

    def _sweep(self, previous: int, blocks: list[Block], older_too: bool = True) -> None:
        quarantine = self._quarantine
        with self._lock:
            blocks += quarantine.take_older() if older_too else ()
        self._release(blocks, previous)
        if older_too:  # keep about as much as the next round of allocations will need
            freed = sum(block.size for block in blocks) * 9 // 8
            self._stock.trim_plain(min(max(freed, quarantine.limit), quarantine.hard_limit))

    def _release(self, blocks: list[Block], previous: int) -> None:
        """Wait, then check and free blocks that have left the quarantine."""
        try:
            self._synchronize_all(previous)
            self._inspect([block for block in blocks if block.checked != NEVER])
        except BaseException:
            with self._lock:
                for block in blocks:
                    self._quarantine.add(block)
            raise
        self._free(blocks)

    def _free(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        others, forget = [], self._watchlist.forget
        with self._changing():
            if self.gpu.outbox.pending:
                self.gpu.outbox.flush()
            for block in blocks:
                block.state, placement = RELEASED, block.placement
                if block.checked != NEVER:
                    forget(block)
                if placement.owned:
                    self._blocks.pop(block.start, None)
                if placement.quiet:
                    placement.free(block.home, block.start, block.size)
                else:
                    others.append(block)
        for block in others:
            self._unready.discard(block)
            block.placement.free(block.home, block.start, block.size)
            block.home = None  # the producer goes here, with the device current and no lock

    def drain(self, *, keep_spares: bool = True, spare_latest: bool = False) -> bool:
        """Wait for every device, and release what is held back. False if a capture forbids that."""
        quarantine = self._quarantine
        with self.gpu.scope() as previous:
            if self._is_capturing():
                self._free_unused()
                return False
            if not self._may_release():
                self._synchronize_all(previous)
                return True
            while True:  # letting a producer go can drop further arrays
                with self._lock:
                    self._settle()
                    blocks = quarantine.take_older() if spare_latest else quarantine.take_all()
                self._release(blocks, previous)
                if all(block.placement.quiet for block in blocks):
                    break
            if not keep_spares:
                with self._changing():
                    self._stock.trim_slabs()
            # The pool keeps all that is freed, which other libraries and processes may need.
            self._stock.trim(quarantine.limit // 4 if keep_spares else 0)
        return True

    def close(self, lease: Lease) -> None:
        """End a lease. If it was the last, nothing may use the memory again."""
        block = lease.block
        self._ended.append(lease)
        if block.checked != NEVER and self._any_holds():
            self.release_holds()
        self._settle()
        if block.state is DROPPED or (block.state is LIVE and self._quarantine.prompt):
            with self.gpu.scope() as previous:
                if self._may_release() and not self._is_capturing():  # else it is only a drop
                    self._retire(block, previous)

    def _retire(self, block: Block, previous: int) -> None:
        quarantine = self._quarantine
        while block.state is LIVE:  # dropped arrays that borrowed it still have claims
            with self._lock:
                borrowers = [other for other in quarantine.prompt if _lender(other) is block]
                if not [quarantine.remove(other) for other in borrowers]:
                    return
            self._release(borrowers, previous)
            self._settle()
        with self._lock:
            if block in quarantine.unused:
                return self._free_unused()
            if block.state is not DROPPED or not quarantine.remove(block):
                return
            block.state = CLOSED
        if block.spans and not block.placement.prompt and block.size <= quarantine.limit:
            return self._poison(block, previous)
        lender = _lender(block)
        was_live = lender and lender.state is LIVE
        self._release([block], previous)
        if lender and was_live:  # this may have been its last claim too
            self._settle()
            self._retire(lender, previous)

    def _poison(self, block: Block, previous: int) -> None:
        try:
            if self._quarantine.size + block.size > self._quarantine.limit:
                self._sweep(previous, [])
            self._synchronize_all(previous)  # work queued before close() is legal
            with self._changing():
                if contents.is_read_only(block):
                    self._inspect([block])
                    block.spans.pop()
                self.gpu.outbox.send()
                contents.fill(self.gpu, block.address, block.layout, poison(block.layout.dtype))
                self.gpu.outbox.flush()
                block.spans.append(contents.closed(block.layout))
        finally:
            with self._lock:
                self._quarantine.add(block)

    # Checking

    def _inspect(self, blocks: Iterable[Block], content_limit: float = math.inf) -> None:
        """Record and repair any damage to `blocks`."""
        with self._changing():
            if self.gpu.outbox.pending:
                self.gpu.outbox.flush()
            if self._repair(blocks, content_limit):
                # A long overrun runs on into the neighbours. That is the same fault.
                self._repair(list(self._blocks.values()), copies.WORTH_A_CALL)

    def _repair(self, blocks: Iterable[Block], content_limit: float) -> bool:
        count = len(self._findings)
        for block in damage.suspects(self.gpu, blocks, content_limit):
            note = _EARLIER if NEVER < block.checked < self._watchlist.round else ""
            self._findings += [report + note for report in damage.repair(self.gpu, block)]
        return len(self._findings) > count

    def _report(self, block: Block, content_limit: float = math.inf) -> None:
        __tracebackhide__ = True
        with self._lock:  # so that no other thread raises what this one finds
            self._inspect([block], content_limit)
            self._raise_findings()

    def _raise_findings(self) -> None:
        __tracebackhide__ = True
        raise_reports(self.take_findings())

    def take_findings(self) -> list[str]:
        with self._lock:
            findings, self._findings = self._findings, []
        return findings

    def check(self, *, everything: bool, new_round: bool) -> None:
        """Drain, then inspect all exposed blocks, or those that this round could have reached."""
        try:
            waited = self.drain()
        except CaptureError:  # on a stream that we could not see
            waited = False
        with self.gpu.scope():
            if not waited:
                self.release_holds()
                streams.synchronize_uncaptured()
            with self._lock:
                watchlist = self._watchlist
                if everything:
                    whole = [block for block in self._blocks.values() if block.checked != NEVER]
                    older = []
                else:
                    whole, older = list(watchlist.fresh), watchlist.older()
                for blocks, limit in ((whole, math.inf), (older, _OLDER_CONTENTS)):
                    if blocks:
                        self._inspect(blocks, limit)
                if new_round and waited:
                    watchlist.next_round()
                    older = [b for b in older if b.size <= _OLDER_CONTENTS or len(b.spans) == 2]
                    for block in whole + older:
                        block.checked = watchlist.round

    def survivors(self, test: str) -> list[Block]:
        """The blocks of the latest test that are still in use."""
        self._settle()
        if self._quarantine.size:
            self.drain()
        with self._lock:
            latest = itertools.takewhile(
                lambda block: block.origin[2] in (test, None), reversed(self._blocks.values())
            )
            return [b for b in latest if b.origin[2] == test and b.state is LIVE][::-1]

    def live_sizes(self) -> list[int]:
        self.drain()
        with self._lock:
            return [block.layout.nbytes for block in self._blocks.values() if block.state is LIVE]

    def describe_exposed(self) -> list[str]:
        return self._watchlist.describe()

    @property
    def strict_fallbacks(self) -> int:
        return self._stock.fallbacks

    @contextlib.contextmanager
    def watching_for_changes(self) -> Iterator[Callable[[], list[Block]]]:
        """The value lists the exposed blocks that have changed since the `with` block began."""
        digests: dict[Block, int] = {}

        def changed() -> list[Block]:
            self.wait_unless_capturing()
            with self.gpu.scope():
                usable = [block for block in digests if block.state in (LIVE, DROPPED)]
                return [b for b in usable if contents.digest(self.gpu, b) != digests[b]]

        self.wait_unless_capturing()
        with self.gpu.scope():
            for block in [*self.exposed, *self._watchlist.older()]:
                if block.state is LIVE:
                    digests[block] = contents.digest(self.gpu, block)
        self._digests = digests
        try:
            yield changed
        finally:
            self._digests = None

    # Holding

    def hold(self, stream: StreamRef, timeout: float) -> Hold:
        with self.gpu.scope() as previous, self.gpu.stream_scope(previous), self._lock:
            streams.refuse_capture(stream.handle)
            self._holds.append(hold := Hold(stream, timeout, self._gates))
        return hold

    def is_holding(self, hold: Hold) -> bool:
        return hold in self._holds

    def _any_holds(self) -> bool:
        return any(heap._holds for heap in self._peers)

    def _hold_on(self, handle: int, previous: int) -> Hold | None:
        with self.gpu.stream_scope(previous):
            return next((hold for hold in self._holds[:] if hold.is_on(handle)), None)

    def _deliver_behind(self, hold: Hold, block: Block, twin: Holder, plan: Plan) -> None:
        """Have the held stream copy a twin's values over the poison, and whatever came too early.

        They wait on the device, because an upload to a held stream could block.
        """
        block.from_empty, layout = twin.block.from_empty, block.layout
        runs = [(layout.low, layout.high - layout.low)]
        if plan.far_apart:
            runs = [(row * plan.pitch, plan.width) for row in range(plan.rows)]
        moves = [(block.address + at, twin.block.address + at, size) for at, size in runs]
        with self._lock:
            self._flush()
            if hold in self._holds:
                hold.queue(moves)
                hold.staged[block] = keeper = Holder(), twin
                self._claim(keeper[0], block)
                return
        for move in moves:  # it was released while we allocated
            copies.copy_now(self.gpu, *move)
        _take_over_contents(block, twin.block)

    def _write_behind(self, block: Block, address: int, layout: Layout, host: np.ndarray) -> bool:
        """Change what a held stream will deliver, so that a test's set-up does not end the hold."""
        with self._lock:
            hold = next((hold for hold in self._holds if block in hold.staged), None)
            if hold is None or block.checked != NEVER:
                return False
            address += hold.staged[block][1].block.address - block.address
            copies.upload(self.gpu, address, layout, host)
            return hold.in_force  # after a time-out, it may have been too late

    def release_holds(self, *, warn: bool = True) -> None:
        """Release every hold on every device: any wait might depend on one."""
        if not (holds := [hold for heap in self._peers for hold in heap._holds[:]]):
            return
        let_other_streams_run(holds)
        complaints = []
        for heap in self._peers:
            with heap._lock:
                complaints += [hold.open() for hold in heap._holds]
        for heap in self._peers:
            heap._finish_holds()
        if warn and (complaint := next(filter(None, complaints), None)):
            warnings.warn(complaint, HoldTimeoutWarning, stacklevel=2)

    def _finish_holds(self) -> None:
        with self._lock:
            for hold in [] if self._busy else [h for h in self._holds if not h.in_force]:
                with self._changing():
                    try:
                        hold.finish()
                        for block, (_, twin) in hold.staged.items():
                            _take_over_contents(block, twin.block)
                    finally:
                        self._holds.remove(hold)
                        hold.staged.clear()
                        hold.made.clear()


def _take_over_contents(block: Block, twin: Block) -> None:
    if contents.is_read_only(twin):
        block.spans.append(twin.spans[-1])


def _lender(block: Block) -> Block | None:
    return block.home.lender if isinstance(block.home, Loan) else None


def _gone(block: Block) -> ValueError:
    return ValueError(
        f"the array {block.layout} was garbage, and its memory has been released; "
        "a finalizer that keeps an array must keep a .copy() of it"
    )


def error_for(reports: list[str]) -> MemoryCheckError | None:
    more = [f"... and {len(reports) - 10} more"] if len(reports) > 10 else []
    return MemoryCheckError("\n".join(reports[:10] + more)) if reports else None


def raise_reports(reports: list[str]) -> None:
    __tracebackhide__ = True
    if error := error_for(reports):
        if listener := _settings.listener:
            listener(error)
        try:
            raise error
        finally:
            del error  # its traceback refers to this frame, and would keep the arrays alive
