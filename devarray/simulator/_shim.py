"""Build shim.c and load it under the driver's name."""

import contextlib
import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

_SONAME = "libcuda.so.1"


def load_shim() -> ctypes.CDLL:
    with contextlib.suppress(OSError):
        ctypes.CDLL(_SONAME, mode=os.RTLD_NOLOAD)
        raise RuntimeError(
            "the real CUDA driver is already in use; install the simulator before the first CUDA "
            "call, or start the process with DEVARRAY_SIMULATE=1"
        )
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise RuntimeError(
            f"the simulator needs a C compiler and {compiler[0]!r} was not found; "
            "install gcc or clang, or set CC"
        )
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, _SONAME)
        source = Path(__file__).with_name("shim.c")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{_SONAME}", "-o", library]
        built = subprocess.run([*compiler, *flags, source], capture_output=True, text=True)
        if built.returncode:
            raise RuntimeError(
                f"the C compiler could not build the simulator; set CC to another:\n{built.stderr}"
            )
        return ctypes.CDLL(library, mode=os.RTLD_GLOBAL)
