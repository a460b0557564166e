import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM
from support import BORROWS, borrow, memcpy, memset, peek, sample, sleep_holding_the_gil
from test_ownership import at_call_boundary

from devarray import DeviceArray
from devarray.testing import HoldTimeoutWarning, assert_array_equal, hold

pytestmark = pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")


def copy_on(stream, launch_stream, /, size=100, **options):
    host = sample(size, "f4")
    source = DeviceArray.from_numpy(host, readonly=True, stream=stream)
    result = DeviceArray.empty(size, "f4", stream=stream)
    memcpy(result.data_ptr(), source.data_ptr(), host.nbytes, launch_stream)
    assert_array_equal(result, host, **options)
    assert_array_equal(source, host)


@pytest.mark.parametrize("size", [100, 3_000_000])
def test_a_launch_on_the_right_stream_passes(cuda_any_stream, size):
    with hold(cuda_any_stream, timeout=30):
        copy_on(cuda_any_stream, cuda_any_stream, size)


@pytest.mark.parametrize("wait_for_held_only", [False, True])
def test_a_launch_on_the_wrong_stream_fails(cuda_any_stream, cuda_held_stream, wait_for_held_only):
    options = {"stream": cuda_held_stream} if wait_for_held_only else {}
    with pytest.raises(AssertionError, match="100 of 100 elements were never written"):
        copy_on(cuda_held_stream, cuda_any_stream, **options)


@pytest.mark.parametrize("obeys", [True, False])
@pytest.mark.parametrize("protocol", ["interface", "dlpack"])
def test_a_consumer_must_obey_the_producers_stream(protocol, obeys, cuda_stream, cuda_held_stream):
    source, result = (
        DeviceArray.full(4, 1, "f4", stream=cuda_held_stream),
        DeviceArray.empty(4, "f4"),
    )
    if protocol == "dlpack":
        source.__dlpack__(stream=int(cuda_stream.handle) if obeys else -1)
    elif obeys:
        cuda_stream.wait(cuda_stream.from_handle(source.__cuda_array_interface__["stream"]))
    memcpy(result.data_ptr(), source.data_ptr(), 16, cuda_stream)
    assert (result.to_numpy() == 1).all() == obeys


def test_arrays_hold_poison_until_devarray_reads(cuda_stream, cuda_held_stream):
    array = DeviceArray.zeros(1, "f4", stream=cuda_held_stream)
    for way in BORROWS:
        borrowed = borrow(way, array, stream=cuda_held_stream)
        assert np.isnan(np.frombuffer(peek(borrowed.data_ptr(), 4, cuda_stream), "f4"))
    assert borrowed.to_numpy(stream=cuda_stream) == 0


def test_leaving_the_block_releases(cuda_stream, cuda_stream_factory):
    with hold(cuda_stream, timeout=60), hold(cuda_stream_factory(), timeout=60) as other:
        arrays = [DeviceArray.zeros(4, "u1", stream=stream) for stream in (cuda_stream, other)]
        pointers = [array.data_ptr() for array in arrays]
    assert [peek(pointer, 4, cuda_stream_factory()) for pointer in pointers] == [bytes(4)] * 2


def test_code_that_waits_on_the_stream_passes_with_a_warning(cuda_stream):
    hold(cuda_stream, timeout=0.05)
    array = DeviceArray.zeros(4, "u1", stream=cuda_stream)
    cuda_stream.sync()
    with pytest.warns(HoldTimeoutWarning, match="nothing about stream ordering.*Warm up") as seen:
        assert_array_equal(array, 0)
    assert seen[0].filename == __file__


def test_the_time_out_needs_no_gil(cuda_stream):
    with pytest.warns(HoldTimeoutWarning, match="let go after"), hold(cuda_stream, timeout=0.05):
        sleep_holding_the_gil(0.4)


def test_a_released_hold_never_times_out(cuda_stream):
    """Its timer would open the gate of a later hold. Gates are reused after a few hundred."""
    with hold(cuda_stream, timeout=0.5):
        copy_on(cuda_stream, cuda_stream)
    for _ in range(400):
        hold(cuda_stream, timeout=60)
        DeviceArray.empty(0, "u1", stream=cuda_stream).data_ptr()
    time.sleep(0.6)
    copy_on(cuda_stream, cuda_stream)


def test_a_hold_needs_a_time_out(cuda_stream):
    with pytest.raises(ValueError, match="timeout is 0"):
        hold(cuda_stream, timeout=0)


@pytest.mark.parametrize("right", [True, False])
def test_a_launch_that_only_writes_must_use_the_stream_too(right, cuda_stream, cuda_held_stream):
    output = DeviceArray.empty(4, "u1", stream=cuda_held_stream)
    memset(output.data_ptr(), 7, 4, cuda_held_stream if right else cuda_stream)
    assert (output.to_numpy() == 7).all() == right


