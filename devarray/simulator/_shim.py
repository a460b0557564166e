"""Build shim.c and load it under the driver's name."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from devarray.simulator import _system as system

_SOURCE = Path(__file__).with_name("shim.c")
_FROM_PYTHON = (
    "Py_DecRef",
    "Py_IsInitialized",
    "PyErr_Fetch",
    "PyErr_Restore",
    "PyErr_SetInterrupt",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyLong_AsLong",
    "PyObject_CallFunction",
)


def load_shim() -> ctypes.CDLL:
    """Load the library that cuda.bindings will take for the driver."""
    if system.driver_is_loaded():
        raise RuntimeError(
            "the real CUDA driver is already in use; install the simulator before the first CUDA "
            "call, or start the process with DEVARRAY_SIMULATE=1"
        )
    with system.library_folder(hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]) as folder:
        library = Path(folder, system.DRIVER_NAME)
        if not library.exists():
            _build(library)
        shim = ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    for name in _FROM_PYTHON:
        function = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p)
        ctypes.c_void_p.in_dll(shim, f"our_{name}").value = function.value
    return shim


def _build(library: Path) -> None:
    compiler = system.split_command(os.environ.get("CC", "").strip() or system.C_COMPILER)
    if not shutil.which(compiler[0]):
        raise RuntimeError(
            f"the simulator needs a C compiler and {compiler[0]!r} was not found; "
            "install gcc or clang, or set CC"
        )
    # Built aside and then moved, so that another process never loads half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as aside:
        output = Path(aside, library.name)
        command = [*compiler, *system.DRIVER_FLAGS, "-o", str(output), str(_SOURCE)]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if built.returncode or not output.exists():
            raise RuntimeError(
                f"{compiler[0]!r} could not build the simulator; set CC to gcc or clang:\n"
                f"{built.stdout}{built.stderr}"
            )
        with contextlib.suppress(FileExistsError):  # another process was quicker
            output.rename(library)
