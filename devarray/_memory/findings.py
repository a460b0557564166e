"""Damage that has been found and not yet reported, and the lock under which it is found."""

import functools
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, cast

from devarray import _settings
from devarray._cuda.driver import Function
from devarray._errors import MemoryCheckError, MemoryCheckErrorInPool
from devarray._memory.block import Block

_MOST_SHOWN = 10
_lock = threading.RLock()

# A report for each block and role, oldest first.
unreported: dict[tuple[Block, str], str] = {}


def locked(function: Function) -> Function:
    """Run a function under the one lock, with the collector paused so that no finalizer gets in.

    It is no context manager, because Ctrl-C could stop one before it let go of the lock.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _lock:
            if not gc.isenabled():
                return function(*args, **kwargs)
            try:
                gc.disable()
                return function(*args, **kwargs)
            finally:
                gc.enable()

    return cast(Function, call)


def _error() -> MemoryCheckError:
    reports = list(unreported.values())
    more = [f"... and {len(reports) - _MOST_SHOWN} more"] if len(reports) > _MOST_SHOWN else []
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    kind = MemoryCheckErrorInPool if "multiprocessing.pool" in callers else MemoryCheckError
    return kind("\n".join(reports[:_MOST_SHOWN] + more))


@locked
def take() -> MemoryCheckError | None:
    """All findings, for a caller that will show them itself."""
    error = _error() if unreported else None
    unreported.clear()
    return error


@locked
def raise_any(inspect: Callable[[], None] | None = None) -> None:
    """Raise all findings. No other thread can take those that `inspect` adds first."""
    __tracebackhide__ = True
    if inspect:
        inspect()
    if unreported:
        try:
            raise _error()
        except MemoryCheckError as error:
            unreported.clear()  # only now, so that Ctrl-C shows them or leaves them
            if listener := _settings.listener:
                listener(error)
            raise
