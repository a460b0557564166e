"""The heaps of all devices in use."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable

from devarray._cuda.devices import Gpu
from devarray._errors import CudaError, MemoryCheckError
from devarray._memory.heap import Heap
from devarray._memory.inspector import error_for, raise_any
from devarray._memory.waits import Waits

in_use: list[Heap] = []
_waits: list[Waits] = []


class _Heaps(dict[Gpu, Heap]):
    _lock = threading.RLock()

    def __missing__(self, gpu: Gpu) -> Heap:
        with self._lock:
            if gpu not in self:
                self[gpu] = Heap(gpu, in_use, _waits)
                in_use.append(self[gpu])
        return self[gpu]


heaps = _Heaps()


def _take_findings() -> list[str]:
    reports = []
    for heap in in_use:
        reports += heap.inspector.take_findings()
    return reports


def check() -> None:
    """Wait for every device in use, check every array, and release what was held back.

    Raises MemoryCheckError for any damage. During a graph capture it waits only for the streams
    that it can, and releases nothing.
    """
    __tracebackhide__ = True
    for heap in in_use:
        heap.check(everything=True, new_round=False)
    raise_any(_take_findings())


def collect(everything: bool, end_captures: Callable[[], None] | None) -> MemoryCheckError | None:
    """The check between tests."""
    for heap in in_use:
        heap.check(everything, new_round=True, end_captures=end_captures)
    return error_for(_take_findings())


def _report_at_exit(process: int) -> None:
    if os.getpid() != process:  # a forked child cannot use CUDA
        return
    with contextlib.suppress(CudaError):  # a ruined context has nothing more to tell
        for heap in in_use:
            heap.release_holds(warn=False)
            heap.check(everything=True, new_round=False)
    if error := error_for(_take_findings()):
        print(f"devarray: damage that was never reported:\n{error}", file=sys.stderr)


atexit.register(_report_at_exit, os.getpid())
