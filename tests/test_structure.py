"""The shape of the source."""

import ast
import graphlib
from pathlib import Path

import devarray

ROOT = Path(devarray.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """Our modules that it names in any import statement, those for types and in functions too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            members = {f"{node.module}.{alias.name}" for alias in node.names}
            found |= {member if member in MODULES else node.module for member in members}
    return found & MODULES.keys()


def test_no_module_is_part_of_an_import_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_the_core_never_needs_the_optional_parts():
    optional = "devarray.cupy", "devarray.simulator", "devarray.pytest_plugin"
    for module in MODULES:
        if not module.startswith(optional):
            assert not [name for name in imports_of(module) if name.startswith(optional)], module


def test_blocks_and_guards_know_nothing_of_cuda_or_the_heap():
    for module in ("devarray._memory.block", "devarray._memory.guards"):
        assert not [name for name in imports_of(module) if "cuda" in name or "heap" in name]
