"""CuPy's spellings over DeviceArray: memory is on the device, and NumPy does the arithmetic."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray.cupy import _host, _modules, _views, cuda, random, testing
from devarray.cupy._creation import (
    array,
    asanyarray,
    asarray,
    ascontiguousarray,
    asfortranarray,
    asnumpy,
    copy,
    empty,
    empty_like,
    from_dlpack,
    fromDlpack,
    full,
    full_like,
    ones,
    ones_like,
    require,
    zeros,
    zeros_like,
)
from devarray.cupy._ndarray import ndarray
from devarray.cupy.cuda import is_available
from devarray.cupy.cuda.memory import get_default_memory_pool, get_default_pinned_memory_pool

# The CuPy release that this follows, for suites that ask for a minimum version.
__version__ = "14.0.0"
__all__ = [
    "array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "asnumpy", "copy",
    "cuda", "empty", "empty_like", "fromDlpack", "from_dlpack", "full", "full_like", "fuse",
    "get_array_module", "get_default_memory_pool", "get_default_pinned_memory_pool",
    "is_available", "ndarray", "ones", "ones_like", "random", "require", "testing", "zeros",
    "zeros_like",
]  # fmt: skip
__all__ += [
    name
    for name, value in vars(np).items()
    if name in np.__all__ and name[0] != "_" and not isinstance(value, types.ModuleType)
]

_NEED_A_COMPILER = {
    "RawKernel": "compile with cuda.core.Program and pass array.data.ptr to cuda.core.launch",
    "RawModule": "compile with cuda.core.Program and pass array.data.ptr to cuda.core.launch",
    "ElementwiseKernel": "write the expression with array operators, or use cuda.compute",
    "ReductionKernel": "use .sum() and the like, or cuda.compute",
    "vectorize": "use numpy.vectorize on cp.asnumpy(array)",
}

float_, complex_ = np.float64, np.complex128
AxisError, ComplexWarning = np.exceptions.AxisError, np.exceptions.ComplexWarning

typing = _modules.module("typing", ArrayLike=Any, DTypeLike=Any, NDArray=ndarray)
linalg = _modules.forwarding("linalg", np.linalg)
fft = _modules.forwarding("fft", np.fft)
lib = _modules.module(
    "lib",
    stride_tricks=_modules.module(
        "lib.stride_tricks",
        as_strided=_views.as_strided,
        sliding_window_view=_views.on_skeleton(np.lib.stride_tricks.sliding_window_view),
    ),
)
exceptions = _modules.module(
    "exceptions", **{n: getattr(np.exceptions, n) for n in np.exceptions.__all__}
)


def get_array_module(*arrays: object) -> types.ModuleType:
    import devarray.cupy

    return devarray.cupy if any(isinstance(a, ndarray) for a in arrays) else np


def apply_along_axis(func1d: Callable, axis: int, arr: Any, *args: Any, **kwargs: Any) -> ndarray:
    def on_device(row: np.ndarray) -> np.ndarray:
        return asnumpy(func1d(asarray(row), *args, **kwargs))

    return _host.call(np.apply_along_axis, on_device, axis, arr)


def broadcast(*arrays: Any) -> types.SimpleNamespace:
    values = _views.FUNCTIONS["broadcast_arrays"](*arrays)
    first = values[0]
    return types.SimpleNamespace(values=values, shape=first.shape, size=first.size, nd=first.ndim)


class _Archive(np.lib.npyio.NpzFile):
    def __getitem__(self, key: str) -> Any:
        return asarray(super().__getitem__(key))


def load(file: Any, mmap_mode: Any = None, allow_pickle: bool | None = None) -> Any:
    loaded = _host.call(np.load, file, mmap_mode, bool(allow_pickle))
    if isinstance(loaded, np.lib.npyio.NpzFile):
        loaded.__class__ = _Archive
    return loaded


def fuse(function: Callable | None = None, *, kernel_name: str | None = None) -> Callable:
    """Fusion changes only speed, so the function stays as it is."""
    return function or (lambda function: function)


def __getattr__(name: str) -> Any:
    value: Any
    if name in _NEED_A_COMPILER:
        value = _modules.needs_cupy(name, _NEED_A_COMPILER[name])
    else:
        value = _views.FUNCTIONS.get(name) or _host.counterpart(np, name)
    globals()[name] = value
    return value
