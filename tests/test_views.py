"""Views and writes through them, against NumPy."""

import random

import numpy as np
import pytest
from support import NESTED, PACKED, PADDED, same, sample

from devarray import DeviceArray, simulator


def random_index(rng, shape):
    items = []
    for length in shape[: rng.randint(0, len(shape))]:
        bound = lambda: rng.choice([None, None, rng.randint(-length - 1, length + 1)])  # noqa: B023, E731
        cut = slice(bound(), bound(), rng.choice([None, -1, 2, -2, 3, 17]))
        items.append(rng.randint(-length - 1, length) if rng.random() < 0.2 else cut)
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return (*items, ...) if rng.random() < 0.8 else (..., *items)


def random_view(rng, host):
    """One step, as a function that NumPy and devarray can both apply."""
    choice = rng.random()
    if choice < 0.15:
        axes = rng.sample(range(host.ndim), host.ndim)
        return lambda a: a.transpose(axes)
    if choice < 0.3:
        shape = rng.choice([(-1,), (2, -1), (-1, 3), (1, *host.shape), host.shape[::-1]])
        order = rng.choice("CF")
        extra = lambda a: {"copy": False} if isinstance(a, np.ndarray) else {}  # noqa: E731
        return lambda a: a.reshape(shape, order=order, **extra(a))
    if choice < 0.45 and host.dtype.names:
        names = list(host.dtype.names)
        key = rng.choice([rng.choice(names), names[::2]])
        return lambda a: a[key]
    if choice < 0.4 and not host.dtype.names:
        dtype = rng.choice(["u1", "i2", "u8"])
        return lambda a: a.view(dtype)
    index = random_index(rng, host.shape)
    return lambda a: a[index]


@pytest.mark.parametrize("seed", range(120))
def test_chains_of_views_and_writes(seed):
    rng = random.Random(seed)
    shape = [(6, 4, 6), (12,), (30, 48, 24), (6, 4, 2, 3)][seed % 4] if seed % 40 else (600, 1500)
    dtype = rng.choice(["u1", "i4", "u8", "S3", PACKED, PADDED, NESTED][: 7 if seed % 40 else 5])
    host = np.array(sample(shape, dtype, seed), order=rng.choice("CF"))
    whole, whole_host = DeviceArray.from_numpy(host), host
    array = whole
    for step in range(8):
        view = random_view(rng, host)
        try:
            host = view(host)
        except (IndexError, ValueError) as error:
            with pytest.raises(type(error)):
                view(array)
            continue
        array = view(array)
        assert (array.shape, array.strides, array.dtype) == (host.shape, host.strides, host.dtype)
        if not host.size:
            array, host = whole, whole_host
            continue
        assert array.data_ptr() - whole.data_ptr() == host.ctypes.data - whole_host.ctypes.data
        assert array.base is whole
        assert not array.owns_data
        same(array.to_numpy(), host)
        same(array.copy().to_numpy(), host)
        values = sample(host.shape, host.dtype, seed + step)
        flip = (*[slice(None, None, -1)] * host.ndim, ...)
        match rng.randrange(4):
            case 0:
                array.copy_from_host(values)
            case 1:
                values = values.flat[0]
                array.fill(values)
            case 2:
                array[...] = DeviceArray.from_numpy(values)
            case 3:
                array[...], values = array[flip], host[flip].copy()
        host[...] = values
        same(whole.to_numpy(), whole_host)


@pytest.mark.parametrize("size", [10, 1_000_000])
@pytest.mark.parametrize(("to", "source"), [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])])
def test_overlapping_assignment(size, to, source):
    host = np.arange(size)
    array = DeviceArray.from_numpy(host)
    array[to], host[to] = array[source], host[source]
    same(array.to_numpy(), host)


def test_assignment_converts_only_python_values():
    array = DeviceArray.zeros((2, 2), "i2")
    array[0], array[1, 0], array[1, 1] = [1, 2], 3, np.int16(4)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        array[...] = [1, 2]
    with pytest.raises(TypeError, match="int64"):
        array[0] = DeviceArray.zeros(2, "i8")
    assert [row.to_numpy().tolist() for row in array] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("key", [[0, 1], np.array([0]), True, 1.0, (0, [1]), [], np.array(True)])
def test_an_index_that_needs_a_copy_is_refused(key):
    with pytest.raises(IndexError, match="cannot give a view"):
        DeviceArray.zeros((2, 2), "u1")[key]


def test_a_reshape_that_needs_a_copy_is_refused():
    with pytest.raises(ValueError, match=r"needs a copy; call \.copy\(\)"):
        DeviceArray.zeros((2, 3), "u1").T.reshape(6)


def test_a_failure_report_can_print_every_local(run_pytest):
    source = """
        @pytest.mark.parametrize("call", ["a[9]", "cp.broadcast_to(a, 2)", "cp.flip(a, 5)"])
        def test_error(call):
            import devarray.cupy as cp
            eval(call, {"a": cp.zeros(3), "cp": cp})
    """
    run_pytest(source, "--showlocals", "--full-trace").assert_outcomes(failed=3)


@pytest.mark.simulated
def test_cost_follows_the_elements_selected():
    matrix = DeviceArray.from_numpy(np.zeros((4096, 4096), "f4"), readonly=True)
    writable, column = matrix.copy(), np.arange(4096, dtype="f4")
    matrix.data_ptr(), writable.data_ptr()
    with simulator.trace() as trace:
        writable[::-1, 5] = column
        same(writable.T[5].to_numpy(), column[::-1])
        assert not matrix[:, 5].to_numpy().any()
    guards = 2 * 2 * matrix.strides[0]  # a row on each side, for each read
    assert trace.copied < 4 * column.nbytes + guards
    assert len(trace.calls) < 40


@pytest.mark.needs_gpu(memory=6 << 30)
def test_a_column_whose_pitch_is_beyond_the_drivers_limit():
    with DeviceArray.zeros(2**31 + 16, "u1") as array:
        array[3 :: 2**31 + 1] = [1, 2]
        assert array[3 :: 2**31 + 1].to_numpy().tolist() == [1, 2]
        assert array[2**31 + 3 :][:3].to_numpy().tolist() == [0, 2, 0]
