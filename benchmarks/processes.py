"""The rows that time a whole process: start-up, a cold kernel cache, and pytest runs."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TESTS = 1500
CUPY_MODULES = {"devarray_cupy": "devarray.cupy", "cupy": "cupy"}
SIX_DTYPES = """
for dtype in ("i1", "i4", "i8", "u4", "f4", "f8"):
    a, b = cp.arange(100, dtype=dtype), cp.full(100, 3, dtype)
    a[::2].get(), (a == b).get()
"""
OUR_SUITE = """
from devarray import DeviceArray
from devarray.testing import assert_array_equal

@pytest.mark.parametrize("case", range({tests}))
def test_small(case, {fixture}):
    a, b = (DeviceArray.from_numpy(host, stream={stream}) for _ in range(2))
    c = DeviceArray.empty(1024, "f4", stream={stream})
    a.__cuda_array_interface__, b.__cuda_array_interface__, c.__cuda_array_interface__
    assert_array_equal(a, host)
"""
CUPY_SUITE = """
import {module} as cp
from {module}.testing import assert_array_equal

@pytest.fixture
def cuda_stream():
    with cp.cuda.Stream(non_blocking=True) as stream:
        yield stream
    stream.synchronize()

@pytest.mark.parametrize("case", range({tests}))
def test_small(case, {fixture}):
    a, b = (cp.asarray(host) for _ in range(2))
    c = cp.empty(1024, "f4")
    a.__cuda_array_interface__, b.__cuda_array_interface__, c.__cuda_array_interface__
    assert_array_equal(a, host)
"""


class Process(NamedTuple):
    title: str
    programs: dict[str, tuple[str, list[str]]]  # library: (source, Python's arguments before it)
    cold: bool = False  # kernel caches start empty
    handicap: str = ""
    size: int = 4096  # of the array `host`, in bytes


def measure(row, library, environment, repeats):
    """The best time of a new process; None if the library has no such program."""
    if library not in row.programs:
        return None
    source, arguments = row.programs[library]
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "test_program.py")
            header = f"import numpy\nhost = numpy.ones({row.size // 4}, 'f4')\n"
            path.write_text(header + source, encoding="utf-8")
            caches = {"CUPY_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"} if row.cold else {}
            command = [sys.executable, *arguments, path]
            start = time.perf_counter()
            result = subprocess.run(command, env=environment | caches, stdout=subprocess.PIPE)
            times.append(time.perf_counter() - start)
        if result.returncode:
            sys.stderr.buffer.write(result.stdout[-2000:])
            raise ChildProcessError("the program failed")
    return min(times)


def _through_cupy(code):
    return {name: (f"import {module} as cp\n{code}", []) for name, module in CUPY_MODULES.items()}


def _suite(source, *options):
    return "import pytest\n" + source, ["-m", "pytest", "-q", "-p", "no:cacheprovider", *options]


def _small_tests(fixture):
    names = {"tests": TESTS, "fixture": fixture, "stream": fixture or None}
    return {
        "devarray": _suite(OUR_SUITE.format(**names)),
        "devarray_cupy": _suite(CUPY_SUITE.format(module="devarray.cupy", **names)),
        "cupy": _suite(CUPY_SUITE.format(module="cupy", **names), "-p", "no:devarray"),
    }


_FIRST_DOWNLOAD = _through_cupy("cp.asarray(host).get()") | {
    "devarray": ("import devarray; devarray.DeviceArray.from_numpy(host).to_numpy()", []),
    "torch": ("import torch; torch.from_numpy(host).cuda().cpu()", []),
}
ARRAYS = [
    Process("process: first download", _FIRST_DOWNLOAD),
    Process("process: six dtypes, empty kernel cache", _through_cupy(SIX_DTYPES), cold=True),
    Process(f"process: pytest, {TESTS:,} small tests", _small_tests("")),
    Process(
        f"process: pytest, {TESTS:,} small tests with cuda_stream", _small_tests("cuda_stream")
    ),
]
