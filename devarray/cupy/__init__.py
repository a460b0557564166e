"""CuPy's spellings over DeviceArray: memory is on the device, and NumPy does the arithmetic."""

# ruff: noqa: I001
from devarray.cupy import _namespace, _stand_in, cuda
from devarray.cupy._creation import (
    asanyarray, asarray, asnumpy, empty, from_dlpack, full, ones, require, zeros,
)  # fmt: skip
from devarray.cupy._namespace import (
    exceptions, fft, fuse, get_array_module, lib, linalg, random, testing, typing, ufunc,
)  # fmt: skip
from devarray.cupy._ndarray import array, ndarray
from devarray.cupy._stand_in import stand_in as stand_in
from devarray.cupy.cuda import is_available
from devarray.cupy.cuda._memory import get_default_memory_pool
from devarray.cupy.cuda._pinned_memory import get_default_pinned_memory_pool

# The CuPy release that this follows, for suites that ask for a minimum version.
__version__ = "14.2.0"
__all__ = [
    "array", "asanyarray", "asarray", "asnumpy", "cuda", "empty", "exceptions", "fft",
    "from_dlpack", "full", "fuse", "get_array_module", "get_default_memory_pool",
    "get_default_pinned_memory_pool", "is_available", "lib", "linalg", "ndarray", "ones", "random",
    "require", "testing", "typing", "ufunc", "zeros",
]  # fmt: skip
__all__ += list(_namespace.TOP_LEVEL)
globals().update(_namespace.TOP_LEVEL)
__getattr__ = _stand_in.missing(__name__)
