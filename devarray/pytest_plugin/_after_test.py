"""Blame damaged memory, pending CUDA errors and leaks on the test that caused them."""

import gc
import sys
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from devarray import _settings
from devarray._errors import CudaError, MemoryCheckError
from devarray.pytest_plugin._options import RUN

Hook = Generator[None, Any, Any]


def _heaps() -> list[Any]:
    module = sys.modules.get("devarray._heap")
    return list(module.heaps.values()) if module else []


def _find_problem(item: pytest.Item, *, everything: bool = False) -> Exception | None:
    run = item.config.stash[RUN]
    if run.broken_by or not _heaps():
        return None
    from devarray._heap import check_arrays

    try:
        check_arrays(everything=everything)
    except MemoryCheckError as error:
        return error.with_traceback(None)
    except CudaError as error:
        try:
            check_arrays(everything=False)
        except CudaError:
            run.broken_by = item.nodeid
        return CudaError(f"the test left a CUDA error pending: {error}")
    return None


def _checked(item: pytest.Item, phase: str) -> Hook:
    __tracebackhide__ = True
    try:
        result = yield
    except (KeyboardInterrupt, pytest.exit.Exception):
        raise
    except BaseException:
        # Check all the same, or the next test would be blamed.
        if problem := _find_problem(item):
            item.add_report_section(phase, "devarray", f"{type(problem).__name__}: {problem}")
        raise
    if problem := _find_problem(item):
        raise problem
    return result


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Hook:
    __tracebackhide__ = True
    _settings.current_test = item.nodeid
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef) -> Hook:
    __tracebackhide__ = True
    test = _settings.current_test
    if fixturedef.scope != "function":
        _settings.current_test = None
    try:
        return (yield)
    finally:
        _settings.current_test = test


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Hook:
    __tracebackhide__ = True
    return (yield from _checked(item, "call"))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Hook:
    __tracebackhide__ = True
    _settings.current_test = None
    result = yield from _checked(item, "teardown")
    if nextitem is None and (problem := _find_problem(item, everything=True)):
        problem.add_note("Found at the end of the run; any test with the pointer may have done it.")
        raise problem
    return result


def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Hold the reports back: what has leaked shows only once the fixtures are gone."""
    if not item.config.stash[RUN].leaks:
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = runtestprotocol(item, log=False, nextitem=nextitem)
    if all(report.passed for report in reports) and (leaks := _leaks(item)):
        for report in reports:
            if report.when == "call":
                report.outcome, report.longrepr = "failed", leaks
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _leaks(item: pytest.Item) -> str:
    # pytest keeps the `self` of a test method for the whole run.
    getattr(getattr(item, "_instance", None), "__dict__", {}).clear()
    if item.config.stash[RUN].broken_by or not _survivors(item):
        return ""
    gc.collect()
    return "\n".join(
        f"leak: {block.layout} is still alive after the test\n  {block.origin()}"
        for block in _survivors(item)
    )


def _survivors(item: pytest.Item) -> list[Any]:
    return [block for heap in _heaps() for block in heap.survivors(item.nodeid)]
