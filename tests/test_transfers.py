"""Each path that bytes take between host and device, and the sizes where it changes."""

import _thread
import ctypes

import numpy as np
import pytest
from check_support import ALL_DTYPES, checks
from cuda.bindings import driver as cu
from support import ok, peek, same, sample

import devarray.cupy as cp
from devarray import DeviceArray, simulator
from devarray.testing import hold

pytestmark = pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")

KIB, MIB = 1 << 10, 1 << 20
CHANGES = [16 * KIB, 64 * KIB, 128 * KIB, 132 * KIB - 512, 132 * KIB, 512 * KIB]
CHANGES += [2 * MIB - 512, 2 * MIB, 12 * MIB]
# Sizes that the driver copies straight from or to the caller's memory.
DIRECT = pytest.mark.parametrize("size", [200 * KIB, 3 * MIB, 12 * MIB - 1])


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), "u1").copy()


@pytest.fixture
def pinned():
    """Makes host arrays in pinned memory, which the driver reads only when a copy runs."""
    addresses = []

    def make(values):
        addresses.append(address := int(ok(cu.cuMemHostAlloc(values.nbytes, 0))))
        array = np.frombuffer((ctypes.c_char * values.nbytes).from_address(address), "u1")
        array[:] = values
        return array

    yield make
    for address in addresses:
        ok(cu.cuMemFreeHost(address))


@pytest.fixture
def copied(monkeypatch):
    """Every address that is passed to the driver's plain copy."""
    addresses, copy = [], cu.cuMemcpyAsync

    def spy(to, source, *rest):
        addresses.extend([int(to), int(source)])
        return copy(to, source, *rest)

    monkeypatch.setattr(cu, "cuMemcpyAsync", spy)
    return addresses


@pytest.mark.parametrize("level", ["on", "off"])
@pytest.mark.parametrize("size", [size + step for size in CHANGES for step in (-1, 0, 1)])
def test_sizes_on_both_sides_of_each_change(size, level, cuda_stream):
    first, second, out = noise(size), noise(size, 1), np.zeros(size + 2, "u1")
    with checks(level):
        array, constant = (DeviceArray.from_numpy(first, readonly=flag) for flag in (False, True))
    assert peek(array.data_ptr(), size, cuda_stream) == first.tobytes()
    assert constant.to_numpy().tobytes() == first.tobytes()
    array.copy_from_host(second)
    assert peek(array.data_ptr(), size, cuda_stream) == second.tobytes()
    array.to_numpy(out=out[1:-1])
    assert out.tobytes() == b"\0" + second.tobytes() + b"\0"


@pytest.mark.parametrize("shape", [(300, 100), (1000, 700), (2000, 1700)])
@pytest.mark.parametrize("order", "CF")
def test_the_hosts_order_and_strides_need_not_match(order, shape):
    array = DeviceArray.empty(shape, "i4", order=order)
    host = noise(array.nbytes).view("i4").reshape(shape)
    for arrange in (np.ascontiguousarray, np.asfortranarray, np.flipud):
        source, out = arrange(host), arrange(np.zeros_like(host))
        array.copy_from_host(source)
        assert array.to_numpy(out=out) is out
        assert np.array_equal(out, source)
        host += 1


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_takes_the_direct_copy(dtype, copied):
    host = np.zeros(3 * MIB // dtype.itemsize, dtype)
    host[-1000:] = sample(1000, dtype)
    out = DeviceArray.from_numpy(host).to_numpy()
    assert {host.ctypes.data, out.ctypes.data} <= set(copied)
    same(out[-2000:], host[-2000:])


@DIRECT
def test_a_pinned_source_may_be_overwritten_at_once(size, pinned, cuda_stream):
    source = pinned(noise(size))
    array = DeviceArray.from_numpy(source)
    source[:] = noise(size, 1)
    assert peek(array.data_ptr(), size, cuda_stream) == noise(size).tobytes()
    array.copy_from_host(source, stream=cuda_stream)
    source[:] = 0
    assert array.to_numpy().tobytes() == noise(size, 1).tobytes()


@DIRECT
@pytest.mark.parametrize("level", ["on", "off"])
def test_a_pinned_destination_is_complete_on_return(level, size, pinned, cuda_stream):
    with checks(level):
        array, out = DeviceArray.from_numpy(noise(size)), pinned(np.zeros(size, "u1"))
    array.to_numpy(out=out, stream=cuda_stream)
    assert out.tobytes() == noise(size).tobytes()


@DIRECT
@pytest.mark.parametrize("level", ["on", "off"])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_after_ctrl_c_no_copy_uses_the_callers_memory(direction, level, size, pinned, monkeypatch):
    with checks(level):
        array, host = DeviceArray.full(size, 1, "u1"), pinned(np.full(size, 2, "u1"))
    array.data_ptr()
    copy = cu.cuMemcpyAsync

    def interrupted(to, source, count, stream):
        result = copy(to, source, count, stream)
        if count >= size:
            _thread.interrupt_main()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(cu, "cuMemcpyAsync", interrupted)
        with pytest.raises(KeyboardInterrupt):
            array.copy_from_host(host) if direction == "up" else array.to_numpy(out=host)
    host[:] = 3
    ok(cu.cuCtxSynchronize())
    assert (host == 3).all()
    assert (array.to_numpy() == (2 if direction == "up" else 1)).all()


@DIRECT
def test_during_a_hold_no_pageable_memory_goes_to_the_driver(size, copied, cuda_stream_factory):
    """It could wait for the held stream, which no wait of ours would release."""
    held, other = cuda_stream_factory(), cuda_stream_factory()
    host = noise(size)
    with hold(held, timeout=30):
        behind, beside = (DeviceArray.from_numpy(host, stream=s) for s in (held, other))
        behind.copy_from_host(host)
        assert host.ctypes.data not in copied
        assert peek(beside.data_ptr(), 64, other) == host[:64].tobytes()
        assert peek(behind.data_ptr(), 64, other) != host[:64].tobytes()
        assert behind.to_numpy().tobytes() == host.tobytes()
    DeviceArray.from_numpy(host)
    assert host.ctypes.data in copied


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("shape", "steps"),
    [((64, 64, 64), (2, 2, 2)), ((9, 255, 255), (2, 2, 2)), ((9, 70, 9), (2, 2, 4))],
)
def test_the_calls_of_a_strided_write_follow_one_axis(shape, steps):
    host, key = np.zeros(shape, "f4"), tuple(slice(None, None, step) for step in steps)
    array = DeviceArray.from_numpy(host)
    array.data_ptr()
    host[key] = values = sample(host[key].shape, "f4")
    with simulator.trace() as trace:
        array[key] = values
    assert sum("Memcpy" in call for call in trace.calls) <= len(values)
    assert trace.copied == values.nbytes
    same(array.to_numpy(), host)


