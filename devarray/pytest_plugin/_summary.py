"""The lines at the end of a run. They come from reports, as tests may run in other processes."""

import textwrap
from typing import Any

import pytest

from devarray.pytest_plugin._gpu import NO_GPU, NO_KERNELS, UNSUITABLE
from devarray.pytest_plugin._run import simulated_devices

# Words in the reason for a skip, and what the summary says of those that have them.
_SKIPS = {
    NO_GPU: "there is no GPU",
    UNSUITABLE: "the GPU is unsuitable",
    NO_KERNELS: "the simulator runs no kernels",
    "cupyx needs CuPy's compiler": "the stand-in for CuPy has no cupyx",
}


def mark(report: pytest.TestReport, problem: str, *, ruined: bool) -> None:
    vars(report).update(devarray_problem=problem, devarray_ruined=ruined)


def count_fallbacks(report: pytest.TestReport, count: int) -> None:
    if count:
        vars(report).update(devarray_fallbacks=count)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    def say(text: str) -> None:
        terminalreporter.line(f"devarray: {text}", yellow=True)

    stats = terminalreporter.stats
    reasons = [str(report.longrepr) for report in stats.get("skipped", ())]
    for prefix, cause in _SKIPS.items():
        if count := sum(prefix in reason for reason in reasons):
            say(f"{count} test(s) skipped because {cause}")
    fallbacks = 0
    for report in (report for reports in stats.values() for report in reports):
        fallbacks += getattr(report, "devarray_fallbacks", 0)
        if not hasattr(report, "devarray_problem"):
            continue
        if hasattr(report, "wasxfail"):  # pytest does not show why it failed
            problem = textwrap.indent(report.devarray_problem, "  ")
            say(f"found in {report.nodeid}, which is expected to fail:\n{problem}")
        if report.devarray_ruined and config.pluginmanager.has_plugin("dsession"):
            say(f"{report.nodeid} ruined the CUDA context; its worker ran no more tests")
        elif report.devarray_ruined:
            say(
                f"{report.nodeid} ruined the CUDA context, so no later test could use the GPU; "
                "with pytest-xdist, `-n 1` carries on in a new process"
            )
    if fallbacks:
        say(f"{fallbacks} array(s) had only guards, because strict checks were out of budget")
    if simulated_devices():
        say("ran on the simulator, not on a GPU")
