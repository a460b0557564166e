"""A stand-in for libcuda.so.1 over host memory, so that tests run with no GPU.

It runs no kernels. Queued work runs as late as CUDA allows, so a missing wait gives wrong data.
"""

import contextlib
from collections.abc import Iterator

from devarray.simulator._api import Driver, Trace
from devarray.simulator._shim import load_shim

__all__ = ["Trace", "install", "installed_devices", "trace"]

_driver: Driver | None = None


def install(devices: int = 1, *, memory: int = 8 << 30) -> None:
    """Replace the CUDA driver, for the life of the process, by `devices` of `memory` bytes each."""
    global _driver
    for name, value in (("devices", devices), ("memory", memory)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; the simulator needs a positive integer")
    if _driver is not None:
        if (devices, memory) != (len(_driver.devices), _driver.devices[0].capacity):
            raise RuntimeError(
                f"the simulator is already installed with {len(_driver.devices)} device(s) of "
                f"{_driver.devices[0].capacity} bytes; start a new process to change that"
            )
        return
    _driver = Driver(load_shim(), devices, memory)

    # cuda.core 1.2 waits for a device through the CUDA runtime, which cannot start here.
    from cuda.bindings import driver, runtime

    runtime.cudaDeviceSynchronize = driver.cuCtxSynchronize


def installed_devices() -> int:
    """The number of simulated devices: 0 when the simulator is not installed."""
    return len(_driver.devices) if _driver else 0


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record the driver calls that any thread makes inside the block."""
    if _driver is None:
        raise RuntimeError("trace() needs the simulator; call devarray.simulator.install() first")
    record = Trace()
    _driver.traces.append(record)
    try:
        yield record
    finally:
        _driver.traces.remove(record)
