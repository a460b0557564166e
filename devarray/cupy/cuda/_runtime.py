"""The CUDA runtime calls that tests make, done through the driver."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu
from cuda.bindings import runtime as cudart
from cuda.core import Device

from devarray import NoDeviceError, _extend
from devarray._extend import CudaError

is_hip = False
memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost = 0, 1, 2
memcpyDeviceToDevice, memcpyDefault = 3, 4
streamDefault, streamNonBlocking, streamLegacy, streamPerThread = 0, 1, 1, 2
streamCaptureModeGlobal, streamCaptureModeThreadLocal, streamCaptureModeRelaxed = 0, 1, 2
memoryTypeUnregistered, memoryTypeHost, memoryTypeDevice, memoryTypeManaged = 0, 1, 2, 3
cudaInvalidDeviceId = -2

# CuPy names the attributes up to 119, but for these. The runtime and the driver number them alike.
_UNNAMED = 75, 76, 96, 108, 109, 114
_ATTRIBUTES = {
    name: int(value)
    for name, value in cudart.cudaDeviceAttr.__members__.items()
    if value <= 119 and value not in _UNNAMED
}
_ERROR_NAMES = {int(error): error.name for error in cudart.cudaError_t}
_POINTER_FACTS = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL", "DEVICE_POINTER", "HOST_POINTER")
]

CUDARuntimeError = CudaError


def _error(status: cu.CUresult, detail: object) -> CUDARuntimeError:
    """Suites match the runtime's name for an error, or its `status`."""
    error = CUDARuntimeError(f"{_ERROR_NAMES.get(int(status), status.name)}: {detail}")
    vars(error)["status"] = int(status)
    return error


@contextlib.contextmanager
def _choosing_device() -> Iterator[None]:
    try:
        yield
    except NoDeviceError as error:
        raise _error(cu.CUresult.CUDA_ERROR_NO_DEVICE, error) from None
    except ValueError as error:
        detail = f"invalid device ordinal: {error}"
        raise _error(cu.CUresult.CUDA_ERROR_INVALID_DEVICE, detail) from None


def _call(function: Callable, *args: object) -> Any:
    with _extend.in_context():
        result = function(*args)
    try:
        return _extend.ok(result)
    except CudaError as error:
        raise _error(result[0], error) from None


@_choosing_device()
def getDeviceCount() -> int:
    """The number of devices. It raises if there are none."""
    return _extend.require_devices()


@_choosing_device()
def getDevice() -> int:
    """The number of this thread's device."""
    return _extend.current_ordinal()


@_choosing_device()
def setDevice(device: int) -> None:
    """Choose this thread's device."""
    _extend.activate(device)


def driverGetVersion() -> int:
    """The driver's CUDA version, as 1000 * major + 10 * minor."""
    return _extend.ok(cu.cuDriverGetVersion())


def runtimeGetVersion() -> int:
    """The CUDA version of cuda-bindings."""
    return cu.CUDA_VERSION


def getDeviceProperties(device: int) -> dict[str, int | bytes]:
    """The most used fields of `cudaDeviceProp`."""
    gpu = Device(device)
    return {
        "name": gpu.name.encode(),
        "major": gpu.compute_capability.major,
        "minor": gpu.compute_capability.minor,
        "totalGlobalMem": _call(cu.cuDeviceTotalMem, device),
        "multiProcessorCount": gpu.properties.multiprocessor_count,
        "maxThreadsPerBlock": gpu.properties.max_threads_per_block,
        "warpSize": gpu.properties.warp_size,
    }


def deviceGetAttribute(attrib: int, device: int) -> int:
    """The value of one of the `cudaDevAttr` constants."""
    return _call(cu.cuDeviceGetAttribute, cu.CUdevice_attribute(attrib), device)


def deviceCanAccessPeer(device: int, peerDevice: int) -> int:
    """1 if `device` can use the memory of `peerDevice`, and otherwise 0."""
    return _call(cu.cuDeviceCanAccessPeer, device, peerDevice)


def deviceEnablePeerAccess(peerDevice: int) -> None:
    """Let kernels on the current device use arrays on `peerDevice`."""
    previous = _call(cu.cuCtxGetCurrent)
    setDevice(peerDevice)
    peer = _call(cu.cuCtxGetCurrent)
    _extend.ok(cu.cuCtxSetCurrent(previous))
    _call(cu.cuCtxEnablePeerAccess, peer, 0)


@dataclass
class PointerAttributes:
    """What is at an address. `type` is one of the `memoryType` constants."""

    device: int
    devicePointer: int
    hostPointer: int
    type: int


def pointerGetAttributes(ptr: int) -> PointerAttributes:
    """Ask the driver about any address."""
    facts = _call(cu.cuPointerGetAttributes, len(_POINTER_FACTS), _POINTER_FACTS, ptr)
    kind, managed, device, on_device, on_host = (int(fact or 0) for fact in facts)
    if kind == memoryTypeUnregistered:
        return PointerAttributes(cudaInvalidDeviceId, 0, ptr, kind)
    return PointerAttributes(device, on_device, on_host, memoryTypeManaged if managed else kind)


def memGetInfo() -> tuple[int, int]:
    """The free and the total bytes of the current device."""
    with _extend.in_context():
        result = cu.cuMemGetInfo()
    return result[1], _extend.ok(result)


def malloc(size: int) -> int:
    """Device memory with no checks. Pass it to `free`."""
    return int(_call(cu.cuMemAlloc, size)) if size else 0


def free(ptr: int) -> None:
    """Release what `malloc` gave."""
    _extend.release_holds()  # the driver waits for the device
    _call(cu.cuMemFree, ptr)


def streamSynchronize(stream: int) -> None:
    """Wait for the stream with this handle."""
    _extend.wait(stream)


def deviceSynchronize() -> None:
    """Wait for the current device."""
    _extend.wait(None)


def memcpyAsync(dst: int, src: int, size: int, kind: int, stream: int) -> None:
    """Queue a copy. The addresses imply `kind`."""
    _call(cu.cuMemcpyAsync, dst, src, size, stream)


def memcpy(dst: int, src: int, size: int, kind: int) -> None:
    """Copy on the legacy default stream, and wait."""
    _extend.release_holds()
    memcpyAsync(dst, src, size, kind, streamLegacy)
    streamSynchronize(streamLegacy)


def memsetAsync(ptr: int, value: int, size: int, stream: int) -> None:
    """Queue a fill with one byte."""
    _call(cu.cuMemsetD8Async, ptr, value % 256, size, stream)


def memset(ptr: int, value: int, size: int) -> None:
    """Fill with one byte on the legacy default stream, and wait."""
    memsetAsync(ptr, value, size, streamLegacy)
    streamSynchronize(streamLegacy)
