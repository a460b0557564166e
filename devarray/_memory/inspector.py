"""The part of a heap that checks blocks and keeps what it finds."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from devarray import _settings
from devarray._cuda.copies import WORTH_A_CALL
from devarray._cuda.devices import Gpu
from devarray._errors import MemoryCheckError
from devarray._memory import contents, damage
from devarray._memory.block import DROPPED, LIVE, NEVER, Block
from devarray._memory.lock import Lock, change
from devarray._memory.watchlist import Watchlist

_MOST_SHOWN = 10
_OLDER_CONTENTS = 1 << 20  # an older block's contents are checked after each test up to this size
_EARLIER = "\n  it was last checked before this test began, so an earlier test may be at fault"


class Inspector:
    """Its methods need the device current, unless they say otherwise."""

    def __init__(self, gpu: Gpu, lock: Lock, blocks: dict[int, Block]) -> None:
        self._gpu, self._lock, self._blocks = gpu, lock, blocks
        self.watchlist = Watchlist()
        self.round = 0  # one for each check by a test runner
        self.findings: list[str] = []
        self._digests: dict[Block, int] | None = None

    def watch(self, block: Block) -> None:
        """Its address is leaving devarray. Needs no context."""
        if self._digests is not None and block not in self._digests:
            with self._gpu.scope():
                self._digests[block] = contents.digest(self._gpu, block)
        self.watchlist.fresh.append(block)
        block.seen = self.round

    @change
    def inspect(self, blocks: Iterable[Block], content_limit: float) -> None:
        """Record and repair any damage. Contents above `content_limit` bytes are trusted."""
        self._gpu.outbox.flush()
        if self._repair(blocks, content_limit):
            # A long overrun runs on into the neighbours. That is the same fault.
            self._repair(list(self._blocks.values()), WORTH_A_CALL)

    def _repair(self, blocks: Iterable[Block], content_limit: float) -> bool:
        count = len(self.findings)
        for block in damage.suspects(self._gpu, blocks, content_limit):
            note = _EARLIER if NEVER < block.checked < self.round else ""
            self.findings += [report + note for report in damage.repair(self._gpu, block)]
        return len(self.findings) > count

    @change
    def inspect_exposed(self, everything: bool, new_round: bool) -> None:
        """Inspect all exposed blocks, or those that this round could have reached."""
        if new_round and not everything and self.watchlist.clear_if_all_released():
            self.round += 1
            return
        fresh, recent = self.watchlist.reachable()
        whole, older = (self.watchlist.everything(), []) if everything else (fresh, recent)
        for blocks, limit in ((whole, math.inf), (older, _OLDER_CONTENTS)):
            if blocks:
                self.inspect(blocks, limit)
        if new_round:
            self.round += 1
            self.watchlist.next_round(recent + fresh)
            for block in whole + [b for b in older if b.size <= _OLDER_CONTENTS or not b.more]:
                block.checked = self.round

    def report(self, block: Block, content_limit: float = math.inf) -> None:
        """Inspect a block, and raise any findings."""
        __tracebackhide__ = True
        with self._lock.mutex:  # so that no other thread raises what this one finds
            self.inspect([block], content_limit)
            reports = self.take_findings()
        raise_any(reports)

    def take_findings(self) -> list[str]:
        """Needs no context."""
        with self._lock.mutex:
            reports, self.findings = self.findings, []
        return reports

    @contextlib.contextmanager
    def watching_for_changes(self) -> Iterator[Callable[[], list[Block]]]:
        """The value lists the exposed blocks that have changed since. Needs no context."""
        gpu, reachable = self._gpu, itertools.chain(*self.watchlist.reachable())
        with gpu.scope():
            digests = {b: contents.digest(gpu, b) for b in reachable if b.state is LIVE}

        def changed() -> list[Block]:
            usable = [block for block in list(digests) if block.state in (LIVE, DROPPED)]
            with gpu.scope():
                return [block for block in usable if contents.digest(gpu, block) != digests[block]]

        self._digests = digests
        try:
            yield changed
        finally:
            self._digests = None


def error_for(reports: list[str]) -> MemoryCheckError | None:
    if not reports:
        return None
    more = [f"... and {len(reports) - _MOST_SHOWN} more"] if len(reports) > _MOST_SHOWN else []
    return MemoryCheckError("\n".join(reports[:_MOST_SHOWN] + more))


def raise_any(reports: list[str]) -> None:
    __tracebackhide__ = True
    if error := error_for(reports):
        if listener := _settings.listener:
            listener(error)
        try:
            raise error
        finally:
            del error  # its traceback refers to this frame, and would keep the arrays alive
