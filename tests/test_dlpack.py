import ctypes
import struct
import threading

import ml_dtypes
import numpy as np
import pytest
from cuda.core import LEGACY_DEFAULT_STREAM
from cuda.core.utils import StridedMemoryView
from support import NUMERIC, PACKED, Wrapped, delay, memset, peek, run_python, same, sample

import devarray
from devarray import DeviceArray

NEW = {"max_version": (1, 0)}
NARROW = {"bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9}
NARROW |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
NARROW |= {"float8_e8m0fnu": 14}
# DLManagedTensorVersioned, from dlpack.h.
FIELDS = {
    "major": (0, "I"), "deleter": (16, "Q"), "flags": (24, "Q"), "data": (32, "Q"),
    "device_type": (40, "i"), "ndim": (48, "i"), "code": (52, "B"), "bits": (53, "B"),
    "lanes": (54, "H"), "shape": (56, "Q"), "strides": (64, "Q"), "byte_offset": (72, "Q"),
}  # fmt: skip
pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def fields(capsule, **changes):
    raw = (ctypes.c_char * 80).from_address(pointer_of(capsule, b"dltensor_versioned"))
    for name, value in changes.items():
        struct.pack_into(FIELDS[name][1], raw, FIELDS[name][0], value)
    return {name: struct.unpack_from(code, raw, at)[0] for name, (at, code) in FIELDS.items()}


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
@pytest.mark.parametrize("key", [np.s_[...], np.s_[::-1, ::2], np.s_[1, 1], np.s_[:0]], ids=str)
def test_export_and_import(dtype, key):
    host = sample((3, 4), dtype)
    array, expected = DeviceArray.from_numpy(host)[key], np.asarray(host[key])
    view = StridedMemoryView.from_dlpack(array, stream_ptr=-1)
    assert (view.ptr, view.shape, view.dtype) == (array.data_ptr(), expected.shape, dtype)
    assert (view.is_device_accessible, view.device_id) == (True, 0)
    for source in (array, Wrapped(array), array.__dlpack__(), array.__dlpack__(**NEW)):
        borrowed = DeviceArray.from_dlpack(source)
        assert (borrowed.data_ptr(), borrowed.owns_data) == (array.data_ptr(), False)
        same(borrowed.to_numpy(), expected)
    same(np.from_dlpack(array, device="cpu"), expected)


def test_a_cuda_core_buffer_can_be_borrowed(cuda_device, cuda_stream):
    buffer = cuda_device.allocate(5, stream=cuda_stream)
    buffer.fill(3, stream=cuda_stream)
    assert DeviceArray.from_dlpack(buffer).to_numpy().tolist() == [3] * 5


def test_max_version_chooses_the_struct():
    array = DeviceArray.zeros(1, "u1")
    for version, name in [(None, ""), ((0, 8), ""), ((1, 0), "_versioned"), ((7, 0), "_versioned")]:
        assert f'"dltensor{name}"' in repr(array.__dlpack__(max_version=version))


def test_copy_and_readonly_flags():
    array = DeviceArray.from_numpy(np.arange(3), readonly=True)
    shared = array.__dlpack__(copy=False, dl_device=(2, 0), **NEW)
    copied, on_host = array.__dlpack__(copy=True, **NEW), array.__dlpack__(dl_device=(1, 0), **NEW)
    assert [fields(capsule)["flags"] for capsule in (shared, copied, on_host)] == [1, 2, 2]
    assert fields(shared)["data"] == array.data_ptr() != fields(copied)["data"]
    assert DeviceArray.from_dlpack(shared).readonly
    assert DeviceArray.from_dlpack(copied).to_numpy().tolist() == [0, 1, 2]


def test_a_copy_makes_odd_strides_representable():
    host = sample(3, PACKED)
    capsule = DeviceArray.from_numpy(host)["value"].__dlpack__(copy=True)
    same(DeviceArray.from_dlpack(capsule).to_numpy(), host["value"])


@pytest.mark.parametrize("legacy", [False, True])
def test_export_makes_the_consumers_stream_wait(legacy, cuda_stream, cuda_stream_factory):
    consumer = LEGACY_DEFAULT_STREAM if legacy else cuda_stream_factory()
    array = DeviceArray.zeros(4, "u1", stream=cuda_stream)
    delay(cuda_stream)
    memset(array.data_ptr(), 1, 4, cuda_stream)
    array.__dlpack__(stream=None if legacy else int(consumer.handle))
    assert peek(array.data_ptr(), 4, consumer) == b"\1" * 4


@pytest.mark.simulated
def test_stream_minus_one_orders_nothing(cuda_stream):
    array = DeviceArray.zeros(4, "u1", stream=cuda_stream)
    memset(array.data_ptr(), 1, 4, cuda_stream)
    array.__dlpack__(stream=-1)
    assert peek(array.data_ptr(), 4, LEGACY_DEFAULT_STREAM) == bytes(4)


@pytest.mark.parametrize("wrap", [lambda a: a, Wrapped, lambda a: a.__dlpack__(stream=-1)])
def test_an_import_is_ready_on_any_stream(wrap, cuda_stream_factory):
    theirs, ours, third = (cuda_stream_factory() for _ in range(3))
    array = DeviceArray.zeros(4, "u1", stream=theirs)
    delay(theirs)
    memset(array.data_ptr(), 1, 4, theirs)
    borrowed = DeviceArray.from_dlpack(wrap(array), stream=ours)
    assert peek(borrowed.data_ptr(), 4, third) == b"\1" * 4


@pytest.mark.parametrize("dtype", [PACKED, "S3", "M8[s]", ">i4", "g", "V2"], ids=str)
def test_dtypes_that_dlpack_lacks(dtype):
    if np.dtype(dtype) == np.float64:
        pytest.skip("long double is double on Windows")
    with pytest.raises(BufferError, match="cannot represent dtype"):
        DeviceArray.zeros(1, dtype).__dlpack__(**NEW)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stream": 0}, ValueError, "stream is 0"),
        ({"stream": -2}, ValueError, "stream is -2"),
        ({"stream": "1"}, ValueError, "stream is '1'"),
        ({"max_version": 1}, ValueError, "max_version is 1"),
        ({"dl_device": (2, 5)}, BufferError, "cannot go to"),
        ({"dl_device": (1, 0), "copy": False}, BufferError, "without a copy"),
        ({"dl_device": (1, 0), "stream": 1}, ValueError, "must be None"),
        ({}, BufferError, "legacy DLPack cannot mark"),
    ],
)
def test_bad_export_requests(options, error, message):
    with pytest.raises(error, match=message):
        DeviceArray.from_numpy(np.ones(1), readonly=True).__dlpack__(**options)


