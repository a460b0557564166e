import random
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, PADDED, Interface, delay, memcpy, memset, same, sample

import devarray
from devarray import DeviceArray

borrow = DeviceArray.from_cuda_array_interface


def foreign(array, **changes):
    interface = array.__cuda_array_interface__ | changes
    return Interface({key: value for key, value in interface.items() if value is not ...}, array)


def test_the_dictionary(cuda_any_stream):
    array = DeviceArray.from_numpy(np.ones((2, 3), "f4"), readonly=True, stream=cuda_any_stream)
    assert array.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3),
        "typestr": "<f4",
        "descr": [("", "<f4")],
        "strides": None,
        "data": (array.data_ptr(), True),
        "stream": int(cuda_any_stream.handle),
    }
    assert array[::-1].__cuda_array_interface__["strides"] == (-12, 4)
    assert array[1:1].__cuda_array_interface__["data"] == (0, True)


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype([(("title", "x"), "i4")])], ids=str)
@pytest.mark.parametrize("key", [np.s_[...], np.s_[::-1, ::2], np.s_[1, 1], np.s_[:0]], ids=str)
def test_borrowing_shares_memory_and_keeps_the_dtype(dtype, key):
    host = sample((3, 4), dtype)
    array = DeviceArray.from_numpy(host)[key]
    interface = array.__cuda_array_interface__
    assert interface["typestr"] == dtype.str
    assert interface.get("descr") == (None if dtype == "V7" else dtype.descr)
    borrowed = borrow(foreign(array))
    assert (borrowed.owns_data, borrowed.readonly) == (False, False)
    assert (borrowed.data_ptr(), borrowed.dtype) == (array.data_ptr(), dtype)
    same(borrowed.to_numpy(), np.asarray(host[key], dtype))


def test_fields_out_of_order_or_overlapping():
    array = DeviceArray.from_numpy(sample(3, PADDED))
    assert borrow(foreign(array[["b", "a"]])).dtype == PADDED
    union = np.dtype({"names": ["i", "f"], "formats": ["i4", "f4"], "offsets": [0, 0]})
    assert borrow(foreign(DeviceArray.zeros(1, union))).dtype == "V4"


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_narrow_floats_are_opaque(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    void = f"|V{dtype.itemsize}"
    assert DeviceArray.zeros(1, dtype).__cuda_array_interface__["typestr"] == void
    assert DeviceArray.zeros(1, [("x", dtype)]).__cuda_array_interface__["descr"] == [("x", void)]


def test_readonly_carries_over():
    borrowed = borrow(foreign(DeviceArray.from_numpy(np.ones(2), readonly=True)))
    assert borrowed.readonly
    assert borrowed.__cuda_array_interface__["data"][1]


def test_zero_strides_read_as_a_broadcast():
    array = DeviceArray.from_numpy(np.arange(20_000, dtype="i4"))
    borrowed = borrow(foreign(array, shape=(3, 20_000, 2), strides=(0, 4, 0)))
    same(borrowed.to_numpy(), np.broadcast_to(array.to_numpy()[:, None], borrowed.shape))


@pytest.mark.parametrize("changes", [{}, {"version": 2, "stream": ...}], ids=["v3", "v2"])
def test_streams_are_ordered_both_ways(changes, cuda_stream_factory):
    theirs, ours = cuda_stream_factory(), cuda_stream_factory()
    array, later = DeviceArray.zeros(4, "u1", stream=theirs), DeviceArray.zeros(4, "u1")
    pointer = later.data_ptr()
    delay(theirs)
    memset(array.data_ptr(), 1, 4, theirs)
    borrowed = borrow(foreign(array, **changes), stream=ours)
    assert borrowed.to_numpy(stream=ours).tolist() == [1] * 4
    borrowed.copy_from_host([2] * 4, stream=ours)
    memcpy(pointer, array.data_ptr(), 4, theirs)
    assert later.to_numpy(stream=theirs).tolist() == [2] * 4


@pytest.mark.parametrize("closed", [False, True])
def test_the_producer_lives_as_long_as_it_is_needed(closed):
    producer = foreign(DeviceArray.zeros(4, "u1"))
    alive, view = weakref.ref(producer), borrow(producer)[1:]
    del producer
    devarray.check()
    assert alive()
    if closed:
        view.close()
    del view
    assert bool(alive()) != closed  # after a drop, a kernel may still be using it
    DeviceArray.zeros(1, "u1").to_numpy()
    assert not alive()


def test_a_borrowed_array_survives_closing_the_lender():
    with DeviceArray.full(2, 5, "i4") as array:
        borrowed = borrow(array)
    assert borrowed.to_numpy().tolist() == [5, 5]


HOST = np.zeros(8, "f4")


@pytest.mark.parametrize("size", [8, 80_000])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": object()}, ValueError, "mask"),
        ({"shape": ...}, ValueError, "lacks 'shape'"),
        ({"version": 4}, ValueError, "'version'. is 4"),
        ({"shape": (2.0,)}, TypeError, "'shape'"),
        ({"shape": (-1,)}, ValueError, "'shape'"),
        ({"typestr": "<f1"}, TypeError, "'typestr'"),
        ({"typestr": "|O"}, TypeError, "'typestr'"),
        ({"typestr": "|V4", "descr": [("x", "<f8")]}, ValueError, "'descr'"),
        ({"data": 5}, TypeError, "'data'"),
        ({"stream": 0}, ValueError, "never 0"),
        ({"strides": (4, 4)}, ValueError, "'strides'"),
        ({"data": (HOST.ctypes.data, False)}, ValueError, "ordinary host memory"),
        ({"data": (0, False)}, ValueError, "ordinary host memory"),
        ({"typestr": "<f8"}, ValueError, "of an allocation of"),
        ({"shape": (2,), "strides": (-4,)}, ValueError, "bytes -4 to 4"),
        ({"shape": (2**40, 2**40)}, ValueError, "overflows"),
    ],
)
def test_bad_dictionaries_are_refused(changes, error, message, size):
    with pytest.raises(error, match=message):
        borrow(foreign(DeviceArray.zeros(size, "f4"), **changes))


