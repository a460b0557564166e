"""What each of CuPy's names is here."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray import DeviceArray
from devarray.cupy import _indexing, _names, _random, _testing, _views
from devarray.cupy._creation import asarray, empty, from_dlpack, full_like, like, ones, zeros
from devarray.cupy._host import download
from devarray.cupy._ndarray import array, call, call_ufunc, index_of_extreme, ndarray
from devarray.cupy._stand_in import defined_in, module

__tracebackhide__ = True
# These describe arrays or dtypes, read no element, and give Python values.
_DESCRIPTIONS = {
    "can_cast", "common_type", "iscomplexobj", "isrealobj", "ndim", "result_type", "shape", "size",
}  # fmt: skip
_NEED_A_COMPILER = "ElementwiseKernel", "RawKernel", "RawModule", "ReductionKernel", "vectorize"


def get_array_module(*arrays: object) -> types.ModuleType:
    """The stand-in if any argument is one of its arrays, and otherwise NumPy."""
    return sys.modules[__package__] if any(isinstance(a, ndarray) for a in arrays) else np


def fuse(function: Callable | None = None, *, kernel_name: str | None = None) -> Callable:
    """Fusion changes only speed, so the function stays as it is."""
    return function or (lambda function: function)


class ufunc:
    """A NumPy ufunc that takes and gives device arrays."""

    __module__ = "devarray.cupy"

    def __init__(self, numpys: np.ufunc) -> None:
        self._numpys, self.name, self.__doc__ = numpys, numpys.__name__, numpys.__doc__
        for fact in "__name__", "nargs", "nin", "nout", "types":
            setattr(self, fact, getattr(numpys, fact))
        for method in "accumulate", "at", "outer", "reduce", "reduceat":
            setattr(self, method, functools.partial(call_ufunc, numpys, method))

    def __call__(self, *inputs: object, **kwargs: object) -> Any:
        return call_ufunc(self._numpys, "__call__", *inputs, **kwargs)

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


def _on_the_device(function: Callable, /, *args: object, **kwargs: object) -> Callable:
    """A caller's function of device arrays, for NumPy to call with a host array."""
    return lambda host, *axis: download(function(asarray(host), *axis, *args, **kwargs))


def _broadcast(*arrays: object) -> types.SimpleNamespace:
    values = _views.FUNCTIONS["broadcast_arrays"](*arrays)
    first = values[0]
    return types.SimpleNamespace(values=values, shape=first.shape, size=first.size, nd=first.ndim)


def _extreme(name: str) -> Callable:
    """Unlike the methods, CuPy's functions take `dtype` before `out`."""
    return lambda a, axis=None, dtype=None, out=None, keepdims=False: index_of_extreme(
        getattr(np, name), a, axis, out, dtype, keepdims
    )


_SPECIAL: dict[str, Callable] = {
    **_views.FUNCTIONS,
    **{name: _extreme(name) for name in ("argmax", "argmin", "nanargmax", "nanargmin")},
    "apply_along_axis": lambda func1d, axis, arr, *args, **kwargs: call(
        np.apply_along_axis, _on_the_device(func1d, *args, **kwargs), axis, arr
    ),
    "apply_over_axes": lambda func, a, axes: call(
        np.apply_over_axes, _on_the_device(func), a, axes
    ),
    "ascontiguousarray": lambda a, dtype=None: array(a, dtype, None, "C", ndmin=1),
    "asfortranarray": lambda a, dtype=None: array(a, dtype, None, "F", ndmin=1),
    "astype": lambda x, dtype, /, *, copy=True: x.astype(dtype, copy=copy),
    "broadcast": _broadcast,
    "copy": lambda a, order="K": array(a, order=order),
    "copyto": _indexing.copyto,
    "empty_like": lambda prototype, *args, **kwargs: like(empty, prototype, *args, **kwargs),
    "fromfunction": lambda *args, **kwargs: asarray(np.fromfunction(*args, **kwargs)),
    "full_like": full_like,
    "gradient": lambda *args, **kwargs: _listed(call(np.gradient, *args, **kwargs)),
    "load": _load,
    "meshgrid": lambda *xi, **kwargs: tuple(call(np.meshgrid, *xi, **kwargs)),
    "ones_like": functools.partial(like, ones),
    "put": lambda a, ind, v, mode="wrap": _views.in_place(a).put(ind, v, mode),
    "take": lambda a, *args, **kwargs: _views.in_place(a).take(*args, **kwargs),
    "zeros_like": functools.partial(like, zeros),
}


