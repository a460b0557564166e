"""Driver calls that stand in for kernels, sample data, and child processes."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu

HERE = Path(__file__).parent
_libc = ctypes.CDLL(None)

PADDED = np.dtype(
    {"names": ["a", "b"], "formats": ["u1", "<f8"], "offsets": [1, 8], "itemsize": 24}
)
NESTED = np.dtype([("p", [("x", "i2"), ("y", "f4")]), ("v", "f8", (2, 3)), ("s", "S3")], align=True)
PACKED = np.dtype([("tag", "u1"), ("value", "<f4"), ("count", ">i2")])
NUMERIC = [np.dtype(code) for code in "?bBhHiIqQefdFD"]
DTYPES = [
    *NUMERIC,
    *map(np.dtype, ["g", ">i4", ">f8", ">c8", "M8[ns]", "m8[s]", "S5", "U3", "V7"]),
    PADDED,
    NESTED,
    PACKED,
]


def ok(result):
    assert not result[0], result[0]
    return result[-1]


def memset(address, byte, count, stream):
    ok(cu.cuMemsetD8Async(address, byte, count, stream.handle))


def memcpy(to, source, count, stream):
    ok(cu.cuMemcpyDtoDAsync(to, source, count, stream.handle))


def delay(stream):
    """Keep a real GPU's stream busy, so that a missing wait shows there too."""
    sleep = ctypes.cast(_libc.usleep, ctypes.c_void_p).value
    ok(cu.cuLaunchHostFunc(stream.handle, cu.CUhostFn(sleep), 30_000))


def peek(address, count, stream):
    """Read memory as a consumer on `stream` would, with no help from devarray."""
    host = np.empty(count, "u1")
    ok(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, count, stream.handle))
    stream.sync()
    return host.tobytes()


def sample(shape, dtype, seed=0):
    """Distinct-looking values of any dtype, without NaN."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.names:
        array = np.zeros(shape, dtype)
        for index, name in enumerate(dtype.names):
            array[name] = sample(array[name].shape, dtype[name].base, seed + index)
        return array
    numbers = np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 100, shape))
    if dtype.kind == "V" and dtype.isbuiltin != 2:
        return numbers.astype(f"S{dtype.itemsize}").view(dtype)
    return numbers.astype(dtype)


def same(actual, expected):
    assert type(actual) is np.ndarray
    np.testing.assert_array_equal(actual, expected, strict=True)


class Interface:
    """A foreign array with nothing but the array interface."""

    def __init__(self, interface, keep=None):
        self.__cuda_array_interface__, self.keep = interface, keep


def with_imports(source):
    header = (
        "import numpy as np, pytest, devarray\n"
        "from devarray import DeviceArray, simulator, testing\n"
        "from cuda.bindings import driver as cu\n"
        "from cuda.core import Device\n"
        "from support import *\n"
    )
    return header + textwrap.dedent(source)


def run_python(source, *, imports=True, **environment):
    """Run a script in a new process, and require a clean exit."""
    code = with_imports(source) if imports else textwrap.dedent(source)
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout
