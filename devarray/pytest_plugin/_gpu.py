"""Decide whether a test can run here."""

from typing import Any

import pytest

import devarray
from devarray import NoDeviceError, _runner
from devarray.pytest_plugin._faults import aftermath
from devarray.pytest_plugin._run import RUN, Run, simulated_devices

NO_GPU = "devarray: no GPU"
UNSUITABLE = "devarray: the test needs"
NO_KERNELS = "devarray: the simulator runs no kernels"
_SIGNATURE = "needs_gpu(min_cc=None, devices=1, memory=None, kernels=False)"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_SIGNATURE}: skip without a GPU, or without that compute capability, "
        "number of devices or bytes of device memory; with kernels=True, on the simulator too",
    )


class Unmet(pytest.skip.Exception):  # type: ignore[name-defined,misc]
    """A skip that belongs at the test's own line."""


def needs_gpu(item: pytest.Item) -> bool:
    return _has_fixture(item) or item.get_closest_marker("needs_gpu") is not None


def _has_fixture(item: pytest.Item) -> bool:
    return "cuda_device" in getattr(item, "fixturenames", ())


def require_gpu(run: Run) -> int:
    """The number of devices. Only an absent GPU skips; a broken install raises."""
    __tracebackhide__ = True
    if run.ruined_by:
        pytest.fail(aftermath(run.ruined_by), pytrace=False)
    try:
        return _runner.require_devices()
    except NoDeviceError as error:
        reason = f"{NO_GPU}: {error}"
    if run.require_gpu:
        pytest.fail(f"{reason} (--devarray-require-gpu is set)", pytrace=False)
    raise Unmet(reason)


def _needs(
    min_cc: Any = None, devices: int = 1, memory: int | None = None, kernels: bool = False
) -> tuple:
    if isinstance(min_cc, int):  # 80 means 8.0, as in sm_80
        min_cc = divmod(min_cc, 10) if min_cc >= 30 else (min_cc, 0)
    elif isinstance(min_cc, str | float):
        min_cc = str(min_cc).split(".") if "." in str(min_cc) else _needs(int(min_cc))[0]
    major, minor = map(int, min_cc or (0, 0))
    if devices < 1 or (memory or 0) < 0:
        raise ValueError("devices must be positive and memory not negative")
    if not isinstance(kernels, bool):
        raise ValueError("kernels must be True or False")
    return (major, minor), devices, memory or 0, kernels


def pytest_runtest_setup(item: pytest.Item) -> None:
    # pytest calls this after it has applied `skip` marks and before it sets fixtures up.
    run = item.config.stash[RUN]
    for mark in item.iter_markers("needs_gpu"):
        _check_mark(mark, run)
    if _has_fixture(item):
        if run.ruined_by:
            require_gpu(run)
        if run.device:
            run.device.set_current()  # an earlier test may have switched


def _check_mark(mark: pytest.Mark, run: Run) -> None:
    try:
        min_cc, devices, memory, kernels = _needs(*mark.args, **mark.kwargs)
    except (TypeError, ValueError) as error:
        pytest.fail(f"bad arguments for {_SIGNATURE}: {error}", pytrace=False)
    if kernels and simulated_devices():
        raise Unmet(NO_KERNELS)
    count = require_gpu(run)
    from cuda.bindings import driver as cu

    if count < devices:
        raise Unmet(f"{UNSUITABLE} {devices} devices and there are {count}")
    for ordinal in range(devices):
        if (found := tuple(devarray.compute_capability(ordinal))) < min_cc:
            raise Unmet(f"{UNSUITABLE} compute capability {min_cc} and found {found}")
        if (total := cu.cuDeviceTotalMem(ordinal)[1]) < memory:
            raise Unmet(f"{UNSUITABLE} {memory:,} bytes on the device and found {total:,}")
        _runner.watch(ordinal)
