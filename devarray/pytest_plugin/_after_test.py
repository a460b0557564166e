"""Blame damaged memory and pending CUDA errors on the test that caused them."""

import threading
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from devarray import _runner
from devarray._errors import CudaError, HoldTimeoutWarning, MemoryCheckError
from devarray.pytest_plugin._options import RUN

Hook = Generator[None, Any, Any]


def _find_problem(item: pytest.Item, *, everything: bool = False) -> Exception | None:
    run = item.config.stash[RUN]
    if run.broken_by:
        return None
    try:
        return _runner.collect(everything=everything)
    except CudaError as error:
        if _runner.fatal_error():
            run.broken_by = item.nodeid
        return CudaError(f"the test left a CUDA error pending: {error}")


def _checked(item: pytest.Item, phase: str) -> Hook:
    __tracebackhide__ = True
    report_thread_error = threading.excepthook
    from_threads: list[Exception] = []

    def keep_memory_errors(info: threading.ExceptHookArgs) -> None:
        if isinstance(info.exc_value, MemoryCheckError):  # pytest would only warn
            from_threads.append(info.exc_value)
        else:
            report_thread_error(info)

    threading.excepthook = keep_memory_errors
    try:
        result = yield
    except (KeyboardInterrupt, pytest.exit.Exception):
        raise
    except BaseException as outcome:
        # Check all the same, or the next test would be blamed.
        if problem := _find_problem(item):
            if isinstance(outcome, pytest.skip.Exception):
                raise problem from None
            item.add_report_section(phase, "devarray", f"{type(problem).__name__}: {problem}")
        raise
    finally:
        threading.excepthook = report_thread_error
    if problem := _find_problem(item) or next(iter(from_threads), None):
        raise problem
    return result


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Hook:
    __tracebackhide__ = True
    _runner.attribute_to(item.nodeid)
    # A correct test must pass under `-W error` too, unless a filter names this very warning.
    if all(rule[2] is not HoldTimeoutWarning for rule in warnings.filters):
        warnings.simplefilter("always", HoldTimeoutWarning)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef) -> Hook:
    __tracebackhide__ = True
    if fixturedef.scope == "function":
        return (yield)
    test = _runner.attribute_to(None)
    try:
        return (yield)
    finally:
        _runner.attribute_to(test)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Hook:
    __tracebackhide__ = True
    return (yield from _checked(item, "call"))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Hook:
    __tracebackhide__ = True
    _runner.attribute_to(None)
    result = yield from _checked(item, "teardown")
    if nextitem is None and (problem := _find_problem(item, everything=True)):
        problem.add_note("Found at the end of the run; any test with the pointer may have done it.")
        raise problem
    return result
