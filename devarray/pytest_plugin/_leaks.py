"""--devarray-leaks: fail a test whose arrays outlive it."""

import gc
import types

import pytest
from _pytest.runner import runtestprotocol

from devarray import _runner
from devarray.pytest_plugin._options import RUN

_WIDER_FIXTURES = pytest.StashKey[set[pytest.FixtureDef]]()
# Everything can be reached through these, so a fixture does not own what lies beyond them.
_SHARED = (
    types.ModuleType, types.FrameType, type, pytest.Config, pytest.FixtureRequest, pytest.Item,
    pytest.Collector,
)  # fmt: skip


def pytest_fixture_setup(fixturedef: pytest.FixtureDef, request: pytest.FixtureRequest) -> None:
    if fixturedef.scope != "function":
        request.config.stash.setdefault(_WIDER_FIXTURES, set()).add(fixturedef)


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
    if item.config.stash[RUN].broken_by or not _runner.survivors(item.nodeid):
        return ""
    gc.collect()
    survivors = _runner.survivors(item.nodeid)
    kept = _owned_by_wider_fixtures(item.config) if survivors else {}
    return "\n".join(report for key, report in survivors.items() if key not in kept)


def _owned_by_wider_fixtures(config: pytest.Config) -> dict[int, object]:
    """By id, all that their values refer to: a factory may cache what a test asked it for."""
    fixtures = config.stash.get(_WIDER_FIXTURES, set())
    pending = [fixture.cached_result[0] for fixture in fixtures if fixture.cached_result]
    seen: dict[int, object] = {}
    while pending:
        value = pending.pop()
        if id(value) not in seen and not isinstance(value, _SHARED):
            seen[id(value)] = value
            if isinstance(value, types.FunctionType):
                pending += value.__closure__ or ()  # and not its globals
            elif not _runner.is_allocation(value):
                pending += gc.get_referents(value)
    return seen
