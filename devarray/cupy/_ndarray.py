"""cupy.ndarray, a DeviceArray with CuPy's spellings, casting and broadcasting, and cupy.array."""

import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from devarray import DeviceArray, _extend
from devarray._extend import Shape, StreamLike
from devarray.cupy import _elements, _host, _indexing, _names, _placement
from devarray.cupy._arithmetic import supported
from devarray.cupy._placement import create, order_of
from devarray.cupy.cuda import _device, _memory, _stream

__tracebackhide__ = True
_COMPARISONS = "equal", "greater", "greater_equal", "less", "less_equal", "not_equal"


class ndarray(NDArrayOperatorsMixin, DeviceArray):
    """An array in device memory, as CuPy spells it. Given no `memptr`, it starts out as poison."""

    __module__ = "devarray.cupy"
    __slots__ = ()
    __array_priority__ = 100

    def __new__(
        cls,
        shape: Shape,
        dtype: DTypeLike | None = float,
        memptr: _memory.MemoryPointer | None = None,
        strides: Sequence[int] | None = None,
        order: str | None = "C",
    ) -> Self:
        shape, dtype = _extend.parse_shape(shape), np.dtype(dtype)
        if memptr is None:
            if strides is not None:
                raise ValueError("strides need a memptr; allocate one with cp.cuda.alloc()")
            return create(cls, shape, supported(dtype), order_of(order), None)
        if strides is None:
            layout = _extend.dense(shape, dtype, order_of(order))
        elif len(strides) == len(shape):
            layout = _extend.strided(shape, dtype, _extend.parse_shape(strides))
        else:
            raise ValueError(f"strides {strides} do not suit shape {shape}; give one for each axis")
        return _extend.wrap_pointer(cls, memptr.ptr, layout, memptr.mem._readonly, memptr)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __class_getitem__(cls, item: object) -> type:
        return cls

    # Dispatch

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if getattr(np, name, None) is ufunc and name not in _names.UFUNCS:
            return NotImplemented
        if name in _COMPARISONS:  # NumPy makes an array of its own scalar before it compares
            inputs = tuple(x[()] if type(x) is np.ndarray else x for x in inputs)
        return call_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(
        self, function: Callable, types: object, args: tuple, kwargs: dict[str, object]
    ) -> Any:
        home = sys.modules.get(function.__module__.replace("numpy", "devarray.cupy", 1))
        ours = getattr(home, function.__name__, function)
        return NotImplemented if ours is function else ours(*args, **kwargs)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. Please use `.get()` for that"
        )

    # Moving

    def get(
        self,
        stream: StreamLike | None = None,
        order: Any = "C",
        out: np.ndarray | None = None,
        blocking: bool = True,
    ) -> np.ndarray:
        """Wait for `stream`, by default the current one, check the array, and download it."""
        host = self.to_numpy(out=out, stream=_stream.turn(self, stream))
        _extend.unmap_dropped(self)
        return np.asarray(host, None, order) if out is None else out

    def set(self, arr: np.ndarray, stream: StreamLike | None = None) -> None:
        """Overwrite the array with a host array of the same shape and dtype."""
        if not isinstance(arr, np.ndarray):
            raise TypeError(f"Only numpy.ndarray can be set, not {type(arr)}; assign to a[...]")
        with _elements.WRITING:
            self.copy_from_host(arr, stream=_stream.turn(self, stream))

    def fill(self, value: Any) -> None:
        """Set every element to one value."""
        if getattr(value, "ndim", 0):
            raise ValueError("a non-scalar array cannot be used for fill; assign a device array")
        _indexing.assign(self, value)

    def copy(self, order: str = "C") -> "ndarray":
        """A copy on the current device."""
        return _converted(self, self.dtype, order_of(order, "K"))

    def __copy__(self) -> "ndarray":
        return self.copy("K")

    def __deepcopy__(self, memo: dict) -> "ndarray":
        with self.device:
            return self.copy("K")

    def astype(
        self,
        dtype: DTypeLike | None,
        order: str | None = "K",
        casting: Any = None,
        subok: bool | None = None,
        copy: bool = True,
    ) -> "ndarray":
        """The elements as another dtype, converted as a GPU does it."""
        if casting is not None:
            raise TypeError("casting is not supported, as in CuPy; test np.can_cast() first")
        return array(self, np.dtype(dtype), copy or None, order, bool(subok))

    def __reduce__(self) -> tuple[Callable, tuple[np.ndarray]]:
        return array, (self.get(order="A"),)

    def dumps(self) -> bytes:
        """The array as a pickle."""
        return pickle.dumps(self)

    def __bytes__(self) -> bytes:
        return self.get().tobytes()

    def __repr__(self) -> str:
        return DeviceArray.__repr__(self) if self.closed else repr(self.get())

    # Describing

    @property
    def device(self) -> _device.Device:
        """The device that holds the array."""
        return _device.Device(_extend.ordinal_of(self))

    @property
    def data(self) -> _memory.MemoryPointer:
        """A pointer to the first element."""
        return _memory.pointer_to(self)

    def _set_shape(self, shape: Shape) -> None:
        reshaped = self.reshape(shape)
        if _extend.address_of(reshaped) != _extend.address_of(self):
            raise AttributeError("Incompatible shape for in-place modification; use .reshape()")
        _extend.relayout(self, reshaped)

    shape = property(
        vars(DeviceArray)["shape"].fget,
        _set_shape,
        doc="The length of each axis. Setting it reshapes in place.",
    )

    def data_ptr(self) -> int:
        """The address of the first element."""
        with _elements.REWRITING:
            return super().data_ptr()

    def _export_stream(self) -> int:
        # CuPy's arrays belong to no stream, so exports name the current one.
        return _stream.get_current_stream(self.device.id).ptr or _stream._DEFAULT_HANDLE

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream == 0:
            advice = "Stream 0 breaks the DLPack protocol; pass 1 for the legacy default stream"
            warnings.warn(advice, stacklevel=2)
        return super().__dlpack__(stream=1 if stream == 0 else stream, **options)

    def toDlpack(self) -> object:
        """A DLPack capsule."""
        return self.__dlpack__()

    # Indexing

    __getitem__ = _indexing.get_item
    __setitem__ = _indexing.set_item
    put, take = _indexing.put, _indexing.take
    flat = property(_indexing.Flat, doc="The elements in C order, for indexing and iterating.")

    # Viewing

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        """A view if strides can describe the new shape, and otherwise a copy."""
        order = _dense_order(self, "A") if order_of(order) == "A" else order_of(order)
        if not copy:
            try:
                return DeviceArray.reshape(self, *shape, order=order)
            except ValueError as error:
                if copy is not None:
                    raise ValueError(f"Unable to avoid creating a copy: {error}") from None
        return DeviceArray.reshape(self.copy(order), *shape, order=order)

    def ravel(self, order: str = "C") -> "ndarray":
        """The elements in a contiguous 1-d array: a view if they lie so already."""
        ordered = self.transpose(_reading_order(self, order))
        return (ordered if ordered.flags.c_contiguous else ordered.copy()).reshape(-1)

    def flatten(self, order: str = "C") -> "ndarray":
        """The elements in a new 1-d array."""
        return self.transpose(_reading_order(self, order)).copy().reshape(-1)

    def _part(self, name: str) -> Any:
        if self.dtype.kind != "c":
            return self if name == "real" else create(ndarray, self.shape, self.dtype, "C", b"\0")
        dtype = np.finfo(self.dtype).dtype
        return _extend.view(self, _extend.skeleton(self), dtype, dtype.itemsize * (name == "imag"))

    def _set_part(self, value: object, name: str) -> None:
        if name == "imag" and self.dtype.kind != "c":
            raise TypeError(f"a {self.dtype} array does not have imaginary part to set")
        _indexing.assign(self._part(name), value)

    real = property(
        functools.partial(_part, name="real"),
        functools.partial(_set_part, name="real"),
        doc="A view of the real parts.",
    )
    imag = property(
        functools.partial(_part, name="imag"),
        functools.partial(_set_part, name="imag"),
        doc="A view of the imaginary parts; new zeros if there are none.",
    )

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        return _extend.view(self, _extend.skeleton(self).mT)


