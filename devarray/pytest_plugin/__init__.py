"""The pytest plugin. Loading it imports neither NumPy nor CUDA."""

import importlib

import pytest

_PARTS = (
    "_options",
    "_gpu",
    "_choices",
    "_fixtures",
    "_summary",
    "_xdist",
    "_spread",
    "_after_test",
)


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # Not through `pytest_plugins`: a second run in this process would warn of each part.
    for part in _PARTS:
        pluginmanager.register(importlib.import_module(f"{__name__}.{part}"))
