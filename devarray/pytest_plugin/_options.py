"""Options, and the changes to the process that they make for the length of a run."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import devarray
from devarray import _runner

if TYPE_CHECKING:
    from cuda.core import Device

_SHIM = str(Path(__file__).with_name("shim"))
_FLAGS = {
    "require_gpu": "fail, instead of skipping, tests that need a GPU when there is none",
    "simulate": "run on the simulated CUDA driver",
    "leaks": "fail tests whose arrays outlive them",
    "as_cupy": "make `import cupy` give devarray.cupy",
}
_CHECKS = "guards and poison: on (default), or off for compute-sanitizer"


@dataclass
class Run:
    require_gpu: bool
    simulate: bool
    leaks: bool
    as_cupy: bool
    device: "Device | None" = None
    broken_by: str | None = None  # the test that left a CUDA error which does not clear


RUN = pytest.StashKey[Run]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devarray")
    for name, text in _FLAGS.items():
        group.addoption(f"--devarray-{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(f"devarray_{name}", text, type="bool", default=False)
    group.addoption("--devarray-checks", choices=("on", "off"), help=_CHECKS)
    parser.addini("devarray_checks", _CHECKS, default="")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    if RUN not in config.stash:  # loaded by a conftest.py, too late for the hook above
        _start(config, config.option)
    if config.stash[RUN].require_gpu and simulated_devices():
        raise pytest.UsageError(
            "--devarray-require-gpu asks for a real GPU, but the simulator is on; "
            "remove --devarray-simulate and unset DEVARRAY_SIMULATE"
        )


def _start(config: pytest.Config, options: object) -> None:
    run = config.stash[RUN] = Run(
        **{
            name: getattr(options, f"devarray_{name}") or config.getini(f"devarray_{name}")
            for name in _FLAGS
        }
    )
    # Settings go into the environment too, for the processes that tests start.
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    checks = getattr(options, "devarray_checks", None) or os.environ.get("DEVARRAY_CHECKS")
    try:
        if checks := checks or config.getini("devarray_checks"):
            config.add_cleanup(functools.partial(_runner.set_checks, _runner.checks()))
            _runner.set_checks(_runner.parse_checks(checks, "devarray_checks"))
            patch.setenv("DEVARRAY_CHECKS", checks)
        if run.simulate and not simulated_devices():
            devarray.simulator.install()
            patch.setenv("DEVARRAY_SIMULATE", "1")
    except (RuntimeError, ValueError) as error:
        raise pytest.UsageError(f"devarray: {error}") from None
    if run.as_cupy:
        _stand_in_for_cupy(config, patch)


def _stand_in_for_cupy(config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
    present = sys.modules.get("cupy")
    if present and present.__name__ != "devarray.cupy":
        raise pytest.UsageError(
            "--devarray-as-cupy: the real CuPy is already imported, probably by another plugin; "
            "disable that plugin with `-p no:NAME`, or uninstall CuPy"
        )
    patch.setattr(sys, "path", [_SHIM, *sys.path])
    patch.setenv("PYTHONPATH", _SHIM, prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)

    def forget() -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] == "cupy"]:
            del sys.modules[name]

    if not present:
        config.add_cleanup(forget)


def simulated_devices() -> int:
    return devarray.simulator.installed_devices() if "devarray.simulator" in sys.modules else 0


def pytest_report_header(config: pytest.Config) -> str:
    run, simulated = config.stash[RUN], simulated_devices()
    notes = [
        simulated and f"SIMULATED driver with {simulated} device(s)",
        f"checks {_runner.checks()}",
        run.require_gpu and "GPU required",
        run.leaks and "leaks fail",
        run.as_cupy and "standing in for cupy",
    ]
    return f"devarray: {', '.join(note for note in notes if note)}"
