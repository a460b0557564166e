"""One device's blocks: how they are made, used and checked.

Public methods take the lock and switch context. Only the release of a hold waits for a caller's
work under the lock. A finalizer may run in the middle of a change and call any of them: it then
gets memory of its own, and releases nothing.

`previous` is always the context that was current when the caller came in.
"""

import contextlib
import gc
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, TypeVarTuple

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import MemoryResource

from devarray._cuda import copies, elements, streams
from devarray._cuda.copies import SMALL_COPY
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import is_out_of_memory, ok
from devarray._cuda.pointers import CUDA, MANAGED, PINNED
from devarray._cuda.sources import PLAIN_MEMORY
from devarray._cuda.streams import WHOLE_DEVICE, StreamRef
from devarray._errors import CaptureError, OutOfMemoryError
from devarray._layout import Layout, opaque
from devarray._memory import contents, damage
from devarray._memory.block import LIVE, NEVER, Block, Holder, new_block
from devarray._memory.contents import UNFILLED, Contents, repeated
from devarray._memory.gate import Hold
from devarray._memory.inspector import Inspector, raise_any
from devarray._memory.lock import Lock, change
from devarray._memory.placements import Borrowed, Loan
from devarray._memory.plan import NO_GUARDS, READ_ONLY, Plan, Span, plan_for
from devarray._memory.reclaimer import Reclaimer
from devarray._memory.stock import Stock
from devarray._memory.waits import Waits
from devarray._settings import OFF, ON

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

_BORROWED = {kind: Borrowed(kind) for kind in (CUDA, PINNED, MANAGED)}


# What a new block is to be: plan, contents, resource, whether it is read-only, and who asks.
Request = tuple[Plan, Contents, MemoryResource | None, bool, FrameType]


