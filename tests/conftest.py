import ctypes.util
import os
import shlex
import sys
from pathlib import Path

import pytest

import devarray
from devarray._cuda.system import DRIVER_NAME

_TESTS = Path(__file__).resolve().parent

# Compiling the simulator's library is a quarter of a child's start, so the first build is kept.
_CACHING_COMPILER = """
case "$*" in *shim.c) ;; *) exec {cc} "$@" ;; esac
for word; do output=$last; last=$word; done
[ -e "$0.so" ] && exec cp "$0.so" "$output"
{cc} "$@" && cp "$output" "$0.$$" && mv "$0.$$" "$0.so"
"""


@pytest.fixture(autouse=True, scope="session")
def _children(tmp_path_factory):
    """Child processes get this devarray, its defaults, `support`, and no other pytest plugin."""
    # Absolute, because children start in other folders.
    path = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    if Path(devarray.__file__).resolve().parents[1] == _TESTS.parent:
        path.insert(0, str(_TESTS.parent))
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("DEVARRAY_") and name != "DEVARRAY_SIMULATE":
                patch.delenv(name)
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        patch.setenv("PYTHONPATH", os.pathsep.join([*path, str(_TESTS)]))
        patch.setenv("PYTHONIOENCODING", "utf-8")
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.setenv("PYTEST_PLUGINS", "devarray.pytest_plugin")
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # its threads spin as NumPy is imported
        if sys.platform != "win32":
            script = tmp_path_factory.mktemp("compiler") / "cc.sh"
            script.write_text(_CACHING_COMPILER.format(cc=os.environ.get("CC") or "cc"))
            patch.setenv("CC", shlex.join(["sh", str(script)]))
        yield


@pytest.fixture(autouse=True)
def _current_device(cuda_device):
    """Tests make driver calls of their own, which need a current context."""


@pytest.fixture
def address(cuda_device, cuda_stream):
    """Eight zero bytes of pool memory, which every context of the device can reach."""
    with cuda_device.allocate(8, stream=cuda_stream) as buffer:
        buffer.fill(0, stream=cuda_stream)
        cuda_stream.sync()
        yield int(buffer.handle)
        cuda_device.sync()


@pytest.fixture
def run_pytest(pytester):
    """Run a test file in a new pytest process, with the usual imports in place.

    Name any other plugin that it needs: `run_pytest(source, "-p", "xdist", "-n2")`.
    """
    import support

    def run(source, *options):
        pytester.makepyfile(test_inner=support.with_imports(source))
        return pytester.runpytest_subprocess("-p", "no:cacheprovider", *options, timeout=300)

    return run


@pytest.fixture
def driver_path(tmp_path, monkeypatch):
    """Child processes take whatever the test writes to this path for the CUDA driver."""
    if sys.platform == "win32" and ctypes.util.find_library(DRIVER_NAME):
        pytest.skip("Windows looks for the real driver first")
    folder = tmp_path / "driver"
    folder.mkdir()
    search = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    monkeypatch.setenv(search, str(folder), prepend=os.pathsep)
    monkeypatch.delenv("DEVARRAY_SIMULATE", raising=False)
    return folder / DRIVER_NAME
