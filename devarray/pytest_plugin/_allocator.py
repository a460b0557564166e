"""--devarray-allocator: have cuda.core and CuPy allocate checked memory."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

import devarray
from devarray.pytest_plugin._finders import install_finder

if TYPE_CHECKING:
    from cuda.core import Device, MemoryResource


def check_allocations(config: pytest.Config) -> None:
    for name, install in (("cuda.core", _in_cuda_core), ("cupy", _in_cupy)):
        change = functools.partial(install, config)
        if module := sys.modules.get(name):
            change(module)
        else:
            install_finder(config, _AfterImport(name, change))


def _in_cuda_core(config: pytest.Config, core: ModuleType) -> None:
    """Replace the property, not its values: each thread has Device objects of its own."""
    original = core.Device.memory_resource
    chosen: dict[Device, MemoryResource] = {}
    checked: dict[int, MemoryResource] = {}

    def get(device: "Device") -> "MemoryResource":
        from devarray.pytest_plugin._checked_pool import CheckedPool

        if device.device_id not in checked:
            checked[device.device_id] = CheckedPool(original.__get__(device))
        return chosen[device] if device in chosen else checked[device.device_id]

    def choose(device: "Device", resource: "MemoryResource") -> None:
        if not isinstance(resource, core.MemoryResource):
            raise TypeError(f"memory_resource is {resource!r}; assign a cuda.core.MemoryResource")
        chosen[device] = resource

    core.Device.memory_resource = property(get, choose, doc=original.__doc__)
    config.add_cleanup(functools.partial(setattr, core.Device, "memory_resource", original))


def _in_cupy(config: pytest.Config, cupy: ModuleType) -> None:
    if cupy is sys.modules.get("devarray.cupy"):  # its memory is checked already
        return
    resource_for = functools.cache(lambda ordinal: devarray.CheckedMemoryResource(ordinal))

    def allocate(size: int) -> Any:
        ordinal = cupy.cuda.runtime.getDevice()
        buffer = resource_for(ordinal).allocate(size)  # ready on any stream, and freed when dropped
        memory = cupy.cuda.UnownedMemory(int(buffer.handle or 0), size, buffer, ordinal)
        return cupy.cuda.MemoryPointer(memory, 0)

    config.add_cleanup(functools.partial(cupy.cuda.set_allocator, cupy.cuda.get_allocator()))
    cupy.cuda.set_allocator(allocate)


class _AfterImport:
    """A finder that lets the others find a module, and calls `change` once that has run."""

    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self.name, self.change, self.asking = name, change, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name != self.name or self.asking:
            return None
        self.asking = True
        try:
            spec = find_spec(name)
        finally:
            self.asking = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.change)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, change: Callable[[ModuleType], None]) -> None:
        self.loader, self.change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        self.loader.exec_module(module)
        self.change(sys.modules[name])  # the module may have put another in its place