class Heap:
    """The peers are those of all devices in use, as a kernel on one may use another's memory."""

    def __init__(self, gpu: Gpu, peers: list["Heap"], peer_waits: list[Waits]) -> None:
        self.gpu, self._peers = gpu, peers
        with gpu.scope():
            self._stock = Stock(gpu)
        self._lock = Lock()
        self._blocks: dict[int, Block] = {}  # owned memory, by start, oldest first
        self._waits = Waits(gpu, self._lock, peer_waits)
        self._holds = self._waits.holds
        self.inspector = Inspector(gpu, self._lock, self._blocks)
        self._reclaimer = reclaimer = Reclaimer(
            gpu, self._lock, self._blocks, self._stock, self._waits, self.inspector
        )
        self.claim, self.end, self.close = reclaimer.claim, reclaimer.end, reclaimer.close
        self.release_holds = self._waits.release_holds

    # Making

    def allocate(
        self,
        holder: object,
        stream: StreamRef,
        plan: Plan,
        values: Contents,
        resource: MemoryResource | None,
        readonly: bool = False,
        depth: int = 2,
    ) -> Block:
        """A new block, claimed until `holder` dies or is closed.

        The search for its origin starts `depth` frames up.
        """
        try:
            frame = sys._getframe(depth)
        except ValueError:  # C code is the caller, as when a thread starts
            frame = sys._getframe(1)
        layout = plan.layout
        if (
            plan.carved
            and (resource is None or resource is PLAIN_MEMORY)
            and not self._holds.active
        ):
            data: Any  # bytes or an array, for the `store` that takes it
            more: tuple[Span, ...] = ()
            if not isinstance(values, np.ndarray):
                data = repeated(values or plan.poison, 0, layout.nbytes)
            else:
                data = opaque(values) if layout.is_record else values
                if readonly:
                    data = data.tobytes("A")
                    more = (contents.read_only(layout, data),)
                elif layout.nbytes <= SMALL_COPY:
                    data = data.tobytes("A")
            front, back = guards = next(plan.guards)
            outbox, carver, lock = self.gpu.outbox, self._stock.carver, self._lock
            while True:
                with lock.mutex:  # `change`, written out because most arrays come this way
                    if lock.busy:
                        break
                    start, size = outbox.next, plan.size
                    if (end := start + size) <= outbox.limit and resource is carver.resource:
                        try:
                            lock.busy = True
                            store = plan.pack_into if type(data) is bytes else plan.assign_into
                            store(outbox.view, start - outbox.shift, front, data, back)
                            outbox.next, outbox.pending = end, True
                            slab = carver.slabs.slab
                            slab.taken[start] = size
                            block = self._blocks[start] = new_block(
                                holder, self, stream, layout, plan, start + plan.first,
                                carver.slabs, slab, start, size, guards, more, values is None,
                                frame,
                            )  # fmt: skip
                            return block
                        finally:
                            lock.busy = False
                with self.gpu.scope() as previous:
                    self._reclaimer.tidy(stream, previous)
                    self._retrying(layout, stream, previous, self._make_room, resource, size)
        request = plan, values, resource, readonly, frame
        with self.gpu.scope() as previous:
            self._reclaimer.tidy(stream, previous)
            if self._holds.active and (hold := self._holds.on(stream.handle, previous)):
                return self._make_behind(hold, holder, stream, request, previous)
            return self._make(holder, stream, request, previous)

    @change
    def _make_room(self, resource: MemoryResource | None, size: int) -> None:
        self._stock.carver.make_room(resource, size)

    def _make(
        self,
        holder: object,
        stream: StreamRef,
        request: Request,
        previous: int,
        gaps: tuple[Span, ...] = (),
    ) -> Block:
        """A block outside the slabs. A caller's resource runs its own code, so take no lock yet."""
        plan, values, resource, readonly, frame = request
        layout, place = plan.layout, self._stock.place
        placement, plan, home, start = self._retrying(
            layout, stream, previous, place, plan, resource
        )
        address, size, guards, in_place = 0, 0, NO_GUARDS, None
        more: tuple[Span, ...] = ()
        if layout.nbytes:
            address, size, more = start + plan.first, plan.footprint, gaps or plan.gaps()
            in_place = placement.guards_at(start, plan)
            guards = in_place or next(plan.guards)
            if readonly and plan.checks != OFF and isinstance(values, np.ndarray):
                more += (contents.read_only(layout, values),)
        block = new_block(
            holder, self, stream, layout, plan, address, placement, home, start, size, guards, more,
            values is None, frame,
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
                self._reclaimer.loose.add(block)
                if size:
                    self._blocks[start] = block
        return block

    def _write_spans(self, block: Block) -> None:
        if block.layout.contiguous and not self._lock.is_interrupted():
            return self._send_guards(block)
        for span in block.spans:
            if span[0].role is not READ_ONLY:
                damage.write(self.gpu, block.address, span)

    @change
    def _send_guards(self, block: Block) -> None:
        for address, guard in block.placed_guards:
            self.gpu.outbox.send(address, guard)

    def _write_values(self, block: Block, values: np.ndarray | bytes) -> None:
        """Only an upload waits. All else shares the wait at the first export."""
        if isinstance(values, np.ndarray):
            held = bool(self._waits.active_holds())
            return self._sharing_wait(copies.upload, block.address, block.layout, values, held)
        if values:
            contents.fill(self.gpu, block.address, block.layout, values)
        with self._lock.mutex:
            self.gpu.outbox.pending = True
            if self._lock.busy:  # the change that this interrupts may be a wait that has just ended
                ok(self.gpu.finish())

    def _retrying(
        self,
        layout: Layout,
        stream: StreamRef,
        previous: int,
        allocate: Callable[[*Arguments], T],
        *args: *Arguments,
    ) -> T:
        for spare_latest in (True, False, None):
            try:
                return allocate(*args)
            except Exception as error:
                is_explained = spare_latest is None and isinstance(error, OutOfMemoryError)
                if is_explained or not is_out_of_memory(error):
                    raise
            if spare_latest is not None and not self._waits.is_capturing(previous, stream.handle):
                gc.collect()
                for heap in self._peers:
                    with self._waits.on(heap.gpu):
                        heap._reclaimer.drain(
                            previous, keep_spares=False, spare_latest=spare_latest
                        )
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
            self._reclaimer.tidy(stream, previous)
            # A wait for the whole device could invalidate a capture, so that is left until later.
            if not is_ready and pending and pending != WHOLE_DEVICE:
                is_ready = self._waits.follow(pending, stream.handle, previous)
        start, end = allocation
        block = new_block(
            holder, self, stream, layout, None, address, _BORROWED[kind], loan, start, end - start,
            NO_GUARDS, (), bool(loan.lender and loan.lender.from_empty), sys._getframe(2),
        )  # fmt: skip
        self._reclaimer.loose.add(block)
        if not is_ready:
            self._waits.unready[block] = pending or WHOLE_DEVICE
        return block

    # Using

    def expose(self, block: Block) -> None:
        """Prepare for the address of `block` to leave devarray, for the first time this round."""
        if block.checked == NEVER:
            if self.gpu.outbox.pending:
                with self.gpu.current():
                    self._flush()
            block.checked = self.inspector.round
        if block.state is not LIVE:  # a finalizer is using it
            self._reclaimer.requeue(block)
        if self._waits.unready and not self._make_ready(block):
            return  # so that the next export tries again
        self.inspector.watch(block)

    def _make_ready(self, block: Block) -> bool:
        """Wait for a borrowed block's producer, if that is still due. False during a capture."""
        pending = self._waits.unready.get(block)
        return pending is None or self.wait_unless_capturing(block.stream.handle, pending)

    def order(self, first: int, then: int) -> None:
        """Have work on the stream `then` follow what is queued on `first`."""
        with self.gpu.current() as previous, self.gpu.stream_scope(previous):
            if streams.order(self.gpu, first, then):
                return
        with self.gpu.scope() as previous:
            self._waits.synchronize(first, previous)

    def read(
        self, block: Block, address: int, layout: Layout, out: np.ndarray | None, stream: int | None
    ) -> np.ndarray:
        """Wait for `stream`, by default the device, then download a view and check its block."""
        __tracebackhide__ = True
        with self.gpu.current() if stream is None else self.gpu.scope() as previous:
            self._wait(block, stream, previous)
            host, is_intact = contents.read(self.gpu, block, address, layout, out)
            if not is_intact:
                self.inspector.report(block)
            if stream is not None:
                self._sweep_if_full(block, previous)
        if self.inspector.findings:
            raise_any(self.inspector.take_findings())
        return host

    def read_elements(self, block: Block, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        __tracebackhide__ = True
        with self.gpu.current() as previous:
            self._wait(block, None, previous)
            values = elements.read(self.gpu, addresses, dtype)
            self.inspector.report(block, 0)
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
                self._sweep_if_full(block, previous)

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
        plan: Plan,
        resource: MemoryResource | None,
        source: tuple[Block, int, Layout],
    ) -> Block:
        """Wait for the device, then make a new block with the values of a view."""
        with self.gpu.current() as previous:
            self._wait(source[0], None, previous)
            block = self.allocate(holder, stream, plan, UNFILLED, resource)
            block.from_empty = source[0].from_empty
            if plan.layout.nbytes:
                self._sharing_wait(copies.copy, block.address, plan.layout, *source[1:])
        return block

    # Waiting

    def wait(self, stream: int | None) -> None:
        """End all holds, then wait for `stream` or for the device."""
        with self.gpu.scope() as previous:
            self._wait(None, stream, previous)

    def wait_unless_capturing(self, *handles: int) -> bool:
        """Wait for the device and release nothing. These streams are asked about capture too."""
        with self.gpu.scope() as previous:
            if self._waits.is_capturing(previous, *handles):
                return False
            self._waits.synchronize(None, previous)
        return True

    def may_be_in_use(self, block: Block) -> bool:
        return block.checked != NEVER or not block.placement.owned or bool(self._holds.active)

    def _wait(self, block: Block | None, stream: int | None, previous: int) -> None:
        """A wait that the caller asked for, after which dropped memory may go."""
        reclaimer, waits = self._reclaimer, self._waits
        if reclaimer.ended and reclaimer.loose:  # blocks in slabs can wait for the next export
            reclaimer.settle()
        if stream is None or (waits.unready and block in waits.unready):
            stream, quarantine = None, reclaimer.quarantine
            if quarantine.prompt or quarantine.size > quarantine.limit:
                reclaimer.release_due(previous)
            if block and block.stream.is_apart:
                waits.synchronize(block.stream.handle, previous)
        waits.synchronize(stream, previous)
        if self.gpu.outbox.pending:
            self._flush()
        if block and block.state is not LIVE:
            block.require_memory()

    def _flush(self) -> None:
        """Finish devarray's own work. There is time to count the latest drops meanwhile."""
        outbox, lock = self.gpu.outbox, self._lock
        with lock.mutex:  # `change`, written out because a finalizer must do less
            if lock.busy:
                return outbox.flush()
            try:
                lock.busy = True
                outbox.flush(self._reclaimer.count_ended)
                outbox.rewind()
            finally:
                lock.busy = False

    def _sharing_wait(self, transfer: Callable[[Gpu, *Arguments], None], *args: *Arguments) -> None:
        """Run a transfer behind the outbox, whose work is then finished too."""
        outbox = self.gpu.outbox
        if not outbox.pending:
            return transfer(self.gpu, *args)
        mark = self._start_sending()
        transfer(self.gpu, *args)
        with self._lock.mutex:
            outbox.note_finished(mark)

    @change
    def _start_sending(self) -> object:
        return self.gpu.outbox.start_and_mark()

    def _sweep_if_full(self, block: Block, previous: int) -> None:
        self._reclaimer.sweep_if_over(self._reclaimer.quarantine.limit, block.stream, previous)

    def drain(self, *, keep_spares: bool = True) -> bool:
        """Wait for every device and release what is held back. False if a capture forbids that."""
        with self.gpu.scope() as previous:
            return self._reclaimer.drain(previous, keep_spares=keep_spares)

    # Checking

    def check(
        self, everything: bool, new_round: bool, end_captures: Callable[[], None] | None = None
    ) -> None:
        """Drain, then inspect all exposed blocks, or those that this round could have reached.

        `end_captures` gets one chance to end a capture that is in the way.
        """
        with self.gpu.scope() as previous:
            waited = self._try_to_drain(previous, new_round)
            if not waited and end_captures:
                end_captures()
                waited = self._try_to_drain(previous, new_round)
            if not waited:
                self.release_holds()
                streams.synchronize_uncaptured()
            self.inspector.inspect_exposed(everything, new_round and waited)

    def _try_to_drain(self, previous: int, end_captures: bool) -> bool:
        try:
            return self._reclaimer.drain(previous)
        except CaptureError:  # on a stream that we could not see; the wait has invalidated it
            if not end_captures:
                return False
        streams.end_captures(streams.callers_handles())
        return self._try_to_drain(previous, end_captures=False)

    def survivors(self, test: str) -> list[Block]:
        """The blocks of the latest test that are still in use."""
        self._reclaimer.settle()
        if self._reclaimer.quarantine.size:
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
        self._reclaimer.settle()
        return self.inspector.watching_for_changes()

    # Holding

    def hold(self, stream: StreamRef, timeout: float) -> Hold:
        with self.gpu.scope() as previous:
            return self._holds.start(stream, timeout, previous)

    def is_holding(self, hold: Hold) -> bool:
        return hold in self._holds.active

    def _make_behind(
        self, hold: Hold, holder: object, stream: StreamRef, request: Request, previous: int
    ) -> Block:
        """Poison now, and the values once the held stream moves, over whatever came too early.

        They wait in a twin on the device, because an upload to a held stream could block.
        """
        plan, values, resource, readonly, frame = request
        layout = plan.layout
        if not layout.nbytes or (values is None and plan.checks == OFF):
            hold.made.append(block := self._make(holder, stream, request, previous))
            return block
        block = self._make(holder, stream, (plan, None, resource, False, frame), previous)
        hold.made.append(block)
        plan = plan_for(layout, OFF if plan.checks == OFF else ON, plan.alignment)
        request, twin = (plan, values, None, readonly, frame), Holder()
        no_stream = streams.default_stream(self.gpu)
        twin.block = self._make(twin, no_stream, request, previous, block.more)  # gaps move too
        twin.block.origin = *block.origin[:2], None  # it is no leak of the test's
        block.from_empty = twin.block.from_empty
        moves = [(block.address + at, twin.block.address + at, size) for at, size in plan.runs()]
        target = Holder()
        target.block = self.claim(target, block).block
        self._holds.deliver(hold, moves, target, twin)
        return block
