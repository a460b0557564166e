"""CuPy's spellings over DeviceArray: memory is on the device, and NumPy does the arithmetic."""

import builtins
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from devarray.cupy import _namespace, _ndarray, _views, cuda, random, testing
from devarray.cupy._creation import (
    asanyarray,
    asarray,
    ascontiguousarray,
    asfortranarray,
    asnumpy,
    copy,
    empty,
    empty_like,
    from_dlpack,
    full,
    full_like,
    ones,
    ones_like,
    require,
    zeros,
    zeros_like,
)
from devarray.cupy._ndarray import array, ndarray
from devarray.cupy._stand_in import install as _install
from devarray.cupy.cuda import is_available
from devarray.cupy.cuda.memory import get_default_memory_pool
from devarray.cupy.cuda.pinned_memory import get_default_pinned_memory_pool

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

float_, complex_, fromDlpack = np.float64, np.complex128, from_dlpack
AxisError, ComplexWarning = np.exceptions.AxisError, np.exceptions.ComplexWarning

typing = _namespace.module("typing", ArrayLike=Any, DTypeLike=Any, NDArray=ndarray)
linalg = _namespace.forwarding("linalg", np.linalg)
fft = _namespace.forwarding("fft", np.fft)
lib = _namespace.module(
    "lib",
    stride_tricks=_namespace.module(
        "lib.stride_tricks",
        as_strided=_views.as_strided,
        sliding_window_view=_views.on_skeleton(np.lib.stride_tricks.sliding_window_view),
    ),
)
exceptions = _namespace.module(
    "exceptions", **{n: getattr(np.exceptions, n) for n in np.exceptions.__all__}
)
_ndarray.NAMESPACES |= {
    np: sys.modules[__name__],
    np.linalg: linalg,
    np.fft: fft,
    np.lib.stride_tricks: lib.stride_tricks,
}
stand_in = _install


def get_array_module(*arrays: object) -> types.ModuleType:
    """This module if any argument is one of its arrays, and otherwise NumPy."""
    # In this module, `any` is CuPy's once somebody has used that.
    return sys.modules[__name__] if builtins.any(isinstance(a, ndarray) for a in arrays) else np


def fuse(function: Callable | None = None, *, kernel_name: str | None = None) -> Callable:
    """Fusion changes only speed, so the function stays as it is."""
    return function or (lambda function: function)


def __getattr__(name: str) -> Any:
    value: Any
    if name in _NEED_A_COMPILER:
        value = _namespace.needs_cupy(name, _NEED_A_COMPILER[name])
    else:
        value = _namespace.counterpart(np, name)
    globals()[name] = value
    return value
