"""cupy.ndarray: a DeviceArray with CuPy's spellings, casting and broadcasting."""

import contextlib
import functools
import math
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from devarray import DeviceArray, _extend
from devarray._extend import parse_shape
from devarray.cupy import _creation, _host, _indexing
from devarray.cupy.cuda import device, memory, stream

_COMPUTED = (
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "byteswap", "choose", "clip",
    "compress", "conj", "conjugate", "cumprod", "cumsum", "dot", "max", "mean", "min", "nonzero",
    "partition", "prod", "put", "repeat", "round", "searchsorted", "sort", "std", "sum", "take",
    "trace", "var",
)  # fmt: skip
_ON_THE_HOST = (
    "__bool__", "__complex__", "__contains__", "__float__", "__format__", "__int__", "__str__",
    "item", "tobytes", "tofile", "tolist",
)  # fmt: skip


class ndarray(NDArrayOperatorsMixin, _extend.ExtensibleArray):
    __module__ = "devarray.cupy"
    __slots__ = ()
    __array_priority__ = 100

    def __new__(
        cls,
        shape: Any,
        dtype: Any = float,
        memptr: Any = None,
        strides: Any = None,
        order: str = "C",
    ) -> Any:
        if memptr is None:
            if strides is not None:
                raise ValueError("strides need a memptr; allocate one with cp.cuda.alloc()")
            return cls.empty(
                shape, np.dtype(dtype), order=_creation._order(order), **_creation._place()
            )
        shape, dtype = parse_shape(shape), np.dtype(dtype)
        if strides is not None and len(strides := parse_shape(strides)) != len(shape):
            raise ValueError(f"strides {strides} do not suit shape {shape}; give one for each axis")
        if strides is None and _creation._order(order) == "F":
            strides = tuple(dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
        readonly = memptr.mem.readonly
        return _extend.wrap_pointer(cls, memptr.ptr, shape, dtype, strides, readonly, memptr)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __class_getitem__(cls, item: object) -> type:
        return cls

    # Dispatch

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return _host.call_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        name, cupy = function.__name__, sys.modules["devarray.cupy"]
        if kwargs.get("device", "") is None:  # NumPy adds it to a call with like=
            del kwargs["device"]
        for ours, numpys in ((cupy, np), (cupy.lib.stride_tricks, np.lib.stride_tricks)):
            if getattr(numpys, name, None) is function:
                return getattr(ours, name)(*args, **kwargs)
        return _host.call(function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError("Implicit conversion to a NumPy array is not allowed; call .get()")

    # Moving

    def get(
        self, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> np.ndarray:
        __tracebackhide__ = True
        if out is None and (order := order.upper()) in ("C", "F") and order != self._order():
            out = np.empty(self.shape, self.dtype, order)
        return self.to_numpy(out=out, stream=stream)

    def set(self, arr: np.ndarray, stream: Any = None) -> None:
        if not isinstance(arr, np.ndarray):
            raise TypeError(
                f"set() takes a numpy.ndarray, not {type(arr).__name__}; assign to a[...]"
            )
        self.copy_from_host(arr, stream=stream)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("fill() takes a scalar; assign an array to a[...]")
        self[...] = value

    def copy(self, order: str = "C") -> Any:
        return _creation.array(self, order=order)

    def __copy__(self) -> Any:
        return self.copy("K")

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: Any = None,
        subok: Any = None,
        copy: bool = True,
    ) -> Any:
        if casting is not None and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(
                f"Cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}"
            )
        return _creation.array(self, np.dtype(dtype), copy or None, order, bool(subok))

    def __reduce__(self) -> Any:
        return _creation.array, (self.get(order="A"),)

    def __deepcopy__(self, memo: dict) -> Any:
        with self.device:
            return self.copy("K")

    def __bytes__(self) -> bytes:
        return self.get().tobytes()

    def dumps(self) -> bytes:
        return pickle.dumps(self)

    def ptp(self, *args: Any, **kwargs: Any) -> Any:
        return _host.call(np.ptp, self, *args, **kwargs)

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only a 0-d integer array can be used as an index")
        return operator.index(self.to_numpy())

    def __repr__(self) -> str:
        return DeviceArray.__repr__(self) if self.closed else repr(self.to_numpy())

    def _order(self) -> str:
        flags = self.flags
        return "F" if flags.f_contiguous and not flags.c_contiguous else "C"

    # Describing

    @property
    def device(self) -> Any:
        return device.Device(_extend.ordinal_of(self))

    @property
    def data(self) -> memory.MemoryPointer:
        return memory.pointer_to(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        reshaped = self.reshape(shape)
        if _extend.address_of(reshaped) != _extend.address_of(self):
            raise AttributeError("Incompatible shape for in-place modification; use .reshape()")
        _extend.relayout(self, reshaped)

    def _export_stream(self) -> int:
        """CuPy's arrays belong to no stream; they are ordered on the current one."""
        current = stream.current(_extend.ordinal_of(self))
        return (current and current.ptr) or 1

    def toDlpack(self) -> Any:
        return self.__dlpack__()

    # Viewing

    def __getitem__(self, key: Any) -> Any:
        return _indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _indexing.put(self, key, value)

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Self:
        order = self._order() if order.upper() == "A" else order.upper()
        if not copy:
            with contextlib.suppress(*[ValueError] * (copy is None)):
                return DeviceArray.reshape(self, *shape, order=order)
        return DeviceArray.reshape(self.copy(order), *shape, order=order)

    def ravel(self, order: str = "C") -> Self:
        return self.transpose(_creation.axes_by_stride(self, order)).reshape(-1)

    def flatten(self, order: str = "C") -> Self:
        return self.transpose(_creation.axes_by_stride(self, order)).copy().reshape(-1)

    def _part(self, name: str) -> Any:
        if self.dtype.kind == "c":
            dtype = np.finfo(self.dtype).dtype
            return _extend.view(
                self, _extend.skeleton(self), dtype, dtype.itemsize * (name == "imag")
            )
        return self if name == "real" else _creation.zeros_like(self)

    def _set_part(self, value: Any, name: str) -> None:
        if name == "imag" and self.dtype.kind != "c":
            raise TypeError(f"a {self.dtype} array has no imaginary part to set")
        self._part(name)[...] = value

    real = property(
        functools.partial(_part, name="real"), functools.partial(_set_part, name="real")
    )
    imag = property(
        functools.partial(_part, name="imag"), functools.partial(_set_part, name="imag")
    )
    flat = property(_indexing.Flat)

    @property
    def mT(self) -> Self:
        return _extend.view(self, _extend.skeleton(self).mT)


def _forward(names: tuple[str, ...], run: Callable[..., Any]) -> None:
    for name in names:
        method = functools.partialmethod(run, getattr(np.ndarray, name))
        setattr(ndarray, name, method)


_forward(_COMPUTED, lambda a, method, /, *args, **kwargs: _host.call(method, a, *args, **kwargs))
_forward(_ON_THE_HOST, lambda a, method, /, *args, **kwargs: method(a.to_numpy(), *args, **kwargs))
_forward(
    ("diagonal", "squeeze", "swapaxes"),
    lambda a, method, /, *args, **kwargs: _extend.view(
        a, method(_extend.skeleton(a), *args, **kwargs)
    ),
)
