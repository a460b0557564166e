"""Stream capture: which streams record, and which calls that forbids."""

import itertools
import threading
from collections.abc import Iterable

from devarray.simulator._graphs import Graph, Node, Operation
from devarray.simulator._scheduler import Context, Stream
from devarray.simulator._status import Refusal, Status, require

# CUstreamCaptureMode
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
_ids = itertools.count(1)


class Capture:
    """One recording. `tips` has each stream in it, and the nodes that its next one will follow."""

    def __init__(self, origin: Stream, mode: int) -> None:
        self.origin, self.mode, self.thread = origin, mode, threading.current_thread()
        self.id = next(_ids)
        self.graph = Graph()
        self.tips: dict[Stream, list[Node]] = {origin: []}
        self.valid = True
        self.answers: dict[Stream, object] = {}  # C arrays that a query has lent to its caller

    def record(self, stream: Stream, operation: Operation) -> None:
        node = Node(operation, self.tips[stream])
        self.graph.nodes.append(node)
        self.tips[stream] = [node]

    def follow(self, stream: Stream, nodes: list[Node]) -> None:
        self.tips[stream] = list(dict.fromkeys([*self.tips.get(stream, ()), *nodes]))

    def is_joined(self) -> bool:
        reached = set(self.tips[self.origin])
        for node in reversed(self.graph.nodes):
            if node not in reached:
                return False
            reached.update(node.after)
        return True


class _ThreadMode(threading.local):
    mode = GLOBAL


class Captures:
    """The captures in progress."""

    def __init__(self) -> None:
        self.active: list[Capture] = []
        self.thread = _ThreadMode()

    def of(self, stream: Stream) -> Capture | None:
        for capture in self.active:
            if stream in capture.tips:
                return capture
        return None

    def recording(self, stream: Stream) -> Capture | None:
        """The capture that takes work sent to `stream` now. Refuses a stream that takes none."""
        if not self.active:
            return None
        invalidate(self.blocking(stream), Status.STREAM_CAPTURE_IMPLICIT)
        capture = self.of(stream)
        require(not capture or capture.valid, Status.STREAM_CAPTURE_INVALIDATED)
        return capture

    def submit(self, stream: Stream, operation: Operation) -> None:
        if capture := self.recording(stream):
            capture.record(stream, operation)
        else:
            operation(stream)

    def blocking(self, stream: Stream) -> list[Capture]:
        """The captures that `stream` would depend on, by being a legacy default stream."""
        context = stream.context
        if stream is not context.legacy:
            return []
        return [c for c in self.active if any(s.blocking and s.context is context for s in c.tips)]

    def forbid_unsafe_call(self) -> None:
        """Refuse a call that a replay would not repeat, where the modes say so."""
        if self.active and (mode := self.thread.mode) != RELAXED:
            here = threading.current_thread()
            invalidate(
                capture
                for capture in self.active
                if (capture.thread is here and capture.mode != RELAXED)
                or capture.mode == mode == GLOBAL
            )

    def forbid_on(self, stream: Stream) -> None:
        """Refuse, in every mode, a call that cannot be recorded."""
        if capture := self.recording(stream):
            invalidate([capture])

    def forbid_in(self, context: Context) -> None:
        """Refuse, in every mode, a wait for a context in which a stream records."""
        if self.active:
            invalidate(c for c in self.active if any(map(context.covers, c.tips)))


def invalidate(
    captures: Iterable[Capture], status: Status = Status.STREAM_CAPTURE_UNSUPPORTED
) -> None:
    """If there are any `captures`, spoil them and refuse the call."""
    if spoiled := list(captures):
        for capture in spoiled:
            capture.valid = False
        raise Refusal(status)
