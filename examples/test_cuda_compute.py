"""Test cuda.compute's algorithms (the package cuda-cccl) on a fixture's stream."""

import numpy as np
import pytest

from devarray import DeviceArray
from devarray.testing import assert_array_equal

VALUES = np.random.default_rng(0).integers(-1000, 1000, 10_001, dtype="int32")


@pytest.fixture
def compute(cuda_device):
    return pytest.importorskip("cuda.compute")


def test_reduce(compute, cuda_stream):
    values = DeviceArray.from_numpy(VALUES, readonly=True, stream=cuda_stream)
    total = DeviceArray.empty(1, "int32", stream=cuda_stream)
    compute.reduce_into(
        d_in=values,
        d_out=total,
        num_items=values.size,
        op=compute.OpKind.PLUS,
        h_init=np.zeros(1, "int32"),
        stream=cuda_stream,
    )
    assert_array_equal(total, [VALUES.sum()], stream=cuda_stream)


def test_sort(compute, cuda_stream):
    keys = DeviceArray.from_numpy(VALUES, readonly=True, stream=cuda_stream)
    result = DeviceArray.empty(keys.shape, keys.dtype, stream=cuda_stream)
    compute.radix_sort(
        d_in_keys=keys,
        d_out_keys=result,
        num_items=keys.size,
        order=compute.SortOrder.ASCENDING,
        stream=cuda_stream,
    )
    assert_array_equal(result, np.sort(VALUES), stream=cuda_stream)
