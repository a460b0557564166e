"""Test a kernel that cuda.core compiles and launches."""

import numpy as np
import pytest
from cuda.core import LaunchConfig, Program, ProgramOptions, launch

from devarray import DeviceArray
from devarray.testing import assert_array_equal, hold

SOURCE = """
extern "C" __global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}
"""


@pytest.fixture(scope="module")
def twice(cuda_device):
    program = Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{cuda_device.arch}"))
    kernel = program.compile("cubin").get_kernel("twice")

    def run(x, y, stream):
        config = LaunchConfig(grid=(x.size + 255) // 256, block=256)
        launch(stream, config, kernel, x.data_ptr(), y.data_ptr(), np.int32(x.size))

    return run


def check(twice, size, stream):
    host = np.arange(size, dtype="float32")
    x = DeviceArray.from_numpy(host, readonly=True, stream=stream)
    y = DeviceArray.empty(size, "float32", stream=stream)
    twice(x, y, stream)
    assert_array_equal(y, 2 * host)


@pytest.mark.parametrize("size", [1, 255, 256, 100_001])
def test_twice(twice, size, cuda_any_stream):
    check(twice, size, cuda_any_stream)


def test_twice_uses_the_stream_that_it_is_given(twice, cuda_stream):
    check(twice, 1000, cuda_stream)  # loads the kernel, which would block during a hold
    with hold(cuda_stream):
        check(twice, 1000, cuda_stream)
