"""Run any NumPy function on device arrays: download, compute, write back, upload."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray import DeviceArray, _extend
from devarray.cupy import _creation

_SCALARS = (int, float, complex, np.number, np.bool_)
# Where CuPy's default differs from NumPy's: (the parameter's position, its name, its value).
_DEFAULTS = {
    "argsort": (2, "kind", "stable"),
    "take": (4, "mode", "wrap"),
    "put": (3, "mode", "wrap"),
}
# These describe arrays or dtypes, read no element, and give Python values.
_DESCRIPTIONS = {
    "can_cast", "common_type", "iscomplexobj", "isdtype", "isrealobj", "isscalar",
    "issubdtype", "iterable", "ndim", "promote_types", "result_type", "shape",
    "size",
}  # fmt: skip
_HOST_RESULTS = {
    "base_repr", "binary_repr", "broadcast_shapes", "get_printoptions", "printoptions",
    "set_printoptions",
}  # fmt: skip
# These change their first argument when they return None.
_IN_PLACE = {
    "at", "copyto", "fill_diagonal", "partition", "place", "put", "put_along_axis", "putmask",
    "scatter", "shuffle", "sort",
}  # fmt: skip
# Any byte is a truth value, so these would take an unwritten bool for True.
_JUDGES = {"all", "allclose", "any", "array_equal", "count_nonzero", "equal", "not_equal", "sum"}
# Writing some elements rewrites the whole array, which must not undo another thread's write.
WRITING = threading.RLock()


class Mirrors:
    """Host copies of the device arrays in one call."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[Any, np.ndarray]] = {}

    def download(self, value: Any) -> Any:
        __tracebackhide__ = True
        if value is None or isinstance(value, (*_SCALARS, np.ndarray, str, type)):
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self.download, value))
        if id(value) not in self.pairs:
            if (array := _creation.on_device(value)) is None:
                return value
            host = array.to_numpy()
            host.flags.writeable = not array.readonly
            self.pairs[id(value)] = array, host
        return self.pairs[id(value)][1]

    def write_back(self, target: Any) -> None:
        for array, host in self.pairs.values():
            if host is target and host.flags.writeable:
                array.copy_from_host(host)

    def upload(self, result: Any, order: Any) -> Any:
        if isinstance(result, list | tuple):
            parts = (self.upload(part, order) for part in result)
            return getattr(result, "_make", type(result))(parts)
        if not isinstance(result, (np.ndarray, np.generic, *_SCALARS)):
            return result
        for array, host in self.pairs.values():
            if result is host:  # NumPy returns what it was told to write to
                self.write_back(host)
                return array
            is_view = getattr(result, "base", None) is host
            if is_view and (view := _same_view(array, host, result)) is not None:
                return view
        return _creation.upload(np.asarray(result, order=order))


def _same_view(array: DeviceArray, host: np.ndarray, part: Any) -> DeviceArray | None:
    """The view of `array` that `part` is of its compact copy, if strides can describe it."""
    offset = part.ctypes.data - host.ctypes.data
    strides = part.strides
    if host.strides != array.strides:
        if not part.size or part.itemsize != host.itemsize:
            return None

        def index(byte: int) -> np.ndarray:
            flat = byte // host.itemsize
            return np.array(np.unravel_index(flat, host.shape, "F" if host.flags.fnc else "C"))

        first = index(offset)
        axes = zip(part.shape, part.strides, strict=True)
        steps = [index(offset + stride * (n > 1)) - first for n, stride in axes]
        reaches = np.array([step * (n - 1) for step, n in zip(steps, part.shape, strict=True)])
        lowest, highest = first + reaches.clip(max=0).sum(0), first + reaches.clip(min=0).sum(0)
        if (lowest < 0).any() or (highest >= host.shape).any():
            return None
        offset, strides = int(first @ array.strides), [int(step @ array.strides) for step in steps]
    bones = np.lib.stride_tricks.as_strided(_extend.skeleton(array), part.shape, strides)
    return _extend.view(array, bones, part.dtype, offset)


