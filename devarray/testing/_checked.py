"""Check memory on the way out of a block or a function, under any test runner."""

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
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(outer := _runner.checks())
        if self._checks and outer != "off":  # compute-sanitizer needs them to stay off
            _runner.set_checks(self._checks)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        if error and (hint := _runner.explain_refusal(error)):
            error.add_note(hint)
        self._restore()
        if not isinstance(error, KeyboardInterrupt):
            devarray.check()

    def _restore(self) -> None:
        outer = self._outer.pop()
        if self._checks:
            _runner.set_checks(outer)

    def __call__(self, target: Decorated) -> Decorated:
        import unittest

        if isinstance(target, type) and issubclass(target, unittest.TestCase):
            _check_each_test(target, self)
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


def _check_each_test(case: "type[unittest.TestCase]", checking: checked) -> None:
    run = case.run

    # Not setUp(), which a subclass may replace. The first clean-up runs last, after tearDown().
    @functools.wraps(run)
    def run_checked(self: "unittest.TestCase", result: Any = None) -> Any:
        checking.__enter__()
        try:
            self.addCleanup(devarray.check)
            return run(self, result)
        finally:
            checking._restore()

    case.run = run_checked  # type: ignore[method-assign]
