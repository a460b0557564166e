"""Time whole processes: start-up, a cold kernel cache, and a pytest run."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE_CONTEXT = """
import devarray  # loads nothing, unless the simulator is asked for
from cuda.bindings import driver as cu
cu.cuInit(0); cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
"""
FIRST_DOWNLOAD = {
    "devarray": "import devarray; devarray.DeviceArray.from_numpy(host).to_numpy()",
    "devarray_cupy": "import devarray.cupy as cp; cp.asarray(host).get()",
    "cupy": "import cupy as cp; cp.asarray(host).get()",
    "torch": "import torch; torch.from_numpy(host).cuda().cpu()",
}
SIX_DTYPES = """
for dtype in ("i1", "i4", "i8", "u4", "f4", "f8"):
    a, b = cp.arange(100, dtype=dtype), cp.full(100, 3, dtype)
    a[::2].get(), (a == b).get()
"""
FIRST_CALLS = {
    "asarray and get": "cp.asarray(host).get()",
    "zeros": "cp.zeros(host.size).get()",
    "arange": "cp.arange(host.size).get()",
    "(a == b).all()": "bool((cp.asarray(host) == cp.asarray(host)).all())",
    "assertion": "cp.testing.assert_array_equal(cp.asarray(host), host)",
}
SUITE = """
import numpy as np, pytest, libraries
lib, host = libraries.{name}(), np.ones(1024, "f4")

@pytest.mark.parametrize("case", range(2000))
def test_small(case, {fixture}):
    {body}
"""
OUR_TEST = """from devarray import DeviceArray
    a, b = (DeviceArray.from_numpy(host, stream=cuda_stream) for _ in range(2))
    c = DeviceArray.empty(1024, "f4", stream=cuda_stream)
    a.__cuda_array_interface__, b.__cuda_array_interface__, c.__cuda_array_interface__
    lib.assert_equal(a, host)"""
THEIR_TEST = """a, b, c = lib.upload(host), lib.upload(host), lib.empty(1024)
    a.__cuda_array_interface__, b.__cuda_array_interface__, c.__cuda_array_interface__
    lib.assert_equal(a, host)"""
STREAM_FIXTURE = """
@pytest.fixture
def stream():
    import {module} as cp
    with cp.cuda.Stream(non_blocking=True) as stream:
        yield stream
    stream.synchronize()
"""
CUPY_MODULES = {"devarray_cupy": "devarray.cupy", "cupy": "cupy"}


def _best_of_three(arguments, environment, cold=False):
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as empty:
            caches = {"CUPY_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"} if cold else {}
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments],
                env=environment | caches,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            times.append(time.perf_counter() - start)
    return min(times)


def _script(code, environment, count=1024, cold=False):
    prelude = f"import numpy; host = numpy.ones({count}, 'f4')\n"
    return _best_of_three(["-c", prelude + code], environment, cold)


def _suite(name, environment):
    if name == "devarray":
        source = SUITE.format(name=name, fixture="cuda_stream", body=OUR_TEST)
    else:
        source = SUITE.format(name=name, fixture="stream", body=THEIR_TEST)
        source += STREAM_FIXTURE.format(module=CUPY_MODULES[name])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_small.py").write_text(source)
        options = ["-o", f"pythonpath={os.path.dirname(os.path.abspath(__file__))}"]
        options += ["-p", "no:devarray"] if name == "cupy" else []
        return _best_of_three(["-m", "pytest", "-q", folder, *options], environment)


def rows(name, environment):
    """(title, function that measures it) for one library."""
    yield "process: first download", lambda: _script(FIRST_DOWNLOAD[name], environment)
    if name == "devarray":
        yield "process: bare CUDA context", lambda: _script(BARE_CONTEXT, environment)
    if name != "torch":
        yield "process: pytest, 2,000 small tests", lambda: _suite(name, environment)
    if module := CUPY_MODULES.get(name):

        def calling(code, count, cold):
            return lambda: _script(f"import {module} as cp\n{code}", environment, count, cold)

        yield "process: six dtypes, empty kernel cache", calling(SIX_DTYPES, 1, True)
        yield "process: six dtypes, warm kernel cache", calling(SIX_DTYPES, 1, False)
        for call, code in FIRST_CALLS.items():
            for size, count in (("4 KiB", 1 << 10), ("16 MiB", 1 << 22)):
                yield f"process: {call}, {size}, empty kernel cache", calling(code, count, True)
