"""The leak check: fail a test whose arrays outlive it.

What has leaked shows only once the fixtures are gone, when the test has already been reported as
passed. So the reports of a test that still has arrays are held back until then.
"""

import builtins
import gc
import types
from collections.abc import Callable

import pytest

from devarray import _runner
from devarray.pytest_plugin._run import RUN, Wrapper, forget_attributes

# Everything can be reached through these, so a fixture does not own what lies beyond them.
_SHARED = (
    types.ModuleType, types.FrameType, type, pytest.Config, pytest.FixtureRequest, pytest.Item,
    pytest.Collector,
)  # fmt: skip


class _HeldBack(Exception):
    """Passes from one wrapper to the next, so that no other plugin gets the report yet."""


class LeakCheck:
    def __init__(self, config: pytest.Config, applies: Callable[[pytest.Item], bool]) -> None:
        self.run, self.applies = config.stash[RUN], applies
        self.wider_fixtures: dict[pytest.FixtureDef, object] = {}
        self.item: pytest.Item | None = None  # while reports may be held back
        self.instance: object = None
        self.held: list[pytest.TestReport] = []
        self.passing = True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef) -> Wrapper:
        __tracebackhide__ = True
        value = yield
        if fixturedef.scope != "function":
            self.wider_fixtures[fixturedef] = value
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef) -> None:
        self.wider_fixtures.pop(fixturedef, None)

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if self.applies(item):
            self.item, self.instance, self.passing = item, getattr(item, "instance", None), True

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_logreport")
    def pytest_1_hold_back(self, report: pytest.TestReport) -> Wrapper:
        if self.item:
            self.passing &= report.passed
            is_verdict = report.when == "call" and type(report) is pytest.TestReport  # no subtest
            if self.held or (is_verdict and self.passing and self._survivors(self.item)):
                self.held.append(report)
                raise _HeldBack
        return (yield)

    # Hooks are registered in alphabetical order, and a later one wraps an earlier one.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_logreport")
    def pytest_2_carry_on(self) -> Wrapper:
        try:
            return (yield)
        except _HeldBack:
            return []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        if self.item and self.held and self.passing and (leaks := self._leaks(self.item)):
            self.held[0].outcome, self.held[0].longrepr = "failed", leaks
            vars(self.held[0]).pop("wasxfail", None)
        self._send_reports()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Wrapper:
        try:
            return (yield)
        finally:
            self._send_reports()  # if the test was interrupted

    def _send_reports(self) -> None:
        item, held = self.item, self.held
        self.item, self.instance, self.held = None, None, []
        if item:
            for report in held:
                item.ihook.pytest_runtest_logreport(report=report)

    def _survivors(self, item: pytest.Item) -> dict[int, str]:
        if self.run.ruined_by or not _runner.release_dropped(item.nodeid):
            return {}
        return _runner.survivors(item.nodeid)

    def _leaks(self, item: pytest.Item) -> str:
        forget_attributes(self.instance)
        if not self._survivors(item):
            return ""
        gc.collect()
        if not (survivors := self._survivors(item)):
            return ""
        # A factory may cache what a test asked it for, and `_` is a doctest's last value.
        kept = _reachable([*self.wider_fixtures.values(), vars(builtins).get("_")])
        return "\n".join(report for key, report in survivors.items() if key not in kept)


def _reachable(pending: list[object]) -> dict[int, object]:
    """By id, all that these values refer to."""
    seen: dict[int, object] = {}
    while pending:
        value = pending.pop()
        if id(value) not in seen and not isinstance(value, _SHARED):
            seen[id(value)] = value
            if isinstance(value, types.FunctionType):
                pending += value.__closure__ or ()  # and not its globals
            else:
                pending += _runner.kept_by(value)
    return seen
