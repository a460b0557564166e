"""What each of NumPy's names is for device arrays, and submodules that need no file."""

import functools
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from devarray import DeviceArray
from devarray.cupy import _host, _indexing, _views
from devarray.cupy._arithmetic import cast
from devarray.cupy._creation import asarray, asnumpy
from devarray.cupy._ndarray import HostOperand, call, call_ufunc, index_of_extreme, ndarray

# These describe arrays or dtypes, read no element, and give Python values.
_DESCRIPTIONS = {
    "can_cast", "common_type", "iscomplexobj", "isdtype", "isrealobj", "isscalar", "issubdtype",
    "iterable", "ndim", "promote_types", "result_type", "shape", "size",
}  # fmt: skip
_HOST_RESULTS = {
    "base_repr", "binary_repr", "broadcast_shapes", "get_printoptions", "printoptions",
    "set_printoptions",
}  # fmt: skip


class ufunc:
    """A NumPy ufunc that takes and gives device arrays."""

    def __init__(self, numpys: np.ufunc) -> None:
        self._numpys, self.name, self.__doc__ = numpys, numpys.__name__, numpys.__doc__

    def __call__(self, *inputs: object, **kwargs: object) -> Any:
        __tracebackhide__ = True
        return call_ufunc(self._numpys, "__call__", *inputs, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_numpys"), name)
        return functools.partial(call_ufunc, self._numpys, name) if callable(value) else value

    def __repr__(self) -> str:
        return f"<ufunc 'cupy_{self.name}'>"


class _Indexer:
    """`r_`, `mgrid` and the like."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getitem__(self, key: object) -> ndarray | list[ndarray]:
        return _listed(call(self._source.__getitem__, key))


def _listed(result: ndarray | tuple[ndarray, ...]) -> ndarray | list[ndarray]:
    return list(result) if isinstance(result, tuple) else result


class _Archive(np.lib.npyio.NpzFile):
    def __getitem__(self, key: str) -> Any:
        return asarray(super().__getitem__(key))


def _load(file: object, mmap_mode: str | None = None, allow_pickle: bool | None = None) -> object:
    loaded = call(np.load, file, mmap_mode, bool(allow_pickle))
    if isinstance(loaded, np.lib.npyio.NpzFile):
        loaded.__class__ = _Archive
    return loaded


def _apply_along_axis(
    func1d: Callable, axis: int, arr: object, *args: object, **kwargs: object
) -> ndarray:
    def on_device(row: np.ndarray) -> np.ndarray:
        return asnumpy(func1d(asarray(row), *args, **kwargs))

    return call(np.apply_along_axis, on_device, axis, arr)


def _fromfunction(function: Callable, shape: Any, **kwargs: Any) -> ndarray:
    def on_indices(*indices: np.ndarray, **named: object) -> Any:
        return function(*(index.view(HostOperand) for index in indices), **named)

    return asarray(np.fromfunction(on_indices, shape, **kwargs))


def _broadcast(*arrays: object) -> types.SimpleNamespace:
    values = _views.FUNCTIONS["broadcast_arrays"](*arrays)
    first = values[0]
    return types.SimpleNamespace(values=values, shape=first.shape, size=first.size, nd=first.ndim)


def _copyto(dst: Any, src: object, casting: Any = "same_kind", where: object = None) -> None:
    __tracebackhide__ = True
    whole = where is None and isinstance(dst, DeviceArray)
    source: Any = src if whole and isinstance(src, DeviceArray) else _host.download(src)
    sample = np.zeros((), source.dtype) if isinstance(source, DeviceArray | np.ndarray) else source
    if casting != "unsafe":  # NumPy says whether the cast is allowed
        np.copyto(np.empty(np.shape(sample), dst.dtype), sample, casting)
    if not isinstance(source, DeviceArray):
        source = cast(source, dst.dtype)
    if whole:
        _indexing.assign(dst, source)
    else:
        call(np.copyto, dst, source, where=True if where is None else where)


_SPECIAL: dict[str, Callable] = {
    **_views.FUNCTIONS,
    **{
        name: functools.partial(index_of_extreme, getattr(np, name))
        for name in ("argmax", "argmin", "nanargmax", "nanargmin")
    },
    "apply_along_axis": _apply_along_axis,
    "astype": lambda x, dtype, /, *, copy=True: x.astype(dtype, copy=copy),
    "broadcast": _broadcast,
    "copyto": _copyto,
    "fromfunction": _fromfunction,
    "gradient": lambda *args, **kwargs: _listed(call(np.gradient, *args, **kwargs)),
    "load": _load,
    "meshgrid": lambda *xi, **kwargs: tuple(call(np.meshgrid, *xi, **kwargs)),
    "put": lambda a, ind, v, mode="wrap": _views.in_place(a).put(ind, v, mode),
    "take": lambda a, *args, **kwargs: _views.in_place(a).take(*args, **kwargs),
}


def _describe(function: Callable, /, *args: object, **kwargs: object) -> object:
    def stand_in(value: object) -> object:
        if not isinstance(value, DeviceArray):
            return value
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)

    if function is np.size:  # its second argument is a value
        args = (*args[:1], *_host.download(args[1:]))
    named = {key: value if key == "axis" else stand_in(value) for key, value in kwargs.items()}
    return function(*map(stand_in, args), **named)


def _on_host(function: Callable, /, *args: object, **kwargs: object) -> object:
    return function(*_host.download(args), **kwargs)


def counterpart(module: types.ModuleType, name: str) -> Any:
    """What `name` of a NumPy module is for device arrays."""
    value = None if name.startswith("_") else getattr(module, name, module)
    if name.startswith("_") or isinstance(value, types.ModuleType):
        raise AttributeError(
            f"devarray.cupy has no {name!r}; use NumPy or SciPy on cp.asnumpy(array), or real CuPy"
        )
    if module is np and name in _SPECIAL:
        special = _SPECIAL[name]
        special.__name__ = special.__qualname__ = name  # so that it pickles by its public name
        special.__module__, special.__doc__ = "devarray.cupy", value.__doc__
        return special
    if value is np.ufunc:
        return ufunc
    if isinstance(value, np.ufunc):
        return ufunc(value)
    if name in ("r_", "c_", "mgrid", "ogrid"):
        return _Indexer(value)
    if isinstance(value, type) or not callable(value):
        return value
    runner = _describe if name in _DESCRIPTIONS else _on_host if name in _HOST_RESULTS else call
    return functools.update_wrapper(functools.partial(runner, value), value, updated=())


def module(name: str, /, **members: object) -> types.ModuleType:
    made = sys.modules[f"devarray.cupy.{name}"] = types.ModuleType(f"devarray.cupy.{name}")
    vars(made).update(members, __spec__=ModuleSpec(made.__name__, None), __path__=[])
    return made


def forwarding(name: str, source: types.ModuleType) -> types.ModuleType:
    members = {key: counterpart(source, key) for key in source.__all__}
    return module(name, __all__=list(members), __doc__=source.__doc__, **members)


def needs_cupy(name: str, alternative: str) -> type:
    reason = f"cupy.{name} needs CuPy's compiler, which devarray does not have; {alternative}"

    def refuse(cls: type, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(reason)

    return type(name, (), {"__new__": refuse, "__doc__": reason})
