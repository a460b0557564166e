"""Blame damaged memory and CUDA errors on the test that caused them, and clear up after it."""

import gc
import inspect
import logging
import operator
import sys
import traceback
import warnings
from contextlib import nullcontext

import pytest

from devarray import MemoryCheckError, _runner
from devarray._runner import CudaError, HoldTimeoutWarning
from devarray.pytest_plugin import _faults, _fixtures, _summary, _xdist
from devarray.pytest_plugin._gpu import Unmet, needs_gpu
from devarray.pytest_plugin._run import RUN, Wrapper, forget_attributes
from devarray.pytest_plugin._unread import TakingOver, Unread, chain


def pytest_configure(config: pytest.Config) -> None:
    plugin = AfterTest(config)
    config.pluginmanager.register(plugin)
    log = logging.getLogger("asyncio")
    log.addFilter(plugin.unread.filter_asyncio_log)
    config.add_cleanup(lambda: log.removeFilter(plugin.unread.filter_asyncio_log))
    config.add_cleanup(lambda: _runner.listen(None))


class AfterTest:
    def __init__(self, config: pytest.Config) -> None:
        self.run = config.stash[RUN]
        self.unread = Unread()
        self.problem: BaseException | None = None  # found after a phase, and not yet in a report
        self.ruined_now = False  # and that problem is the ruin of the context
        self.hint: str | None = None  # what the phase's own exception may mean
        self.instance: object = None  # the test's `self`
        self.raised = False  # in any of the test's phases
        self.fallbacks = _runner.strict_fallbacks()
        self.suite_uses_devarray = False  # if not, its tests are none of our business
        self.idle_teardown = False  # none of this test's fixtures has code to run at teardown
        self.fully_checked = False  # and so the check after the call was its last

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.suite_uses_devarray = _runner.is_imported() or any(map(needs_gpu, session.items))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        __tracebackhide__ = True
        _runner.attribute_to(item.nodeid)
        _runner.listen(self.unread.hear)
        self.unread.test = item
        self.idle_teardown = "request" not in getattr(item, "fixturenames", ("request",))
        self.fully_checked = self.raised = False
        # A correct test must pass under `-W error` too, unless a filter names this very warning.
        if HoldTimeoutWarning not in map(operator.itemgetter(2), warnings.filters):
            warnings.simplefilter("always", HoldTimeoutWarning)
        try:
            return (yield)
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as outcome:
            self._check(item, outcome)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef) -> Wrapper:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            self.idle_teardown = self.idle_teardown and _has_no_teardown(fixturedef)
            return (yield)
        test = _runner.attribute_to(None)
        try:
            return (yield)
        finally:
            _runner.attribute_to(test)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        __tracebackhide__ = True
        result = yield from self._checked(item, last=self.idle_teardown, everything=False)
        self.fully_checked = self.idle_teardown
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Wrapper:
        __tracebackhide__ = True
        self.instance = getattr(item, "instance", None)  # after teardown it would be a new one
        try:
            if self.fully_checked and nextitem and nextitem.parent is item.parent:
                return (yield)
            return (yield from self._checked(item, last=True, everything=nextitem is None))
        finally:
            _runner.attribute_to(None)
            if self.run.streams:
                self._close_streams()

    def _in_use(self) -> bool:
        return self.suite_uses_devarray or _runner.is_imported()

    def _close_streams(self) -> None:
        # cuda.core warns of each stream that it cannot destroy in a ruined context.
        with warnings.catch_warnings(action="ignore") if self.run.ruined_by else nullcontext():
            while self.run.streams:
                self.run.streams.pop().close()

    def _checked(self, item: pytest.Item, *, last: bool, everything: bool) -> Wrapper:
        __tracebackhide__ = True
        try:
            with TakingOver(self.unread) if self._in_use() else nullcontext():
                result = yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as outcome:
            self._check(item, outcome, last, everything)  # or the next test would be blamed
            raise
        self._check(item, None, last, everything)
        if self.problem:
            raise self.problem
        return result

    def _check(
        self,
        item: pytest.Item,
        outcome: BaseException | None,
        last: bool = False,
        everything: bool = False,
    ) -> None:
        # First, as the check forgets which pointers the test took.
        self.hint = _runner.explain_refusal(outcome) if outcome else None
        problem = None if self.run.ruined_by else self._collect(item, outcome, last, everything)
        self.problem = _joined(problem, self.unread.take(last=False))

    def _collect(
        self, item: pytest.Item, outcome: BaseException | None, last: bool, everything: bool
    ) -> BaseException | None:
        if not _runner.is_watching():
            fatal = _faults.in_current_context() if self.suite_uses_devarray else None
            return self._ruin(item, fatal) if fatal else None
        try:
            if outcome is not None:
                _end_captures(outcome)
            # Until the last check, a fixture may mean to end its own capture at teardown.
            return _runner.collect(everything=everything, last=last)
        except Exception as error:
            if fatal := _runner.fatal_error():
                return self._ruin(item, fatal)
            error.add_note("Raised when devarray waited for the GPU after this test.")
            return error

    def _ruin(self, item: pytest.Item, error: str) -> CudaError:
        self.run.ruined_by, self.ruined_now = item.nodeid, True
        _xdist.retire_worker(item.config)
        if hasattr(item, "execution_count"):  # pytest-rerunfailures: no attempt can pass now
            item.add_marker(pytest.mark.flaky(reruns=0, condition=False), append=False)
        return CudaError(_faults.explain(error, item))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo) -> Wrapper:
        report: pytest.TestReport = yield
        if self.problem or call.excinfo or call.when == "teardown":
            self._amend(report, item, call)
        return report

    def _amend(self, report: pytest.TestReport, item: pytest.Item, call: pytest.CallInfo) -> None:
        problem, self.problem = self.problem, None
        # Not always the phase's own exception: pytest puts unittest's outcome in its place.
        shown = call.excinfo.value if call.excinfo else None
        if shown is not None:
            self.raised = True
            self.unread.forget(shown)
            if self.hint and report.failed and not self.run.ruined_by:
                _add_failure(report, self.hint)
            if self.unread.under_unittest and not self.run.ruined_by:  # the phase did not raise
                _end_captures(shown)
        if report.skipped:  # in an `except` or `finally` clause, perhaps
            hidden = [str(error) for error in chain(shown) if isinstance(error, MemoryCheckError)]
            problem = _joined(problem, hidden)
        if call.when == "teardown":
            problem = _joined(problem, self.unread.take(last=True))
            before, self.fallbacks = self.fallbacks, _runner.strict_fallbacks()
            _summary.count_fallbacks(report, self.fallbacks - before)
        if problem:
            if problem is not shown:
                _add_failure(report, _text(problem))
            _summary.mark(report, _text(problem), ruined=self.ruined_now)
            self.ruined_now = False
        elif isinstance(shown, Unmet):
            path, line, _ = item.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, f"Skipped: {shown.msg}")
        elif report.failed and (guilty := self.run.ruined_by):
            if guilty == item.nodeid and call.when == "teardown":  # it has failed once already
                report.outcome, report.longrepr, call.excinfo = "passed", None, None
            elif (note := _faults.aftermath(guilty)) != str(shown):
                _add_failure(report, note)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """Free the arrays that pytest kept until now, before the next test needs the memory."""
        instance, self.instance = self.instance, None
        if self.run.ruined_by or not _runner.release_dropped(nodeid):
            return
        forget_attributes(instance)
        if self.raised:
            for name in ("last_exc", "last_type", "last_value", "last_traceback"):
                vars(sys).pop(name, None)
            gc.collect()
            _runner.release_memory()
        else:
            _runner.release_dropped(nodeid)


