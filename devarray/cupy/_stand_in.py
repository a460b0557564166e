"""Make `cupy` mean devarray.cupy in this process."""

import sys
import types

_PACKAGE = "devarray.cupy"


def install() -> None:
    """Answer `import cupy`, and have our types say that they come from it.

    Dask and others choose their GPU path by `type(array).__module__`.
    """
    present = sys.modules.get("cupy")
    if present is not sys.modules[_PACKAGE] and hasattr(present, "ndarray"):
        raise RuntimeError(
            "the real CuPy is already imported, so devarray cannot stand in for it; "
            "call devarray.cupy.stand_in() before anything imports cupy"
        )
    for alias, module in _aliases().items():
        sys.modules[alias] = module
        for public in _public_types(module, _PACKAGE):
            public.__module__ = public.__module__.removeprefix("devarray.")


def uninstall() -> None:
    """Undo install(), if it is in force."""
    for alias, module in _aliases().items():
        if sys.modules.get(alias) is module:
            del sys.modules[alias]
            for public in _public_types(module, "cupy"):
                public.__module__ = f"devarray.{public.__module__}"


def _aliases() -> dict[str, types.ModuleType]:
    return {
        name.removeprefix("devarray."): module
        for name, module in sys.modules.copy().items()
        if _within(name, _PACKAGE)
    }


def _public_types(module: types.ModuleType, package: str) -> set[type]:
    return {
        value
        for name, value in vars(module).items()
        if name[0] != "_" and isinstance(value, type) and _within(value.__module__, package)
    }


def _within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")
