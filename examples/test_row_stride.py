"""A test that fails, on purpose: the kernel takes the length of a row of `y` for its stride."""

import functools

import numpy as np
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch

from devarray.testing import check_operation

SOURCE = """
extern "C" __global__ void add(const float* x, const float* y, float* out, int rows, int columns,
                               long long x_row, long long y_row, long long out_row) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / columns, column = i % columns;
    if (row < rows) out[row * out_row + column] = x[row * x_row + column] + y[i];
}
"""
rng = np.random.default_rng(0)


@functools.cache
def kernel():
    program = Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{Device().arch}"))
    return program.compile("cubin").get_kernel("add")


def add(x, y, out, stream):
    """Your library: it takes matrices whose rows are dense."""
    arrays = x, y, out
    if not out.size:
        return
    if any(array.strides[1] != 4 for array in arrays):
        raise ValueError("rows must be dense")
    pointers = [array.data_ptr() for array in arrays]
    row_strides = [np.int64(array.strides[0] // 4) for array in arrays]
    config = LaunchConfig(grid=(out.size + 255) // 256, block=256)
    launch(stream, config, kernel(), *pointers, *np.int32(out.shape), *row_strides)


def test_add(cuda_device):
    check_operation(
        add,  # called as add(x, y, out, stream)
        reference=np.add,
        inputs=lambda n: (rng.random((n, 5), "f4"), rng.random((n, 5), "f4")),
        refuses=ValueError,
    )
