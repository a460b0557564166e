"""The pytest plugin. Loading it imports neither NumPy nor CUDA."""

import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

import pytest

from devarray.pytest_plugin._finders import install_finder

_PARTS = ("_options", "_gpu", "_fixtures", "_summary", "_xdist", "_spread", "_after_test")


class _NotRewritten:
    """Finds devarray's modules before pytest does, which would ignore their installed bytecode.

    pytest compiles a plugin's whole package again, to rewrite asserts that users never see.
    """

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("devarray.") else None


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    if config := pluginmanager.get_plugin("pytestconfig"):
        install_finder(config, _NotRewritten)
    # Not through `pytest_plugins`: a second run in this process would warn of each part.
    for part in _PARTS:
        pluginmanager.register(importlib.import_module(f"{__name__}.{part}"))