def test_setting_up_does_not_end_the_hold(cuda_stream, cuda_stream_factory):
    with hold(cuda_stream, timeout=60):
        array = DeviceArray.zeros(4, "u1", stream=cuda_stream)
        array.fill(1)
        array[::2] = [2, 3]
        for _ in range(1200):
            DeviceArray.empty(1, "u1")
        assert min(peek(array.data_ptr(), 4, cuda_stream_factory())) > 3
        assert array.to_numpy().tolist() == [2, 1, 3, 1]


def test_a_copy_of_an_array_on_a_held_stream_has_its_values(cuda_held_stream):
    array = DeviceArray.full(4, 3, "u1", stream=cuda_held_stream)
    array.data_ptr()
    with pytest.raises(AssertionError) as caught:
        assert_array_equal(array.copy(), 4)
    assert "3, expected 4" in str(caught.value)
    assert "held stream" not in str(caught.value)


def test_another_threads_default_stream_is_not_held(cuda_stream):
    def elsewhere():
        array = DeviceArray.zeros(4, "u1", stream=PER_THREAD_DEFAULT_STREAM)
        return peek(array.data_ptr(), 4, cuda_stream)

    with hold(PER_THREAD_DEFAULT_STREAM, timeout=60), ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == bytes(4)
        assert elsewhere() != bytes(4)


@pytest.mark.simulated
def test_work_on_a_wrong_stream_gets_time_to_go_wrong(cuda_stream, monkeypatch):
    """The simulator runs such work first anyway, so watch the pauses, on a clock of our own."""
    pauses, launches = [], []

    def sleep(seconds):
        while launches:  # only now, or the simulator would have finished it by the second query
            launches.pop()()
        is_held = all(cu.cuStreamQuery(cuda_stream.handle)[0] for _ in range(2))
        pauses.append(seconds if is_held else 0)

    def grace(launch_stream):
        pauses.clear()
        with hold(cuda_stream, timeout=60):
            pointer = DeviceArray.empty(4, "u1", stream=cuda_stream).data_ptr()
            launches.append(lambda: memset(pointer, 1, 4, launch_stream))
        return sum(pauses)

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "monotonic", lambda: sum(pauses))
    assert grace(cuda_stream) > 0
    assert grace(cuda_stream) < min(grace(LEGACY_DEFAULT_STREAM), grace(PER_THREAD_DEFAULT_STREAM))


def test_a_write_after_the_time_out_still_arrives(cuda_stream):
    hold(cuda_stream, timeout=0.3)
    array = DeviceArray.zeros(4, "u1", stream=cuda_stream)
    cuda_stream.sync()
    with pytest.warns(HoldTimeoutWarning, match="let go after"):
        array.fill(1)
    assert array.to_numpy().tolist() == [1] * 4


def nothing_is_made(stream):
    pass


def the_stream_is_forgotten(stream):
    DeviceArray.zeros(4, "u1").data_ptr()


def no_pointer_is_taken(stream):
    DeviceArray.zeros(4, "u1", stream=stream)


def a_read_comes_first(stream):
    array = DeviceArray.zeros(4, "u1", stream=stream)
    array.to_numpy()
    array.data_ptr()


@pytest.mark.parametrize(
    "mistake", [nothing_is_made, the_stream_is_forgotten, no_pointer_is_taken, a_read_comes_first]
)
def test_a_hold_that_proved_nothing_says_so_once(mistake, cuda_stream):
    earlier = DeviceArray.zeros(4, "u1", stream=cuda_stream)

    def use():
        with hold(cuda_stream, timeout=60):
            earlier.data_ptr()
            mistake(cuda_stream)

    with pytest.warns(HoldTimeoutWarning, match="no array made on a held stream") as caught:
        use()
    assert len(caught) == 1


@pytest.mark.parametrize(
    "take",
    [
        lambda array: array.data_ptr(),
        lambda array: array[1:].__cuda_array_interface__,
        lambda array: array.__dlpack__(stream=-1),
    ],
)
def test_any_way_of_taking_a_pointer_counts(take, cuda_stream, recwarn):
    with hold(cuda_stream, timeout=60):
        take(DeviceArray.zeros(4, "u1", stream=cuda_stream))
    assert not recwarn


def test_a_failure_is_not_buried_under_the_warning(cuda_stream):
    with pytest.raises(KeyError), hold(cuda_stream, timeout=60):
        raise KeyError


def test_a_finalizer_may_read_at_any_point_of_a_hold(cuda_stream, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # hundreds of grace periods
    other, count, reached = DeviceArray.zeros(4, "u1"), 0, True

    def use():
        with hold(cuda_stream, timeout=5):
            array = DeviceArray.full(4, 1, "u1", stream=cuda_stream)
            borrowed = DeviceArray.from_dlpack(array, stream=cuda_stream)
        assert borrowed.to_numpy().tolist() == [1] * 4, count

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no array made")  # the read may end the hold early
        while reached:
            count += 1
            reached = at_call_boundary(count, other.to_numpy, use)
    assert count > 20
