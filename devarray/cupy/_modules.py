"""Submodules that need no file, and stand-ins for what needs CuPy itself."""

import functools
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from devarray.cupy import _host


def module(name: str, **members: Any) -> types.ModuleType:
    made = sys.modules[f"devarray.cupy.{name}"] = types.ModuleType(f"devarray.cupy.{name}")
    vars(made).update(members, __spec__=ModuleSpec(made.__name__, None), __path__=[])
    return made


def forwarding(name: str, source: types.ModuleType) -> types.ModuleType:
    return module(name, __getattr__=functools.partial(_host.counterpart, source))


def needs_cupy(name: str, alternative: str) -> type:
    def refuse(cls: type, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(
            f"cupy.{name} needs CuPy's compiler, which devarray does not have; {alternative}"
        )

    return type(name, (), {"__new__": refuse})
