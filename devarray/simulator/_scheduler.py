"""Streams, and the order in which their work runs: the latest that CUDA allows."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from threading import Condition

from devarray.simulator._status import Refusal, Status


class Work:
    """One entry in a stream. `gate`, if given, must return true before the stream moves on."""

    __slots__ = ("stream", "action", "after", "gate", "finished_at", "polled")

    def __init__(
        self,
        stream: "Stream",
        action: Callable[[], object] | None,
        after: list["Work"],
        gate: Callable[[], bool] | None,
    ) -> None:
        self.stream, self.action, self.after, self.gate = stream, action, after, gate
        self.finished_at = 0.0
        self.polled = False


class Stream:
    def __init__(self, context: "Context", blocking: bool, priority: int = 0) -> None:
        self.context, self.blocking, self.priority = context, blocking, priority
        self.queue: deque[Work] = deque()

    def enqueue(
        self,
        action: Callable[[], object] | None = None,
        after: Iterable[Work] = (),
        gate: Callable[[], bool] | None = None,
    ) -> Work:
        work = Work(self, action, [*after, *self.implicit_waits()], gate)
        # No call between these lines, so Ctrl-C cannot separate them.
        if self.queue:
            del self.context.busy[self]
        self.context.busy[self] = None
        self.queue.append(work)
        return work

    def implicit_waits(self) -> list[Work]:
        """The legacy default stream and blocking streams wait for each other."""
        legacy = self.context.legacy
        if self is legacy:
            return [s.queue[-1] for s in list(self.context.busy) if s.blocking and s.queue]
        return [legacy.queue[-1]] if self.blocking and legacy.queue else []

    def outstanding(self) -> list[Work]:
        waits = self.implicit_waits() if self is self.context.legacy else []
        return [self.queue[-1], *waits] if self.queue else waits


class Context:
    """A device's primary context."""

    def __init__(self, ordinal: int, pause: Condition) -> None:
        self.ordinal, self.pause = ordinal, pause
        self.legacy = Stream(self, blocking=False)
        self.busy: dict[Stream, None] = {}
        self.error: Status | None = None

    def outstanding(self) -> list[Work]:
        # Newest stream first: a consumer that did not wait overtakes its producer.
        return [stream.queue[-1] for stream in reversed(list(self.busy)) if stream.queue]

    def finish(self, goals: list[Work]) -> None:
        while not all([_advance(goal) for goal in goals]):
            self.pause.wait(0.001)  # lets other threads call the driver
        self.raise_error()

    def poll(self, goals: list[Work]) -> None:
        """Work is never ready when first asked about; it runs when asked again."""
        ready = all([goal.finished_at or (goal.polled and _advance(goal)) for goal in goals])
        for goal in goals:
            goal.polled = True
        self.raise_error()
        if not ready:
            raise Refusal(Status.NOT_READY)

    def raise_error(self) -> None:
        if self.error:
            raise Refusal(self.error)


def _advance(goal: Work, through_gates: bool = True) -> bool:
    """Run what `goal` depends on and nothing else. False if a gate is in the way."""
    goals = [goal]
    while goals:
        if goals[-1].finished_at:
            goals.pop()
            continue
        stream = goals[-1].stream
        work = stream.queue[0]
        if waits := [other for other in work.after if not other.finished_at]:
            goals += waits
            continue
        if work.gate:
            if not through_gates or not work.gate():
                return False
            # While this stream stood still, the others had all the time they needed.
            for other in stream.context.outstanding():
                _advance(other, through_gates=False)
        _run(work)
    return True


def _run(work: Work) -> None:
    stream, now = work.stream, time.perf_counter()
    if work.action and not stream.context.error:
        try:
            work.action()
        except Refusal as refusal:
            stream.context.error = refusal.args[0]
    if not work.finished_at:  # a destructor may have waited for it meanwhile
        work.finished_at, work.action, work.after = now, None, []
        del stream.queue[0]
        if not stream.queue:
            del stream.context.busy[stream]
