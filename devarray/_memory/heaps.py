"""The heaps of all devices in use."""

import atexit
import contextlib
import ctypes
import os
import sys

from devarray._cuda.devices import Gpu
from devarray._errors import CudaError
from devarray._memory import findings, waits
from devarray._memory.findings import locked
from devarray._memory.heap import Heap, in_use


class _Heaps(dict[Gpu, Heap]):
    @locked
    def __missing__(self, gpu: Gpu) -> Heap:
        return self.get(gpu) or self.setdefault(gpu, Heap(gpu))


heaps = _Heaps()
# Buffers must not be freed as Python exits: a ruined context or a forked child could not do it.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(heaps))


def check() -> None:
    """Wait for every device in use, check every array, and release what was held back.

    Raises MemoryCheckError for any damage. During a graph capture it waits only for the streams
    that it can, and releases nothing.
    """
    __tracebackhide__ = True
    for heap in in_use:
        heap.check(everything=True, ends_round=False)
    findings.raise_any()


def _report_at_exit(process: int) -> None:
    if os.getpid() != process:  # a forked child cannot use CUDA
        return
    with contextlib.suppress(CudaError):  # a ruined context has nothing more to tell
        waits.release_holds(warn=False)
        for heap in in_use:
            heap.check(everything=True, ends_round=False)
    if error := findings.take():
        print(f"devarray: damage that was never reported:\n{error}", file=sys.stderr)


atexit.register(_report_at_exit, os.getpid())
