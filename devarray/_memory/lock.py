"""A heap's lock, which also tells a finalizer that it has interrupted a change."""

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Lock:
    """Take `mutex` to read. To write, also set `busy`, as `change` does.

    No context manager does both, because Ctrl-C could stop its Python code half-way.
    """

    __slots__ = ("mutex", "busy")

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.busy = False

    def change(self, action: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.mutex:
            was_busy = self.busy
            try:
                self.busy = True
                return action(*args, **kwargs)
            finally:
                self.busy = was_busy

    def is_interrupted(self) -> bool:
        """Whether this thread is in the middle of a change."""
        with self.mutex:
            return self.busy


class _Guarded(Protocol):
    _lock: Lock


Owner = TypeVar("Owner", bound=_Guarded)


def change(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Make a method a change under its object's lock."""

    @functools.wraps(method)
    def locked(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return owner._lock.change(method, owner, *args, **kwargs)

    return locked