def test_objects_without_the_interface_are_refused():
    with pytest.raises(TypeError, match="ndarray has no __cuda_array_interface__"):
        borrow(HOST)
    with pytest.raises(TypeError, match="must be a dict"):
        borrow(Interface([]))


def test_fuzzed_dictionaries_are_refused_or_stay_in_bounds():
    rng, array = random.Random(0), DeviceArray.zeros((4, 6), "i4")
    address = array.data_ptr()
    atoms = [None, True, 0, 1, 2, 3, -1, -4, 8, 24, 2**63, 2**70, 1.5, "", "x", "<i2", "|V4", "|V0"]
    atoms += ["S0", "i4,i4", "(2,)i2", "U1", b"<i4", "T", {}, np.int64(2), np.zeros(2), address + 8]

    def junk(depth=0):
        if depth > 2 or rng.random() < 0.45:
            return rng.choice(atoms)
        return rng.choice([tuple, list])(junk(depth + 1) for _ in range(rng.randrange(4)))

    accepted = 0
    for _ in range(6000):
        keys = rng.sample(["version", "shape", "typestr", "descr", "strides", "data", "mask"], 2)
        changes = {
            "typestr": rng.choice(["<i4", "|V4"]),
            "stream": rng.choice([None, 1, 2, 0, "1"]),
        }
        changes |= {
            key: rng.choice([junk(), junk(), junk(), ...]) for key in keys[: rng.randint(1, 2)]
        }
        try:
            borrowed = borrow(foreign(array, **changes))
        except (TypeError, ValueError) as error:
            assert ";" in str(error), changes  # noqa: PT017
            continue
        accepted += 1
        if borrowed.nbytes < 10**6:
            assert not any(borrowed.to_numpy().tobytes())  # a guard has no zero byte
    assert accepted > 100
