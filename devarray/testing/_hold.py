"""A way to hold a stream still."""

import contextlib
import math

from devarray import _hold
from devarray._context import StreamLike, lane_for
from devarray._heap import heap_of


def hold(stream: StreamLike, timeout: float = 2.0) -> contextlib.AbstractContextManager:
    """Keep work on `stream` from starting until devarray reads or waits, or the block ends.

    After `timeout` seconds the hold lifts by itself, with a HoldTimeoutWarning.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout!r}; pass a positive, finite number of seconds")
    lane = lane_for(stream)
    heap_of(lane.gpu)  # so that check() waits for this device, and ends the hold
    return _hold.Hold(lane, timeout)
