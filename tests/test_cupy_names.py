"""The stand-in's public names are a subset of CuPy's. Importing CuPy needs no GPU."""

import importlib
import operator
import sys
import types

import numpy as np
import pytest

import devarray.cupy as cp
from devarray import DeviceArray

MODULES = sorted(
    name.removeprefix("devarray.")
    for name in sys.modules
    if name.startswith("devarray.cupy") and "._" not in name
)
# CuPy has these on Stream alone, which is not its ExternalStream's base.
NOT_ON_ITS_CLASS = {"ExternalStream": {"from_external", "null", "ptds"}}


def public(holder):
    return {name for name in dir(holder) if name[0].isalpha()}


def test_cupy_has_every_name():
    theirs = pytest.importorskip("cupy", minversion=cp.__version__)
    extra = {}
    for name in MODULES:
        ours = sys.modules[f"devarray.{name}"]
        # cupy.cuda.nvtx is an attribute only.
        module = theirs.cuda.nvtx if name.endswith("nvtx") else importlib.import_module(name)
        extra[name] = {member for member in public(ours) if not hasattr(module, member)}
        for member in public(ours) - extra[name]:
            if isinstance(cls := getattr(ours, member), type) and "cupy" in cls.__module__:
                known = public(getattr(module, member)) | NOT_ON_ITS_CLASS.get(member, set())
                extra[f"{name}.{member}"] = public(cls) - known
    extra["cupy.add"] = public(cp.add) - public(theirs.add)
    assert {name: names for name, names in extra.items() if names} == {
        "cupy": {"stand_in"},
        "cupy.ndarray": public(DeviceArray) - public(theirs.ndarray),
        "cupy.typing.NDArray": public(DeviceArray) - public(theirs.typing.NDArray),
    }


@pytest.mark.parametrize("name", MODULES)
def test_no_module_shows_its_imports(name):
    module = sys.modules[f"devarray.{name}"]
    assert public(module) - {"stand_in"} == set(module.__all__)
    for member in map(vars(module).get, module.__all__):
        assert not isinstance(member, types.ModuleType) or "cupy" in member.__name__
    assert not public(module) & {"Any", "Callable", "DeviceArray", "call"}


def test_names_that_cupy_lacks_are_missing():
    names = """
        nanquantile insert vecdot unstack longdouble errstate sys np linalg.vector_norm add.identity
        random.get_state random.Generator.normal random.RandomState.random cuda.OutOfMemoryError
        cuda.runtime.cudaDevAttrComputeCapabilityMajor cuda.memory.using_allocator
        cuda.runtime.deviceAttributeComputeCapabilityMajor
    """
    for name in names.split():
        with pytest.raises(AttributeError, match=name.rpartition(".")[2]):
            operator.attrgetter(name)(cp)
    with pytest.raises(TypeError, match="no implementation found"):
        np.nanquantile(cp.ones(3), 0.5)
