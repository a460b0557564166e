"""Test an operation on torch tensors. A Triton kernel goes in the same place as `torch.neg`."""

import numpy as np
import pytest

from devarray.testing import check_operation

rng = np.random.default_rng(0)


@pytest.fixture
def torch(cuda_device):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return module


def test_negate(torch):
    def negate(x, out, stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle), x.device.device_id)):
            torch.neg(torch.from_dlpack(x), out=torch.from_dlpack(out))

    # torch has no negative strides, and some releases abort on them.
    check_operation(negate, np.negative, lambda n: rng.random((n, 5), "f4"), skip="reversed")
