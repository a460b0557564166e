"""Holding a stream still, and delivering new arrays' values behind the hold.

It takes no kernel: the stream waits on a *gate*, a word of pinned memory. An array that is made on
a held stream starts as poison. Its values wait in a *twin* on the device, because an upload to a
held stream could block, and are copied over once the stream moves.
"""

import ctypes
import itertools
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable
from traceback import walk_stack
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import MemoryResource, Stream

from devarray._cuda import copies, streams, system
from devarray._cuda.devices import Scope
from devarray._cuda.driver import ok, relaxed
from devarray._cuda.staging import Pinned
from devarray._cuda.streams import LEGACY, NO_TIMING, PER_THREAD, WHOLE_DEVICE, StreamRef
from devarray._errors import CaptureError, HoldTimeoutWarning
from devarray._layout import Layout
from devarray._memory import damage, far_apart, waits
from devarray._memory.block import Block, Origin, is_go_between
from devarray._memory.findings import locked
from devarray._memory.guards import Alignment, Plan
from devarray._memory.heap import Values
from devarray._memory.heaps import heaps
from devarray._settings import OFF, ON

# Before a release: time for work on any stream, then for more while a default stream is busy.
_GRACE, _LONGEST_GRACE = 0.01, 0.05
_GATE = 16  # bytes
_OPENED = 1  # a time-out stores more
_ANY_BIT = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_AND

_PROVED_NOTHING = "so this test proved nothing about stream ordering."
_TIMED_OUT = (
    f"a held stream was let go after {{:g}} s, {_PROVED_NOTHING} The code under test waited on "
    "the stream, loaded a new kernel, or was slow. Warm up first: call it once, then again inside "
    "`with devarray.testing.hold(stream):`"
)
_UNUSED = (
    f"no array made on a held stream had its pointer taken during the hold, {_PROVED_NOTHING} "
    "Make the arrays with stream=, and read or close none until the code under test has run"
)

_gates: deque[int] = deque()  # reused oldest first, long after a late timer could touch one
_active: list["Hold"] = waits.holds  # type: ignore[assignment]


class _Delivery(NamedTuple):
    twin: Block
    leases: tuple[object, object]  # both blocks must last until the copy has run


class Hold:
    """Holds a stream from now until any wait, or the end of a `with` block."""

    @relaxed
    @locked
    def __init__(self, stream: StreamRef, timeout: float) -> None:
        self._stream, self._timeout, self._thread = stream, timeout, threading.get_ident()
        self._heap = heaps[stream.gpu]
        self.made: list[Block] = []
        self.deliveries: dict[Block, _Delivery] = {}
        if len(_gates) < 64:
            with stream.gpu.scope():  # the primary context, as the page must outlive any other
                page = Pinned(4096)
            _gates.extend(range(page.address, page.address + page.size, _GATE))
        with stream.gpu.callers_scope():
            streams.refuse_capture(stream.handle)
            self._context = streams.context_of(stream.handle)
        gate = _gates.popleft()
        self._gate = ctypes.c_uint32.from_address(gate)
        self._gate.value = 0
        with Scope(self._context):
            self._marker = ok(cu.cuEventCreate(NO_TIMING))
            self._cancel_timer = system.start_timer(gate, timeout)
            _active.append(self)  # first, so that any wait from now on releases it
            ok(cu.cuStreamWaitValue32(stream.handle, gate, 2**32 - 1, _ANY_BIT))
        self.queue([])

    def __enter__(self) -> Stream:
        return self._stream.public()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self in _active:
            self.release_all(warn=error is None)

    @property
    def in_force(self) -> bool:
        return not self._gate.value

    def is_on(self, stream: StreamRef) -> bool:
        if stream.handle != self._stream.handle:
            return False
        with stream.gpu.callers_scope():  # each context has default streams of its own
            is_same = streams.context_of(stream.handle) == self._context
        return is_same and (stream.handle != PER_THREAD or self._thread == threading.get_ident())

    @locked
    def queue(self, moves: Iterable[tuple[int, int, int]]) -> bool:
        """Queue each copy (to, from, size), and have the release wait for all on the stream.

        False if the hold has been released already.
        """
        if self not in _active:
            return False
        with Scope(self._context):
            for move in moves:
                ok(cu.cuMemcpyAsync(*move, self._stream.handle))
            ok(cu.cuEventRecord(self._marker, self._stream.handle))
        return True

    @relaxed
    def release_all(self, warn: bool) -> None:
        """Release every hold, and wait until the values have arrived."""
        holds = _active[:]  # so that their streams go outside the lock
        _let_other_streams_run(holds)
        complaints = _open_and_finish()
        if warn and complaints:
            modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
            level = 1 + len(list(itertools.takewhile(is_go_between, modules)))
            warnings.warn(complaints[0], HoldTimeoutWarning, stacklevel=level)

    def _open(self) -> str | None:
        """Let the stream go. The result says why the hold proved nothing, if it did not."""
        before, self._gate.value = self._gate.value, _OPENED
        if before > _OPENED:
            return _TIMED_OUT.format(self._timeout)
        return None if before or any(block.exported for block in self.made) else _UNUSED

    def _finish(self) -> None:
        try:
            with Scope(self._context):
                ok(cu.cuEventSynchronize(self._marker))
            for block, delivery in self.deliveries.items():
                block.contents = delivery.twin.contents
        finally:
            _active.remove(self)
            self._cancel_timer()
            _gates.append(ctypes.addressof(self._gate))
            cu.cuEventDestroy(self._marker)
            self.deliveries, self.made = {}, []

    def _busy_streams(self, handles: Iterable[int]) -> list[int]:
        with Scope(self._context):
            askable = [h for h in handles if h != self._stream.handle and not streams.capture_of(h)]
            return [handle for handle in askable if cu.cuStreamQuery(handle)[0]]


