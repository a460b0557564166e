"""The public modules, which show only CuPy's names, and making `cupy` mean them."""

import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

_PACKAGE = "devarray.cupy"


def module(name: str, /, *named: Any, **members: Any) -> types.ModuleType:
    """A public submodule. It has no file, whose imports and helpers would be public too."""
    name = f"{_PACKAGE}.{name}"
    members |= {member.__name__: member for member in named}
    made = sys.modules[name] = types.ModuleType(name)
    for member in members.values():
        if isinstance(member, type) and member.__module__.startswith(f"{_PACKAGE}."):
            member.__module__ = name
    vars(made).update(members, __all__=list(members), __getattr__=missing(name))
    made.__spec__, made.__path__ = ModuleSpec(name, None), []
    return made


def defined_in(source: types.ModuleType) -> dict[str, Any]:
    """The public names of a private module, without what it has imported."""
    return {
        name: value
        for name, value in vars(source).items()
        if not (name[0] == "_" or isinstance(value, types.ModuleType))
        and getattr(value, "__module__", source.__name__) == source.__name__
    }


def missing(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module} has no {name!r}: it has only names that CuPy has, and not all of those; "
            "use NumPy or SciPy on cp.asnumpy(array), or cuda.core"
        )

    return refuse


def stand_in() -> None:
    """Answer `import cupy`, and give our modules and types CuPy's names.

    Dask, SciPy and others choose their GPU path by `xp.__name__` or `type(array).__module__`.
    """
    present = sys.modules.get("cupy")
    if present is not sys.modules[_PACKAGE] and hasattr(present, "ndarray"):
        raise RuntimeError(
            "the real CuPy is already imported, so devarray cannot stand in for it; "
            "call devarray.cupy.stand_in() before anything imports cupy"
        )
    sys.modules.update(_rename(_PACKAGE, "cupy"))


def uninstall() -> None:
    """Undo stand_in(), if it is in force."""
    for name, public in _rename("cupy", _PACKAGE).items():
        if sys.modules.get(alias := name.removeprefix("devarray.")) is public:
            del sys.modules[alias]


def _rename(old: str, new: str) -> dict[str, types.ModuleType]:
    """Move our public modules and their types to another package name. Gives them by name."""
    renamed = {}
    for name, public in sys.modules.copy().items():
        if _within(name, _PACKAGE) and "._" not in name:
            public.__name__ = new + name.removeprefix(_PACKAGE)
            renamed[public.__name__] = public
            for value in vars(public).values():
                if isinstance(value, type) and _within(value.__module__, old):
                    value.__module__ = new + value.__module__.removeprefix(old)
    return renamed


def _within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")