def _has_no_teardown(fixture: pytest.FixtureDef) -> bool:
    """Known only of our own fixtures, and of pytest's for the arguments of `parametrize`."""
    is_known = getattr(fixture.func, "__module__", "") in (_fixtures.__name__, "_pytest.python")
    return is_known and not inspect.isgeneratorfunction(fixture.func)


def _end_captures(outcome: BaseException) -> None:
    """End the captures on known streams, and on those in the local variables of `outcome`."""
    _runner.end_captures()
    # Only when it is needed, because a variable may wrap a stream that has been destroyed.
    if _runner.has_open_capture():
        from cuda.core import Stream
        from cuda.core.graph import GraphBuilder

        frames = [frame for frame, _ in traceback.walk_tb(outcome.__traceback__)]
        values = [value for frame in frames for value in frame.f_locals.values()]
        streams = [value for value in values if type(value) is Stream]
        builders = [value for value in values if type(value) is GraphBuilder]
        _runner.end_captures(*streams, *(each.stream for each in builders if not each.is_closed))


def _text(problem: BaseException) -> str:
    return "\n".join([f"{type(problem).__name__}: {problem}", *getattr(problem, "__notes__", ())])


def _joined(problem: BaseException | None, findings: list[str]) -> BaseException | None:
    if not findings:
        return problem
    return MemoryCheckError("\n".join([*findings, _text(problem)] if problem else findings))


def _add_failure(report: pytest.TestReport, text: str) -> None:
    if not report.failed:
        report.outcome, report.longrepr = "failed", text
    elif add_section := getattr(report.longrepr, "addsection", None):
        add_section("devarray", text)
    else:
        report.longrepr = f"{report.longrepr}\n\n{text}"
