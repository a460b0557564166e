"""The CUDA runtime calls that tests make, done through the driver."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu
from cuda.core import Device

from devarray import NoDeviceError, _extend
from devarray._extend import CudaError, current_ordinal, ok, require_devices

is_hip = False
memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost = 0, 1, 2
memcpyDeviceToDevice, memcpyDefault = 3, 4
streamDefault, streamNonBlocking, streamLegacy, streamPerThread = 0, 1, 1, 2

CUDARuntimeError = CudaError


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    try:
        yield
    except (NoDeviceError, ValueError) as error:
        raise CUDARuntimeError(*error.args) from None


def _call(function: Any, *args: Any) -> Any:
    with _extend.in_context():
        return ok(function(*args))


@_as_runtime_error()
def getDeviceCount() -> int:
    return require_devices()


@_as_runtime_error()
def getDevice() -> int:
    return current_ordinal()


@_as_runtime_error()
def setDevice(device: int) -> None:
    _extend.activate(device)


def driverGetVersion() -> int:
    return ok(cu.cuDriverGetVersion())


def runtimeGetVersion() -> int:
    return cu.CUDA_VERSION


def getDeviceProperties(device: int) -> dict[str, Any]:
    gpu = Device(device)
    return {
        "name": gpu.name.encode(),
        "major": gpu.compute_capability.major,
        "minor": gpu.compute_capability.minor,
        "totalGlobalMem": ok(cu.cuDeviceTotalMem(device)),
        "multiProcessorCount": gpu.properties.multiprocessor_count,
        "maxThreadsPerBlock": gpu.properties.max_threads_per_block,
        "warpSize": gpu.properties.warp_size,
    }


def memGetInfo() -> tuple[int, int]:
    with _extend.in_context():
        result = cu.cuMemGetInfo()
    return result[1], ok(result)


def malloc(size: int) -> int:
    return int(_call(cu.cuMemAlloc, size)) if size else 0


def free(ptr: int) -> None:
    _call(cu.cuMemFree, ptr)


def streamSynchronize(stream: int | None) -> None:
    _extend.wait(stream)


def deviceSynchronize() -> None:
    streamSynchronize(None)


def memcpyAsync(dst: int, src: int, size: int, kind: int, stream: int) -> None:
    _call(cu.cuMemcpyAsync, dst, src, size, stream)  # the addresses imply `kind`


def memcpy(dst: int, src: int, size: int, kind: int) -> None:
    deviceSynchronize()
    memcpyAsync(dst, src, size, kind, streamLegacy)
    streamSynchronize(streamLegacy)


def memsetAsync(ptr: int, value: int, size: int, stream: int) -> None:
    _call(cu.cuMemsetD8Async, ptr, value % 256, size, stream)


def memset(ptr: int, value: int, size: int) -> None:
    deviceSynchronize()
    memsetAsync(ptr, value, size, streamLegacy)
    streamSynchronize(streamLegacy)
