"""Find and explain a CUDA error that has ruined the context."""

import functools
import sys
import textwrap

import pytest

from devarray import _runner
from devarray._runner import CudaError, driver_is_installed, quote_command
from devarray.pytest_plugin._run import RUN

_MOST_ARRAYS = 20
# What a kernel did, after cuda.h's account of each error.
_CAUSES = {
    "ILLEGAL_ADDRESS": "read or wrote an address with no memory behind it: outside an array, or "
    "through a pointer whose array is gone",
    "MISALIGNED_ADDRESS": "read or wrote an address that is not aligned for its type, as a vector "
    "load from an offset array does",
    "ASSERT": "failed an assert(), whose message is in the captured stderr",
    "LAUNCH_FAILED": "trapped, for example on a bad pointer or outside its shared memory",
    "LAUNCH_TIMEOUT": "ran for longer than the display's watchdog allows",
    "ILLEGAL_INSTRUCTION": "ran an illegal instruction",
    "HARDWARE_STACK_ERROR": "overflowed or corrupted its call stack",
    "INVALID_ADDRESS_SPACE": "used an address in the wrong memory space for its instruction",
    "INVALID_PC": "jumped outside its code",
}


def in_current_context() -> str | None:
    """Wait for a context that only other libraries have used, and name its fatal error, if any."""
    cu = sys.modules.get("cuda.bindings.driver")
    if cu is None or not _has_driver() or not int(cu.cuCtxGetCurrent()[1] or 0):
        return None
    (status,) = cu.cuCtxSynchronize()
    return status.name if status.name.removeprefix("CUDA_ERROR_") in _CAUSES else None


@functools.cache
def _has_driver() -> bool:
    try:
        return driver_is_installed()
    except CudaError:  # the tests that need it say so
        return False


def explain(error: str, item: pytest.Item) -> str:
    cause = _CAUSES.get(error.removeprefix("CUDA_ERROR_"))
    arrays = _runner.exposed()
    if len(arrays) > _MOST_ARRAYS:
        arrays[:-_MOST_ARRAYS] = [f"{len(arrays) - _MOST_ARRAYS} earlier arrays, and"]
    return "\n".join(
        [
            f"{error}: " + (f"a kernel {cause}." if cause else "the GPU met a fatal error."),
            "That ruins the CUDA context, and only a new process can use the GPU again.",
            "This test took the pointers of" + (":" if arrays else " no devarray arrays."),
            *(textwrap.indent(array, "  ") for array in arrays),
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
