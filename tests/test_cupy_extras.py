"""What devarray.cupy does that CuPy does not."""

import copy
import pickle

import numpy as np
import pytest
from support import memcpy, run_python
from test_cupy import VIEWS

import devarray.cupy as cp
from devarray import DeviceArray, MemoryCheckError, simulator, testing


def test_it_is_a_device_array_and_shares_memory_with_one():
    strict = DeviceArray.zeros(2, "i4")
    array = cp.asarray(strict)
    array += 1
    assert isinstance(array, DeviceArray)
    testing.assert_array_equal(array, strict)
    testing.assert_array_equal(strict, [1, 1])


def test_a_readonly_array_stays_so():
    array = cp.asarray(DeviceArray.from_numpy(np.ones(2), readonly=True))
    for write in (
        array.sort,
        lambda: array.__iadd__(1),
        lambda: array.fill(1),
        lambda: cp.add.at(array, [0], 1),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()


def test_memory_checks_apply(cuda_stream):
    source, output = cp.ones(4, "f4"), cp.empty(3, "f4")
    for expected in (np.nan, np.ones(3)):
        for pair in ((output, expected), (expected, output)):
            with pytest.raises(AssertionError, match="3 of 3 elements were never written"):
                cp.testing.assert_allclose(*pair)
    memcpy(output.data.ptr, source.data.ptr, 16, cuda_stream)
    with pytest.raises(MemoryCheckError, match=r"past the end(.|\n)*cp.empty\(3"):
        output.sum()


def test_a_held_stream_holds_cupy_arrays(cuda_held_stream, cuda_stream):
    with cp.cuda.Stream.from_external(cuda_held_stream):
        source, output = cp.arange(3.0), cp.empty(3)
    memcpy(output.data.ptr, source.data.ptr, 24, cuda_stream)
    assert cp.isnan(output).all()


def test_its_streams_work_with_device_array():
    stream = cp.cuda.Stream()
    assert int(DeviceArray.zeros(1, "u1", stream=stream).stream.handle) == stream.ptr


@pytest.mark.simulated
def test_creation_and_views_move_no_data():
    with simulator.trace() as trace:
        size = 1 << 24
        big = cp.empty(size), cp.zeros(size), cp.ones(size, "f4"), cp.full(size, 3, "c16")
        cp.zeros_like(big[0])
    assert trace.copied - big[3].nbytes < 1 << 17  # the last doubles itself on the device
    array = cp.zeros((3, 4), "c8")
    array.data_ptr()
    with simulator.trace() as trace:
        for view in [
            *(view for view in VIEWS if "einsum" not in view),
            "xp.broadcast_to(a, (2, 3, 4))",
            "xp.unstack(a[0])",
        ]:
            eval(view, {"xp": cp, "np": np, "a": array})
    assert trace.copied == 0


@pytest.mark.parametrize("name", ["RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel"])
def test_what_needs_a_compiler_says_so(name):
    with pytest.raises(NotImplementedError, match=f"{name} needs CuPy's compiler.*cuda.co"):
        getattr(cp, name)("source", "name")


def test_a_missing_name_says_what_to_do():
    with pytest.raises(AttributeError, match="has no 'cublas'; use NumPy or SciPy"):
        cp.cublas  # noqa: B018
    with pytest.raises(AttributeError, match="has no 'nvrtc'.*cuda.core"):
        cp.cuda.nvrtc  # noqa: B018


def test_an_unwritten_bool_is_not_true():
    output = cp.empty(3, bool)
    for judge in (output.all, lambda: output == cp.ones(3, bool)):
        with pytest.raises(AssertionError, match="3 of 3 elements were never written"):
            judge()
    assert cp.equal(cp.ones(3), 1, output).all()


def test_arguments_that_are_values_are_read():
    array = cp.arange(4)
    assert (cp.binary_repr(array.sum()), cp.size(array, array[0])) == ("110", 4)
    assert cp.broadcast_shapes(array[1:3], (1,)) == (1, 2)
    assert np.ones(2, like=array).get().tolist() == [1, 1]


def test_an_allocators_memory_object_stays_visible():
    given = cp.cuda.alloc(2000)
    with cp.cuda.using_allocator(lambda size: given):
        assert cp.arange(3).data.mem is given.mem


@pytest.mark.needs_gpu(devices=2)
def test_arrays_of_another_device():
    with cp.cuda.Device(1):
        array = cp.arange(3)
    with cp.cuda.Stream():
        assert cp.from_dlpack(array).device.id == copy.deepcopy(array).device.id == 1


def test_a_pickle_names_nothing_private():
    assert pickle.dumps(cp.zeros(1), protocol=0).startswith(b"cdevarray.cupy\narray\n")


def test_every_local_in_the_traceback_of_a_failed_view_can_be_printed():
    run_python("""
        import traceback, devarray.cupy as cp
        array = cp.broadcast_to(cp.arange(4), (3, 4))
        for failing in (cp.expand_dims, cp.squeeze, cp.flip, cp.split, cp.size, cp.reshape):
            with pytest.raises((IndexError, ValueError)) as error:
                failing(array, 9)
            for frame, _ in traceback.walk_tb(error.tb):
                repr(frame.f_locals)
    """)
