"""Prove that code only queues work, and only on the stream that it was given."""

import contextlib
import zlib
from collections.abc import Callable, Iterator

import numpy as np
from cuda.core import Stream

from devarray._cuda import copies
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import relaxed
from devarray._cuda.graphs import Recording
from devarray._cuda.streams import LEGACY, StreamLike, stream_for
from devarray._errors import CaptureError
from devarray._layout import opaque
from devarray._memory import waits
from devarray._memory.block import Block
from devarray._memory.findings import locked
from devarray._memory.heap import Heap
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
    if waits.is_capturing(ref.gpu, ref.handle):
        raise ValueError("a stream is being captured already; end that capture first")
    waits.for_device(ref.gpu)
    with _watching(heap) as changed, contextlib.closing(Recording(ref)) as recording:
        try:
            yield public
        except BaseException as error:
            status = recording.end()
            if cause := isinstance(error, Exception) and _cause_of(error, status):
                raise AssertionError(f"the captured code {cause}") from error
            raise
        if status := recording.end():
            raise AssertionError(f"the captured code {_cause_of_status(status)} ({status})")
        if not waits.is_capturing(ref.gpu):
            waits.for_device(ref.gpu)
        _require_all_recorded(recording, changed)
        recording.replay()


@contextlib.contextmanager
def _watching(heap: Heap) -> Iterator[Callable[[], list[Block]]]:
    """The value lists the exported blocks that have changed since the `with` block began."""
    digests: dict[Block, int | None] = {}

    def note(block: Block) -> None:
        if block not in digests:
            digests[block] = _digest(heap.gpu, block)

    def changed() -> list[Block]:
        before = [(block, digest) for block, digest in digests.copy().items() if digest is not None]
        return [block for block, digest in before if _digest(heap.gpu, block) not in (digest, None)]

    for block in heap.reachable():
        if block.is_live:
            note(block)
    heap.on_export = note
    try:
        yield changed
    finally:
        heap.on_export = None


@relaxed
@locked
def _digest(gpu: Gpu, block: Block) -> int | None:
    """A number that changes with the elements; None if there are none to watch."""
    layout = block.layout
    is_broadcast = layout.nbytes > layout.high - layout.low  # and so may be of any size
    if block.owner is None or block.closed or is_broadcast:
        return None
    host = layout.empty()
    with gpu.scope():
        copies.download(gpu, block.address, layout, host)
    return zlib.crc32(opaque(host).ravel("K").view(np.uint8).data)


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