def _let_other_streams_run(holds: list[Hold]) -> None:
    """Give work that was launched on the wrong stream time to go wrong."""
    deadline = time.monotonic() + _LONGEST_GRACE
    for hold in holds:  # Windows may start a stream's work only once it has been asked about
        of_arrays = [block.stream for block in hold._heap.reachable() if block.is_live]
        hold._busy_streams({*streams.visible_handles(), *(s.handle for s in of_arrays if s)})
    time.sleep(_GRACE)
    for hold in holds:
        while hold._busy_streams([LEGACY, PER_THREAD]) and time.monotonic() < deadline:
            time.sleep(0.001)


@locked
def _open_and_finish() -> list[str]:
    complaints = [hold._open() for hold in _active]  # all first, as one may wait for another
    for hold in _active[:]:
        hold._finish()
    return [complaint for complaint in complaints if complaint]


def _hold_on(stream: StreamRef) -> Hold | None:
    return next((hold for hold in _active[::-1] if hold.is_on(stream)), None)


@relaxed
def allocate(
    plan: Plan,
    values: Values,
    stream: StreamRef,
    origin: Origin,
    resource: MemoryResource | None,
    readonly: bool,
) -> tuple[Block, object]:
    """`Heap.allocate`. On a held stream the values come late, over whatever came too early."""
    gpu, heap, layout = stream.gpu, heaps[stream.gpu], plan.layout
    if not (hold := _hold_on(stream)):
        return heap.allocate(plan, values, stream, origin, resource, readonly)
    block, lease = heap.allocate(plan, None, stream, origin, resource)
    block.from_empty, block.made_on_hold = values is None, True
    hold.made.append(block)
    if not layout.nbytes or (values is None and plan.checks == OFF):
        return block, lease
    plan = Plan(layout, OFF if plan.checks == OFF else ON, plan.alignment)
    default = streams.default_stream(gpu)
    twin, twins_lease = heap.allocate(plan, values, default, origin, None, readonly)
    twin.gaps = block.gaps  # they are copied too
    with gpu.scope():
        for span in twin.gaps:
            damage.write(gpu, twin, span)
    gpu.flush()
    is_far_apart = plan.alignment is Alignment.FAR_APART
    runs = far_apart.runs(plan) if is_far_apart else [(layout.low, layout.high - layout.low)]
    moves = [(block.address + at, twin.address + at, size) for at, size in runs]
    _deliver(hold, block, _Delivery(twin, (lease, twins_lease)), moves)
    return block, lease


@locked
def _deliver(
    hold: Hold, block: Block, delivery: _Delivery, moves: list[tuple[int, int, int]]
) -> None:
    if hold.queue(moves):
        hold.deliveries[block] = delivery
        return
    with hold._heap.gpu.scope():  # another thread has released the hold meanwhile
        for move in moves:
            copies.copy_now(hold._heap.gpu, *move)
    block.contents = delivery.twin.contents


@relaxed
@locked
def write_behind(block: Block, address: int, layout: Layout, host: np.ndarray) -> bool:
    """Change what a held stream will deliver, so that a test's set-up does not end the hold.

    False if the write has yet to be done in the ordinary way.
    """
    hold = next((hold for hold in _active if block in hold.deliveries), None)
    if hold is None or block.exported:
        return False
    gpu, twin = hold._heap.gpu, hold.deliveries[block].twin
    with gpu.scope():
        copies.upload(gpu, twin.address + address - block.address, layout, host)
    return hold.in_force  # after a time-out, it may have been too late


def follow(producer: int, stream: StreamRef) -> bool:
    """Wait for a producer's stream or, if `stream` is held, have that do the waiting.

    False if the wait must be left until later, because it could invalidate a graph capture.
    """
    if producer == WHOLE_DEVICE:
        return False
    if not (hold := _hold_on(stream)):
        try:
            waits.for_stream(stream.gpu, producer)
            return True
        except CaptureError:
            pass
    if producer != stream.handle:
        with stream.gpu.callers_scope():
            streams.order(producer, stream.handle)
    return hold is not None and hold.queue([])
