"""The part of a heap that holds streams still, and delivers values behind them."""

import warnings
from collections.abc import Iterable

import numpy as np

from devarray._cuda import copies, streams
from devarray._cuda.devices import Gpu
from devarray._cuda.streams import StreamRef
from devarray._errors import HoldTimeoutWarning
from devarray._layout import Layout
from devarray._memory import contents
from devarray._memory.block import NEVER, Block, Holder, callers_level
from devarray._memory.gate import Gates, Hold, let_other_streams_run
from devarray._memory.lock import Lock, change

Move = tuple[int, int, int]  # to, from, size


class Holds:
    """Its methods need the device current. `previous` is the caller's context."""

    def __init__(self, gpu: Gpu, lock: Lock) -> None:
        self._gpu, self._lock, self._gates = gpu, lock, Gates()
        self.active: list[Hold] = []

    @change
    def start(self, stream: StreamRef, timeout: float, previous: int) -> Hold:
        self._gates.prepare()
        with self._gpu.stream_scope(previous):
            streams.refuse_capture(stream.handle)
            hold = Hold(stream, timeout, self._gates)
            self.active.append(hold)  # first, so that any wait from now on releases it
            hold.start()
        return hold

    def on(self, handle: int, previous: int) -> Hold | None:
        with self._gpu.stream_scope(previous):
            return next((hold for hold in self.active[:] if hold.is_on(handle)), None)

    @change
    def queue(self, hold: Hold, moves: Iterable[Move]) -> bool:
        """Have the release wait for these and all else on the stream. False if it has ended."""
        self._gpu.outbox.flush()
        if is_active := hold in self.active:
            hold.queue(moves)
        return is_active

    @change
    def deliver(self, hold: Hold, moves: list[Move], target: Holder, twin: Holder) -> None:
        """Copy from a twin once the held stream moves. Both holders live until then."""
        if self.queue(hold, moves):
            hold.staged[target.block] = target, twin
            return
        for move in moves:
            copies.copy_now(self._gpu, *move)
        _take_over_contents(target.block, twin.block)

    @change
    def write_behind(self, block: Block, address: int, layout: Layout, host: np.ndarray) -> bool:
        """Change what a held stream will deliver, so that a test's set-up does not end the hold."""
        hold = next((hold for hold in self.active if block in hold.staged), None)
        if hold is None or block.checked != NEVER:
            return False
        address += hold.staged[block][1].block.address - block.address
        with self._gpu.scope():
            copies.upload(self._gpu, address, layout, host)
        return hold.in_force  # after a time-out, it may have been too late

    @change
    def _open(self) -> list[str | None]:
        return [hold.open() for hold in self.active]

    @change
    def _finish(self) -> None:
        for hold in [hold for hold in self.active if not hold.in_force]:
            try:
                hold.finish()
                for target, twin in hold.staged.values():
                    _take_over_contents(target.block, twin.block)
            finally:
                self.active.remove(hold)
                hold.staged.clear()
                hold.made.clear()


def release(devices: list[Holds], warn: bool) -> None:
    """Release every hold on every device: any wait might depend on one. Needs no context."""
    if not (active := [hold for holds in devices for hold in holds.active[:]]):
        return
    let_other_streams_run(active)
    complaints = [complaint for holds in devices for complaint in holds._open() if complaint]
    for holds in devices:
        if not holds._lock.is_interrupted():
            holds._finish()
    if warn and complaints:
        warnings.warn(complaints[0], HoldTimeoutWarning, stacklevel=callers_level())


def _take_over_contents(block: Block, twin: Block) -> None:
    if contents.is_read_only(twin):
        block.more += twin.more[-1:]
