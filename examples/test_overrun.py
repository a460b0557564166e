"""A test that fails, on purpose: the code under test writes one counter too many."""

from cuda.bindings import driver

from devarray import DeviceArray
from devarray.testing import assert_array_equal


def clear_counters(counters, stream):  # your library: it has two counters, and was given one
    driver.cuMemsetD32Async(counters.data_ptr(), 0, 2, stream.handle)


def test_clear(cuda_stream):
    count = DeviceArray.empty(1, "int32", stream=cuda_stream)
    clear_counters(count, cuda_stream)
    assert_array_equal(count, [0])
