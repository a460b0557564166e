"""Is there a usable driver, and how to call it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from cuda.bindings import driver as cu

from devarray._cuda.system import driver_is_installed
from devarray._errors import CaptureError, CudaError, NoDeviceError

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_GPU = (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY)
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
DURING_CAPTURE = (
    "a stream is being captured into a CUDA graph, so the host cannot wait for the device; "
    "read, write or check arrays before the capture begins or after it ends"
)


def ok(result: tuple) -> Any:
    """Raise if a cuda.bindings call failed; return its last output."""
    if status := result[0]:
        if status.name == "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED":
            raise CaptureError(f"{status.name}: {DURING_CAPTURE}")
        raise CudaError(f"{status.name}: {(cu.cuGetErrorString(status)[1] or b'').decode()}")
    return result[-1]


def relaxed(function: Function) -> Function:
    """Let a function allocate and wait for streams without invalidating anyone's graph capture.

    It is no context manager, because Ctrl-C could stop one before it restored the thread's mode.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        mode = GLOBAL  # CUDA's default, for when Ctrl-C or a ruined context hides the answer
        try:
            mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1] or GLOBAL
            return function(*args, **kwargs)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)

    return cast(Function, call)


def is_out_of_memory(error: Exception) -> bool:
    """cuda.core has one class for every failure, and starts its message with the status."""
    return isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error)


def device_count() -> int:
    """0 if there is no driver or no GPU. A broken install raises."""
    if not driver_is_installed():
        return 0
    (status,) = cu.cuInit(0)
    if status in _NO_GPU:
        return 0
    if status:
        raise CudaError(f"the CUDA driver fails to start ({status.name}); run `python -m devarray`")
    supported, needed = ok(cu.cuDriverGetVersion()) // 1000, cu.CUDA_VERSION // 1000
    if supported < needed:
        raise CudaError(
            f"the driver supports CUDA {supported} but cuda-bindings is for CUDA {needed}; "
            f"update the driver, or run: pip install 'cuda-bindings=={max(supported, 12)}.*'"
        )
    return ok(cu.cuDeviceGetCount())


def is_available() -> bool:
    """Whether there is a GPU, real or simulated. A broken CUDA install raises instead."""
    return device_count() > 0


def require_devices() -> int:
    """The number of devices. Raises NoDeviceError if there is none."""
    if count := device_count():
        return count
    cause = "the CUDA driver sees no GPU" if driver_is_installed() else "there is no CUDA driver"
    raise NoDeviceError(
        f"{cause}; run on a machine with a GPU, or set DEVARRAY_SIMULATE=1 to use the simulator"
    )
