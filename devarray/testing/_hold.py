"""A way to hold a stream still."""

import contextlib
import math

from cuda.core import Stream

from devarray._cuda.streams import StreamLike, StreamRef, stream_for
from devarray._memory.heaps import heaps


class _Held(contextlib.AbstractContextManager):
    def __init__(self, stream: StreamRef, timeout: float) -> None:
        self._heap = heaps[stream.gpu]
        self._hold = self._heap.hold(stream, timeout)

    def __enter__(self) -> Stream:
        return self._hold.stream.public()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._heap.is_holding(self._hold):
            self._heap.release_holds(warn=error is None)


def hold(stream: StreamLike, timeout: float = 2.0) -> contextlib.AbstractContextManager[Stream]:
    """Keep work on `stream` from starting until devarray reads or waits, or the block ends.

    After `timeout` seconds the hold lifts by itself, with a HoldTimeoutWarning. So does a hold
    during which no array made on the stream had its pointer taken.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout!r}; pass a positive, finite number of seconds")
    return _Held(stream_for(stream), timeout)
