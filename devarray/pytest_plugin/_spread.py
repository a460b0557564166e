"""--devarray-spread: give each pytest-xdist worker a different first GPU."""

import os
from collections.abc import Sequence
from typing import Any

import pytest

from devarray import NoDeviceError, _runner
from devarray._runner import CudaError
from devarray.pytest_plugin._run import RUN

_VARIABLE = "CUDA_VISIBLE_DEVICES"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    """Rotate the list before the worker starts. Its replacements inherit the rotation."""
    if not config.stash[RUN].spread:
        return
    if not all(spec.popen and not spec.via for spec in specs):
        raise pytest.UsageError(
            "--devarray-spread knows only this machine's GPUs; for remote workers, leave it out "
            f"and add //env:{_VARIABLE}=... to each --tx"
        )
    try:
        count = _runner.require_devices()
    except (NoDeviceError, CudaError):
        return  # each test that needs a GPU says so
    listed = os.environ.get(_VARIABLE)
    # CUDA ignores all from the first entry that names no device.
    devices = listed.split(",")[:count] if listed else [str(index) for index in range(count)]
    for index, spec in enumerate(specs):
        first = index % count
        spec.env.setdefault(_VARIABLE, ",".join(devices[first:] + devices[:first]))
