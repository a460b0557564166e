"""Find and explain a CUDA error that has ruined the context."""

import functools
import sys

import pytest

from devarray import _runner
from devarray._runner import CudaError, driver_is_installed, quote_command
from devarray.pytest_plugin._run import RUN


def in_current_context() -> str | None:
    """Wait for a context that only other libraries have used, and name its fatal error, if any."""
    cu = sys.modules.get("cuda.bindings.driver")
    if cu is None or not _has_driver() or not int(cu.cuCtxGetCurrent()[1] or 0):
        return None
    (status,) = cu.cuCtxSynchronize()
    return status.name if status.name.removeprefix("CUDA_ERROR_") in _runner.FATAL else None


@functools.cache
def _has_driver() -> bool:
    try:
        return driver_is_installed()
    except CudaError:  # the tests that need it say so
        return False


def explain(error: str, item: pytest.Item) -> str:
    return "\n".join(
        [
            _runner.describe_fatal(error),
            _runner.describe_exports(),
            "To find the kernel and the line, run:",
            f"  {_sanitizer_command(item)}",
        ]
    )


def _sanitizer_command(item: pytest.Item) -> str:
    config = item.config
    command = ["compute-sanitizer", sys.executable, "-m", "pytest", "--devarray-checks=off"]
    if config.stash[RUN].as_cupy:
        command.append("--devarray-as-cupy")
    if hasattr(config, "workerinput"):
        command.append("-n0")  # in case addopts asks for workers
    path, here = item.path, config.invocation_params.dir
    file = path.relative_to(here) if path.is_relative_to(here) else path
    return quote_command([*command, "::".join([str(file), *item.nodeid.split("::")[1:]])])


def aftermath(guilty: str) -> str:
    return f"CUDA is unusable since {guilty} ruined the context, so any use of the GPU fails"
