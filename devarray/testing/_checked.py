"""Check memory on the way out of a block or a function, under any test runner."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import devarray
from devarray import _runner

if TYPE_CHECKING:
    import unittest

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class checked:
    """A context manager and decorator that calls `devarray.check()` on the way out.

    It decorates a function, a coroutine function or a `unittest.TestCase` class. It checks after
    a failure or a skip too, and the MemoryCheckError is then chained to that exception. Arrays
    that are made inside get the level `checks`, unless checks are off.
    """

    __module__ = "devarray.testing"

    def __init__(self, checks: str | None = None) -> None:
        self._checks = None if checks is None else _runner.parse_checks(checks, "checks")
        self._open: list[contextlib.AbstractContextManager] = []

    def __enter__(self) -> None:
        self._open.append(level := _runner.checks_at(self._checks))
        level.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        if error and (hint := _runner.explain_refusal(error)):
            error.add_note(hint)
        self._open.pop().__exit__(None, None, None)
        if not isinstance(error, KeyboardInterrupt):
            devarray.check()

    def __call__(self, target: Decorated) -> Decorated:
        import unittest

        if isinstance(target, type) and issubclass(target, unittest.TestCase):
            _check_each_test(target, self._checks)
            return target
        if (
            isinstance(target, type)
            or not callable(target)
            or inspect.isgeneratorfunction(target)
            or inspect.isasyncgenfunction(target)
        ):
            raise TypeError(
                f"checked() cannot tell when {target!r} has finished; decorate a plain function "
                "or a unittest.TestCase class, or put `with checked():` around the work"
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self:
                return target(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self:
                return await target(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(target) else call
        return cast(Decorated, functools.wraps(target)(wrapper))


def _check_each_test(case: "type[unittest.TestCase]", checks: str | None) -> None:
    run = case.run
    if checks:  # on the class, so that a subclass can choose another
        case._devarray_checks = checks  # type: ignore[attr-defined]

    # Not setUp(), which a subclass may replace. The first clean-up runs last, after tearDown().
    @functools.wraps(run)
    def run_checked(self: "unittest.TestCase", result: Any = None) -> Any:
        with _runner.checks_at(getattr(self, "_devarray_checks", None)):
            self.addCleanup(devarray.check)
            return run(self, result)

    case.run = run_checked  # type: ignore[method-assign]
