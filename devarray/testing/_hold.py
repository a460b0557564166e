"""A way to hold a stream still."""

import contextlib
import math

from cuda.core import Stream

from devarray._cuda.streams import StreamLike, stream_for
from devarray._memory.holds import Hold


def hold(stream: StreamLike, timeout: float = 2.0) -> contextlib.AbstractContextManager[Stream]:
    """Keep work on `stream` from starting until devarray reads or waits, or the block ends.

    After `timeout` seconds the hold lifts by itself, with a HoldTimeoutWarning. So does a hold
    during which no array made on the stream had its pointer taken.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout!r}; pass a positive, finite number of seconds")
    return Hold(stream_for(stream), timeout)
