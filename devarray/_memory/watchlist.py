"""The blocks whose addresses have left devarray, by how recently a test could reach them."""

from devarray._memory.block import RELEASED, Block

# A caller may keep a pointer, so this many older blocks are checked after each test too.
_RECENT = 64


class Watchlist:
    """The heap's lock guards it, but for appending to `fresh`."""

    def __init__(self) -> None:
        self.fresh: list[Block] = []  # their addresses left in this round
        # Those that tests made are kept apart, so that leaks do not push out fixtures' arrays.
        self._recent: tuple[dict[Block, None], ...] = ({}, {})
        self._old: dict[Block, None] = {}
        self._released = 0  # since all of these were last cleared of released blocks

    def reachable(self) -> tuple[list[Block], list[Block]]:
        """The blocks of this round, and the recent ones."""
        fresh = {block: None for block in self.fresh[:] if block.state is not RELEASED}
        older = [block for recent in self._recent for block in recent if block not in fresh]
        return list(fresh), _unreleased(older)

    def clear_if_all_released(self) -> bool:
        """End a round in which no block is left to reach, as after most tests."""
        if any(self._recent):
            return False
        for block in self.fresh:
            if block.state is not RELEASED:
                return False
        self.fresh.clear()
        return True

    def everything(self) -> list[Block]:
        fresh, recent = self.reachable()
        return list(dict.fromkeys(_unreleased(list(self._old)) + recent + fresh))

    def note_released(self, count: int) -> None:
        self._released += count
        if self._released > (len(self.fresh) + len(self._old)) // 2 + _RECENT:
            # The latest stay, for the report of a fault through a stale pointer.
            end = max(0, len(self.fresh) - _RECENT)
            self.fresh[:end] = _unreleased(self.fresh[:end])
            self._old, self._released = dict.fromkeys(_unreleased(list(self._old))), 0

    def next_round(self, reachable: list[Block]) -> None:
        """`reachable` is in order, oldest first."""
        self._recent = ({}, {})
        self.fresh.clear()
        for block in reachable:
            recent = self._recent[block.origin[2] is None]
            recent[block] = None
            if len(recent) > _RECENT:
                self._old[oldest := next(iter(recent))] = None
                del recent[oldest]


def _unreleased(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.state is not RELEASED]
