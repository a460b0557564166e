"""DLPack capsules, legacy and versioned.

NumPy builds the capsules that we export, because their destructors must be C code that is safe on
any thread, during an exception and after Python exits. We then correct the device and the type.
"""

import ctypes
import importlib
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

import numpy as np

from devarray._borrow import WHOLE_DEVICE, Foreign
from devarray._context import CPU, CUDA, LEGACY, MANAGED, PINNED, StreamLike, lane_for
from devarray._layout import NOWHERE, Layout, placeholder, strided

VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
_FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split()  # noqa: SIM905
_NARROW = {(4, 16): "bfloat16"} | {(7 + i, 8): f"float8_{name}" for i, name in enumerate(_FLOAT8)}
_NAMES = _NARROW | {
    (code, bits): f"{kind}{bits}" if kind != "bool" else kind
    for code, kind, widths in (
        (0, "int", (8, 16, 32, 64)),
        (1, "uint", (8, 16, 32, 64)),
        (2, "float", (16, 32, 64)),
        (5, "complex", (64, 128)),
        (6, "bool", (8,)),
    )
    for bits in widths
}
_CODES = {name: key for key, name in _NAMES.items()}
# Stand-ins of each width that NumPy will export.
_CARRIERS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {16: np.dtype("c16")}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_uint64), ("deleter", c_uint64))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_uint64),
        ("deleter", c_uint64),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *parameters)((name, ctypes.pythonapi))


_get_name = _python_api("PyCapsule_GetName", c_char_p)
_set_name = _python_api("PyCapsule_SetName", ctypes.c_int, c_char_p)
_get_pointer = _python_api("PyCapsule_GetPointer", c_uint64, c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, c_uint64)
_STRUCTS: dict[bytes, Any] = {b"dltensor": _Legacy, b"dltensor_versioned": _Versioned}
_USED = {name: b"used_" + name for name in _STRUCTS}
_python_api("Py_IncRef", None)(tuple(_USED.values()))  # a capsule does not copy its name


def negotiate(
    layout: Layout,
    readonly: bool,
    own: tuple[int, int],
    stream: Any,
    max_version: Any,
    dl_device: Any,
    copy: bool | None,
) -> tuple[tuple[int, int], int | None, bool]:
    """Vet a call of `__dlpack__`: (device, the stream to order, whether to use the new struct).

    It never raises TypeError, which consumers take for an old signature.
    """
    versioned = max_version is not None and _pair(max_version, "max_version")[0] >= 1
    device = own if dl_device is None else _pair(dl_device, "dl_device")
    if device not in (own, (CPU, 0)):
        raise BufferError(f"the array is on {own} and cannot go to {device}; copy it via the host")
    if stream is not None and device[0] == CPU:
        raise ValueError(f"stream is {stream!r}; it must be None for an export to the host")
    is_integer = isinstance(stream, int | np.integer) and not isinstance(stream, bool)
    if stream is not None and not (is_integer and (stream == -1 or 0 < stream < 2**64)):
        raise ValueError(
            f"stream is {stream!r}; pass None or 1 (legacy default), 2 (per-thread default), "
            "an integer stream handle, or -1 for no ordering"
        )
    _type_code(layout.dtype)
    if copy is False and device[0] == CPU and own[0] == CUDA:
        raise BufferError("the host cannot read device memory without a copy; pass copy=None")
    if not copy and (device == own or copy is False):
        axes = zip(layout.shape, layout.strides, strict=True)
        if layout.nbytes and any(n > 1 and stride % layout.dtype.itemsize for n, stride in axes):
            raise BufferError(
                f"DLPack cannot represent strides {layout.strides} of {layout.dtype}, which are "
                "not whole elements; pass copy=True"
            )
        if readonly and not versioned:
            raise BufferError(
                "legacy DLPack cannot mark an array read-only; pass max_version=(1, 0) or copy=True"
            )
    return device, None if stream == -1 else int(stream or LEGACY), versioned


def _pair(value: Any, name: str) -> tuple[int, int]:
    try:
        first, second = value
        return int(first), int(second)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {value!r}; pass None or a pair of integers") from None


def _type_code(dtype: np.dtype) -> tuple[int, int]:
    code = _CODES.get(dtype.type.__name__) or _CODES.get(dtype.name)
    if code is None or not dtype.isnative:
        remedy = "use the array interface" if dtype.isnative else "convert to native byte order"
        raise BufferError(f"DLPack cannot represent dtype {dtype}; {remedy}")
    return code


