"""Options, and the changes to the process that they make for the length of a run."""

import argparse
import functools
import os
import shlex

import pytest

import devarray
from devarray import _runner
from devarray.pytest_plugin._run import RUN, Run, simulated_devices

_FLAGS = {
    "require_gpu": "fail, instead of skipping, tests that need a GPU when there is none",
    "simulate": "run on the simulated CUDA driver",
    "leaks": "fail tests whose arrays outlive them",
    "as_cupy": "make `import cupy` give devarray.cupy",
    "allocator": "check the memory that libraries allocate through cuda.core or CuPy",
    "spread": "give each pytest-xdist worker a different first GPU",
}
_CHECKS = "on (default), strict, strict-start, or off for compute-sanitizer"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("devarray")
    for name, text in _FLAGS.items():
        group.addoption(f"--devarray-{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(f"devarray_{name}", text, type="bool", default=False)
    group.addoption("--devarray-checks", metavar="LEVEL", help=_CHECKS)
    parser.addini("devarray_checks", _CHECKS, default="")

    # Start at once, because the next plugin to load may import CuPy or call CUDA.
    config = pluginmanager.get_plugin("pytestconfig")
    # A plugin passed to pytest.main() loads before the ini file is read.
    if config is not None and hasattr(config, "known_args_namespace"):
        arguments = [
            *config.getini("addopts"),
            *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
            *config.invocation_params.args,
        ]
        _start(config, parser.parse_known_args(arguments))


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if RUN not in early_config.stash:
        _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    run = config.stash[RUN]
    if run.require_gpu and simulated_devices():
        raise pytest.UsageError(
            "--devarray-require-gpu asks for a real GPU, but the simulator is on; "
            "remove --devarray-simulate and unset DEVARRAY_SIMULATE"
        )


def _start(config: pytest.Config, options: argparse.Namespace) -> None:
    # Settings go into the environment too, for the processes that tests start.
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    try:
        flags = {name: f"devarray_{name}" for name in _FLAGS}
        run = config.stash[RUN] = Run(
            **{name: getattr(options, key) or config.getini(key) for name, key in flags.items()}
        )
        if level := _check_level(config, options):
            config.add_cleanup(functools.partial(_runner.set_checks, _runner.checks()))
            _runner.set_checks(level)
            patch.setenv("DEVARRAY_CHECKS", level)
        if run.simulate and not simulated_devices():
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # it speaks of the real GPUs
            devarray.simulator.install()
            patch.setenv("DEVARRAY_SIMULATE", "1")
    except (RuntimeError, ValueError) as error:
        raise pytest.UsageError(f"devarray: {error}") from None
    if run.as_cupy:
        from devarray.pytest_plugin._as_cupy import stand_in_for_cupy

        stand_in_for_cupy(config, patch)
    if run.allocator:
        from devarray.pytest_plugin._allocator import check_allocations

        check_allocations(config)


def _check_level(config: pytest.Config, options: argparse.Namespace) -> str | None:
    for source, text in (
        ("--devarray-checks", options.devarray_checks),
        ("DEVARRAY_CHECKS", os.environ.get("DEVARRAY_CHECKS") or None),
        ("devarray_checks", config.getini("devarray_checks") or None),
    ):
        if text is not None:
            return _runner.parse_checks(text, source)
    return None


def pytest_report_header(config: pytest.Config) -> str:
    run, simulated = config.stash[RUN], simulated_devices()
    notes = [
        simulated and f"SIMULATED driver with {simulated} device(s)",
        f"checks {_runner.checks()}",
        run.require_gpu and "GPU required",
        run.leaks and "leaks fail",
        run.as_cupy and "standing in for cupy",
        run.allocator and "checking libraries' allocations",
        run.spread and "workers spread over GPUs",
    ]
    return f"devarray: {', '.join(note for note in notes if note)}"
