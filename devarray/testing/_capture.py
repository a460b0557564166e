"""Prove that code only queues work, and only on the stream that it was given."""

import contextlib
from collections.abc import Callable, Iterator

from cuda.core import Stream

from devarray._cuda.graphs import Recording, is_recording
from devarray._cuda.streams import LEGACY, StreamLike, stream_for
from devarray._errors import CaptureError
from devarray._memory.block import Block
from devarray._memory.heaps import heaps

_FORBIDDEN = (
    "waited on the host, or made a call that capture forbids, such as cuMemAlloc or cuMemFree"
)
# By the end of the name that the driver and the runtime give each error.
_CAUSES = {
    "UNJOINED": "left a side stream unjoined; make the stream wait for an event on it",
    "ISOLATION": "made a call that capture forbids: it waited for work from outside the capture",
    "IMPLICIT": "made a call that capture forbids: it used the legacy default stream",
    "UNSUPPORTED": _FORBIDDEN,
    "INVALIDATED": _FORBIDDEN,
}
_ELSEWHERE = "did its work on some other stream"


@contextlib.contextmanager
def capture(stream: StreamLike) -> Iterator[Stream]:
    """Record the block's work on `stream` into a CUDA graph, and replay it on the way out.

    Raises AssertionError if the code waited on the host, made a call that capture forbids, left a
    side stream unjoined, or did its work on some other stream.
    """
    __tracebackhide__ = True
    ref = stream_for(stream)
    if stream is None or ref.handle == LEGACY:
        raise ValueError("the legacy default stream cannot be captured; pass a stream of your own")
    heap, public = heaps[ref.gpu], ref.public()
    # In this order, as the wait would invalidate a capture that the heap does not know of.
    if is_recording(ref) or not heap.wait_unless_capturing():
        raise ValueError("a stream is being captured already; end that capture first")
    with heap.watching_for_changes() as changed, contextlib.closing(Recording(ref)) as recording:
        try:
            yield public
        except BaseException as error:
            status = recording.end()
            if cause := isinstance(error, Exception) and _cause_of(error, status):
                raise AssertionError(f"the captured code {cause}") from error
            raise
        if status := recording.end():
            raise AssertionError(f"the captured code {_cause_of_status(status)} ({status})")
        heap.wait_unless_capturing()
        _require_all_recorded(recording, changed)
        recording.replay()


def _named_cause(text: str) -> str | None:
    words = text.upper().replace("_", "")
    named = (cause for name, cause in _CAUSES.items() if f"STREAMCAPTURE{name}" in words)
    return next(named, None)


def _cause_of_status(status: str) -> str:
    if status == "CUDA_ERROR_ILLEGAL_STATE":
        return "ended the capture itself"
    return _named_cause(status) or _FORBIDDEN


def _cause_of(error: Exception, status: str | None) -> str | None:
    """None if the error has nothing to do with the capture."""
    if isinstance(error, CaptureError):
        return "waited on the host, to read or write an array"
    cause = _named_cause(str(error))
    # After an exception, a side stream may be unjoined through no fault of its own.
    if not cause and status and "UNJOINED" not in status:
        cause = _cause_of_status(status)
    return cause and f"{cause} ({type(error).__name__}: {error})"


def _require_all_recorded(recording: Recording, changed: Callable[[], list[Block]]) -> None:
    __tracebackhide__ = True
    reports = [
        f"\n  {block.layout} changed before the replay, {block.describe_origin()}"
        for block in changed()
    ]
    if recording.is_empty:
        raise AssertionError(f"nothing was recorded, so the code {_ELSEWHERE}{''.join(reports)}")
    if reports:
        raise AssertionError(f"the captured code {_ELSEWHERE}{''.join(reports)}")
