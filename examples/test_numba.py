"""Test a numba-cuda kernel."""

import numpy as np
import pytest

from devarray.testing import check_operation

rng = np.random.default_rng(0)


@pytest.fixture
def cuda(cuda_device, monkeypatch):
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # which newer NumPy lacks
    return pytest.importorskip("numba.cuda")


def test_negate(cuda):
    @cuda.jit
    def kernel(x, out):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = -x[i]

    def negate(x, out, stream):
        if x.size:
            kernel[(x.size + 255) // 256, 256, stream](x, out)

    # numba launches on the current device.
    check_operation(negate, np.negative, lambda n: rng.random(n, "f4"), skip="other-device")
