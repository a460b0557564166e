"""cupy.cuda.Device. The current device is the driver's, which is per thread."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Self, SupportsInt

from devarray import compute_capability
from devarray.cupy.cuda import _runtime as runtime

get_device_id = runtime.getDevice
_thread = threading.local()


@dataclass(order=True, unsafe_hash=True)
class Device:
    """A device, by default the current one. `with device:` makes it current."""

    id: int

    def __init__(self, device: SupportsInt | None = None) -> None:
        self.id = runtime.getDevice() if device is None else int(device)

    def use(self) -> Self:
        """Make this the current device."""
        runtime.setDevice(self.id)
        return self

    def __enter__(self) -> Self:
        previous = runtime.getDevice()
        self.use()
        vars(_thread).setdefault("previous", []).append(previous)
        return self

    def __exit__(self, *exception: object) -> None:
        runtime.setDevice(_thread.previous.pop())

    def synchronize(self) -> None:
        """Wait for the device."""
        with self:
            runtime.deviceSynchronize()

    @property
    def compute_capability(self) -> str:
        """Such as "90"."""
        return "".join(map(str, compute_capability(self.id)))

    @property
    def mem_info(self) -> tuple[int, int]:
        """The free and the total bytes."""
        with self:
            return runtime.memGetInfo()

    @property
    def attributes(self) -> dict[str, int]:
        """The `cudaDevAttr` values that the driver knows, by name without that prefix."""
        known = {}
        with self:
            for name, attribute in runtime._ATTRIBUTES.items():
                with contextlib.suppress(runtime.CUDARuntimeError, ValueError):  # it is too new
                    value = runtime.deviceGetAttribute(attribute, self.id)
                    known[name.removeprefix("cudaDevAttr")] = value
        return known

    def __index__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"<CUDA Device {self.id}>"
