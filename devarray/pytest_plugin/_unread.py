"""Find the MemoryCheckErrors that were raised, and then stored where nobody looked."""

import threading
import traceback

import pytest

from devarray import MemoryCheckError

# A traceback starts at the frame that last caught its error. These packages catch on others'
# behalf, so an error that starts there has reached neither the test nor pytest.
_THREAD_RUNNERS = ("threading", "concurrent", "multiprocessing")
_TEST_RUNNERS = ("unittest",)


class Unread:
    def __init__(self) -> None:
        self._raised: list[tuple[MemoryCheckError, str]] = []
        self._test_thread = threading.current_thread()
        self.test: pytest.Item | None = None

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
        reports = []
        for entry in self._raised[:]:
            error, thread = entry
            catcher = _catcher(error)
            if catcher in _THREAD_RUNNERS:
                reports.append(
                    f"{error}\n  raised on the thread {thread}, where nothing caught it or read "
                    f"the result, in {_entry_point(error)}; if an earlier test started that work, "
                    "it may be at fault"
                )
            elif not last:
                continue
            elif catcher in _TEST_RUNNERS:
                reports.append(str(error))
            self._raised.remove(entry)
        return reports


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
    return next(f"{name}()" for package, name in _packages(error) if package not in _THREAD_RUNNERS)