def random_view(rng, shape):
    """A function that takes the same view of a host or a device array."""
    key = []
    for length in shape:
        low, high = sorted(rng.integers(0, length, 2).tolist())
        step = int(rng.choice([1, 1, 2, 3, 7]))
        choices = [low, np.s_[:], np.s_[::step], np.s_[low : high + 1 : step], np.s_[high::-step]]
        key.append(choices[rng.integers(len(choices))])
    axes = rng.permutation(sum(isinstance(item, slice) for item in key)).tolist()
    return lambda array: array[(*key, ...)].transpose(axes)


@pytest.mark.parametrize(("size", "cases"), [(2000, 150), (300_000, 25), (7_000_000, 3)])
@pytest.mark.parametrize("axes", [1, 2, 3, 4, 5])
def test_random_views_agree_with_numpy_and_touch_no_other_byte(axes, size, cases, cuda_stream):
    rng = np.random.default_rng([axes, size])
    for case in range(cases):
        dtype = np.dtype(str(rng.choice(["u1", "u2", "u4", "u8", "V3", "V16"])))
        mean = (size / dtype.itemsize) ** (1 / axes)
        shape = [max(1, round(mean * rng.uniform(0.6, 1.4))) for _ in range(axes)]
        memory = noise(int(np.prod(shape)) * dtype.itemsize, case)
        host = memory.view(dtype).reshape(shape, order=str(rng.choice(["C", "F"])))
        array, take = DeviceArray.from_numpy(host), random_view(rng, shape)
        view, expected = take(array), take(host)
        assert view.to_numpy().tobytes() == expected.tobytes()
        values = noise(expected.nbytes, case + 1).view(dtype).reshape(expected.shape)
        view[...] = DeviceArray.from_numpy(values) if case % 3 == 0 else values
        expected[...] = values
        assert peek(array.data_ptr(), array.nbytes, cuda_stream) == memory.tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_many_new_arrays_of_every_kind_arrive_whole(seed, cuda_stream):
    """They share one buffer, through changes of slab and of memory, and large arrays' guards."""
    rng, arrays = np.random.default_rng(seed), []
    for step in range(400):
        host = noise(int(rng.choice([1, 700, 9000, 60_000, 120_000, 140_000])), step)
        rows = host[: host.size // 2 * 2].reshape(2, -1) if rng.random() < 0.3 else host
        if rng.random() < 0.5:
            arrays.append((cp.asarray(rows), rows))
        elif rng.random() < 0.5:
            arrays.append((DeviceArray.from_numpy(rows), rows))
        else:
            filled = np.full_like(rows, step % 256)
            arrays.append((DeviceArray.full(rows.shape, step % 256, "u1"), filled))
        if rng.random() < 0.5:
            arrays.pop(rng.integers(len(arrays)))
        if arrays and rng.random() < 0.05:
            array, values = arrays[-1]
            assert peek(array.data_ptr(), array.nbytes, cuda_stream) == values.tobytes()
    for array, values in arrays:
        same(array.to_numpy(), values)
