"""DLPack capsules, legacy and versioned.

NumPy builds the capsules that we export, because their destructors must be C code that is safe on
any thread, during an exception and after Python exits. We then write our own tensor over
NumPy's.
"""

import ctypes
import importlib
import struct
from typing import Any, NamedTuple

import numpy as np

from devarray._cuda.pointers import CPU, CUDA, MANAGED, PINNED
from devarray._cuda.streams import LEGACY, WHOLE_DEVICE, StreamLike, stream_for
from devarray._exchange.foreign import Foreign
from devarray._layout import BYTE, MAX_AXES, Integers, Layout, dense_strides, strided

Pair = tuple[int, int]
Capsule = Any  # Python names the type only from 3.13 on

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

# dlpack.h's DLTensor: data, device type and id, ndim, code, bits, lanes, shape, strides, offset.
_TENSOR = "QiiiBBHQQQ"
_LEGACY = struct.Struct(f"={_TENSOR}QQ")  # then the context and the deleter
_VERSIONED = struct.Struct(f"=IIQQQ{_TENSOR}")  # first the version, context, deleter and flags
_VERSION, _FLAGS_AND_TENSOR = struct.Struct("=II"), struct.Struct(f"=Q{_TENSOR}")
_ONLY_TENSOR = struct.Struct(f"={_TENSOR}")
_NEW_NAME, _OLD_NAME = b"dltensor_versioned", b"dltensor"
_MEMORY = {_OLD_NAME: ctypes.c_char * _LEGACY.size, _NEW_NAME: ctypes.c_char * _VERSIONED.size}
_USED = {name: b"used_" + name for name in _MEMORY}


def _python_api(name: str, result: type | None, *parameters: type) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *parameters)((name, ctypes.pythonapi))


_get_name = _python_api("PyCapsule_GetName", ctypes.c_char_p)
_set_name = _python_api("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)
_get_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_uint64, ctypes.c_char_p)
_python_api("Py_IncRef", None)(tuple(_USED.values()))  # a capsule does not copy its name
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_uint64)


class Carrier(np.ndarray):
    """One byte that NumPy exports. Its capsule keeps it alive until the consumer is done."""

    __slots__ = ("keeps",)
    keeps: object


class _Description(NamedTuple):
    fields: Integers | None  # of a DLTensor, from ndim on; None if it cannot have the strides
    storage: object  # of the shape and strides that they point to