# Calls a NumPy function on device arrays.
call: Callable[..., Any] = functools.partial(_host.call, ndarray)


def call_ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__
    if name not in _names.UFUNCS_WITH.get(method, [name]):
        raise NotImplementedError(
            f"`cupy_{name}.{method}` is not supported, as in CuPy; use a function such as cp.max()"
        )
    operands = {"__call__": _names.EVERY, "at": np.s_[:1], "reduceat": np.s_[:1]}
    _names.check_call(name, operands.get(method, np.s_[:0]), inputs, kwargs)
    if method == "at":
        return _indexing.apply_at(ufunc, *inputs, **kwargs)
    return call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)


def array(
    obj: object,
    dtype: DTypeLike | None = None,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    *,
    blocking: bool = False,
) -> ndarray:
    """An array on the current device with the values of `obj`."""
    if subok:
        raise NotImplementedError("subok is not supported, as in CuPy; leave it out")
    order, dtype = order_of(order, "K"), None if dtype is None else np.dtype(dtype)
    result = _placement.on_device(ndarray, obj)
    if result is None or copy or not _suits(result, dtype, order):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested")
        if result is None:
            in_order = order if isinstance(obj, np.ndarray) or order == "F" else "C"
            host = _indexing.host_values(obj, dtype, in_order)
            # A pickle is a call of array(host), and must open whatever its dtype.
            any_dtype = bool(copy) and dtype is None and host is obj and not host.dtype.hasobject
            result = _placement.upload(ndarray, host, any_dtype=any_dtype)
        else:
            result = _converted(result, result.dtype if dtype is None else dtype, order)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


array.__module__ = "devarray.cupy"  # pickles name this function, so give its public home


