"""Which blocks a test could have reached, at a cost that earlier tests do not raise."""

from collections import deque

from devarray._layout import Layout
from devarray._memory.block import Block, Origin, describe_origin

# A caller may keep a pointer, so this many older blocks are checked after each test too.
_RECENT = 64


class Watchlist:
    """The heap's lock guards it."""

    def __init__(self) -> None:
        self.round = 0  # one for each check by a test runner
        self.fresh: dict[Block, None] = {}  # their addresses left in this round
        # Those that tests made are kept apart, so that leaks do not push out fixtures' arrays.
        self._recent: tuple[dict[Block, None], ...] = ({}, {})
        self._gone: deque[tuple[Layout, Origin]] = deque(maxlen=_RECENT)

    def older(self) -> list[Block]:
        return [block for recent in self._recent for block in recent if block not in self.fresh]

    def forget(self, block: Block) -> None:
        if block in self.fresh:
            del self.fresh[block]
            self._gone.append((block.layout, block.origin))
        if self.round:
            self._recent[block.origin[2] is None].pop(block, None)

    def next_round(self) -> None:
        for block in list(self.fresh):
            recent = self._recent[block.origin[2] is None]
            recent.pop(block, None)
            recent[block] = None
            if len(recent) > _RECENT:
                del recent[next(iter(recent))]
        self.fresh.clear()
        self._gone.clear()
        self.round += 1

    def describe(self) -> list[str]:
        """Each array whose address left in this round."""
        known = [*self._gone, *((block.layout, block.origin) for block in list(self.fresh))]
        return [f"{layout}, {describe_origin(origin)}" for layout, origin in known]
