"""A stand-in for libcuda.so.1 over host memory, so that tests run with no GPU.

It runs no kernels. Queued work runs as late as CUDA allows, so a missing wait gives wrong data.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Protocol

from devarray.simulator._api import Entry, Exports, call
from devarray.simulator._calls.fills import launch_read
from devarray.simulator._driver import Driver, Trace
from devarray.simulator._shim import load_shim
from devarray.simulator._status import Status

__all__ = ["Trace", "access", "install", "installed_devices", "trace"]

_LAUNCH = Entry.of("cuLaunchKernel", launch_read)
_exports: Exports | None = None


class _StreamLike(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


def install(devices: int = 1, *, memory: int = 8 << 30, worst_case: bool = False) -> None:
    """Replace the CUDA driver, for the life of the process, by `devices` of `memory` bytes each.

    With `worst_case`, it gives only what every platform's driver is known to give.
    """
    global _exports
    for name, value in (("devices", devices), ("memory", memory)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; the simulator needs a positive integer")
    if _exports:
        existing = _exports.driver
        if (devices, memory, worst_case) != (
            existing.installed,
            existing.memory,
            existing.worst_case,
        ):
            raise RuntimeError(
                f"the simulator is already installed with {existing.installed} device(s) of "
                f"{existing.memory} bytes and worst_case={existing.worst_case}; "
                "start a new process to change that"
            )
        return
    _exports = Exports(load_shim(), Driver(devices, memory, worst_case))

    # cuda.core 1.2 waits for a device through the CUDA runtime, which cannot start here.
    from cuda.bindings import driver, runtime

    runtime.cudaDeviceSynchronize = driver.cuCtxSynchronize


def installed_devices() -> int:
    """The number of simulated devices, visible or not: 0 when the simulator is not installed."""
    return _exports.driver.installed if _exports else 0


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record the driver calls that any thread makes inside the block."""
    traces, record = _installed("trace").traces, Trace()
    traces.append(record)
    try:
        yield record
    finally:
        traces.remove(record)


def access(address: int, size: int, stream: _StreamLike) -> None:
    """Queue on `stream` a kernel's read of `size` bytes at `address`.

    If the device cannot reach them when the read runs, the next wait and nearly every later driver
    call fail with ILLEGAL_ADDRESS, for the life of the process. Raises RuntimeError where the
    driver would refuse a launch.
    """
    driver = _installed("access")
    address, size = operator.index(address), operator.index(size)
    if address < 0 or size < 0:
        raise ValueError(
            f"access: address is {address} and size is {size}; neither may be negative"
        )
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"access: {stream!r} is no stream; pass an object with __cuda_stream__")
    if status := call(driver, _LAUNCH, (address, size, int(stream.__cuda_stream__()[1]))):
        raise RuntimeError(f"access: the launch failed with CUDA_ERROR_{Status(status).name}")


def _installed(caller: str) -> Driver:
    if not _exports:
        raise RuntimeError(
            f"{caller}() needs the simulator; call devarray.simulator.install() first"
        )
    return _exports.driver
