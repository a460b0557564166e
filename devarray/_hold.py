"""Hold a stream still, with no kernel: it waits on a word of pinned memory."""

import ctypes
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from devarray._block import Block
from devarray._context import LEGACY, LOCK, PER_THREAD, Lane, holds
from devarray._driver import ok
from devarray._errors import HoldTimeoutWarning
from devarray._staging import Pinned

# Before a release: time for work on any stream, then for more while a default stream is busy.
_GRACE, _LONGEST_GRACE = 0.01, 0.05
_SIGEV_THREAD = 2

_free_gates: deque[int] = deque()


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


def _start_timer(gate: int, seconds: float) -> Callable[[], object]:
    """Have libc call `time(gate)`, which makes the gate non-zero. Returns how to cancel that.

    A Python thread would not do: the code under test may block with the GIL held.
    """
    libc = ctypes.CDLL("librt.so.1", use_errno=True)
    event = _SigEvent(gate, 0, _SIGEV_THREAD, ctypes.cast(libc.time, ctypes.c_void_p))
    timer = ctypes.c_void_p()
    delay = (ctypes.c_long * 4)(0, 0, *divmod(max(1, int(seconds * 1e9)), 10**9))
    if libc.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "cannot create the timer that lifts a hold")
    libc.timer_settime(timer, 0, delay, None)
    return lambda: libc.timer_delete(timer)


class Hold:
    def __init__(self, lane: Lane, timeout: float) -> None:
        self.lane, self.timeout = lane, timeout
        self.thread = threading.get_ident()
        # For each block made during the hold, a lease on the values that are on their way to it.
        self.staged: dict[Block, Any] = {}
        with LOCK, lane.gpu.current():
            # Gates are reused oldest first, long after a late timer could touch one.
            if len(_free_gates) < 64:
                page = Pinned(4096)
                _free_gates.extend(range(page.address, page.address + page.size, 8))
            gate = _free_gates.popleft()
            self.gate = ctypes.c_uint64.from_address(gate)
            self.gate.value = 0
            self.cancel_timer = _start_timer(gate, timeout)
            any_bit = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_AND
            ok(cu.cuStreamWaitValue32(lane.handle, gate, 0xFFFFFFFF, any_bit))
            self.mark()
            holds.append(self)

    def mark(self) -> None:
        """Have the release wait for all that is now queued on the stream."""
        with self.lane.gpu.current():
            self.marker = self.lane.stream.record()

    def __enter__(self) -> Any:
        return self.lane.public_stream()

    def __exit__(self, *exception: object) -> None:
        if self in holds:
            release_holds()


def hold_on(lane: Lane) -> Hold | None:
    for hold in holds[:]:
        same_stream = lane.handle != PER_THREAD or hold.thread == threading.get_ident()
        if same_stream and (hold.lane.gpu, hold.lane.handle) == (lane.gpu, lane.handle):
            return hold
    return None


def is_holding() -> bool:
    return any(not hold.gate.value for hold in holds[:])


def release_holds() -> None:
    """Release every hold: any wait might depend on one."""
    with LOCK:
        if not holds:
            return
        _let_other_streams_run()
        expired = [hold.timeout for hold in holds if hold.gate.value > 1]
        for hold in holds:
            hold.gate.value = 1
        while holds:
            hold = holds[-1]
            try:
                ok(cu.cuEventSynchronize(hold.marker.handle))
                for block, lease in hold.staged.items():
                    block.content = lease.block.content
            finally:
                hold.staged.clear()
                holds.pop().cancel_timer()
                _free_gates.append(ctypes.addressof(hold.gate))
    if expired:
        warnings.warn(
            f"a held stream was let go after {expired[0]:g} s, so this test proved nothing about "
            "stream ordering. The code under test waited on the stream, loaded a new kernel, or "
            "was slow. Warm up first: call it once, then again inside "
            "`with devarray.testing.hold(stream):`",
            HoldTimeoutWarning,
            stacklevel=2,
        )


def _let_other_streams_run() -> None:
    deadline = time.monotonic() + _LONGEST_GRACE
    time.sleep(_GRACE)
    for hold in holds:
        with hold.lane.gpu.current():
            for handle in {LEGACY, PER_THREAD} - {hold.lane.handle}:
                while cu.cuStreamQuery(handle)[0] and time.monotonic() < deadline:
                    time.sleep(0.001)
