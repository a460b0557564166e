"""No comparison loses precision: the assertions agree with exact arithmetic."""

import functools
import itertools
import math
import random
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import devarray.cupy as cp
from devarray import DeviceArray
from devarray.testing import assert_allclose, assert_array_equal, assert_close

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TYPES = [*"bBiqQefdgFDG", ">i8", ">u8", ">f4", ">f8", ">c16", ml_dtypes.bfloat16]
TYPES = [np.dtype(name) for name in TYPES]
EXPONENTS = [-1074, -1022, -149, -24, 0, 0, 7, 11, 24, 31, 53, 53, 60, 63, 63, 64, 70, 127, 1023]
WITHOUT_TOLERANCE = [
    assert_array_equal,
    functools.partial(assert_allclose, rtol=0),
    functools.partial(assert_close, rtol=0, atol=0),
]


def passes(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError:
        return False
    return True


def fraction(number):
    number = number.item() if isinstance(number, np.generic) else number
    return Fraction(*number.real.as_integer_ratio())


def nearest(value, dtype):
    """A one-element array at or near a fraction."""
    if dtype.kind in "iu":
        return np.array([min(max(int(value), np.iinfo(dtype).min), np.iinfo(dtype).max)], dtype)
    limit = Fraction(float(ml_dtypes.finfo(dtype if dtype.itemsize < 8 else "f4").max))
    if dtype.itemsize >= (16 if dtype.kind == "c" else 8):
        limit = Fraction(sys.float_info.max)
    value = min(max(value, -limit), limit)
    head = float(value)
    array = np.array([head]).astype(dtype)
    if dtype.char in "gG":
        array += float(value - Fraction(head))
    return array


def neighbours(rng):
    """Two fractions at or close to a power of two at which some type runs out of digits."""
    base = rng.choice([1, 1, -1]) * Fraction(2) ** rng.choice(EXPONENTS)
    steps = [0, 0, 1, -1, 3, -2 * base, *(base / 2**bits for bits in (7, 10, 23, 52, 63))]
    return base + rng.choice(steps), base + rng.choice(steps)


def check_against_fractions(checks, actual, expected, rng):
    first, second = fraction(actual[0]), fraction(expected[0])
    distance = abs(first - second)
    for check in checks:
        assert passes(check, actual, expected) == (distance == 0), (actual, expected)
    if distance > 1e308:
        return
    rtol = rng.choice([0, 0, 0.5, 2**-10, 1])
    edge = float(max(distance - Fraction(rtol) * abs(second), 0))
    for atol in (edge, np.nextafter(edge, 0), np.nextafter(edge, np.inf), edge / 2, int(edge)):
        wanted = distance <= Fraction(atol) + Fraction(rtol) * abs(second)
        for check in (assert_allclose, assert_close)[-len(checks) :]:
            verdict = passes(check, actual, expected, rtol=rtol, atol=atol)
            assert verdict == wanted, (actual, expected, rtol, atol)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_pair_of_dtypes(dtype):
    rng = random.Random(1)
    for other, _ in itertools.product(TYPES, range(25)):
        actual, expected = map(nearest, neighbours(rng), (dtype, other))
        if np.can_cast(dtype, other, "equiv"):
            check_against_fractions(WITHOUT_TOLERANCE, actual, expected, rng)
        elif other.itemsize > dtype.itemsize and np.can_cast(dtype, other):
            check_against_fractions(WITHOUT_TOLERANCE[2:], actual, expected, rng)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_kind_of_number_in_a_list(dtype):
    rng = random.Random(2)
    spellings = [int, Fraction, *(lambda x, t=t: nearest(x, np.dtype(t))[0] for t in "qQfg")]
    for spell, _ in itertools.product(spellings, range(3)):
        first, second = neighbours(rng)
        array, number = nearest(first, dtype), spell(second)
        check_against_fractions(WITHOUT_TOLERANCE, array, [number], rng)
        check_against_fractions(WITHOUT_TOLERANCE, [number], array, rng)
        equal = fraction(array[0]) == fraction(number)
        assert passes(assert_array_equal, array, number) == equal, (array, number)
        longer = np.array([array[0], 1], dtype)
        for one in (1.0, 1 + 0j, np.uint64(1), np.int8(1), True):
            assert passes(assert_array_equal, longer, [number, one]) == equal, (array, number, one)
            assert passes(assert_array_equal, [number, one], longer) == equal, (array, number, one)


@pytest.mark.parametrize("check", WITHOUT_TOLERANCE)
@pytest.mark.parametrize(
    ("host", "wrong"),
    [
        (np.int64([2**60 + 1]), np.array([2**60], ">i8")),
        (np.float64([2**53]), [2**53 + 1]),
        (np.float64([2**53]), np.int64(2**53 + 1)),
        (np.int64([2**53 + 1]), float(2**53)),
        (np.uint64([2**64 - 1]), float(2**64)),
        (np.uint64([2**63, 1]), [2**63 + 1, 1.0]),
        (np.longdouble([2**64]), [2**64 + 1]),
        (np.complex128([2**53]), [2**53 + 1]),
        (np.complex128([1 + 1e-300j]), 1),
        (np.array([(2**53, 1)], "f8,i1"), [(2**53 + 1, 1)]),
        (np.array([(2**53, 1)], "f8,i1"), [(np.int64(2**53 + 1), 1)]),
        (np.array([(2**64, 1)], "g,i1"), (2**64 + 1, 1)),
        (np.array([([1, 1], 1)], "(2,)f4,i1"), [([1, 1 + Fraction(1, 2**30)], 1)]),
        (np.array([2**53 + 1], "m8[ns]"), np.array([2**53], "m8[ns]")),
    ],
)
def test_neighbours_that_a_float_takes_for_equal(check, host, wrong):
    check(DeviceArray.from_numpy(host), host.tolist())
    assert not passes(check, DeviceArray.from_numpy(host), wrong)


@pytest.mark.parametrize("scale", [2.0**-1074, 1, 2.0**1021])
def test_a_complex_distance_is_a_modulus(scale):
    actual, expected = np.array([0j]), np.array([3 + 4j]) * scale
    assert_allclose(actual, expected, rtol=0, atol=5 * scale)
    assert_allclose(actual, expected, rtol=1)
    assert not passes(assert_allclose, actual, expected, rtol=0, atol=np.nextafter(5 * scale, 0))
    assert not passes(assert_allclose, actual, expected, rtol=np.nextafter(1, 0))


def test_nothing_is_close_because_a_float_overflows():
    big = np.finfo("f8").max
    assert not passes(assert_allclose, np.array([big + 0.9j * big]), np.array([big + 1j * big]))
    assert not passes(assert_allclose, np.array([big]), np.array([-big]), rtol=1.5)
    assert_allclose(np.array([big]), np.array([-big]), rtol=2)
    for expected in (np.inf, -np.inf, np.nan):
        assert not passes(assert_allclose, np.ones(1), expected, rtol=1, atol=np.inf)
    assert not passes(assert_allclose, np.array([np.inf]), np.ones(1), atol=np.inf)
    assert_allclose(np.array([big, 1]), [-big, 10**400], atol=np.inf)


@pytest.mark.parametrize("dtype", [">i8", "u8", "f4", ">f8", "D"])
def test_a_large_array_in_any_layout_is_judged_as_its_elements_are(dtype):
    rng = np.random.default_rng(3)
    base = 2**62 if np.dtype(dtype).kind in "iu" else 1000
    expected = (base + rng.integers(0, 1000, (300, 400))).astype(dtype)[::-1, ::2]
    steps = rng.integers(0, 4, expected.shape)
    actual = np.asfortranarray(expected + steps.astype(dtype), dtype)
    assert_allclose(actual, expected, rtol=0, atol=3)
    with pytest.raises(AssertionError, match=f": {np.count_nonzero(steps == 3)} of 60000"):
        assert_allclose(actual, expected, rtol=0, atol=2)


def test_rtol_means_what_was_written():
    assert_allclose(np.int32([130]), np.int32([100]), rtol=0.3)
    assert not passes(assert_allclose, np.int64([13 * 10**17 + 1]), [10**18], rtol=0.3)


def near_the_bound(rng, dtype, reference):
    """(actual, expected, rtol, atol), with one pair of elements that is hard to judge."""
    limits = ml_dtypes.finfo(rng.choice([dtype, reference]))
    smallest, largest = float(limits.smallest_subnormal), float(limits.max)
    size = rng.choice([0, smallest, float(limits.smallest_normal), 1, 1, 1e4, largest / 9])
    rtol = rng.choice([0, 1e-46, 1e-38, 1e-7, 1e-5, 1e-5, 1e-3, 0.1, 0.3, 0.7, 1, 5, 1e37, 1e300])
    atol = rng.choice([0, 0, 1, 0.3, 1e39, size * rng.random(), smallest * rng.uniform(0, 3)])
    odd = [np.nan, np.inf, -np.inf, largest, -largest, 0]
    with np.errstate(all="ignore"):
        second = float(np.array(size * rng.uniform(-9, 9)).astype(reference))
        share = rng.choice([rng.uniform(0, 1.5), 1 + rng.uniform(-1, 1) * 2 ** -rng.randint(8, 54)])
        first = second + rng.choice([1, -1]) * share * (atol + rtol * abs(second))
        pair = [rng.choice(odd) if rng.random() < 0.06 else x for x in (first, second)]
        actual, expected = np.array([1, pair[0], 0]), np.array([1, pair[1], 0])
        actual, expected = actual.astype(dtype), expected.astype(reference)
    for array in actual, expected:
        if rng.random() < 0.02:  # a signalling NaN
            array[1] = np.inf
            array.view(f"{array.dtype.byteorder}u{array.itemsize}")[1] |= 1
    return actual, expected, rtol, atol


def is_close(first, second, rtol, atol):
    if not (math.isfinite(first) and math.isfinite(second)):
        return first == second
    rtol = max(Fraction(rtol), Fraction(repr(rtol)))
    return abs(Fraction(first) - Fraction(second)) <= Fraction(atol) + rtol * abs(Fraction(second))


FLOAT_PAIRS = ["ff", "dd", "ee", "ef", "fd", "df", (">f4", "f"), (ml_dtypes.float8_e5m2, "f")]


@pytest.mark.parametrize("pair", FLOAT_PAIRS, ids=str)
def test_floats_near_the_bound(pair):
    """Each assertion gives the verdict that it promises: of exact arithmetic, or of NumPy."""
    rng, (dtype, reference) = random.Random(4), map(np.dtype, pair)
    for _ in range(500):
        case = actual, expected, rtol, atol = near_the_bound(rng, dtype, reference)
        with np.errstate(all="ignore"):
            exactly = is_close(float(actual[1]), float(expected[1]), rtol, atol)
            by_numpy = passes(np.testing.assert_allclose, *case)
            assert passes(cp.testing.assert_allclose, *case) == by_numpy, case
        if dtype.itemsize <= reference.itemsize:
            with np.errstate(all="raise"):
                assert passes(assert_close, actual, expected, rtol=rtol, atol=atol) == exactly, case


@pytest.mark.parametrize("shape", [(), (5, 7), (300, 401)])
@pytest.mark.parametrize("check", [assert_allclose, assert_close, cp.testing.assert_allclose])
def test_one_bad_element_among_close_ones(check, shape):
    rng = np.random.default_rng(5)
    expected = np.asarray(rng.uniform(1, 2, shape), "f4")
    close = np.asarray(expected * np.float32(1 + 1e-6), order="F")
    check(DeviceArray.from_numpy(close), expected, rtol=1e-5, atol=0)
    poison = DeviceArray.empty((), "f4").to_numpy()
    places = 0, expected.size - 1, rng.integers(expected.size)
    for place, bad in itertools.product(places, (3, np.nan, -np.inf, poison)):
        actual = close.copy("F")
        actual.flat[place] = bad
        assert not passes(check, DeviceArray.from_numpy(actual), expected, rtol=1e-5, atol=0)
        assert not passes(check, DeviceArray.from_numpy(expected), actual, rtol=1e-5, atol=0)
    assert not passes(check, actual, actual, rtol=1e-5, atol=0)


def test_cupys_assert_allclose_leaves_odd_arguments_to_numpy():
    actual, expected = cp.asarray([1.0, 2.001]), np.array([1.0, 2.0])
    cp.testing.assert_allclose(actual, expected, np.array(0.01))
    assert not passes(cp.testing.assert_allclose, actual, expected, -0.1)
    with pytest.raises(TypeError, match="atoll"):
        cp.testing.assert_allclose(actual, expected, rtol=0.1, atoll=1)
