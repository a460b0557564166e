"""One device's blocks: how they are made, used, checked and released.

Public methods take the lock and switch context. Only the release of a hold waits for a caller's
work under the lock. A finalizer may run in the middle of a change and call any of them: it then
gets memory of its own, and releases nothing.

`previous` is always the context that was current when the caller came in.
"""

import contextlib
import gc
import itertools
import operator
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import MemoryResource

from devarray import _settings
from devarray._cuda import copies, elements, streams
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import is_out_of_memory
from devarray._cuda.pointers import CUDA, MANAGED, PINNED
from devarray._cuda.sources import PLAIN_MEMORY
from devarray._cuda.staging import SMALL_BUFFER
from devarray._cuda.streams import WHOLE_DEVICE, StreamRef
from devarray._errors import CaptureError, OutOfMemoryError
from devarray._layout import Layout, opaque
from devarray._memory import collector, contents, damage, holds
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
    new_block,
)
from devarray._memory.contents import UNFILLED, Contents, repeated
from devarray._memory.gate import Hold
from devarray._memory.inspector import Inspector, raise_any
from devarray._memory.lock import Lock, change
from devarray._memory.placements import Borrowed, Loan
from devarray._memory.plan import NO_GUARDS, READ_ONLY, Alignment, Plan, Span, plan_for
from devarray._memory.quarantine import Quarantine, Queue
from devarray._memory.slabs import Slabs
from devarray._memory.stock import Stock
from devarray._patterns import poison
from devarray._settings import OFF, ON

P = ParamSpec("P")
T = TypeVar("T")

_MOST_UNSETTLED = 256
_SMALL_COPY = 16 << 10  # up to this size, bytes objects are the quickest way to a staging buffer
_BORROWED = {kind: Borrowed(kind) for kind in (CUDA, PINNED, MANAGED)}
_NO_SWITCH = contextlib.nullcontext()
_placement = operator.attrgetter("placement")


class Request(NamedTuple):
    """What a new block is to be."""

    plan: Plan
    serial: int
    origin: Origin
    resource: MemoryResource | None
    values: Contents
    readonly: bool


