"""`@pytest.mark.devarray`: the checks that one test chooses for itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

from devarray import _runner
from devarray.pytest_plugin._leaks import LeakCheck
from devarray.pytest_plugin._run import RUN, Wrapper

_SIGNATURE = "devarray(checks=None, leaks=None)"


def pytest_configure(config: pytest.Config) -> None:
    text = "choose this test's check level, or whether a leak fails it"
    config.addinivalue_line("markers", f"{_SIGNATURE}: {text}")


def pytest_collection_finish(session: pytest.Session) -> None:
    """These hooks cost every test time, so they join only a run that needs them."""
    plugins, by_default = session.config.pluginmanager, session.config.stash[RUN].leaks
    chosen = [_choices(item) for item in session.items if item.get_closest_marker("devarray")]
    if chosen:
        plugins.register(_Levels())
    if by_default or any(choices.get("leaks") for choices in chosen):
        plugins.register(LeakCheck(session.config, lambda t: _choices(t).get("leaks", by_default)))


def _choices(item: pytest.Item) -> dict[str, Any]:
    """What the markers of a test, its class and its module say. The nearest wins."""
    marks = list(item.iter_markers("devarray"))[::-1]
    return {key: value for mark in marks for key, value in mark.kwargs.items() if value is not None}


def _level_of(item: pytest.Item) -> str | None:
    choices = _choices(item)
    if any(mark.args for mark in item.iter_markers("devarray")):
        raise ValueError("name each argument")
    if unknown := sorted(choices.keys() - {"checks", "leaks"}):
        raise ValueError(f"there is no argument {unknown[0]!r}")
    if not isinstance(choices.get("leaks", False), bool):
        raise ValueError(f"leaks is {choices['leaks']!r}; pass True or False")
    return _runner.parse_checks(choices["checks"], "checks") if "checks" in choices else None


class _Levels:
    def __init__(self) -> None:
        self.of_the_run = _runner.checks()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        self.of_the_run, level = _runner.checks(), None
        with contextlib.suppress(ValueError):  # the set-up reports it
            level = _level_of(item)
        if level is None or self.of_the_run == "off":
            return (yield)
        with _level(level):
            return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            _level_of(item)
        except ValueError as error:
            pytest.fail(f"bad arguments for {_SIGNATURE}: {error}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef) -> Wrapper:
        """Other tests share a wider-scoped fixture, so it gets the run's level."""
        __tracebackhide__ = True
        if fixturedef.scope == "function" or _runner.checks() == self.of_the_run:
            return (yield)
        with _level(self.of_the_run):
            return (yield)


@contextlib.contextmanager
def _level(level: str) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch, _runner.checks_at(level):
        patch.setenv("DEVARRAY_CHECKS", level)  # for the processes that the test starts
        yield
