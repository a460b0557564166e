"""Find the MemoryCheckErrors that were raised, and then stored where nobody looked."""

import logging
import sys
import threading
import traceback

import pytest

from devarray import MemoryCheckError

# A traceback starts at the frame that last caught its error. These packages catch on others'
# behalf, so an error that starts there has reached neither the test nor pytest.
_THREAD_RUNNERS = ("threading", "concurrent", "multiprocessing")
_TEST_RUNNERS = ("unittest",)
_REPORTED = "_devarray_reported"


class Unread:
    def __init__(self) -> None:
        self._raised: list[tuple[MemoryCheckError, str]] = []
        self._lost: list[str] = []
        self._test_thread = threading.current_thread()
        self.test: pytest.Item | None = None

    def filter_asyncio_log(self, record: logging.LogRecord) -> bool:
        """A task tells of an error that nobody read only in the log, once it is garbage."""
        error = record.exc_info[1] if record.exc_info else None
        return not self.lose(error, "in an asyncio task or callback whose result nobody read")

    def lose(self, error: BaseException | None, where: str) -> bool:
        if not isinstance(error, MemoryCheckError):
            return False
        if not vars(error).get(_REPORTED):
            vars(error)[_REPORTED] = True
            self._lost.append(
                f"{error}\n  raised {where}, in {_entry_point(error)}; if an earlier test started "
                "that work, it may be at fault"
            )
        return True

    @property
    def under_unittest(self) -> bool:
        return hasattr(getattr(self.test, "cls", None), "addCleanup")

    def hear(self, error: MemoryCheckError) -> None:
        thread = threading.current_thread()
        # Keeping an error keeps its frames' arrays, so keep only one that could get lost.
        if self.under_unittest or thread is not self._test_thread:
            self._raised.append((error, thread.name))

    def forget(self, reported: BaseException | None) -> None:
        """Drop `reported` and the errors behind it, which a report shows."""
        shown = chain(reported)
        for entry in self._raised[:]:
            if entry[0] in shown:
                self._raised.remove(entry)

    def take(self, *, last: bool) -> list[str]:
        """A report of each. pytest may show unittest's errors as late as the `last` phase."""
        for entry in self._raised[:]:
            error, thread = entry
            catcher = _catcher(error)
            if catcher in _THREAD_RUNNERS:
                where = f"on the thread {thread}, where nothing caught it or read the result"
                self.lose(error, where)
            elif isinstance(error, Exception) and "multiprocessing" not in dict(_packages(error)):
                self.lose(error, "in a pool's worker, where `except Exception` can hide it")
            elif not last:
                continue
            elif catcher in _TEST_RUNNERS:
                self._lost.append(str(error))
            self._raised.remove(entry)
        reports, self._lost = self._lost, []
        return reports


class TakingOver:
    """For a `with` block: `unread` collects the findings that Python would only print."""

    def __init__(self, unread: Unread) -> None:
        self._unread = unread
        self._show_thread_error, self._show_unraisable = threading.excepthook, sys.unraisablehook

    def __enter__(self) -> None:
        threading.excepthook, sys.unraisablehook = self._thread_ended, self._unraisable

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A fixture may have set a hook of its own, or put the earlier one back.
        if threading.excepthook == self._thread_ended:
            threading.excepthook = self._show_thread_error
        if sys.unraisablehook == self._unraisable:
            sys.unraisablehook = self._show_unraisable

    def _thread_ended(self, info: threading.ExceptHookArgs) -> None:
        if not isinstance(info.exc_value, MemoryCheckError):  # `take` has those
            self._show_thread_error(info)

    def _unraisable(self, info: "sys.UnraisableHookArgs") -> None:
        if not self._unread.lose(info.exc_value, "in a finalizer, where Python ignores errors"):
            self._show_unraisable(info)


def chain(error: BaseException | None) -> list[BaseException]:
    """`error` and those that Python prints before it."""
    errors: list[BaseException] = []
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return errors


def _packages(error: BaseException) -> list[tuple[str, str]]:
    return [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_qualname)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]


def _catcher(error: BaseException) -> str | None:
    return next((package for package, _ in _packages(error)), None)


def _entry_point(error: BaseException) -> str:
    runners = (*_THREAD_RUNNERS, "asyncio")
    names = (f"{name}()" for package, name in _packages(error) if package not in runners)
    return next(names, "an unknown function")
