"""A heap's lock, which also tells a finalizer that it has interrupted a change."""

import functools
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Lock:
    """Take `mutex` to read. To write, also set `busy`, as `change` does.

    No context manager does both, because Ctrl-C could stop its Python code half-way.
    """

    __slots__ = ("mutex", "busy")

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.busy = False

    def is_interrupted(self) -> bool:
        """Whether this thread is in the middle of a change."""
        if not self.busy:
            return False
        with self.mutex:
            return self.busy


class _Guarded(Protocol):
    _lock: Lock


Owner = TypeVar("Owner", bound=_Guarded)


def change(method: Callable[[Owner, *Arguments], T]) -> Callable[[Owner, *Arguments], T]:
    """Make a method a change under its object's lock."""

    @functools.wraps(method)
    def locked(owner: Owner, /, *args: *Arguments) -> T:
        lock = owner._lock
        with lock.mutex:
            was_busy = lock.busy
            try:
                lock.busy = True
                return method(owner, *args)
            finally:
                lock.busy = was_busy

    return locked