def _describe(layout: Layout) -> _Description:
    dtype, ndim = layout.dtype, len(layout.shape)
    code = _CODES.get(dtype.type.__name__) or _CODES.get(dtype.name)
    if code is None or not dtype.isnative:
        remedy = "use the array interface" if dtype.isnative else "convert to native byte order"
        raise BufferError(f"DLPack cannot represent dtype {dtype}; {remedy}")
    strides = layout.strides if layout.size else dense_strides(layout.shape, dtype.itemsize)
    if any(n > 1 and s % dtype.itemsize for n, s in zip(layout.shape, strides, strict=True)):
        return _Description(None, None)
    storage = (ctypes.c_int64 * (2 * ndim))(*layout.shape, *(s // dtype.itemsize for s in strides))
    at = ctypes.addressof(storage)
    return _Description((ndim, *code, 1, at, at + 8 * ndim, 0), storage)


def negotiate(
    layout: Layout,
    readonly: bool,
    own: Pair,
    stream: Any,
    max_version: object,
    dl_device: object,
    copy: bool | None,
) -> tuple[Pair, int | None, bool]:
    """Vet a call of `__dlpack__`: (device, the stream to order, whether to use the new struct).

    It never raises TypeError, which consumers take for an old signature.
    """
    versioned = max_version is not None and _pair(max_version, "max_version")[0] >= 1
    device = own if dl_device is None else _pair(dl_device, "dl_device")
    if device != own and device != (CPU, 0):
        raise BufferError(f"the array is on {own} and cannot go to {device}; copy it via the host")
    if stream is not None:
        if device[0] == CPU:
            raise ValueError(f"stream is {stream!r}; it must be None for an export to the host")
        is_integer = isinstance(stream, (int, np.integer)) and not isinstance(stream, bool)
        if not (is_integer and (stream == -1 or 0 < stream < 2**64)):
            raise ValueError(
                f"stream is {stream!r}; pass None or 1 (legacy default), 2 (per-thread default), "
                "an integer stream handle, or -1 for no ordering"
            )
    fields, _ = _describe(layout)
    if copy is False and device[0] == CPU and own[0] == CUDA:
        raise BufferError("the host cannot read device memory without a copy; pass copy=None")
    if not copy and (device == own or copy is False):
        if fields is None:
            raise BufferError(
                f"DLPack cannot represent strides {layout.strides} of {layout.dtype}, which are "
                "not whole elements; pass copy=True"
            )
        if readonly and not versioned:
            raise BufferError(
                "legacy DLPack cannot mark an array read-only; pass max_version=(1, 0) or copy=True"
            )
    return device, None if stream == -1 else int(stream or LEGACY), versioned


def _pair(value: Any, name: str) -> Pair:
    try:
        first, second = value
        return int(first), int(second)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is {value!r}; pass None or a pair of integers") from None


def export(
    layout: Layout,
    address: int,
    device: Pair,
    versioned: bool,
    readonly: bool,
    copied: bool,
    owner: object,
) -> Capsule:
    """A capsule that keeps `owner` alive for exactly as long as its tensor."""
    fields, storage = _describe(layout)
    carrier = Carrier((), BYTE)
    carrier.keeps = storage, owner
    name = _NEW_NAME if versioned else _OLD_NAME
    capsule = carrier.__dlpack__(max_version=(1, 0) if versioned else None)
    memory = _MEMORY[name].from_address(_get_pointer(capsule, name))
    tensor = address if layout.nbytes else 0, *device, *(fields or ())
    if versioned:
        _VERSION.pack_into(memory, 0, *VERSION)
        _FLAGS_AND_TENSOR.pack_into(
            memory, 24, _READ_ONLY * readonly | _IS_COPIED * copied, *tensor
        )
    else:
        _ONLY_TENSOR.pack_into(memory, 0, *tensor)
    return capsule


def capsule_of(obj: Any, stream: StreamLike | None) -> tuple[Capsule, int]:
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
    ref = stream_for(stream, ordinal if device_type == CUDA else None)
    handle = None if device_type == PINNED else ref.handle
    with ref.gpu.callers_scope():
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


class Tensor:
    """A capsule's tensor. Once it is `consume`d, this object calls its deleter, once."""

    _deleter = 0

    def __init__(self, capsule: Capsule) -> None:
        self._capsule, self._name = capsule, _get_name(capsule)
        if self._name not in _MEMORY:
            if self._name in _USED.values():
                raise ValueError("the DLPack capsule has already been consumed; export a new one")
            raise TypeError(
                f"the capsule is named {self._name!r}; pass one that __dlpack__ returned"
            )
        self._address = _get_pointer(capsule, self._name)

    def parse(self, pending: int) -> Foreign:
        """The memory. The capsule stays unconsumed."""
        memory = _MEMORY[self._name].from_address(self._address)
        if self._name == _OLD_NAME:
            flags, (*tensor, _, self._deleter) = 0, _LEGACY.unpack(memory)
        elif (major := _VERSION.unpack_from(memory)[0]) == VERSION[0]:
            _, _, _, self._deleter, flags, *tensor = _VERSIONED.unpack(memory)
        else:
            raise BufferError(f"the capsule is DLPack {major}.x; ask the producer for 1.x")
        data, device_type, ordinal, ndim, code, bits, lanes, lengths, steps, offset = tensor
        if device_type != CPU:  # torch labels pinned memory so; the driver will know
            _require_cuda(device_type)
        dtype = _dtype_of(code, bits, lanes)
        if not 0 <= ndim <= MAX_AXES or (ndim and not lengths) or data + offset >= 2**64:
            raise BufferError(f"the DLPack tensor is malformed (ndim {ndim}); fix the producer")
        layout = _layout_of(dtype, ndim, lengths, steps)
        kind = MANAGED if device_type == MANAGED else None
        ordinal = ordinal if device_type == CUDA else None
        return Foreign(data + offset, layout, bool(flags & _READ_ONLY), pending, kind, ordinal)

    def consume(self) -> None:
        capsule, self._capsule = self._capsule, None
        _set_name(capsule, _USED[self._name])

    def __del__(self, deleter_at: Any = _Deleter) -> None:
        if self._deleter and self._capsule is None:
            deleter_at(self._deleter)(self._address)


def _layout_of(dtype: np.dtype, ndim: int, lengths: int, steps: int) -> Layout:
    """`lengths` and `steps` are addresses. No steps means C order."""

    def read(address: int, unit: int) -> Integers:
        return tuple(n * unit for n in memoryview(ctypes.string_at(address, 8 * ndim)).cast("q"))

    try:
        return strided(read(lengths, 1), dtype, read(steps, dtype.itemsize) if steps else None)
    except ValueError as error:
        raise BufferError(*error.args) from None


def _dtype_of(code: int, bits: int, lanes: int) -> np.dtype:
    name = _NAMES.get((code, bits))
    if name is None or lanes != 1:
        raise BufferError(
            f"DLPack type code {code} with {bits} bits and {lanes} lane(s) "
            "has no NumPy dtype; view the tensor as integers first"
        )
    if name not in _NARROW.values():
        return np.dtype(name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise BufferError(f"NumPy has no {name}; run: pip install --upgrade ml_dtypes") from None
