"""A small CUDA array for GPU test suites. Importing it loads neither NumPy nor CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

from devarray import _settings
from devarray._errors import MemoryCheckError, NoDeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from devarray._array import DeviceArray
    from devarray._cuda.devices import compute_capability
    from devarray._cuda.driver import is_available
    from devarray._memory.heaps import check
    from devarray._memory.resource import CheckedMemoryResource

__version__ = "0.3.0"
__all__ = [
    "CheckedMemoryResource",
    "DeviceArray",
    "MemoryCheckError",
    "NoDeviceError",
    "OutOfMemoryError",
    "check",
    "compute_capability",
    "is_available",
]

_HOMES = {
    "CheckedMemoryResource": "_memory.resource",
    "DeviceArray": "_array",
    "check": "_memory.heaps",
    "compute_capability": "_cuda.devices",
    "is_available": "_cuda.driver",
}


def __getattr__(name: str) -> Any:
    if name in ("simulator", "testing"):
        return importlib.import_module(f"devarray.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'devarray' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"devarray.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Now, not on first use: the caller's own first CUDA call may come before ours.
if _devices := _settings.simulated_devices():
    __getattr__("simulator").install(_devices)
