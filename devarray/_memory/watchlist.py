"""Which blocks a test could have reached, at a cost that earlier tests do not raise."""

from devarray._memory.block import RELEASED, Block

# A caller may keep a pointer, so this many older blocks are checked after each test too.
_RECENT = 64


class Watchlist:
    """The heap's lock guards it, but for appending to `fresh`."""

    def __init__(self) -> None:
        self.fresh: list[Block] = []  # their addresses left in this round
        self._released = 0  # at most this many of those are gone
        # Those that tests made are kept apart, so that leaks do not push out fixtures' arrays.
        self._recent: tuple[dict[Block, None], ...] = ({}, {})

    def reachable(self) -> tuple[list[Block], list[Block]]:
        """The blocks of this round, and the older ones."""
        fresh = {block: None for block in self.fresh[:] if block.state is not RELEASED}
        older = [block for recent in self._recent for block in recent if block not in fresh]
        return list(fresh), [block for block in older if block.state is not RELEASED]

    def note_released(self, count: int) -> None:
        self._released += count
        if self._released > len(self.fresh) // 2 + _RECENT:
            # The latest stay, for the report of a fault through a stale pointer.
            end = max(0, len(self.fresh) - _RECENT)
            self.fresh[:end] = [block for block in self.fresh[:end] if block.state is not RELEASED]
            self._released = 0

    def next_round(self, reachable: list[Block]) -> None:
        """`reachable` is in order, oldest first."""
        self._recent, self._released = ({}, {}), 0
        self.fresh.clear()
        for block in reachable:
            recent = self._recent[block.origin[2] is None]
            recent[block] = None
            if len(recent) > _RECENT:
                del recent[next(iter(recent))]
