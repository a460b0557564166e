"""One hold. It takes no kernel: the stream waits on a gate, a word of pinned memory."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Iterable

from cuda.bindings import driver as cu

from devarray._cuda import system
from devarray._cuda.devices import Scope
from devarray._cuda.driver import ok
from devarray._cuda.staging import Pinned
from devarray._cuda.streams import LEGACY, NO_TIMING, PER_THREAD, StreamRef, capture_of, context_of
from devarray._memory.block import NEVER, Block, Holder

# Before a release: time for work on any stream, then for more while a default stream is busy.
_GRACE, _LONGEST_GRACE = 0.01, 0.05
_GATE = 16
_OPENED = 1  # a time-out stores more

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


class Gates:
    """Words to wait on. They are reused oldest first, long after a late timer could touch one."""

    def __init__(self) -> None:
        self._free: deque[int] = deque()

    def prepare(self) -> None:
        """Needs the primary context current, as the pages must outlive any other."""
        if len(self._free) < 64:
            page = Pinned(4096)
            self._free.extend(range(page.address, page.address + page.size, _GATE))

    def take(self) -> int:
        return self._free.popleft()

    def give(self, address: int) -> None:
        self._free.append(address)


class Hold:
    """The heap's lock guards it. Make it with the caller's context current."""

    def __init__(self, stream: StreamRef, timeout: float, gates: Gates) -> None:
        self.stream, self.context = stream, context_of(stream.handle)
        self.made: list[Block] = []
        # For each of those, a claim on it and one on the values that are on their way to it.
        self.staged: dict[Block, tuple[Holder, Holder]] = {}
        self._timeout, self._gates, self._thread = timeout, gates, threading.get_ident()
        self._gate = ctypes.c_uint32.from_address(gates.take())
        self._gate.value = 0
        with Scope(self.context):
            self._marker = ok(cu.cuEventCreate(NO_TIMING))
        self._cancel_timer = system.start_timer(ctypes.addressof(self._gate), timeout)

    def start(self) -> None:
        gate, any_bit = self._gate, cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_AND
        with Scope(self.context):
            ok(
                cu.cuStreamWaitValue32(
                    self.stream.handle, ctypes.addressof(gate), 2**32 - 1, any_bit
                )
            )
        self.queue()

    @property
    def in_force(self) -> bool:
        return not self._gate.value

    def is_on(self, handle: int) -> bool:
        """Whether it holds the stream that this handle means in the current context."""
        if handle != self.stream.handle or context_of(handle) != self.context:
            return False
        return handle != PER_THREAD or self._thread == threading.get_ident()

    def queue(self, copies: Iterable[tuple[int, int, int]] = ()) -> None:
        """Queue each copy (to, from, size), and have the release wait for all on the stream."""
        with Scope(self.context):
            for copy in copies:
                ok(cu.cuMemcpyAsync(*copy, self.stream.handle))
            ok(cu.cuEventRecord(self._marker, self.stream.handle))

    def open(self) -> str | None:
        """Let the stream go. The result says why the hold proved nothing, if it did not."""
        before, self._gate.value = self._gate.value, _OPENED
        if before:
            return _TIMED_OUT.format(self._timeout) if before != _OPENED else None
        return _UNUSED if all(block.checked == NEVER for block in self.made) else None

    def finish(self) -> None:
        """Wait until the values have arrived. Call once, after `open`."""
        self._cancel_timer()
        self._gates.give(ctypes.addressof(self._gate))
        with Scope(self.context):
            try:
                ok(cu.cuEventSynchronize(self._marker))
            finally:
                cu.cuEventDestroy(self._marker)


def _is_busy(handle: int) -> bool:
    return not capture_of(handle) and bool(cu.cuStreamQuery(handle)[0])


def let_other_streams_run(holds: list[Hold]) -> None:
    """Give work that was launched on the wrong stream time to go wrong."""
    deadline = time.monotonic() + _LONGEST_GRACE
    time.sleep(_GRACE)
    for hold in holds:
        with Scope(hold.context):
            for handle in {LEGACY, PER_THREAD} - {hold.stream.handle}:
                while _is_busy(handle) and time.monotonic() < deadline:
                    time.sleep(0.001)
