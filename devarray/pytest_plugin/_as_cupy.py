"""--devarray-as-cupy: make `import cupy` give devarray.cupy, or stop the run."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import pytest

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
    if present and present is not sys.modules.get("devarray.cupy"):
        raise _too_late(config, "the real CuPy is already imported")
    if not present and _SHIM not in sys.path and (module := _module_that_looked(config)):
        raise _too_late(config, f"{module} is already imported, and may have looked for CuPy")
    sys.meta_path.insert(0, _Finder)
    config.add_cleanup(lambda: sys.meta_path.remove(_Finder))
    # For children: multiprocessing hands on sys.path, and other ways the environment.
    patch.setattr(sys, "path", [_SHIM, *sys.path])
    patch.setenv("PYTHONPATH", _SHIM, prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    if not present:
        config.add_cleanup(_step_down)


def _step_down() -> None:
    if stand_in := sys.modules.get("devarray.cupy._stand_in"):
        stand_in.uninstall()


def _module_that_looked(config: pytest.Config) -> str | None:
    """A module that an earlier plugin may have imported, and whose source asks for CuPy.

    An import that failed leaves no other trace, and its module then skips every GPU test.
    """
    plugins = (getattr(plugin, "__name__", "") for plugin in config.pluginmanager.get_plugins())
    if not any(name and _is_foreign(name) for name in plugins):
        return None
    for name, module in list(sys.modules.items()):
        # vars(), because any attribute of a lazy module may import more.
        path = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if path and path.endswith(".py") and _is_foreign(name):
            with contextlib.suppress(OSError):
                source = Path(path).read_bytes()
                if b"cupy" in source and _LOOKS_FOR_CUPY.search(source):
                    return name
    return None


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] not in _NEVER_LOOK


def _too_late(config: pytest.Config, cause: str) -> pytest.UsageError:
    name = config.pluginmanager.get_name(sys.modules[__package__])
    return pytest.UsageError(
        f"--devarray-as-cupy comes too late: {cause}. Load devarray before other plugins, with "
        f"`-p {name}` ahead of any other -p option, in addopts or on the command line"
    )