class Heap:
    """`peers` has the heaps of all devices in use, as a kernel on one may use another's memory."""

    def __init__(self, gpu: Gpu, peers: list["Heap"]) -> None:
        self.gpu, self._peers = gpu, peers
        with gpu.scope():
            self._stock = Stock(gpu)
        self._lock = Lock()
        self._blocks: dict[int, Block] = {}  # owned memory, by start, oldest first
        self._loose: set[Block] = set()  # all that are in no slab
        self._leases: set[Lease] = set()
        self._ended: deque[Lease | Block] = deque()
        self.end = self._ended.append  # ends a lease, with no lock and no CUDA call
        # Borrowed blocks for which the device has yet to be waited for, with the producer's stream.
        self._unready: dict[Block, int] = {}
        self._quarantine = Quarantine(gpu.memory)
        self._holds = holds.Holds(gpu, self._lock)
        self.inspector = Inspector(gpu, self._lock, self._blocks)
        self._serials = itertools.count()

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
    ) -> Block:
        """A new block, claimed until `holder` dies or is closed."""
        checks, test = _settings.policy
        origin, serial = caller(3, test), next(self._serials)
        plan = plan_for(layout, checks, alignment)
        if (
            plan.carved
            and not self._holds.active
            and (resource is None or resource is PLAIN_MEMORY)
        ):
            data: bytes | np.ndarray
            more: tuple[Span, ...] = ()
            if isinstance(values, np.ndarray):
                data = opaque(values) if layout.is_record else values
                if readonly or layout.nbytes <= _SMALL_COPY:
                    data = data.tobytes("A")
                    if readonly:
                        more = (contents.read_only(layout, data),)
            else:
                data = repeated(values or plan.poison, 0, layout.nbytes)
            guards, size, outbox = plan.guards(serial), plan.size, self.gpu.outbox
            slabs = self._stock.slabs if resource is None else self._stock.plain_slabs
            while True:
                with self._lock.mutex:  # `change`, written out because most arrays come this way
                    if self._lock.busy:
                        break
                    at = outbox.used
                    if size <= slabs.room and at + size <= SMALL_BUFFER:
                        try:
                            self._lock.busy = True
                            home, start = slabs.place(plan)
                            if type(data) is bytes:
                                plan.pack_into(outbox.view, at, guards[0], data, guards[1])
                            else:
                                contents.stage(outbox.view, at, plan, guards, data)
                            outbox.commit(at, size, home, start)
                            block = self._blocks[start] = new_block(
                                holder, self, stream, layout, start + plan.first, slabs, home,
                                start, size, guards, more, origin, values is None,
                            )  # fmt: skip
                            return block
                        finally:
                            self._lock.busy = False
                with self.gpu.scope() as previous:
                    self._tidy(stream, previous)
                    self._retrying(layout, stream, previous, self._make_room, slabs, size)
        request = Request(plan, serial, origin, resource, values, readonly)
        with self.gpu.scope() as previous:
            self._tidy(stream, previous)
            if self._holds.active and (hold := self._holds.on(stream.handle, previous)):
                return self._make_behind(hold, holder, stream, request, previous)
            return self._make(holder, stream, request, previous)

    @change
    def _make_room(self, slabs: Slabs, size: int) -> None:
        if self.gpu.outbox.used + size > SMALL_BUFFER:
            self.gpu.outbox.flush()
        slabs.find_room(size)

    def _make(self, holder: object, stream: StreamRef, request: Request, previous: int) -> Block:
        """A block outside the slabs. A caller's resource runs its own code, so take no lock yet."""
        plan, serial, origin, resource, values, readonly = request
        layout, place = plan.layout, self._stock.place
        placement, plan, home, start = self._retrying(
            layout, stream, previous, place, plan, resource
        )
        address, size, guards, in_place = 0, 0, NO_GUARDS, None
        more: tuple[Span, ...] = ()
        if layout.nbytes:
            address, size, more = start + plan.first, plan.footprint, plan.gaps(serial)
            in_place = placement.guards_at(start, plan)
            guards = in_place or plan.guards(serial)
            if readonly and plan.checks != OFF and isinstance(values, np.ndarray):
                more += (contents.read_only(layout, values),)
        block = new_block(
            holder, self, stream, layout, address, placement, home, start, size, guards, more,
            origin, values is None,
        )  # fmt: skip
        try:
            if size:
                if (more or not in_place) and guards is not NO_GUARDS:
                    self._write_spans(block)
                unset = UNFILLED if plan.checks == OFF else plan.poison
                self._write_values(block, unset if values is None else values)
        except BaseException:
            block.guards, block.more = NO_GUARDS, ()
            raise
        finally:
            with self._lock.mutex:
                self._loose.add(block)
                if size:
                    self._blocks[start] = block
        return block

    def _write_spans(self, block: Block) -> None:
        if block.layout.contiguous and not self._lock.is_interrupted():
            front, back = block.guards
            parts = (block.address - len(front), front), (block.address + block.layout.nbytes, back)
            return self._lock.change(self.gpu.outbox.send, parts)
        for span in block.spans:
            if span[0].role is not READ_ONLY:
                damage.write(self.gpu, block.address, span)

    def _write_values(self, block: Block, values: np.ndarray | bytes) -> None:
        """Only an upload waits. All else shares the wait at the first export."""
        if isinstance(values, np.ndarray):
            return copies.upload(self.gpu, block.address, block.layout, values, self._any_holds())
        if values:
            contents.fill(self.gpu, block.address, block.layout, values)
        with self._lock.mutex:
            self.gpu.outbox.pending = True

    def _retrying(
        self,
        layout: Layout,
        stream: StreamRef,
        previous: int,
        allocate: Callable[P, T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        for spare_latest in (True, False, None):
            try:
                return allocate(*args, **kwargs)
            except Exception as error:
                is_explained = spare_latest is None and isinstance(error, OutOfMemoryError)
                if is_explained or not is_out_of_memory(error):
                    raise
            if spare_latest is not None and not self._is_capturing(previous, stream.handle):
                gc.collect()
                for heap in self._peers:
                    with self._on(heap):
                        heap._drain(previous, keep_spares=False, spare_latest=spare_latest)
        _, free, total = cu.cuMemGetInfo()
        raise OutOfMemoryError(
            f"Out of memory allocating {layout.nbytes:,} bytes for {layout}: device "
            f"{self.gpu.ordinal} has {free:,} of {total:,} bytes free; close arrays that you no "
            "longer need"
        )

    def block_at(self, address: int, allocation: int) -> Block | None:
        """Our guarded block around `address`, within the allocation that the driver knows of."""
        block = self._blocks.get(self._stock.start_of(address, allocation))
        if block and block.guards is not NO_GUARDS:
            end = block.address + block.layout.high + len(block.guards[1])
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
        allocation: tuple[int, int],
        pending: int | None,
    ) -> Block:
        """Wrap foreign memory between the two addresses of `allocation`, after `pending` work."""
        is_ready = pending is None or not layout.nbytes
        with self.gpu.scope() as previous:
            self._tidy(stream, previous)
            # A wait for the whole device could invalidate a capture, so that is left until later.
            if not is_ready and pending and pending != WHOLE_DEVICE:
                is_ready = self._follow(pending, stream.handle, previous)
        start, end = allocation
        block = new_block(
            holder, self, stream, layout, address, _BORROWED[kind], loan, start, end - start,
            NO_GUARDS, (), caller(3, None), bool(loan.lender and loan.lender.from_empty),
        )  # fmt: skip
        self._loose.add(block)
        if not is_ready:
            self._unready[block] = pending or WHOLE_DEVICE
        return block

    def _follow(self, pending: int, stream: int, previous: int) -> bool:
        """Wait for a producer's stream; during a hold, have `stream` do so. False in a capture."""
        hold = self._holds.on(stream, previous) if self._holds.active else None
        if not hold:
            with contextlib.suppress(CaptureError):
                self._synchronize(pending, previous)
                return True
        with self.gpu.stream_scope(previous):
            if pending != stream:
                streams.order(pending, stream)
        return hold is not None and self._holds.queue(hold)

    def claim(self, holder: object, block: Block) -> Lease:
        """One more lease on a block."""
        if len(self._ended) > _MOST_UNSETTLED:
            self._settle()
        lease = Lease(holder, self.end)
        lease.block = block
        with self._lock.mutex:
            block.leases += 1
            self._leases.add(lease)
        return lease

    # Using

    def expose(self, block: Block) -> None:
        """Prepare for the address of `block` to leave devarray, for the first time this round."""
        if block.checked == NEVER:
            if self.gpu.outbox.pending:
                with self.gpu.current():
                    self._flush()
            block.checked = self.inspector.round
        if block.state is not LIVE:  # a finalizer is using it
            self._lock.change(self._requeue, block)
        pending = self._unready.get(block) if self._unready else None
        if pending is None or self.wait_unless_capturing(block.stream.handle, pending):
            self.inspector.watch(block)

    def _requeue(self, block: Block) -> None:
        if block.state is RELEASED:
            raise _gone(block)
        if self._quarantine.remove(block):
            self._quarantine.add(block)

    def order(self, first: int, then: int) -> None:
        """Have work on the stream `then` follow what is queued on `first`."""
        with self.gpu.current() as previous, self.gpu.stream_scope(previous):
            if streams.order(first, then):
                return
        with self.gpu.scope() as previous:
            self._synchronize(first, previous)

    def read(
        self, block: Block, address: int, layout: Layout, host: np.ndarray, stream: int | None
    ) -> None:
        """Wait for `stream`, by default the device, then download a view and check its block."""
        __tracebackhide__ = True
        with self.gpu.current() if stream is None else self.gpu.scope() as previous:
            self._wait(block, stream, previous)
            if layout.nbytes and not contents.read(self.gpu, block, address, layout, host):
                self.inspector.report(block)
            if stream is not None:
                self._sweep_if_over(self._quarantine.limit, block.stream, previous)
        if self.inspector.findings:
            raise_any(self.inspector.take_findings())

    def read_elements(self, block: Block, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        __tracebackhide__ = True
        with self.gpu.current() as previous:
            self._wait(block, None, previous)
            values = elements.read(self.gpu, addresses, dtype)
            self.inspector.report(block, content_limit=0)
        return values

    def write(
        self, block: Block, address: int, layout: Layout, host: np.ndarray, stream: int | None
    ) -> None:
        """Wait for `stream`, by default the device, then upload to a view."""
        block.from_empty = False
        with self.gpu.current() if stream is None else self.gpu.scope() as previous:
            if (
                self._holds.active
                and layout.nbytes
                and self._holds.write_behind(block, address, layout, host)
            ):
                return
            self._wait(block, stream, previous)
            if layout.nbytes:
                copies.upload(self.gpu, address, layout, host, held=False)
            if stream is not None:
                self._sweep_if_over(self._quarantine.limit, block.stream, previous)

    def write_elements(self, block: Block, addresses: np.ndarray, values: np.ndarray) -> None:
        block.from_empty = False
        with self.gpu.current() as previous:
            self._wait(block, None, previous)
            elements.write(self.gpu, addresses, values)

    def assign(
        self, block: Block, address: int, layout: Layout, origin: int, origin_layout: Layout
    ) -> None:
        """Wait for the device, then copy to a view from another on it."""
        block.from_empty = False
        with self.gpu.current() as previous:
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
    ) -> Block:
        """Wait for the device, then make a new block with the values of a view."""
        with self.gpu.current() as previous:
            self._wait(source[0], None, previous)
            block = self.allocate(holder, stream, layout, UNFILLED, resource)
            block.from_empty = source[0].from_empty
            if layout.nbytes:
                self._flush(wait=False)
                copies.copy(self.gpu, block.address, layout, *source[1:])
        return block

    # Waiting

    def wait(self, stream: int | None) -> None:
        """End all holds, then wait for `stream` or for the device."""
        with self.gpu.scope() as previous:
            self._wait(None, stream, previous)

    def wait_unless_capturing(self, *handles: int) -> bool:
        """Wait for the device and release nothing. These streams are asked about capture too."""
        with self.gpu.scope() as previous:
            if self._is_capturing(previous, *handles):
                return False
            self._synchronize(None, previous)
        return True

    def may_be_in_use(self, block: Block) -> bool:
        return block.checked != NEVER or not block.placement.owned or bool(self._holds.active)

    def _wait(self, block: Block | None, stream: int | None, previous: int) -> None:
        """A wait that the caller asked for, after which dropped memory may go."""
        if self._ended and self._loose:  # blocks in slabs are counted when a slab fills up
            self._settle()
        if stream is None or (self._unready and block in self._unready):
            stream, quarantine = None, self._quarantine
            if (quarantine.prompt or quarantine.size > quarantine.limit) and self._may_release():
                blocks = self._take(quarantine.take, quarantine.prompt)
                self._sweep(previous, blocks, quarantine.size > quarantine.limit)
            if block and block.stream.is_apart:
                self._synchronize(block.stream.handle, previous)
        self._synchronize(stream, previous)
        if self.gpu.outbox.pending:
            self._flush()
        if block and block.state is RELEASED:
            raise _gone(block)

    def _synchronize(self, stream: int | None, previous: int) -> None:
        for heap in self._peers:
            if heap._holds.active:
                self.release_holds()
        unready = list(self._unready) if self._unready and stream is None else ()
        streams.synchronize(self.gpu, stream, previous)
        for block in unready:
            self._unready.pop(block, None)

    def _on(self, peer: "Heap") -> contextlib.AbstractContextManager:
        return _NO_SWITCH if peer is self else peer.gpu.scope()

    def _synchronize_all(self, previous: int) -> None:
        for heap in self._peers:
            with self._on(heap):
                heap._synchronize(None, previous)

    def _flush(self, wait: bool = True) -> None:
        """Finish devarray's own work, or just queue it."""
        self._lock.change(self.gpu.outbox.flush, wait)

    def _is_capturing(self, previous: int, *handles: int) -> bool:
        for heap in self._peers:
            with self._on(heap), heap.gpu.stream_scope(previous):
                if streams.is_capturing(handles if heap is self else ()):
                    return True
        return False

    # Releasing

    def _settle(self) -> None:
        """Count the leases that have ended. It makes no CUDA call."""
        if self._ended and not self._lock.is_interrupted():
            self._count_ended()

    @change
    def _count_ended(self) -> None:
        ended, hold_back = self._ended, self._quarantine.add
        while ended:
            lease = ended.popleft()
            if isinstance(lease, Block):
                block = lease
                block.held = False
            elif lease in self._leases:
                self._leases.remove(lease)
                block = lease.block
                block.leases -= 1
            else:
                continue
            if not (block.held or block.leases) and block.state is LIVE:
                block.state = DROPPED
                hold_back(block)

    def _may_release(self) -> bool:
        return not (self._lock.is_interrupted() or collector.is_running())

    @change
    def _take(self, take: Callable[..., list[Block]], *queue: Queue) -> list[Block]:
        """Blocks to release. Another thread may have begun to collect since `_may_release`."""
        return [] if collector.is_running() else take(*queue)

    def _tidy(self, stream: StreamRef, previous: int) -> None:
        """Before an allocation: free what needs no wait, and wait only as a last resort."""
        self._settle()
        quarantine = self._quarantine
        if quarantine.unused and self._may_release():
            self._free(self._take(quarantine.take, quarantine.unused))
        if max(quarantine.size, self._stock.spare_bytes) > quarantine.hard_limit:
            self._sweep_if_over(0, stream, previous)

    def _sweep_if_over(self, limit: int, stream: StreamRef, previous: int) -> None:
        if self._quarantine.size >= limit and self._may_release():
            in_force = any(hold.in_force for heap in self._peers for hold in heap._holds.active[:])
            if not in_force and not self._is_capturing(previous, stream.handle):
                self._sweep(previous, [])

    def _sweep(self, previous: int, blocks: list[Block], older_too: bool = True) -> None:
        quarantine = self._quarantine
        if older_too:
            self._stock.trim_spares(quarantine.limit // 4)  # these went unused since the last sweep
            blocks += self._take(quarantine.take_older)
        self._release(blocks, previous)
        self._stock.trim_spares(quarantine.hard_limit)

    def _release(self, blocks: list[Block], previous: int) -> None:
        """Wait, then check and free blocks that have left the quarantine."""
        try:
            self._synchronize_all(previous)
            if exposed := [block for block in blocks if block.checked != NEVER]:
                self.inspector.inspect(exposed)
        except BaseException:
            for block in blocks:
                self._lock.change(self._quarantine.add, block)
            raise
        self._free(blocks)

    def _free(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        # Callers' buffers, producers and streams go here, with the device current and no lock.
        for block in self._forget(blocks):
            self._unready.pop(block, None)
            block.placement.free([block])
            block.home = None
        no_stream = streams.default_stream(self.gpu)
        for block in blocks:
            block.stream = no_stream

    @change
    def _forget(self, blocks: list[Block]) -> list[Block]:
        """Free what can be freed under the lock, and return the rest."""
        if self.gpu.outbox.pending:
            self.gpu.outbox.flush()
        others, pop = [], self._blocks.pop
        for placement, same in itertools.groupby(blocks, _placement):
            group = list(same)
            for block in group:
                block.state = RELEASED
                block.more = ()
                if placement.owned:
                    pop(block.start, None)
            if type(placement) is not Slabs:
                self._loose.difference_update(group)
            if placement.quiet:
                placement.free(group)
            else:
                others += group
        self.inspector.watchlist.note_released(len(blocks))
        return others

    def drain(self, *, keep_spares: bool = True) -> bool:
        """Wait for every device and release what is held back. False if a capture forbids that."""
        with self.gpu.scope() as previous:
            return self._drain(previous, keep_spares=keep_spares)

    def _drain(
        self, previous: int, *, keep_spares: bool = True, spare_latest: bool = False
    ) -> bool:
        quarantine = self._quarantine
        if self._is_capturing(previous):
            return False
        if not (self._ended or quarantine.size or not keep_spares) or not self._may_release():
            self._synchronize_all(previous)
            return True
        while True:  # letting a producer go can drop further arrays
            self._count_ended()
            blocks = self._take(quarantine.take_older if spare_latest else quarantine.take_all)
            self._release(blocks, previous)
            if all(placement.quiet for placement in set(map(_placement, blocks))):
                break
        if not keep_spares:
            self._lock.change(self._stock.trim_slabs)
        # The pool keeps all that is freed, which other libraries and processes may need.
        self._stock.trim(quarantine.limit // 4 if keep_spares else 0)
        return True

    def close(self, block: Block, lease: Lease | Block) -> None:
        """End a lease. If it was the last, nothing may use the memory again."""
        self.end(lease)
        # Views that are garbage have lost their leases, but a finalizer may still use them.
        if collector.is_running_here() or self._lock.is_interrupted():
            return
        if block.checked != NEVER and self._any_holds():
            self.release_holds()
        self._count_ended()
        if block.state is DROPPED or (block.state is LIVE and self._quarantine.prompt):
            with self.gpu.scope() as previous:
                if not self._is_capturing(previous, block.stream.handle):  # else it is only a drop
                    self._retire(block, previous)

    def _retire(self, block: Block, previous: int) -> None:
        while block.state is LIVE and (borrowers := self._take_borrowers(block)):
            self._release(borrowers, previous)
            self._count_ended()
        if not self._mark_closed(block):
            return
        if block.checked == NEVER and block.placement.quiet:
            return self._free([block])
        is_watched = block.guards is not NO_GUARDS and not block.placement.prompt
        if is_watched and block.size <= self._quarantine.limit:
            return self._poison(block, previous)
        lender = _lender(block)
        was_live = lender and lender.state is LIVE
        self._release([block], previous)
        if lender and was_live:  # this may have been its last claim too
            self._count_ended()
            self._retire(lender, previous)

    @change
    def _take_borrowers(self, block: Block) -> list[Block]:
        """The dropped arrays that borrowed it, and still have claims through their producers."""
        borrowers = [other for other in list(self._quarantine.prompt) if _lender(other) is block]
        return [other for other in borrowers if self._quarantine.remove(other)]

    @change
    def _mark_closed(self, block: Block) -> bool:
        """True for one caller only, and only if no lease is left."""
        if is_ours := block.state is DROPPED and self._quarantine.remove(block):
            block.state = CLOSED
        return is_ours

    def _poison(self, block: Block, previous: int) -> None:
        try:
            self._sweep_if_over(self._quarantine.limit - block.size, block.stream, previous)
            self._synchronize_all(previous)  # work queued before close() is legal
            self._overwrite_closed(block)
        finally:
            self._lock.change(self._quarantine.add, block)

    @change
    def _overwrite_closed(self, block: Block) -> None:
        if contents.is_read_only(block):
            self.inspector.inspect([block])
            block.more = block.more[:-1]
        self.gpu.outbox.flush(wait=False)
        contents.fill(self.gpu, block.address, block.layout, poison(block.layout.dtype))
        self.gpu.outbox.flush()
        block.more += (contents.closed(block.layout),)

    # Checking

    def check(self, *, everything: bool, new_round: bool) -> None:
        """Drain, then inspect all exposed blocks, or those that this round could have reached."""
        with self.gpu.scope() as previous:
            if not (waited := self._try_to_drain(previous, end_captures=new_round)):
                self.release_holds()
                streams.synchronize_uncaptured()
            self.inspector.inspect_exposed(everything, new_round and waited)

    def _try_to_drain(self, previous: int, end_captures: bool) -> bool:
        try:
            return self._drain(previous)
        except CaptureError:  # on a stream that we could not see; the wait has invalidated it
            if not end_captures:
                return False
        streams.end_captures(streams.callers_handles())
        return self._try_to_drain(previous, end_captures=False)

    def survivors(self, test: str) -> list[Block]:
        """The blocks of the latest test that are still in use."""
        self._settle()
        if self._quarantine.size:
            self.drain()
        with self._lock.mutex:
            latest = itertools.takewhile(
                lambda block: block.origin[2] in (test, None), reversed(self._blocks.values())
            )
            return [b for b in latest if b.origin[2] == test and b.state is LIVE][::-1]

    def live_sizes(self) -> list[int]:
        self.drain()
        return [b.layout.nbytes for b in list(self._blocks.values()) if b.state is LIVE]

    def describe_exposed(self) -> list[str]:
        return [f"{b.layout}, {b.describe_origin()}" for b in self.inspector.watchlist.fresh[:]]

    @property
    def strict_fallbacks(self) -> int:
        return self._stock.fallbacks

    def watching_for_changes(self) -> contextlib.AbstractContextManager[Callable[[], list[Block]]]:
        """The value lists the exposed blocks that have changed since the `with` block began."""
        self._settle()
        return self.inspector.watching_for_changes()

    # Holding

    def hold(self, stream: StreamRef, timeout: float) -> Hold:
        with self.gpu.scope() as previous:
            return self._holds.start(stream, timeout, previous)

    def is_holding(self, hold: Hold) -> bool:
        return hold in self._holds.active

    def release_holds(self, *, warn: bool = True) -> None:
        """On every device."""
        holds.release([heap._holds for heap in self._peers], warn)

    def _any_holds(self) -> bool:
        return any([heap._holds.active for heap in self._peers])

    def _make_behind(
        self, hold: Hold, holder: object, stream: StreamRef, request: Request, previous: int
    ) -> Block:
        """Poison now, and the values once the held stream moves, over whatever came too early.

        They wait in a twin on the device, because an upload to a held stream could block.
        """
        plan, layout = request.plan, request.plan.layout
        if not layout.nbytes or (request.values is None and plan.checks == OFF):
            hold.made.append(block := self._make(holder, stream, request, previous))
            return block
        block = self._make(holder, stream, request._replace(values=None, readonly=False), previous)
        hold.made.append(block)
        plan = plan_for(layout, OFF if plan.checks == OFF else ON, plan.alignment)
        request = request._replace(plan=plan, origin=(*request.origin[:2], None), resource=None)
        twin = Holder()
        twin.block = self._make(twin, streams.default_stream(self.gpu), request, previous)
        block.from_empty = twin.block.from_empty
        moves = [(block.address + at, twin.block.address + at, size) for at, size in plan.runs()]
        target = Holder()
        target.block = self.claim(target, block).block
        self._holds.deliver(hold, moves, target, twin)
        return block


def _lender(block: Block) -> Block | None:
    home = block.home
    return home.lender if isinstance(home, Loan) else None


def _gone(block: Block) -> ValueError:
    return ValueError(
        f"the array {block.layout} was garbage, and its memory has been released; "
        "a finalizer that keeps an array must keep a .copy() of it"
    )