def export(
    layout: Layout,
    address: int,
    owner: object,
    device: tuple[int, int],
    versioned: bool,
    readonly: bool = False,
    copied: bool = False,
) -> Any:
    """A capsule that keeps `owner` alive until its consumer is done."""
    code, bits = _type_code(layout.dtype)
    carrier = placeholder(layout.shape, _CARRIERS[bits // 8], layout.strides, NOWHERE, owner)
    capsule = carrier.__dlpack__(max_version=(1, 0) if versioned else None)
    managed = _open(capsule)[1]
    tensor = managed.tensor
    tensor.data, tensor.code = address if layout.nbytes else 0, code
    tensor.device_type, tensor.device_id = device
    if versioned:
        managed.major, managed.minor = VERSION
        managed.flags = _READ_ONLY * readonly | _IS_COPIED * copied
    return capsule


def capsule_of(obj: Any, stream: StreamLike | None) -> tuple[Any, int]:
    """A capsule, and the stream on which its data will be ready."""
    if type(obj).__name__ == "PyCapsule":
        return obj, WHOLE_DEVICE
    if not (hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")):
        raise TypeError(
            f"{type(obj).__name__} has no __dlpack__ and __dlpack_device__; "
            "use from_cuda_array_interface(), or from_numpy() for host data"
        )
    device_type, ordinal = obj.__dlpack_device__()
    _require_cuda(device_type)
    lane = lane_for(stream, ordinal if device_type == CUDA else None)
    handle = None if device_type == PINNED else lane.handle
    with lane.gpu.current():
        try:
            capsule = obj.__dlpack__(stream=handle, max_version=VERSION)
        except TypeError:
            capsule = obj.__dlpack__(stream=handle)
    return capsule, handle if handle and device_type == CUDA else WHOLE_DEVICE


def _require_cuda(device_type: int) -> None:
    if device_type not in (CUDA, PINNED, MANAGED):
        what = "ordinary host memory" if device_type == CPU else f"on device type {device_type}"
        raise BufferError(
            f"the tensor is {what}, so a CUDA device cannot use it; "
            "upload host data with DeviceArray.from_numpy()"
        )


def _open(capsule: Any) -> tuple[bytes, Any]:
    name = _get_name(capsule)
    if name in _USED.values():
        raise ValueError("the DLPack capsule has already been consumed; export a new one")
    if name not in _STRUCTS:
        raise TypeError(f"the capsule is named {name!r}; pass one that __dlpack__ returned")
    return name, _STRUCTS[name].from_address(_get_pointer(capsule, name))


def parse(capsule: Any, pending: int) -> tuple[Foreign, int | None]:
    """The memory and its device, if it names one. The capsule stays unconsumed."""
    managed = _open(capsule)[1]
    if getattr(managed, "major", 1) != VERSION[0]:
        raise BufferError(f"the capsule is DLPack {managed.major}.x; ask the producer for 1.x")
    tensor = managed.tensor
    if tensor.device_type != CPU:  # torch labels pinned memory so; the driver will know
        _require_cuda(tensor.device_type)
    name = _NAMES.get((tensor.code, tensor.bits))
    if name is None or tensor.lanes != 1:
        raise BufferError(
            f"DLPack type code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lane(s) "
            "has no NumPy dtype; view the tensor as integers first"
        )
    dtype = _narrow_dtype(name) if name in _NARROW.values() else np.dtype(name)
    ndim, address = tensor.ndim, tensor.data + tensor.byte_offset
    if not 0 <= ndim <= 64 or (ndim and not tensor.shape) or address >= 2**64:
        raise BufferError(f"the DLPack tensor is malformed (ndim {ndim}); fix the producer")
    shape = tuple(tensor.shape[:ndim]) if ndim else ()
    strides = tuple(s * dtype.itemsize for s in tensor.strides[:ndim]) if tensor.strides else None
    try:
        layout = strided(shape, dtype, strides)
    except ValueError as error:
        raise BufferError(*error.args) from None
    readonly = bool(getattr(managed, "flags", 0) & _READ_ONLY)
    ordinal = tensor.device_id if tensor.device_type == CUDA else None
    kind = MANAGED if tensor.device_type == MANAGED else None
    return Foreign(address, layout, readonly, pending, kind), ordinal


def _narrow_dtype(name: str) -> np.dtype:
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise BufferError(f"NumPy has no {name}; run: pip install --upgrade ml_dtypes") from None


class Consumed:
    """Takes a capsule's tensor over, and calls its deleter once."""

    deleter: Any = None

    def __init__(self, capsule: Any) -> None:
        name, managed = _open(capsule)
        self.address = ctypes.addressof(managed)
        _set_name(capsule, _USED[name])
        if managed.deleter:
            self.deleter = _Deleter(managed.deleter)

    def __del__(self) -> None:
        if self.deleter:
            self.deleter(self.address)
