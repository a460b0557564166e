"""What the tests of check levels, layouts and the checked resource share."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import DTYPES, memset, ok, peek

import devarray
from devarray import MemoryCheckError, _runner

STRICT_LEVELS = ["strict", "strict-start"]
CHECKED_LEVELS = ["on", *STRICT_LEVELS]
LEVELS = ["off", *CHECKED_LEVELS]
_NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4"]
ALL_DTYPES = [*DTYPES, *(np.dtype(getattr(ml_dtypes, name)) for name in _NARROW)]


@contextlib.contextmanager
def checks(level):
    """What `--devarray-checks` does, without a process for each level."""
    before = _runner.checks()
    _runner.set_checks(level)
    try:
        yield level
    finally:
        _runner.set_checks(before)


def is_mapped(address):
    """Whether a kernel could read this byte. Asking does not fault."""
    return not cu.cuMemGetAddressRange(address)[0]


def used_memory():
    _, free, total = cu.cuMemGetInfo()
    return total - free


def flip(address, stream):
    """Change one byte, whatever it holds."""
    memset(address, peek(address, 1, stream)[0] ^ 1, 1, stream)


def store(address, data, stream):
    """Write bytes as a kernel on `stream` would, with no help from devarray."""
    ok(cu.cuMemcpyHtoDAsync(address, data, len(data), stream.handle))
    stream.sync()


def offsets(array):
    """Of each element from the first, in bytes and in C order."""
    return [
        sum(i * stride for i, stride in zip(index, array.strides, strict=True))
        for index in np.ndindex(array.shape)
    ]


def report(ask=None):
    """The text of the one error that `ask`, by default `check`, raises."""
    ask = ask or devarray.check
    with pytest.raises(MemoryCheckError) as caught:
        ask()
    ask()
    return str(caught.value)
