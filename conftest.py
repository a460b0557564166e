"""Our own suite runs on the GPU if there is one, and otherwise on two simulated devices."""

import os
import subprocess
import sys

import pytest

import devarray.simulator

# These fail on purpose. tests/test_docs.py runs them.
collect_ignore = ["examples/test_overrun.py", "examples/test_row_stride.py"]

_ABSENT = 3
# What `./dev windows` runs: libraries, timers, pages, processes, paths and the sizes of C's types.
_BY_SYSTEM = """
    array assertions checked checks dlpack docs hardware_report hold kernel main plugin_cupy
    plugin_faults simulator simulator_memory strict system transfers
"""


def pytest_configure(config):
    if not devarray.simulator.installed_devices() and not config.getoption("devarray_require_gpu"):
        # In a child, because a process that has loaded the real driver cannot simulate it.
        probe = f"import devarray; raise SystemExit(0 if devarray.is_available() else {_ABSENT})"
        if subprocess.run([sys.executable, "-c", probe]).returncode == _ABSENT:
            devarray.simulator.install(2)
    if devarray.simulator.installed_devices():
        os.environ["DEVARRAY_SIMULATE"] = "2"  # for xdist's workers and the tests' children
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # meant for the real devices


def pytest_report_header():
    simulated = devarray.simulator.installed_devices()
    return f"this suite runs on {'the simulator' if simulated else 'the GPU'}"


# The examples stay free of our helpers and markers, for users to copy.


def pytest_collect_file(file_path):
    if file_path.parent.name == "examples" and devarray.simulator.installed_devices():
        import cuda.core
        import simulated_kernels

        cuda.core.Program, cuda.core.launch = simulated_kernels.Program, simulated_kernels.launch


def pytest_itemcollected(item):
    if item.path.name in ("test_cuda_compute.py", "test_numba.py", "test_torch.py"):
        item.add_marker(pytest.mark.needs_gpu(kernels=True))
    if item.path.stem.removeprefix("test_") in _BY_SYSTEM.split():
        item.add_marker("by_system")


def pytest_collection_modifyitems(items):
    if not devarray.simulator.installed_devices():
        for item in items:
            if item.get_closest_marker("simulated"):
                item.add_marker(
                    pytest.mark.skip(reason="runs in a child process, on the simulator")
                )
