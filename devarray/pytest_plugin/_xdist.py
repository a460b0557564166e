"""Replace a pytest-xdist worker whose CUDA context is ruined. Until one is, xdist is left alone.

xdist's own recovery is for crashes: it blames a test, gives up after a few, and loses or repeats
tests under some --dist modes. So the scheduler never learns of the change. The worker hands its
remaining tests back and ends in good order, and a new one takes over its seat.
"""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import pytest

from devarray.pytest_plugin._run import Wrapper

Worker = Any  # xdist's WorkerController

_ORDER = "devarray_test_order"


# In a worker


def retire_worker(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(_Retirement())


class _Declined(Exception):
    """Passes from one wrapper to the next, so that no other plugin sees the test start."""


class _Retirement:
    announced = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.announced = vars(report)["devarray_retiring"] = True

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_1_decline(self) -> Wrapper:
        if self.announced:  # or the controller would take the test for done
            raise _Declined
        return (yield)

    # Hooks are registered in alphabetical order, and a later one wraps an earlier one.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_2_carry_on(self) -> Wrapper:
        with contextlib.suppress(_Declined):
            return (yield)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Wrapper:
        with contextlib.suppress(Exception):  # no fixture's teardown can use the GPU now
            return (yield)
        return []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """xdist names tests by position, and those made from a set change places between processes."""
    if order := getattr(session.config, "workerinput", {}).get(_ORDER):
        position = {name: index for index, name in enumerate(order)}
        names = [item.nodeid for item in session.items]
        if names != order and set(names) == set(position):
            session.items.sort(key=lambda item: position[item.nodeid])


# In the controller


class _Seat:
    """Takes the scheduler's orders for a worker that retires, and for all its successors."""

    def __init__(self, first: Worker, tests: Sequence[str]) -> None:
        self.first, self.tests = first, tests
        self.closing: bool = first.shutting_down
        self.vacate(first)

        # The scheduler keeps the worker itself, in tables that only it knows.
        class Seated(type(first)):  # type: ignore[misc]
            send_runtest_some, send_runtest_all = self.run, self.run_all
            send_steal, shutdown = self.give_back, self.close
            shutting_down = property(lambda _: self.is_closing())

        first.__class__ = Seated

    def vacate(self, leaver: Worker) -> None:
        leaver.shutdown()
        self.leaver, self.worker = leaver, None
        self.guilty_test_is_done = False
        self.declined: list[int] = []
        self.to_run: list[int] = []
        self.to_give_back: Sequence[int] | None = None

    def hand_to(self, successor: Worker) -> None:
        self.worker = successor
        self.run(self.declined + self.to_run)
        if self.to_give_back is not None:
            self.give_back(self.to_give_back)
        if self.closing:
            self.close()

    def run(self, indices: Sequence[int]) -> None:
        if self.worker:
            self.worker.send_runtest_some(indices)
        else:
            self.to_run += indices

    def run_all(self) -> None:
        self.run(list(range(len(self.tests))))

    def give_back(self, indices: Sequence[int]) -> None:
        if self.worker:
            self.worker.send_steal(indices)
        else:
            self.to_give_back = indices

    def is_closing(self) -> bool:
        return self.worker.shutting_down if self.worker else self.closing

    def close(self) -> None:
        self.closing = True
        if self.worker:
            self.worker.shutdown()


class _Seating:
    """Any of xdist's schedulers, to which each successor looks like the first in its seat."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.seats: dict[Worker, _Seat] = {}
        self.retired: set[Worker] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheduler, name)

    def _known_as(self, node: Worker) -> Worker:
        return self.seats[node].first if node in self.seats else node

    def add_node(self, node: Worker) -> None:
        if node not in self.seats:
            self.scheduler.add_node(node)

    def add_node_collection(self, node: Worker, collection: Sequence[str], *more: Any) -> None:
        if not (seat := self.seats.get(node)):
            self.scheduler.add_node_collection(node, collection, *more)
        elif len(collection) != len(seat.tests):
            raise pytest.UsageError(
                f"devarray: a new worker collected {len(collection)} tests where the one that it "
                f"replaces had {len(seat.tests)}; make collection the same in every process"
            )

    def mark_test_complete(self, node: Worker, item_index: int, duration: float = 0) -> None:
        if (seat := self.seats.get(node)) and seat.leaver is node:
            if seat.guilty_test_is_done:
                seat.declined.append(item_index)
                return
            seat.guilty_test_is_done = True
        self.scheduler.mark_test_complete(self._known_as(node), item_index, duration)

    def remove_pending_tests_from_node(self, node: Worker, indices: Sequence[int]) -> None:
        self.scheduler.remove_pending_tests_from_node(self._known_as(node), indices)

    def remove_node(self, node: Worker) -> str | None:
        return None if node in self.retired else self.scheduler.remove_node(self._known_as(node))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    config.pluginmanager.register(_Controller(config))


class _Controller:
    def __init__(self, config: pytest.Config) -> None:
        self.distributor: Any = config.pluginmanager.get_plugin("dsession")
        self.collections: dict[Worker, Sequence[str]] = {}
        self.seating: _Seating | None = None
        self.to_fill: _Seat | None = None

    def pytest_xdist_node_collection_finished(self, node: Worker, ids: Sequence[str]) -> None:
        self.collections[node] = ids

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "devarray_retiring"):
            return
        if not self.seating:
            self.seating = self.distributor.sched = _Seating(self.distributor.sched)
        node = report.node
        if not (seat := self.seating.seats.get(node)):
            self.seating.seats[node] = _Seat(node, self.collections[node])
        elif seat.worker is node:
            seat.vacate(node)

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: Worker, error: object) -> None:
        seat = self.seating and self.seating.seats.get(node)
        if error or not self.seating or not seat or seat.leaver is not node:
            return
        self.seating.retired.add(node)
        stopped = any(map(node.workeroutput.get, ("shouldfail", "shouldstop")))
        if seat.declined and not (stopped or self.distributor.shouldstop):
            successor = self._start_successor(node, seat)
            self.seating.seats[successor] = seat
            seat.hand_to(successor)

    def _start_successor(self, node: Worker, seat: _Seat) -> Worker:
        node.gateway.exit()  # or the process would keep its GPU memory until the run ends
        if node.config.getoption("cov_source", None):
            # Otherwise pytest-cov starts the new worker by erasing the others' data, even in use.
            options = os.environ.get("PYTEST_ADDOPTS", "")
            node.gateway.spec.env["PYTEST_ADDOPTS"] = f"{options} --cov-append"
        self.to_fill = seat
        # xdist has no public way to start a worker in the middle of a run.
        return self.distributor._clone_node(node)

    def pytest_configure_node(self, node: Worker) -> None:
        if seat := self.to_fill:
            node.workerinput[_ORDER], self.to_fill = seat.tests, None
