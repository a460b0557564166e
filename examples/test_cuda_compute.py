"""Test one of cuda.compute's algorithms (the package cuda-cccl)."""

import numpy as np
import pytest

from devarray.testing import check_operation

rng = np.random.default_rng(0)


@pytest.fixture
def compute(cuda_device):
    return pytest.importorskip("cuda.compute")


def test_sum(compute):
    def total(x, out, stream):
        zero, plus = np.zeros(1, "i4"), compute.OpKind.PLUS
        compute.reduce_into(
            d_in=x, d_out=out, num_items=x.size, op=plus, h_init=zero, stream=stream
        )

    check_operation(
        total,
        reference=lambda x: x.sum(dtype="i4", keepdims=True),
        inputs=lambda n: rng.integers(-1000, 1000, n, "i4"),
        refuses=ValueError,  # it takes only contiguous arrays
        skip="other-device",  # it works on the current device
    )
