"""Compile and launch kernels in the same way on a GPU and on the simulator, in any process."""

import functools

from cuda.core import Device, LaunchConfig, ProgramOptions
from support import HERE

from devarray import simulator

if simulator.installed_devices():
    from simulated_kernels import Program, launch
else:
    from cuda.core import Program, launch

KERNELS = (HERE / "kernels.cu").read_text(encoding="utf-8")


class Kernels:
    """The kernels in `source`. The first launch compiles them, for the current device."""

    def __init__(self, source=KERNELS):
        self._source = source

    @functools.cached_property
    def _code(self):
        options = ProgramOptions(arch=f"sm_{Device().arch}")
        return Program(self._source, "c++", options).compile("cubin")

    def launch(self, name, stream, *arguments, grid, block, shmem_size=0):
        """Pass pointers as ints, and other numbers as NumPy scalars of the parameter's type."""
        config = LaunchConfig(grid=grid, block=block, shmem_size=shmem_size)
        launch(stream, config, self._code.get_kernel(name), *arguments)


kernels = Kernels()