def call(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", "")
    name = owner.__name__ if name == "__call__" and isinstance(owner, np.ufunc) else name
    with WRITING if name in _IN_PLACE else contextlib.nullcontext():
        mirrors = Mirrors()
        args = tuple(map(mirrors.download, args))
        kwargs = {key: mirrors.download(value) for key, value in kwargs.items()}
        if name in _DEFAULTS:
            position, key, value = _DEFAULTS[name]
            if len(args) <= position and kwargs.get(key) is None and "stable" not in kwargs:
                kwargs[key] = value
        if name in _JUDGES:
            _require_written(args[:1] if name in ("all", "any", "sum") else args[:2])
        # NumPy returns a scalar even when it has written to a 0-d argument.
        scalars = [(host, host.tobytes()) for _, host in mirrors.pairs.values() if not host.ndim]
        with np.errstate(all="ignore"):  # a GPU neither warns nor raises
            result = function(*args, **kwargs)
        for host, before in scalars:
            if host is not result and host.tobytes() != before:
                mirrors.write_back(host)
        if result is None and name in _IN_PLACE:
            named = (kwargs[key] for key in ("dst", "a", "arr", "x") if key in kwargs)
            mirrors.write_back(args[0] if args else next(named))
    # CuPy computes into C order, whatever the order of the inputs.
    return mirrors.upload(result, None if "order" in kwargs or name == "load" else "C")


def _require_written(operands: tuple) -> None:
    __tracebackhide__ = True
    for host in operands:
        is_bool = isinstance(host, np.ndarray) and host.dtype.kind == "b"
        if is_bool and (unwritten := _extend.holds_poison(host)).any():
            raise AssertionError(_extend.describe_unwritten(unwritten))


def call_ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    outputs = kwargs.get("out")
    operands = *inputs, *(outputs if isinstance(outputs, tuple) else (outputs,))
    for operand in operands if method == "__call__" else ():
        if isinstance(operand, list | tuple) or (isinstance(operand, np.ndarray) and operand.ndim):
            raise TypeError(
                f"Unsupported type {type(operand)}: as in CuPy, host and device arrays do not "
                "mix; convert one with cp.asarray() or .get()"
            )
    if method == "at" and getattr(inputs[0], "readonly", False):  # NumPy does not check
        raise ValueError("the array is read-only; write to a .copy() of it")
    return call(getattr(ufunc, method), *inputs, **kwargs)


class Ufunc:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc, self.name = ufunc, ufunc.__name__

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc(self._ufunc, "__call__", *inputs, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_ufunc"), name)
        return functools.partial(call_ufunc, self._ufunc, name) if callable(value) else value

    def __repr__(self) -> str:
        return f"<ufunc 'cupy_{self.name}'>"


class _Indexer:
    """`r_`, `mgrid` and the like."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getitem__(self, key: Any) -> Any:
        return call(self._source.__getitem__, key)


def _describe(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    def stand_in(value: Any) -> Any:
        if not isinstance(value, DeviceArray):
            return value
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)

    if function is np.size:  # its second argument is a value
        args = (*args[:1], *Mirrors().download(args[1:]))
    named = {key: value if key == "axis" else stand_in(value) for key, value in kwargs.items()}
    return function(*map(stand_in, args), **named)


def _on_host(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return function(*Mirrors().download(args), **kwargs)


def counterpart(module: types.ModuleType, name: str) -> Any:
    """What `name` of a NumPy module is for device arrays."""
    value = None if name.startswith("_") else getattr(module, name, module)
    if name.startswith("_") or isinstance(value, types.ModuleType):
        raise AttributeError(
            f"devarray.cupy has no {name!r}; use NumPy or SciPy on cp.asnumpy(array), or real CuPy"
        )
    if isinstance(value, np.ufunc):
        return Ufunc(value)
    if name in ("r_", "c_", "mgrid", "ogrid"):
        return _Indexer(value)
    if isinstance(value, type) or not callable(value):
        return value
    runner = _describe if name in _DESCRIPTIONS else _on_host if name in _HOST_RESULTS else call
    return functools.update_wrapper(functools.partial(runner, value), value, updated=())