def test_odd_strides_are_refused():
    with pytest.raises(BufferError, match="not whole elements"):
        DeviceArray.zeros(2, PACKED)["value"].__dlpack__()


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats(name):
    host = np.array([1, 2, 4], getattr(ml_dtypes, name))
    capsule = DeviceArray.from_numpy(host).__dlpack__(**NEW)
    assert (fields(capsule)["code"], fields(capsule)["bits"]) == (NARROW[name], 8 * host.itemsize)
    same(DeviceArray.from_dlpack(capsule).to_numpy(), host)


def test_ml_dtypes_is_optional():
    script = """
        import sys
        from test_dlpack import NEW, fields
        sys.modules["ml_dtypes"] = None
        capsule = DeviceArray.zeros(1, "u2").__dlpack__(**NEW)
        fields(capsule, code=4)
        with pytest.raises(BufferError, match="no bfloat16; run: pip install"):
            DeviceArray.from_dlpack(capsule)
    """
    assert run_python(script) == ""


def test_byte_offset_null_strides_and_null_deleter():
    array = DeviceArray.from_numpy(np.arange(6, dtype="i4"))
    capsule = array[2:].reshape(2, 2).__dlpack__(**NEW)
    fields(capsule, data=array.data_ptr(), byte_offset=8, strides=0, deleter=0)
    with DeviceArray.from_dlpack(capsule) as borrowed:
        assert borrowed.to_numpy().tolist() == [[2, 3], [4, 5]]


def test_the_deleter_runs_once_and_only_at_the_end():
    calls = []
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
    capsule = DeviceArray.zeros(2, "u1").__dlpack__(**NEW)
    fields(capsule, deleter=ctypes.cast(deleter, ctypes.c_void_p).value)
    view = DeviceArray.from_dlpack(capsule)[1:]
    with pytest.raises(ValueError, match="already been consumed"):
        DeviceArray.from_dlpack(capsule)
    del capsule
    devarray.check()
    assert calls == []
    del view
    devarray.check()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"major": 2}, "DLPack 2.x"),
        ({"code": 3}, "type code 3"),
        ({"lanes": 4}, "4 lane"),
        ({"bits": 64}, "of an allocation of 8 bytes"),
        ({"device_type": 10}, "device type 10"),
        ({"ndim": -1}, "malformed"),
        ({"data": 4096}, "ordinary host memory"),
    ],
)
def test_bad_capsules_are_refused_and_left_unconsumed(changes, message):
    capsule = DeviceArray.zeros(2, "i4").__dlpack__(**NEW)
    fields(capsule, **changes)
    with pytest.raises(BufferError, match=message):
        DeviceArray.from_dlpack(capsule)
    assert "used_" not in repr(capsule)


def test_host_memory_and_other_objects_are_refused():
    for source in (np.ones(2), np.ones(2).__dlpack__()):
        with pytest.raises(BufferError, match="ordinary host memory.*from_numpy"):
            DeviceArray.from_dlpack(source)
    with pytest.raises(TypeError, match="list has no __dlpack__"):
        DeviceArray.from_dlpack([])


def test_a_capsule_may_die_during_an_exception_or_on_another_thread():
    with pytest.raises(TypeError, match="PyCapsule"):
        int(DeviceArray.zeros(1, "u1").__dlpack__())
    capsules = [DeviceArray.zeros(1, "u1").__dlpack__(**NEW)]
    thread = threading.Thread(target=capsules.clear)
    thread.start()
    thread.join()
    assert capsules == []
