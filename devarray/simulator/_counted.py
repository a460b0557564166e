"""Reference counts, for what several handles, mappings or graphs keep alive."""

from collections.abc import Callable


class Counted:
    """Calls `release` when the last of its holders lets go. It starts with one."""

    def __init__(self, release: Callable[[], object]) -> None:
        self._release, self._holders = release, 1

    def hold(self, count: int = 1) -> None:
        self._holders += count

    def drop(self, count: int = 1) -> None:
        self._holders -= count
        if not self._holders:
            self._release()
