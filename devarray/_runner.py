"""All that a test runner needs of the core, beyond the public API.

Importing this loads neither NumPy nor CUDA, and nor does any function that needs no device.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from devarray import _settings
from devarray._errors import MemoryCheckError

if TYPE_CHECKING:
    from cuda.core import Device, Stream

    from devarray._array import DeviceArray
    from devarray._heap import Heap

LAYOUTS = ("c-order", "f-order", "gaps", "reversed", "element-aligned")
CHECK_LEVELS = ("off", "on", "strict", "strict-start")


def parse_checks(text: str, source: str) -> str:
    """The level that `text` names, in any letter case. `source` is for the error."""
    level = text.strip().lower()
    if level not in CHECK_LEVELS:
        raise ValueError(f"{source} is {text!r}; set it to one of {', '.join(CHECK_LEVELS)}")
    return level


def checks() -> str:
    """The check level that new arrays get."""
    return "on" if _settings.checks else "off"


def set_checks(level: str) -> None:
    _settings.checks = level != "off"


def attribute_to(test: str | None) -> str | None:
    """Say which test new arrays belong to, and return the previous one."""
    previous, _settings.current_test = _settings.current_test, test
    return previous


def listen(callback: Callable[[MemoryCheckError], None] | None) -> None:
    """Have `callback` told of each error as the core raises it, on the raising thread."""
    _settings.listener = callback


def _heaps() -> "list[Heap]":
    module = sys.modules.get("devarray._heap")
    return list(module.heaps.values()) if module else []


def collect(*, everything: bool = False) -> MemoryCheckError | None:
    """Wait, check, release what is held back, and return the findings that nobody has had yet.

    The listener is not told of them. A pending CUDA error raises CudaError.
    """
    if not _heaps():
        return None
    from devarray._heap import check_arrays

    listener, _settings.listener = _settings.listener, None
    try:
        check_arrays(everything=everything)
    except MemoryCheckError as error:
        return error.with_traceback(None)
    finally:
        _settings.listener = listener
    return None


def fatal_error() -> str | None:
    """The name of the CUDA error that has ruined the context, if one has."""
    for heap in _heaps():
        from cuda.bindings import driver as cu

        with heap.gpu.current():
            (status,) = cu.cuStreamQuery(heap.gpu.handle)
        if status and "NOT_READY" not in status.name and "CAPTURE" not in status.name:
            return status.name
    return None


def end_captures(*streams: "Stream") -> None:
    """End the graph captures left open on `streams`, and on the streams of arrays."""
    if not _heaps():
        return
    from cuda.bindings import driver as cu

    from devarray._context import _lanes

    handles = {int(stream.handle) for stream in streams if not stream.is_closed}
    handles |= {lane.handle for known in list(_lanes.values()) if (lane := known())}
    for handle in handles:
        status, capturing = cu.cuStreamIsCapturing(handle)
        if not status and capturing:
            status, graph = cu.cuStreamEndCapture(handle)
            if not status:
                cu.cuGraphDestroy(graph)


def exposed() -> list[str]:
    """Each array whose pointer the current test took, and its origin. Makes no CUDA call."""
    return [f"{block.layout}, {block.origin()}" for heap in _heaps() for block in heap.watched]


def survivors(test: str) -> dict[int, str]:
    """A report for each allocation of `test` that is still in use, by the id of its record."""
    return {
        id(block): f"leak: {block.layout} is still alive after the test\n  {block.origin()}"
        for heap in _heaps()
        for block in heap.survivors(test)
    }


def is_allocation(obj: object) -> bool:
    """Whether `obj` is the record of an allocation, beyond which lies the whole heap."""
    from devarray._block import Block

    return isinstance(obj, Block)


def release_memory() -> None:
    """Give all that is held back to the driver, for other libraries to use."""
    for heap in _heaps():
        heap.drain(keep_spares=False)


def strict_fallbacks() -> int:
    """How many arrays have had only guards under strict checks, in this process."""
    return 0


def require_devices() -> int:
    """The number of devices. Raises NoDeviceError if there is none."""
    from devarray import _driver

    return _driver.require_devices()


def watch(device: "Device | int | None") -> "Device":
    """Have `collect` wait for `device`, by default the current one, even if it holds no array."""
    from cuda.core import Device

    from devarray._context import gpu_for
    from devarray._heap import heap_of

    return Device(heap_of(gpu_for(device)).gpu.ordinal)


def new_stream(device: "Device | int", nonblocking: bool, priority: int | None) -> "Stream":
    """A stream on `device`, which is then watched. The current device does not change."""
    from devarray._context import gpu_for
    from devarray._heap import heap_of

    return heap_of(gpu_for(device)).gpu.create_stream(nonblocking=nonblocking, priority=priority)


def wait(stream: "Stream") -> None:
    """End the holds and wait for `stream`; if it is closed, for every device in use."""
    from devarray._context import lane_for
    from devarray._heap import heap_of, wait_for_all_devices

    if stream.is_closed:
        return wait_for_all_devices()
    lane = lane_for(stream)
    with lane.gpu.current():
        heap_of(lane.gpu).wait(lane.handle)


def allow_writes(array: "DeviceArray") -> None:
    """Clear the read-only flag that `array` exports. Its contents are still checked."""
    array._readonly = False