def _describe(function: Callable, /, *args: object, **kwargs: object) -> object:
    def blank(x: object) -> object:
        return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, DeviceArray) else x

    return function(*map(blank, args), **{key: blank(value) for key, value in kwargs.items()})


def _function(name: str, numpys: Callable) -> Callable:
    """Our function of this name, which takes host arrays only where CuPy's does."""
    runner = _describe if name in _DESCRIPTIONS else call
    ours = _SPECIAL.get(name) or functools.partial(runner, numpys)

    @functools.wraps(_SPECIAL.get(name, numpys), (), ())
    def function(*args: Any, **kwargs: Any) -> Any:
        arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, np.ndarray | DeviceArray)]
        on_host = arrays and all(isinstance(x, np.ndarray) for x in arrays)
        if on_host and name in _names.ALSO_ON_HOST:
            return numpys(*args, **kwargs)
        _names.check_call(name, _names.OPERANDS[name], args, kwargs)
        return ours(*args, **kwargs)

    # It pickles by its public name.
    function.__module__, _, function.__name__ = f"devarray.cupy.{name}".rpartition(".")
    function.__qualname__, function.__doc__ = function.__name__, numpys.__doc__
    return function


def _functions(source: types.ModuleType, prefix: str = "") -> dict[str, Callable]:
    shared = [name for name in source.__all__ if prefix + name in _names.OPERANDS]
    return {name: _function(prefix + name, getattr(source, name)) for name in shared}


def _needs_cupy(name: str) -> type:
    reason = (
        f"cupy.{name} needs CuPy's compiler, which devarray does not have; use array operators or "
        "cuda.compute, or compile with cuda.core.Program and pass array.data.ptr to the kernel"
    )

    def refuse(cls: type, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(reason)

    return type(name, (), {"__new__": refuse, "__doc__": reason})


_EXCEPTIONS = {
    name: getattr(np.exceptions, name)
    for name in (
        "AxisError", "ComplexWarning", "ModuleDeprecationWarning", "TooHardError",
        "VisibleDeprecationWarning",
    )
}  # fmt: skip
TOP_LEVEL = {
    **_functions(np),
    **_EXCEPTIONS,
    **{name: getattr(np, name) for name in _names.AS_THEY_ARE},
    **{name: ufunc(getattr(np, name)) for name in _names.UFUNCS},
    **{name: _Indexer(getattr(np, name)) for name in ("c_", "mgrid", "ogrid", "r_")},
    **{name: _needs_cupy(name) for name in _NEED_A_COMPILER},
    "complex_": np.complex128,
    "flatiter": _indexing.Flat,
    "float_": np.float64,
    "fromDlpack": from_dlpack,
}
exceptions = module("exceptions", **_EXCEPTIONS)
fft = module("fft", **_functions(np.fft, "fft."))
linalg = module("linalg", np.linalg.LinAlgError, **_functions(np.linalg, "linalg."))
random = module("random", **defined_in(_random), **_random._FUNCTIONS)
testing = module("testing", **defined_in(_testing))
typing = module("typing", ArrayLike=Any, DTypeLike=Any, NDArray=ndarray)
_windows = _views.on_skeleton(np.lib.stride_tricks.sliding_window_view)
_stride_tricks = module("lib.stride_tricks", _views.as_strided, sliding_window_view=_windows)
lib = module("lib", stride_tricks=_stride_tricks)