def _suits(a: ndarray, dtype: np.dtype | None, order: str) -> bool:
    in_order = order == "K" or any(a.flags[dense] for dense in ("CF" if order == "A" else order))
    here = _extend.ordinal_of(a) == _extend.current_ordinal()
    return in_order and here and (dtype is None or a.dtype == dtype)


def _converted(a: ndarray, dtype: np.dtype, order: str) -> ndarray:
    """A copy on the current device."""
    dense = _dense_order(a, order)
    if dense and dtype == a.dtype and _extend.ordinal_of(a) == _extend.current_ordinal():
        return create(type(a), a.shape, dtype, dense, a)
    result = shaped_like(a, a.shape, order, functools.partial(ndarray, dtype=dtype))
    _indexing.assign(result, a)
    return result


def shaped_like(
    a: DeviceArray | np.ndarray, shape: tuple[int, ...], order: str, make: Callable[..., ndarray]
) -> ndarray:
    """`make(shape, order=)`, laid out in `order`, which may refer to the layout of `a`."""
    dense = "C" if order == "K" and len(shape) != a.ndim else _dense_order(a, order)
    if dense:
        return make(shape, order=dense)
    axes = sorted(range(a.ndim), key=lambda axis: -abs(a.strides[axis]))
    made = make([shape[axis] for axis in axes], order="C")
    return made if axes == sorted(axes) else made.transpose(np.argsort(axes))


def _dense_order(a: DeviceArray | np.ndarray, order: str) -> str:
    """'C' or 'F'; '' where 'K' means neither."""
    if order in "CF":
        return order
    return "C" if a.flags.c_contiguous else "F" if a.flags.f_contiguous else "C" * (order == "A")


def _reading_order(a: ndarray, order: str) -> Sequence[int]:
    """The axes, slowest first, in which `ravel` goes through `a`."""
    if dense := _dense_order(a, order_of(order)):
        return range(a.ndim)[:: -1 if dense == "F" else 1]
    # A stride of 0 says nothing, so no simple sort will do. NumPy's iterator has the rule.
    skeleton = np.lib.stride_tricks.as_strided(_extend.skeleton(a), [2] * a.ndim, a.strides)
    blank = np.nditer([skeleton, None], op_dtypes=[None, np.uint8]).operands[1]
    return sorted(range(a.ndim), key=lambda axis: -blank.strides[axis])


def index_of_extreme(
    function: Callable,
    a: object,
    axis: Any = None,
    out: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
) -> ndarray:
    """`argmax` and its kin, which take a dtype in CuPy."""
    result = call(function, a, axis, keepdims=keepdims)
    dtype = getattr(out, "dtype", dtype)
    return _indexing.stored(result if dtype is None else result.astype(dtype, copy=False), out)


def _define(names: Iterable[str], run: Callable[..., object]) -> None:
    """Give ndarray methods that call `run` with NumPy's of the same name."""
    for name in names:
        # NumPy has dropped the method ptp, and CuPy has not.
        setattr(ndarray, name, _method(run, np.ptp if name == "ptp" else getattr(np.ndarray, name)))


def _method(run: Callable[..., object], numpys: Callable) -> Callable:
    def method(*args: object, **kwargs: object) -> object:
        return run(numpys, *args, **kwargs)

    method.__name__, method.__qualname__ = numpys.__name__, f"ndarray.{numpys.__name__}"
    method.__doc__ = f"As `numpy.ndarray.{numpys.__name__}`, on the device."
    return method


def _computed(method: Callable, /, *args: object, **kwargs: object) -> object:
    name = method.__name__
    _names.check_call(name, _names.OPERANDS.get(name, np.s_[:1]), args, kwargs)
    return call(method, *args, **kwargs)


def _as_python(method: Callable, a: ndarray, /, *args: object, **kwargs: object) -> object:
    host = a.get(order="K")
    if method.__name__ not in ("__format__", "__str__", "tobytes", "tofile"):
        _host.require_written([host])
    return method(host, *_host.download(args), **kwargs)


def _as_view(method: Callable, a: ndarray, /, *args: object, **kwargs: object) -> ndarray:
    return _extend.view(a, method(_extend.skeleton(a), *args, **kwargs))


_define((
    "all", "any", "argpartition", "argsort", "byteswap", "choose", "clip", "conj", "conjugate",
    "cumprod", "cumsum", "dot", "max", "mean", "min", "nonzero", "partition", "prod", "ptp",
    "repeat", "round", "searchsorted", "sort", "std", "sum", "trace", "var",
), _computed)  # fmt: skip
_define(("compress",), call)  # unlike the function, it has its operand first
_define((
    "__bool__", "__complex__", "__contains__", "__float__", "__format__", "__int__", "__str__",
    "item", "tobytes", "tofile", "tolist",
), _as_python)  # fmt: skip
_define(("diagonal", "squeeze", "swapaxes"), _as_view)
_define(("argmax", "argmin"), index_of_extreme)
