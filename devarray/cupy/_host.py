"""Run any NumPy function on device arrays: download, compute, write back, upload."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray._array import DeviceArray
from devarray._layout import NOWHERE, address_of, placeholder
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
    "base_repr", "binary_repr", "broadcast_shapes", "can_cast", "common_type", "get_printoptions",
    "iscomplexobj", "isdtype", "isfortran", "isrealobj", "isscalar", "issubdtype", "iterable",
    "may_share_memory", "ndim", "printoptions", "promote_types", "result_type",
    "set_printoptions", "shape", "shares_memory", "size",
}  # fmt: skip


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

    def upload(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return getattr(result, "_make", type(result))(map(self.upload, result))
        if not isinstance(result, (np.ndarray, np.generic, *_SCALARS)):
            return result
        for array, host in self.pairs.values():
            if result is host:  # NumPy returns what it was told to write to
                return _write_back(array, host)
            if getattr(result, "base", None) is host and host.strides == array.strides:
                address = array._layout.origin + address_of(result) - address_of(host)  # type: ignore[arg-type]
                return array._view(placeholder(result.shape, result.dtype, result.strides, address))  # type: ignore[union-attr]
        return _creation.upload(np.asarray(result))


def _write_back(array: DeviceArray, host: np.ndarray) -> DeviceArray:
    if host.flags.writeable:
        array.copy_from_host(host)
    return array


def call(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    mirrors = Mirrors()
    args = tuple(map(mirrors.download, args))
    kwargs = {name: mirrors.download(value) for name, value in kwargs.items()}
    if default := _DEFAULTS.get(getattr(function, "__name__", "")):
        position, name, value = default
        if len(args) <= position and kwargs.get(name) is None and "stable" not in kwargs:
            kwargs[name] = value
    with np.errstate(all="ignore"):  # a GPU neither warns nor raises
        result = function(*args, **kwargs)
    if result is None:  # NumPy's sign that it changed its first argument
        target = args[0] if args else next(iter(kwargs.values()), None)
        for array, host in mirrors.pairs.values():
            if host is target:
                _write_back(array, host)
    return mirrors.upload(result)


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
    if method == "at" and isinstance(inputs[0], DeviceArray):
        inputs[0]._writable()  # NumPy does not check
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


def without_reading(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call NumPy on placeholders. Its frames are cut from errors, as printing them would read."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        error.__context__ = error.__cause__ = None
        failure = error.with_traceback(None)
    raise failure


def _describe(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    def stand_in(value: Any) -> Any:
        if not isinstance(value, DeviceArray):
            return value
        return placeholder(value.shape, value.dtype, value.strides, NOWHERE + value._address)

    named = {name: stand_in(value) for name, value in kwargs.items()}
    return without_reading(function, *map(stand_in, args), **named)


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
    runner = _describe if name in _DESCRIPTIONS else call
    return functools.update_wrapper(functools.partial(runner, value), value, updated=())
