"""Decide whether a test can run here, and say how many could not."""

from typing import Any

import pytest

import devarray
from devarray import NoDeviceError, _runner
from devarray.pytest_plugin._options import RUN, simulated_devices

_NO_GPU = "devarray: no GPU"
_UNSUITABLE = "devarray: the test needs"
_SIGNATURE = "needs_gpu(min_cc=None, devices=1, memory=None)"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_SIGNATURE}: skip without a GPU, or without that compute capability, "
        "number of devices or bytes of device memory",
    )


def require_gpu(config: pytest.Config) -> int:
    """The number of devices. Only an absent GPU skips; a broken install raises."""
    __tracebackhide__ = True
    try:
        return _runner.require_devices()
    except NoDeviceError as error:
        reason = f"{_NO_GPU}: {error}"
    if config.stash[RUN].require_gpu:
        pytest.fail(f"{reason} (--devarray-require-gpu is set)", pytrace=False)
    raise _skip(reason)


def _skip(reason: str) -> BaseException:
    return pytest.skip.Exception(reason, _use_item_location=True)


def _needs(min_cc: Any = None, devices: int = 1, memory: int | None = None) -> tuple:
    if isinstance(min_cc, int):  # 80 means 8.0, as in sm_80
        min_cc = divmod(min_cc, 10) if min_cc >= 30 else (min_cc, 0)
    elif isinstance(min_cc, str | float):
        min_cc = str(min_cc).split(".") if "." in str(min_cc) else _needs(int(min_cc))[0]
    major, minor = map(int, min_cc or (0, 0))
    if devices < 1 or (memory or 0) < 0:
        raise ValueError("devices must be positive and memory not negative")
    return (major, minor), devices, memory or 0


def pytest_runtest_setup(item: pytest.Item) -> None:
    # pytest calls this after it has applied `skip` marks and before it sets fixtures up.
    run = item.config.stash[RUN]
    has_fixture = "cuda_device" in getattr(item, "fixturenames", ())
    if run.broken_by and (has_fixture or item.get_closest_marker("needs_gpu")):
        pytest.fail(f"CUDA is unusable since {run.broken_by} left an error", pytrace=False)
    _check_marks(item)
    if has_fixture and run.device:
        run.device.set_current()  # an earlier test may have switched


def _check_marks(item: pytest.Item) -> None:
    for mark in item.iter_markers("needs_gpu"):
        try:
            min_cc, devices, memory = _needs(*mark.args, **mark.kwargs)
        except (TypeError, ValueError) as error:
            pytest.fail(f"bad arguments for {_SIGNATURE}: {error}", pytrace=False)
        count = require_gpu(item.config)
        from cuda.bindings import driver as cu

        if count < devices:
            raise _skip(f"{_UNSUITABLE} {devices} devices and there are {count}")
        for ordinal in range(devices):
            if (found := tuple(devarray.compute_capability(ordinal))) < min_cc:
                raise _skip(f"{_UNSUITABLE} compute capability {min_cc} and found {found}")
            if (total := cu.cuDeviceTotalMem(ordinal)[1]) < memory:
                raise _skip(f"{_UNSUITABLE} {memory:,} bytes on the device and found {total:,}")
            _runner.watch(ordinal)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    # From the reports, because under xdist the tests ran in other processes.
    reasons = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())]
    for prefix, cause in ((_NO_GPU, "there is no GPU"), (_UNSUITABLE, "the GPU is unsuitable")):
        if count := sum(prefix in reason for reason in reasons):
            terminalreporter.line(f"devarray: {count} test(s) skipped because {cause}", yellow=True)
    if simulated_devices():
        terminalreporter.line("devarray: ran on the simulator, not on a GPU", yellow=True)
