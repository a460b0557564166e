"""Is there a usable driver, and did a call to it succeed."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from devarray._errors import CudaError, NoDeviceError

_LIBRARY = "libcuda.so.1"
_NO_GPU = (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY)


def ok(result: tuple) -> Any:
    """Raise if a cuda.bindings call failed; return its last output."""
    if result[0]:
        raise CudaError(f"{result[0].name}: {(cu.cuGetErrorString(result[0])[1] or b'').decode()}")
    return result[-1]


def driver_is_installed() -> bool:
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError as error:
        if str(error).startswith(f"{_LIBRARY}: cannot open shared object file: No such file"):
            return False
        raise CudaError(f"the CUDA driver does not load ({error}); reinstall it") from None
    return True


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
    if count := device_count():
        return count
    cause = "the CUDA driver sees no GPU" if driver_is_installed() else "there is no CUDA driver"
    raise NoDeviceError(
        f"{cause}; run on a machine with a GPU, or set DEVARRAY_SIMULATE=1 to use the simulator"
    )
