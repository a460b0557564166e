"""The part of a heap that counts leases, and checks and frees the blocks that have none."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Callable

from devarray._cuda import streams
from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok
from devarray._cuda.streams import StreamRef
from devarray._memory import collector, contents
from devarray._memory.block import CLOSED, DROPPED, LIVE, NEVER, RELEASED, Block, Lease
from devarray._memory.inspector import Inspector
from devarray._memory.lock import Lock, change
from devarray._memory.placements import Loan
from devarray._memory.plan import NO_GUARDS
from devarray._memory.quarantine import Quarantine, Queue
from devarray._memory.slabs import Slabs
from devarray._memory.stock import Stock
from devarray._memory.waits import Waits
from devarray._patterns import poison

_MOST_UNSETTLED = 256
_placement = operator.attrgetter("placement")


class Reclaimer:
    """Methods that take `previous`, the caller's context, need the device current."""

    def __init__(
        self,
        gpu: Gpu,
        lock: Lock,
        blocks: dict[int, Block],
        stock: Stock,
        waits: Waits,
        inspector: Inspector,
    ) -> None:
        self._gpu, self._lock, self._blocks = gpu, lock, blocks
        self._stock, self._waits, self._inspector = stock, waits, inspector
        self.quarantine = Quarantine(gpu.memory)
        self.loose: set[Block] = set()  # all that are in no slab
        self.ended: deque[Lease | Block] = deque()
        self.end = self.ended.append  # ends a lease, with no lock and no CUDA call
        self._leases: set[Lease] = set()

    # Leases

    def claim(self, holder: object, block: Block) -> Lease:
        """One more lease on a block."""
        if len(self.ended) > _MOST_UNSETTLED:
            self.settle()
        lease = Lease(holder, self.end)
        lease.block = block
        with self._lock.mutex:
            block.leases += 1
            self._leases.add(lease)
        return lease

    def settle(self) -> None:
        """Count the leases that have ended. It makes no CUDA call."""
        if self.ended and not self._lock.is_interrupted():
            self.count_ended()

    @change
    def count_ended(self) -> None:
        ended, leases, hold_back = self.ended, self._leases, self.quarantine.add
        while ended:
            lease = ended.popleft()
            if isinstance(lease, Block):
                block = lease
                block.held = False
            elif lease in leases:
                leases.remove(lease)
                block = lease.block
                block.leases -= 1
            else:
                continue
            if not (block.held or block.leases) and block.state is LIVE:
                block.state = DROPPED
                hold_back(block)

    @change
    def requeue(self, block: Block) -> None:
        """The address of a dropped block has left, so it now needs a wait and a check."""
        block.require_memory()
        if self.quarantine.remove(block):
            self.quarantine.add(block)

    # Sweeping

    def _may_release(self) -> bool:
        return not (self._lock.is_interrupted() or collector.is_running())

    @change
    def _take(self, take: Callable[..., list[Block]], *queue: Queue) -> list[Block]:
        """Blocks to release. Another thread may have begun to collect since `_may_release`."""
        return [] if collector.is_running() else take(*queue)

    @change
    def _hold_back(self, blocks: list[Block]) -> None:
        for block in blocks:
            self.quarantine.add(block)

    def tidy(self, stream: StreamRef, previous: int) -> None:
        """Before an allocation: free what needs no wait, and wait only as a last resort."""
        self.settle()
        quarantine = self.quarantine
        if quarantine.unused and self._may_release():
            self._free(self._take(quarantine.take, quarantine.unused))
        if (
            quarantine.size > quarantine.hard_limit
            or self._stock.spare_bytes > quarantine.hard_limit
        ):
            self.sweep_if_over(0, stream, previous)

    def release_due(self, previous: int) -> None:
        """Ahead of a device-wide wait that the caller asked for."""
        if self._may_release():
            quarantine = self.quarantine
            blocks = self._take(quarantine.take, quarantine.prompt)
            self._sweep(previous, blocks, quarantine.size > quarantine.limit)

    def sweep_if_over(self, limit: int, stream: StreamRef, previous: int) -> None:
        if self.quarantine.size >= limit and self._may_release():
            in_force = any(hold.in_force for hold in self._waits.active_holds())
            if not in_force and not self._waits.is_capturing(previous, stream.handle):
                self._sweep(previous, [])

    def _sweep(self, previous: int, blocks: list[Block], older_too: bool = True) -> None:
        quarantine = self.quarantine
        if older_too:
            self._stock.trim_spares(quarantine.limit // 4)  # these went unused since the last sweep
            blocks += self._take(quarantine.take_older)
        self._release(blocks, previous)
        self._stock.trim_spares(quarantine.hard_limit)

    def drain(self, previous: int, *, keep_spares: bool = True, spare_latest: bool = False) -> bool:
        """Wait for every device and release what is held back. False if a capture forbids that."""
        quarantine = self.quarantine
        if self._waits.is_capturing(previous):
            return False
        if not self._may_release():
            self._waits.synchronize_all(previous)
            return True
        while True:  # letting a producer go can drop further arrays
            self.count_ended()
            blocks = self._take(quarantine.take_older if spare_latest else quarantine.take_all)
            if not self._release(blocks, previous):
                break
        if not keep_spares:
            self._trim_slabs()
        # The pool keeps all that is freed, which other libraries and processes may need.
        self._stock.trim(quarantine.limit // 4 if keep_spares else 0)
        return True

    @change
    def _trim_slabs(self) -> None:
        self._stock.carver.trim()

    def _release(self, blocks: list[Block], previous: int) -> bool:
        """Wait, then check and free blocks. True if that may have run the caller's code."""
        try:
            self._waits.synchronize_all(previous)
            if exposed := [block for block in blocks if block.checked != NEVER]:
                self._inspector.inspect(exposed, math.inf)
        except BaseException:
            self._hold_back(blocks)
            raise
        return self._free(blocks)

    def _free(self, blocks: list[Block]) -> bool:
        """True if that may have run the caller's code."""
        if not blocks:
            return False
        # Callers' buffers, producers and streams go here, with the device current and no lock.
        others = self._forget(blocks)
        for block in others:
            self._waits.unready.pop(block, None)
            block.placement.free([block])
            block.home = None
        no_stream = streams.default_stream(self._gpu)
        for block in blocks:
            block.stream = no_stream
        return bool(others)

    @change
    def _forget(self, blocks: list[Block]) -> list[Block]:
        """Free what can be freed under the lock, and return the rest."""
        self._gpu.outbox.flush()
        others, owned = [], self._blocks
        for placement, same in itertools.groupby(blocks, _placement):
            group = list(same)
            for block in group:
                block.state = RELEASED
                block.more = ()
            if placement.owned:
                for block in group:
                    owned.pop(block.start, None)
            if type(placement) is not Slabs:
                self.loose.difference_update(group)
            if placement.quiet:
                placement.free(group)
            else:
                others += group
        self._inspector.watchlist.note_released(len(blocks))
        return others

    # Closing

    def close(self, block: Block, lease: Lease | Block) -> None:
        """End a lease. If it was the last, nothing may use the memory again. Needs no context."""
        self.end(lease)
        # Views that are garbage have lost their leases, but a finalizer may still use them.
        if collector.is_running_here() or self._lock.is_interrupted():
            return
        if block.checked != NEVER and self._waits.active_holds():
            self._waits.release_holds()
        self.count_ended()
        if block.state is DROPPED or (block.state is LIVE and self.quarantine.prompt):
            with self._gpu.scope() as previous:
                if not self._waits.is_capturing(previous, block.stream.handle):  # else only a drop
                    self._retire(block, previous)

    def _retire(self, block: Block, previous: int) -> None:
        while block.state is LIVE and (borrowers := self._take_borrowers(block)):
            self._release(borrowers, previous)
            self.count_ended()
        if not self._mark_closed(block):
            return
        if block.checked == NEVER and block.placement.quiet:
            self._free([block])
            return
        is_watched = block.guards is not NO_GUARDS and not block.placement.prompt
        if is_watched and block.size <= self.quarantine.limit:
            return self._poison(block, previous)
        lender = _lender(block)
        was_live = lender and lender.state is LIVE
        self._release([block], previous)
        if lender and was_live:  # this may have been its last claim too
            self.count_ended()
            self._retire(lender, previous)

    @change
    def _take_borrowers(self, block: Block) -> list[Block]:
        """The dropped arrays that borrowed it, and still have claims through their producers."""
        borrowers = [other for other in list(self.quarantine.prompt) if _lender(other) is block]
        return [other for other in borrowers if self.quarantine.remove(other)]

    @change
    def _mark_closed(self, block: Block) -> bool:
        """True for one caller only, and only if no lease is left."""
        if is_ours := block.state is DROPPED and self.quarantine.remove(block):
            block.state = CLOSED
        return is_ours

    def _poison(self, block: Block, previous: int) -> None:
        try:
            self.sweep_if_over(self.quarantine.limit - block.size, block.stream, previous)
            self._waits.synchronize_all(previous)  # work queued before close() is legal
            self._overwrite_closed(block)
        finally:
            self._hold_back([block])

    @change
    def _overwrite_closed(self, block: Block) -> None:
        if contents.is_read_only(block):
            self._inspector.inspect([block], math.inf)
            block.more = block.more[:-1]
        self._gpu.outbox.start()
        contents.fill(self._gpu, block.address, block.layout, poison(block.layout.dtype))
        ok(self._gpu.finish())
        block.more += (contents.closed(block.layout),)


def _lender(block: Block) -> Block | None:
    home = block.home
    return home.lender if isinstance(home, Loan) else None
