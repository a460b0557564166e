"""`python -m devarray`: report on the install, try it, and show what the checks catch."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from textwrap import indent

import devarray
from devarray import _runner


def _report_install() -> list[str]:
    """Print versions and devices; return the problems, each with its fix."""
    print(f"devarray       {devarray.__version__}")
    problems = []
    for package, floor in (("cuda-bindings", "12.9.3"), ("cuda-core", "1.2"), ("numpy", "2.1")):
        fix = f"pip install --upgrade '{package}>={floor}'"
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            problems.append(f"{package} is not installed; run: {fix}")
            continue
        print(f"{package:<15}{version}")
        if _numbers(version) < _numbers(floor):
            problems.append(f"{package} {version} is too old; run: {fix}")
    for step in (_import_cuda_core, _report_driver):
        try:
            step()
        except (ImportError, RuntimeError) as error:
            problems.append(str(error))
    return problems


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _import_cuda_core() -> None:
    try:
        import cuda.core  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"cuda-core does not load: {error}\n  run: pip install --upgrade cuda-core "
            "'cuda-bindings==13.*' (12.* for a CUDA 12 driver)"
        ) from None


def _report_driver() -> None:
    from cuda.bindings import driver as cu

    from devarray._cuda.driver import device_count, ok
    from devarray._cuda.system import driver_is_installed

    if devarray.simulator.installed_devices() or not driver_is_installed():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it would hide the simulated devices too
    if not driver_is_installed():
        print("driver         none is installed, so this run uses the simulator")
        devarray.simulator.install()
    elif devarray.simulator.installed_devices():
        print("driver         the simulator, as DEVARRAY_SIMULATE asks")
    elif version := cu.cuDriverGetVersion()[1]:
        print(f"driver         CUDA {version // 1000}.{version % 1000 // 10}")
        if version // 1000 == cu.CUDA_VERSION // 1000 and version < cu.CUDA_VERSION:
            print("               older than cuda-bindings; update it if a call is not supported")
    if not device_count():
        print(
            "device         none was found, so the run starts again on the simulator\n", flush=True
        )
        # In a new process, because this one has loaded the real driver.
        command = [sys.executable, "-m", "devarray"]
        sys.exit(subprocess.call(command, env=os.environ | {"DEVARRAY_SIMULATE": "1"}))
    for ordinal in range(device_count()):
        name = ok(cu.cuDeviceGetName(256, ordinal)).split(b"\0")[0].decode()
        major, minor = devarray.compute_capability(ordinal)
        gibibytes = ok(cu.cuDeviceTotalMem(ordinal)) / 2**30
        print(f"device {ordinal:<8}{name}, compute capability {major}.{minor}, {gibibytes:.0f} GiB")


def _round_trip() -> None:
    import numpy as np
    from cuda.bindings import driver as cu
    from cuda.core import Device

    from devarray import DeviceArray
    from devarray._cuda.driver import ok
    from devarray.testing import assert_array_equal

    device = Device()
    device.set_current()
    stream, other = device.create_stream(), device.create_stream()
    values = np.arange(1000, dtype="float32")
    source = DeviceArray.from_numpy(values, readonly=True, stream=stream)
    result = DeviceArray.empty(1000, "float32", stream=stream)
    ok(cu.cuMemcpyDtoDAsync(result.data_ptr(), source.data_ptr(), 4000, stream.handle))
    for borrow in (DeviceArray.from_dlpack, DeviceArray.from_cuda_array_interface):
        assert_array_equal(borrow(result[::-2], stream=other), values[::-2], stream=other)
    devarray.check()
    print("\nround trip through two streams, DLPack and the array interface: ok")

    print("\nPlanted bug 1: a write of 8 bytes to an array of 4")
    count = DeviceArray.empty(1, "int32", stream=stream)
    ok(cu.cuMemsetD8Async(count.data_ptr(), 0, 8, stream.handle))
    _show_report(count.to_numpy)

    print("\nPlanted bug 2: an output whose last 3 elements are left out")
    output = DeviceArray.empty(1000, "float32", stream=stream)
    ok(cu.cuMemcpyDtoDAsync(output.data_ptr(), source.data_ptr(), 4 * 997, stream.handle))
    _show_report(lambda: assert_array_equal(output, values))


def _show_report(action: Callable[[], object]) -> None:
    try:
        action()
    except (AssertionError, devarray.MemoryCheckError) as error:
        print(indent(f"{type(error).__name__}: {error}", "  "))
    else:
        sys.exit("problem: the planted bug went unnoticed")


def main() -> None:
    if problems := _report_install():
        sys.exit("\n".join(f"problem: {problem}" for problem in problems))
    _runner.set_checks("on")  # without guards, the planted overrun would be a real one
    _round_trip()


if __name__ == "__main__":
    main()
