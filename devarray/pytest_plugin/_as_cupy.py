"""--devarray-as-cupy: make `import cupy` give devarray.cupy, or stop the run."""

import contextlib
import inspect
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NoReturn

import pytest

from devarray.pytest_plugin._finders import install_finder

_SHIM = str(Path(__file__).with_name("shim"))
# An import statement, or a call such as find_spec("cupy").
_LOOKS_FOR_CUPY = re.compile(
    rb"(^|[:;])[ \t]*(from +|import +([\w. ]+, *)*)cupy\b|\(\s*[\"']cupy[\"'.]", re.MULTILINE
)
_NEVER_LOOK = sys.stdlib_module_names | {"__main__", "_pytest", "pluggy", "devarray"}


class _Finder:
    """Comes before sys.path, whose first entries change all through a run."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_SHIM]) if name in ("cupy", "cupyx") else None


def stand_in_for_cupy(config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
    present = sys.modules.get("cupy")
    inherited = os.environ.get("PYTHONPATH", "")
    # For children: multiprocessing hands on sys.path, and other ways the environment.
    patch.setenv("PYTHONPATH", _SHIM, prepend=os.pathsep if inherited else None)
    is_real = present and present is not sys.modules.get("devarray.cupy")
    # An import that failed leaves no trace, and its module then skips every GPU test.
    suspects = {} if present or _SHIM in sys.path else _modules_that_name_cupy(config)
    if (is_real or suspects) and _SHIM not in inherited and _is_the_whole_program(config):
        _restart(config)
    if is_real:
        raise _too_late(config, "the real CuPy is already imported")
    for name, source in suspects.items():
        if _LOOKS_FOR_CUPY.search(source):
            raise _too_late(config, f"{name} is already imported, and may have looked for CuPy")
    install_finder(config, _Finder)
    patch.setattr(sys, "path", [_SHIM, *sys.path])
    if not present:
        config.add_cleanup(_step_down)


def _step_down() -> None:
    if stand_in := sys.modules.get("devarray.cupy._stand_in"):
        stand_in.uninstall()


def _modules_that_name_cupy(config: pytest.Config) -> dict[str, bytes]:
    """The source of each such module that an earlier plugin may have imported."""
    plugins = (getattr(plugin, "__name__", "") for plugin in config.pluginmanager.get_plugins())
    if not any(name and _is_foreign(name) for name in plugins):
        return {}
    found = {}
    for name, module in list(sys.modules.items()):
        # Statically, because any attribute of a lazy module may import more.
        path = inspect.getattr_static(module, "__file__", None)
        if isinstance(path, str) and _is_foreign(name):
            with contextlib.suppress(OSError):
                source = Path(path).read_bytes()
                if b"cupy" in source and re.search(rb"(?<![a-z])cupy", source):
                    found[name] = source
    return found


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] not in _NEVER_LOOK


def _is_the_whole_program(config: pytest.Config) -> bool:
    """Whether this is the `pytest` command, and it has done nothing yet but load plugins."""
    program = Path(sys.argv[0])
    return (
        (program.name in ("pytest", "py.test") or program.match("pytest/__main__.py"))
        and list(config.invocation_params.args) == sys.argv[1:]
        and not config.pluginmanager.has_plugin("capturemanager")
    )


def _restart(config: pytest.Config) -> NoReturn:
    """Run the same command again, with the stand-in there before the first plugin."""
    if "cupy" in sys.modules:  # it may come before PYTHONPATH
        options = os.environ.get("PYTEST_ADDOPTS", "")
        os.environ["PYTEST_ADDOPTS"] = f"-p {_plugin_name(config)} {options}"
    os.chdir(config.invocation_params.dir)
    command = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform == "win32":  # where exec does not wait
        signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too
        os._exit(subprocess.call(command))
    os.execv(sys.executable, command)


def _plugin_name(config: pytest.Config) -> str | None:
    return config.pluginmanager.get_name(sys.modules[__package__])


def _too_late(config: pytest.Config, cause: str) -> pytest.UsageError:
    return pytest.UsageError(
        f"--devarray-as-cupy comes too late: {cause}. Load devarray before other plugins, with "
        f"`-p {_plugin_name(config)}` ahead of any other -p option, also of those in addopts"
    )
