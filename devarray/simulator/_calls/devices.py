"""Starting the driver, and asking about devices."""

import ctypes

from devarray.simulator import _model
from devarray.simulator._abi import Int, put32, put64
from devarray.simulator._driver import Driver
from devarray.simulator._memory import Device
from devarray.simulator._scheduler import Context
from devarray.simulator._status import Refusal, require


def cuInit(d: Driver, flags: Int) -> None:
    if d.init_refusal:
        raise Refusal(d.init_refusal)
    if d.devices:
        return
    try:
        visible = _model.visible_devices(d.installed)
    except Refusal as refusal:
        d.init_refusal = refusal.args[0]
        raise
    d.primaries = [Context(d.scheduler, ordinal) for ordinal in range(len(visible))]
    d.devices = [Device(*numbers, d.memory, d.regions) for numbers in enumerate(visible)]


def cuDriverGetVersion(d: Driver, out: int) -> None:
    from cuda.bindings.driver import CUDA_VERSION

    put32(out, CUDA_VERSION)


def cuGetErrorName(d: Driver, status: Int, out: int) -> None:
    require(status in d.error_texts)
    put64(out, ctypes.addressof(d.error_texts[status]))


cuGetErrorString = cuGetErrorName


def cuDeviceGetCount(d: Driver, out: int) -> None:
    put32(out, len(d.devices))


def cuDeviceGet(d: Driver, out: int, device: Int) -> None:
    put32(out, d.device(device).ordinal)


def cuDeviceGetName(d: Driver, out: int, length: Int, device: Int) -> None:
    require(length)
    name = f"Simulated GPU {d.device(device).index}".encode()[: length - 1] + b"\0"
    ctypes.memmove(out, name, len(name))


def cuDeviceGetUuid(d: Driver, out: int, device: Int) -> None:
    ctypes.memmove(out, _model.uuid_of(d.device(device).index).bytes, 16)


def cuDeviceGetAttribute(d: Driver, out: int, attribute: Int, device: Int) -> None:
    from cuda.bindings.driver import CUdevice_attribute

    require(0 < attribute < CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX)
    name = CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
    put32(out, _model.attribute(name, d.device(device).index))


def cuDeviceTotalMem(d: Driver, out: int, device: Int) -> None:
    put64(out, d.device(device).capacity)


def cuDeviceCanAccessPeer(d: Driver, out: int, device: Int, peer: Int) -> None:
    put32(out, d.device(device) is not d.device(peer))
