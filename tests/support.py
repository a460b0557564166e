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


def _c_sleep(seconds):
    """A C function that sleeps, and its argument."""
    if sys.platform == "win32":
        return ctypes.PyDLL("kernel32").Sleep, round(seconds * 1e3)
    return ctypes.PyDLL(None).usleep, round(seconds * 1e6)


def sleep_holding_the_gil(seconds):
    sleep, duration = _c_sleep(seconds)
    sleep(duration)


def delay(stream):
    """Keep a real GPU's stream busy, so that a missing wait shows there too."""
    sleep, duration = _c_sleep(0.03)
    function = cu.CUhostFn(ctypes.cast(sleep, ctypes.c_void_p).value)
    ok(cu.cuLaunchHostFunc(stream.handle, function, duration))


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


class Wrapped:
    """One of our arrays as another library's, so that borrowing it takes a real protocol."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.__dlpack__ = array.__dlpack__

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__


def borrow(way, array, **options):
    """Borrow one of our arrays in one of BORROWS."""
    from devarray import DeviceArray

    method = DeviceArray.from_dlpack if way == "dlpack" else DeviceArray.from_cuda_array_interface
    return method(array if way == "own" else Wrapped(array), **options)


BORROWS = ["own", "dlpack", "interface"]


def green_context(device):
    """A green context of 16 multiprocessors. Skips where the driver or the device has none."""
    import pytest
    from cuda.core import ContextOptions, SMResourceOptions

    try:
        groups, _ = device.resources.sm.split(SMResourceOptions(count=16))
        return device.create_context(ContextOptions(resources=groups[:1]))
    except Exception as error:  # cuda.core has no public class for a driver's refusal
        pytest.skip(f"there are no green contexts here: {error}")


def with_imports(source):
    header = (
        "import numpy as np, pytest, devarray\n"
        "from devarray import DeviceArray, simulator, testing\n"
        "from cuda.bindings import driver as cu\n"
        "from cuda.core import Device\n"
        "from support import *\n"
    )
    return header + textwrap.dedent(source)


def run_child(*arguments, **environment):
    """Run Python with these arguments and variables. PYTHONPATH is extended, not replaced."""
    if "PYTHONPATH" in environment:
        environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


def run_python(source, *, imports=True, **environment):
    """Run a script in a new process, and require a clean exit."""
    code = with_imports(source) if imports else textwrap.dedent(source)
    result = run_child("-c", code, **environment)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout
