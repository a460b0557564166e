"""Test a kernel that cuda.core compiles and launches."""

import functools

import numpy as np
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch

from devarray import DeviceArray
from devarray.testing import assert_array_equal, check_operation

SOURCE = """
extern "C" __global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}
"""
rng = np.random.default_rng(0)


@functools.cache
def kernel():
    program = Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{Device().arch}"))
    return program.compile("cubin").get_kernel("twice")


def twice(x, y, stream):
    if not (x.flags.c_contiguous and y.flags.c_contiguous):
        raise ValueError("the arrays must be contiguous")
    if x.size:
        config = LaunchConfig(grid=(x.size + 255) // 256, block=256)
        launch(stream, config, kernel(), x.data_ptr(), y.data_ptr(), np.int32(x.size))


def test_twice_everywhere(cuda_device):
    check_operation(twice, lambda x: 2 * x, lambda n: rng.random(n, "f4"), refuses=ValueError)


def test_twice(cuda_stream):
    host = np.arange(1000, dtype="float32")
    x = DeviceArray.from_numpy(host, readonly=True, stream=cuda_stream)
    y = DeviceArray.empty(1000, "float32", stream=cuda_stream)
    twice(x, y, cuda_stream)
    assert_array_equal(y, 2 * host)
