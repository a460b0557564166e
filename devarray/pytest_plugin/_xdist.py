"""Replace a pytest-xdist worker whose CUDA context is ruined.

xdist's own recovery is for crashes: it blames a test, gives up after a few, and loses or repeats
tests under some --dist modes. So the worker ends its session in good order, and the scheduler never
learns of it: it gives its orders to a seat, and a new worker takes the seat over.
"""

import contextlib
import os
from collections.abc import Generator, Sequence
from typing import Any

import pytest

Wrapper = Generator[None, Any, Any]
Worker = Any  # xdist's WorkerController

_RETIRING = "devarray: this worker's CUDA context is ruined"
_ORDER = "devarray_test_order"


# In a worker


def retire_worker(session: pytest.Session) -> None:
    if hasattr(session.config, "workerinput") and not session.shouldstop:
        session.shouldstop = _RETIRING


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> Wrapper:
    try:
        return (yield)
    except Exception:
        if session.shouldstop != _RETIRING:  # then no fixture's teardown can use the GPU
            raise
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
    """Stands for a worker and its successors, and remembers the orders not yet carried out."""

    def __init__(self, worker: Worker) -> None:
        self.first = self.worker = worker
        self.tests: list[str] = []
        self.to_run: list[int] = []
        self.to_give_back: Sequence[int] | None = None
        self.closing = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.first, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.worker

    def __hash__(self) -> int:
        return hash(self.first)

    @property
    def shutting_down(self) -> bool:
        return self.worker.shutting_down

    def send_runtest_some(self, indices: Sequence[int]) -> None:
        self.to_run += indices
        with contextlib.suppress(OSError):  # the worker has just left
            self.worker.send_runtest_some(indices)

    def send_runtest_all(self) -> None:
        self.send_runtest_some(list(range(len(self.tests))))

    def send_steal(self, indices: Sequence[int]) -> None:
        self.to_give_back = indices
        with contextlib.suppress(OSError):
            self.worker.send_steal(indices)

    def shutdown(self) -> None:
        self.closing = True
        self.worker.shutdown()

    def hand_to(self, successor: Worker) -> None:
        self.worker = successor
        successor.send_runtest_some(self.to_run)
        if self.to_give_back is not None:
            successor.send_steal(self.to_give_back)
        if self.closing:
            successor.shutdown()


class _Seating:
    """Any of xdist's schedulers, which is shown seats in place of workers."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.seats: dict[Worker, _Seat] = {}
        self.vacant: _Seat | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheduler, name)

    def add_node(self, node: Worker) -> None:
        if node not in self.seats:
            self.seats[node] = _Seat(node)
            self.scheduler.add_node(self.seats[node])

    def add_node_collection(self, node: Worker, collection: Sequence[str], *more: Any) -> None:
        if (seat := self.seats[node]).first is node:
            seat.tests = list(collection)
            self.scheduler.add_node_collection(seat, collection, *more)
        elif len(collection) != len(seat.tests):
            raise pytest.UsageError(
                f"devarray: a new worker collected {len(collection)} tests where the one that it "
                f"replaces had {len(seat.tests)}; make collection the same in every process"
            )

    def mark_test_complete(self, node: Worker, item_index: int, duration: float = 0) -> None:
        self.seats[node].to_run.remove(item_index)
        self.scheduler.mark_test_complete(self.seats[node], item_index, duration)

    def remove_pending_tests_from_node(self, node: Worker, indices: Sequence[int]) -> None:
        if seat := self.seats.get(node):  # if it has left, its successor will answer
            seat.to_run = [index for index in seat.to_run if index not in set(indices)]
            seat.to_give_back = None
            self.scheduler.remove_pending_tests_from_node(seat, indices)

    def remove_node(self, node: Worker) -> str | None:
        return self.scheduler.remove_node(self.seats.pop(node))


_SEATING = pytest.StashKey[_Seating]()


@pytest.hookimpl(wrapper=True, optionalhook=True, tryfirst=True)
def pytest_xdist_make_scheduler(config: pytest.Config) -> Wrapper:
    seating = config.stash[_SEATING] = _Seating((yield))
    return seating


@pytest.hookimpl(optionalhook=True, trylast=True)
def pytest_testnodedown(node: Worker) -> None:
    output = getattr(node, "workeroutput", {})
    distributor = node.config.pluginmanager.get_plugin("dsession")
    if output.get("shouldstop") != _RETIRING or output["shouldfail"] or distributor.shouldstop:
        return
    output["shouldstop"] = False  # xdist would stop the whole run
    seating = node.config.stash[_SEATING]
    if seating.seats[node].to_run:
        node.gateway.exit()  # or the process would keep its GPU memory until the run ends
        if node.config.getoption("cov_source", None):
            # Otherwise pytest-cov starts the new worker by erasing the others' data, even in use.
            options = os.environ.get("PYTEST_ADDOPTS", "")
            node.gateway.spec.env["PYTEST_ADDOPTS"] = f"{options} --cov-append"
        seat = seating.vacant = seating.seats.pop(node)
        # xdist has no public way to start a worker in the middle of a run.
        successor = distributor._clone_node(node)
        seating.seats[successor], seating.vacant = seat, None
        seat.hand_to(successor)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Worker) -> None:
    seating = node.config.stash.get(_SEATING, None)
    if seating and seating.vacant:
        node.workerinput[_ORDER] = seating.vacant.tests
