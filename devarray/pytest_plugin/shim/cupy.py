"""On the path only under --devarray-as-cupy, where it makes `cupy` mean `devarray.cupy`."""

import sys

import devarray.cupy  # noqa: F401

for _name, _module in list(sys.modules.items()):
    if f"{_name}.".startswith("devarray.cupy."):
        sys.modules[_name.removeprefix("devarray.")] = _module
