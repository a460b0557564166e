"""All that a test runner needs of the core, beyond the public API.

Importing this loads neither NumPy nor CUDA, and nor does any function that needs no device.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from devarray import _faults, _settings
from devarray._cuda.system import driver_is_installed as driver_is_installed
from devarray._cuda.system import quote_command as quote_command
from devarray._errors import CudaError as CudaError
from devarray._errors import HoldTimeoutWarning as HoldTimeoutWarning
from devarray._errors import MemoryCheckError
from devarray._faults import FATAL as FATAL
from devarray._faults import describe_fatal as describe_fatal
from devarray._settings import parse_checks as parse_checks

if TYPE_CHECKING:
    from cuda.core import Device, Stream

    from devarray._array import DeviceArray
    from devarray._memory.heap import Heap

LAYOUTS = ("c-order", "f-order", "gaps", "reversed", "element-aligned", "padded-rows", "far-apart")

# The level outside all `checks_at` blocks, under None, and then that of each open block.
_levels: dict[object, str] = {}
_levels_lock = threading.RLock()


def checks() -> str:
    """The check level that new arrays get."""
    return _settings.checks


def set_checks(level: str) -> None:
    _settings.checks = level


@contextlib.contextmanager
def checks_at(level: str | None) -> Iterator[None]:
    """Use a level for a while. Threads and coroutines may end such blocks in any order."""
    if level is None or checks() == _settings.OFF:  # compute-sanitizer needs them to stay off
        yield
        return
    block = object()
    with _levels_lock:
        _levels.setdefault(None, checks())
        _levels[block] = level
        set_checks(level)
    try:
        yield
    finally:
        with _levels_lock:
            del _levels[block]
            set_checks([*_levels.values()][-1])
            if len(_levels) == 1:
                _levels.clear()


def attribute_to(test: str | None) -> str | None:
    """Say which test new arrays belong to, and return the previous one."""
    previous, _settings.test = _settings.test, test
    return previous


def listen(callback: Callable[[MemoryCheckError], None] | None) -> None:
    """Have `callback` told of each error as the core raises it, on the raising thread."""
    _settings.listener = callback


def _heaps() -> "list[Heap]":
    return getattr(sys.modules.get("devarray._memory.heap"), "in_use", [])


def collect(*, everything: bool = False, last: bool = False) -> MemoryCheckError | None:
    """Wait, check, release what is held back, and return the findings that nobody has had yet.

    The listener is not told of them. A pending CUDA error raises CudaError. A test's `last` check
    also does `end_captures()`, if a capture is open.
    """
    if not _heaps():
        return None
    from devarray._cuda import streams
    from devarray._memory import findings, waits

    for heap in _heaps():
        if not heap.check(everything, ends_round=True):
            if last:
                end_captures()
            if not waits.is_capturing(heap.gpu):  # then our wait has invalidated any capture
                with heap.gpu.scope():
                    streams.end_captures(streams.callers_handles())
                heap.check(everything, ends_round=True)
    return findings.take() if findings.unreported else None


def fatal_error() -> str | None:
    """The name of the CUDA error that has ruined the context, if one has."""
    return next(filter(None, (heap.gpu.fatal_error() for heap in _heaps())), None)


def is_imported() -> bool:
    """Whether anything has asked for the core."""
    return "devarray._cuda.driver" in sys.modules


def is_watching() -> bool:
    """Whether `collect` has a device to wait for."""
    return bool(_heaps())


def end_captures(*others: "Stream") -> None:
    """End the graph captures left open on `others`, and on the streams that devarray made."""
    for heap in _heaps():
        from devarray._cuda import streams

        handles = [int(stream.handle) for stream in others if not stream.is_closed]
        with heap.gpu.scope():
            streams.end_captures({*handles, *streams.visible_handles()})


def has_open_capture() -> bool:
    """Whether a capture is open, even on an unknown stream. Asking may invalidate it."""
    try:
        return not all(heap.drain() for heap in _heaps())
    except CudaError:
        return False


def describe_exports() -> str:
    """Each array whose pointer the current test took, and its origin. Makes no CUDA call."""
    blocks = [block for heap in _heaps() for block in list(heap.exports)]
    return _faults.list_arrays([f"{block.layout}, {block.describe_origin()}" for block in blocks])


def explain_refusal(error: BaseException) -> str | None:
    """What a failure may mean if checks are strict, and the arrays that it may concern."""
    has_exports = any(heap.exports for heap in _heaps())
    if has_exports and checks().startswith(_settings.STRICT) and _faults.may_be_refusal(error):
        return f"{_faults.REFUSED_UNDER_STRICT}\n{describe_exports()}"
    return None


def release_dropped(test: str) -> bool:
    """Release what `test` has dropped. True if some of its arrays are still in use."""
    is_left = False
    for heap in _heaps():
        if heap.made_by(test):
            heap.drain()
            is_left |= bool(heap.made_by(test))
    return is_left


def survivors(test: str) -> dict[int, str]:
    """A report for each allocation of `test` that is still in use, by the id of its block."""
    made = [block for heap in _heaps() for block in heap.made_by(test)]
    blocks = [
        block for block in made if block.is_live and block.size and not block.placement.borrowed
    ]
    report = "leak: {} is still alive after the test\n  {}"
    return {id(block): report.format(block.layout, block.describe_origin()) for block in blocks}


def kept_by(obj: Any) -> list[object]:
    """Like `gc.get_referents`, but a buffer leads to its block, and nothing into the heap."""
    from cuda.core import Buffer

    from devarray._memory import resource
    from devarray._memory.block import Block
    from devarray._memory.heap import Heap

    if isinstance(obj, Block | Heap):
        return []
    if isinstance(obj, Buffer):
        return [resource.block_of(obj)]
    return gc.get_referents(obj)


def release_memory() -> None:
    """Give all that is held back to the driver, for other libraries to use."""
    for heap in _heaps():
        if heap.drain():
            heap.give_back()


def strict_fallbacks() -> int:
    """How many arrays have had only guards under strict checks, in this process."""
    return sum(heap.placements.fallbacks for heap in _heaps())


def require_devices() -> int:
    """The number of devices. Raises NoDeviceError if there is none."""
    from devarray._cuda import driver

    return driver.require_devices()


def _heap_of(device: "Device | int | None") -> "Heap":
    from devarray._cuda.devices import gpu_for
    from devarray._memory.heaps import heaps

    return heaps[gpu_for(device)]


def watch(device: "Device | int | None") -> "Device":
    """Have `collect` wait for `device`, by default the current one, even if it holds no array."""
    from cuda.core import Device

    return Device(_heap_of(device).gpu.ordinal)


def new_stream(device: "Device | int", nonblocking: bool, priority: int | None) -> "Stream":
    """A stream on `device`, which is then watched. The current device does not change."""
    from devarray._cuda import streams

    return streams.new_stream(_heap_of(device).gpu, nonblocking, priority)


def watch_stream(stream: "Stream") -> "Stream":
    """Treat a new stream of a watched device as `new_stream` treats its own."""
    return sys.modules["devarray._cuda.streams"].make_visible(stream)


def allow_writes(array: "DeviceArray") -> None:
    """Clear the read-only flag that `array` exports. Its contents are still checked."""
    array._readonly = False


def is_capturing(stream: "Stream") -> bool:
    """Whether work that is sent to `stream` now would be recorded, and not run."""
    from devarray._cuda import streams

    return streams.capture_of(int(stream.handle)) > 0
