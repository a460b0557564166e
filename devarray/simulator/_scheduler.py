"""Contexts and streams, and the order in which their work runs: the latest that CUDA allows."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from devarray.simulator._status import Refusal, Status

_ids = itertools.count(1)
_LONGEST_QUEUE = 1000  # in the worst case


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
        self.id = next(_ids)
        self.queue: deque[Work] = deque()

    def enqueue(
        self,
        action: Callable[[], object] | None = None,
        after: Iterable[Work] = (),
        gate: Callable[[], bool] | None = None,
    ) -> Work:
        if len(self.queue) >= _LONGEST_QUEUE and self.context.scheduler.worst_case:
            self.context.scheduler.finish([self.queue[0]])
        work = Work(self, action, [*after, *self.implicit_waits()], gate)
        busy = self.context.scheduler.busy
        # No call between these lines, so Ctrl-C cannot separate them.
        if self.queue:
            del busy[self]
        busy[self] = None
        self.queue.append(work)
        return work

    def implicit_waits(self) -> list[Work]:
        """A context's legacy default stream and its blocking streams wait for each other."""
        context = self.context
        legacy = context.legacy
        if self is legacy:
            tails = context.scheduler.outstanding()
            return [w for w in reversed(tails) if w.stream.blocking and w.stream.context is context]
        return [legacy.queue[-1]] if self.blocking and legacy.queue else []

    def outstanding(self) -> list[Work]:
        waits = self.implicit_waits() if self is self.context.legacy else []
        return [self.queue[-1], *waits] if self.queue else waits

    def finish(self) -> None:
        self.context.scheduler.finish(self.outstanding())


class Context:
    """A green context has a `parent`: the primary context, whose memory it shares."""

    def __init__(
        self, scheduler: "Scheduler", ordinal: int, parent: "Context | None" = None
    ) -> None:
        self.scheduler, self.ordinal, self.parent = scheduler, ordinal, parent
        self.id = next(_ids)
        self.legacy = Stream(self, blocking=False)
        self.peers: set[Context] = set()
        self.destroyed = False

    @property
    def root(self) -> "Context":
        return self.parent or self

    def covers(self, stream: Stream) -> bool:
        """Waiting for a primary context also waits for its green contexts."""
        return stream.context is self or stream.context.parent is self

    def finish(self) -> None:
        self.scheduler.finish([w for w in self.scheduler.outstanding() if self.covers(w.stream)])


class Scheduler:
    """Runs queued work when something waits for it. One fault ruins every context, for good."""

    def __init__(self, pause: threading.Condition, worst_case: bool) -> None:
        self.worst_case = worst_case
        self.busy: dict[Stream, None] = {}
        self.fault: Status | None = None
        self._pause = pause

    def outstanding(self) -> list[Work]:
        # Newest stream first: a consumer that did not wait overtakes its producer.
        return [stream.queue[-1] for stream in reversed(list(self.busy)) if stream.queue]

    def finish(self, goals: list[Work]) -> None:
        while not all([self._advance(goal) for goal in goals]):
            self._pause.wait(0.001)  # lets other threads call the driver
        self.raise_fault()

    def poll(self, goals: list[Work]) -> None:
        """Work is never ready when first asked about; it runs when asked again."""
        ready = all([goal.finished_at or (goal.polled and self._advance(goal)) for goal in goals])
        for goal in goals:
            goal.polled = True
        self.raise_fault()
        if not ready:
            raise Refusal(Status.NOT_READY)

    def raise_fault(self) -> None:
        if self.fault:
            raise Refusal(self.fault)

    def unless_ruined(
        self, action: Callable[..., object], *arguments: object
    ) -> Callable[[], object]:
        """`action` as work for a stream, which a fault before it cancels."""
        return lambda: self.fault or action(*arguments)

    def _advance(self, goal: Work, through_gates: bool = True) -> bool:
        """Run what `goal` depends on and nothing else. False if a gate is in the way."""
        goals = [goal]
        while goals:
            if goals[-1].finished_at:
                goals.pop()
                continue
            work = goals[-1].stream.queue[0]
            if work.after and (waits := [other for other in work.after if not other.finished_at]):
                goals += waits
                continue
            if work.gate and not self.fault:
                if not through_gates or not work.gate():
                    return False
                # While this stream stood still, the others had all the time they needed.
                # In the worst case, as on Windows, work starts only once it is asked about.
                for other in self.outstanding():
                    if other.polled or not self.worst_case:
                        self._advance(other, through_gates=False)
            self._run(work)
        return True

    def _run(self, work: Work) -> None:
        stream, now = work.stream, time.perf_counter()
        if work.action:
            try:
                work.action()
            except Refusal as refusal:
                self.fault = refusal.args[0]
        if not work.finished_at:  # a destructor may have waited for it meanwhile
            work.finished_at, work.action, work.after = now, None, []
            del stream.queue[0]
            if not stream.queue:
                del self.busy[stream]
