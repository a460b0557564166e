"""Who keeps memory alive and when it goes, under threads, finalizers and Ctrl-C."""

import contextlib
import dis
import gc
import itertools
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import Device, LegacyPinnedMemoryResource, Stream
from support import (
    Interface,
    Wrapped,
    delay,
    memcpy,
    memset,
    ok,
    peek,
    run_child,
    run_python,
    same,
    sample,
    with_imports,
)

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, MemoryCheckError, simulator, testing

BORROWS = pytest.mark.parametrize(
    "borrow",
    [DeviceArray.from_dlpack, DeviceArray.from_cuda_array_interface],
    ids=["dlpack", "interface"],
)
SIZES = pytest.mark.parametrize("size", [100, 300_000])


def exposed(size, value=1, **options):
    """An array that a kernel may be using."""
    array = DeviceArray.full(size, value, "u1", **options)
    array.data_ptr()
    return array


def assert_a_write_is_reported(pointer, stream):
    memset(pointer, 1, 1, stream)
    with pytest.raises(MemoryCheckError, match=r"1 byte was written .* after close\(\)"):
        devarray.check()


def on_a_small_device(script):
    """Run on one simulated device of 64 MiB, where 16 MiB fill the quarantine."""
    setup = """
        simulator.install(memory=64 << 20)
        Device().set_current()
        stream = Device().create_stream()
    """
    return run_python(setup + script, DEVARRAY_SIMULATE="0")


class Cycle:
    """Garbage that calls `finalizer(*arguments)` when the collector finds it."""

    def __init__(self, finalizer, *arguments):
        self.finalizer, self.arguments, self.cycle = finalizer, arguments, self

    def __del__(self):
        self.finalizer(*self.arguments)


@contextlib.contextmanager
def collecting_after(allocations):
    thresholds = gc.get_threshold()
    gc.set_threshold(allocations, 2, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


# Closing


@SIZES
@pytest.mark.usefixtures("eager_threads")
def test_threads_that_close_views_release_the_memory_once(size, cuda_stream):
    together, bystanders = threading.Barrier(8), []

    def close(view):
        together.wait(60)
        view.close()

    with ThreadPoolExecutor(8) as pool:
        for value in range(30):
            with exposed(size) as array:
                pointer, views = array.data_ptr(), [array[i:] for i in range(8)]
            list(pool.map(close, views))
            assert_a_write_is_reported(pointer, cuda_stream)
            bystanders += [(exposed(size, value), value) for _ in range(2)]
    assert all((array.to_numpy() == value).all() for array, value in bystanders)


@SIZES
def test_another_thread_may_close_its_view_at_any_point_of_a_close(size, cuda_stream):
    count, reached, bystanders = 0, True, []
    with ThreadPoolExecutor(1) as pool:
        while reached:
            count += 1
            first = exposed(size)
            pointer, second, closing = first.data_ptr(), first[1:], []

            def close_second(second=second, closing=closing):
                closing.append(pool.submit(second.close))
                wait(closing, 0.002)  # or it waits for us

            if reached := at_call_boundary(count, close_second, first.close, locked_too=True):
                closing[0].result()
                assert_a_write_is_reported(pointer, cuda_stream)
                bystanders += [exposed(size), exposed(size)]
    assert len({array.data_ptr() for array in bystanders}) == len(bystanders) > 0


@pytest.mark.usefixtures("eager_threads")
def test_threads_that_close_one_array_leave_its_views_alone():
    together = threading.Barrier(8)

    def close(array):
        together.wait(60)
        array.close()

    with ThreadPoolExecutor(8) as pool:
        for _ in range(30):
            array = exposed(4)
            view = array[1:]
            list(pool.map(close, [array] * 8))
            assert view.to_numpy().tolist() == [1] * 3


FAILURES = {
    "to_numpy": lambda a: a.to_numpy(out=np.empty(1, "f8")),
    "copy_from_host": lambda a: a.copy_from_host(np.zeros(1, "u1")),
    "fill": lambda a: a.fill(-1),
    "assignment": lambda a: a.__setitem__(slice(2), [1, 2, 3]),
    "reshape": lambda a: a.reshape(7),
    "dlpack": lambda a: a.__dlpack__(stream=0),
    "from_dlpack": lambda a: DeviceArray.from_dlpack(a, stream="none"),
    "from_interface": lambda a: DeviceArray.from_cuda_array_interface(a, stream="none"),
    "assertion": lambda a: testing.assert_array_equal(a, 2),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_kept_traceback_does_not_hide_a_write_after_close(failure, cuda_stream):
    array = exposed(100)
    pointer = array.data_ptr()
    with pytest.raises((TypeError, ValueError, OverflowError, AssertionError)) as kept:
        FAILURES[failure](array)
    array.close()
    assert_a_write_is_reported(pointer, cuda_stream)
    assert kept.tb


def test_a_kept_report_does_not_hide_a_write_after_close(cuda_stream):
    array = exposed(100)
    pointer = array.data_ptr()
    memset(pointer + 100, 1, 1, cuda_stream)
    with pytest.raises(MemoryCheckError, match="past the end") as kept:
        array.to_numpy()
    array.close()
    assert_a_write_is_reported(pointer, cuda_stream)
    assert kept.tb


@BORROWS
@pytest.mark.parametrize("ending", ["dropped", "closed first", "closed last", "a dropped chain"])
def test_a_past_borrower_does_not_hide_a_write_after_close(ending, borrow, cuda_stream):
    array = exposed(100)
    pointer, borrower = array.data_ptr(), borrow(array)
    if ending == "closed first":
        borrower.close()
    elif ending != "closed last":
        for _ in range(0 if ending == "dropped" else 5):
            borrower = borrow(borrower)
        del borrower
    array.close()
    if ending == "closed last":
        assert borrower.to_numpy().min() == 1
        borrower.close()
    assert_a_write_is_reported(pointer, cuda_stream)


@BORROWS
def test_a_past_borrower_of_no_elements_does_not_hide_a_write_after_close(borrow, cuda_stream):
    array = exposed(100)
    pointer = array.data_ptr()
    borrow(array[:0])
    array.close()
    assert_a_write_is_reported(pointer, cuda_stream)


def test_a_dropped_borrow_through_another_library_does_not_hide_a_write_after_close(cuda_stream):
    array = exposed(100)
    pointer = array.data_ptr()
    DeviceArray.from_dlpack(Wrapped(DeviceArray.from_dlpack(array.__dlpack__())))
    array.close()
    assert_a_write_is_reported(pointer, cuda_stream)


def test_a_write_is_reported_after_another_thread_closes(cuda_stream):
    array = exposed(100)
    pointer = array.data_ptr()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(array.close).result()
    assert_a_write_is_reported(pointer, cuda_stream)


def test_close_works_while_another_thread_collects_garbage(cuda_stream):
    array, begun, done = exposed(100), threading.Event(), threading.Event()
    pointer = array.data_ptr()

    def collect():
        Cycle(lambda: (begun.set(), done.wait(60)))
        gc.collect()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(collect)
        assert begun.wait(60)
        try:
            array.close()
        finally:
            done.set()
    assert_a_write_is_reported(pointer, cuda_stream)


@SIZES
def test_close_waits_for_work_that_was_queued_before_it(size, cuda_any_stream):
    source, result = exposed(size), exposed(size, 0)
    delay(cuda_any_stream)
    memcpy(result.data_ptr(), source.data_ptr(), size, cuda_any_stream)
    memset(source.data_ptr(), 2, size, cuda_any_stream)
    source.close()
    assert (result.to_numpy() == 1).all()
    devarray.check()


# Memory that is held back


def test_the_latest_drops_survive_a_full_quarantine():
    script = """
        import itertools

        def make(size, value=2):
            array = DeviceArray.full(size, value, "u1")
            array.data_ptr()
            return array

        scratches = [
            lambda: make(4 << 20).close(),
            lambda: make(4 << 20).to_numpy(),
            lambda: make(4 << 20).to_numpy(stream=stream),
            lambda: make(20 << 20).close(),
            lambda: (make(13 << 20).size, make(1).to_numpy()),
            lambda: [make(2 << 20) for _ in range(3)],
        ]

        def b():
            scratches[number]()
            return make(200_000, 0)

        def f(source, result):
            memcpy(result, source, 200_000, stream)
            return peek(result, 200_000, stream)

        for number, level in itertools.product(range(len(scratches)), range(12, 19)):
            devarray.check()
            for _ in range(level):
                make(1 << 20)
            result = f(make(200_000, 1).data_ptr(), b().data_ptr())
            assert result == b"\\1" * 200_000, (number, level)
    """
    on_a_small_device(script)


def test_closing_scratch_at_the_usual_limit_spares_the_latest_drops(cuda_stream):
    def b():
        exposed(4 << 20).close()
        return exposed(200_000, 0)

    for _ in range(60):  # each round holds back more, up to the limit of 192 MiB and beyond
        source, result = exposed(200_000).data_ptr(), b().data_ptr()
        memcpy(result, source, 4, cuda_stream)
        assert peek(result, 4, cuda_stream) == b"\1" * 4


@pytest.mark.parametrize("protocol", ["dlpack", "cuda_array_interface"])
def test_small_borrows_of_large_producers_do_not_fill_the_device(protocol):
    script = f"""
        import ctypes
        from cuda.core import Buffer

        def producer():
            buffer = Device().allocate(8 << 20, stream=stream)
            memset(int(buffer.handle), 7, 4, stream)
            if "{protocol}" == "dlpack":
                stream.sync()
                return Buffer.from_handle(int(buffer.handle), 4, owner=buffer)
            data = int(buffer.handle), False
            fields = dict(version=3, shape=(4,), typestr="|u1", data=data)
            return Interface(dict(fields, stream=int(stream.handle)), buffer)

        for _ in range(30):
            borrowed = DeviceArray.from_{protocol}(producer(), stream=stream)
            assert borrowed.to_numpy(stream=stream).tolist() == [7] * 4
    """
    on_a_small_device(script)


@BORROWS
def test_check_lets_go_of_a_whole_chain_of_borrows(borrow):
    owner = exposed(4)
    producer = Interface(owner.__cuda_array_interface__, owner)
    alive, array = weakref.ref(producer), DeviceArray.from_cuda_array_interface(producer)
    del producer, owner
    for step in range(60):
        array = borrow(Wrapped(array) if step % 3 else array)
    devarray.check()
    assert alive()
    assert array.to_numpy().tolist() == [1] * 4
    del array
    devarray.check()
    assert alive() is None


@pytest.mark.parametrize("make", ["DeviceArray.zeros", "cp.zeros"])
def test_a_few_small_arrays_do_not_pin_the_device(make):
    script = f"""
        import devarray.cupy as cp
        arrays = [{make}(30_000, "u1") for _ in range(1920)]
        kept = arrays[::120]
        arrays[-1].data_ptr()
        del arrays
        print(len(kept), DeviceArray.full(30 << 20, 5, "u1")[-1].to_numpy())
    """
    assert on_a_small_device(script) == "16 5\n"


@pytest.mark.simulated
def test_a_raw_stream_is_not_touched_once_its_arrays_have_gone():
    handle = ok(cu.cuStreamCreate(1))
    DeviceArray.from_dlpack(exposed(4, stream=Stream.from_handle(int(handle))))
    ok(cu.cuStreamDestroy(handle))
    with simulator.trace() as trace:
        exposed(4).close()
        devarray.check()
    assert trace.failed == []


# Finalizers and Ctrl-C


@pytest.mark.parametrize("size", [100, 1 << 20, 16 << 20])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_finalizer_may_transfer_in_the_middle_of_a_transfer(direction, size):
    script = f"""
        import faulthandler, gc, threading
        faulthandler.dump_traceback_later(60, exit=True)
        hosts = [sample({size}, "u1", seed) for seed in range(2)]
        first, second = map(DeviceArray.from_numpy, hosts)
        first.data_ptr()
        copy, seen = cu.cuMemcpyAsync, []

        class Downloads:
            def __del__(self):
                seen.append(second.to_numpy())

        def copy_then_collect(*arguments):
            result = copy(*arguments)
            gc.collect()
            return result

        gc.disable()
        gc.freeze()
        garbage = Downloads()
        garbage.cycle = garbage
        del garbage
        cu.cuMemcpyAsync = copy_then_collect
        if "{direction}" == "up":
            first.copy_from_host(hosts[0])
            assert seen
        same(first.to_numpy(), hosts[0])
        same(*seen, hosts[1])
    """
    run_python(script)


@SIZES
def test_a_finalizer_may_launch_on_an_array_that_is_garbage_too(size, cuda_stream):
    result = exposed(size, 0)

    def launch(array):
        assert array.to_numpy().min() == 1
        delay(cuda_stream)
        memcpy(result.data_ptr(), array.data_ptr(), size, cuda_stream)

    Cycle(launch, DeviceArray.full(size, 1, "u1"))
    gc.collect()
    others = [exposed(size, 2) for _ in range(6 if size > 100 else 1500)]
    assert (result.to_numpy() == 1).all()
    assert (others[-1].to_numpy() == 2).all()


TRANSFERS = {
    "upload": lambda array: array.set(np.ones(array.size, "u1")[::-1]),
    "download": lambda array: array.get(),
    "scatter": lambda array: array.__setitem__([0, -1], np.ones(2, "u1")),
    "gather": lambda array: array[[0, -1]],
    "check": lambda array: devarray.check(),
}


@pytest.mark.parametrize("size", [100, 60_000, 3 << 20])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("transfer", TRANSFERS)
def test_an_interrupted_copy_is_over_before_its_buffer_is_reused(transfer, step, size, monkeypatch):
    array, other = cp.ones(size * step, "u1")[::step], exposed(size * step, 0)[::step]
    twos = np.full(size, 2, "u1")
    assert array.data_ptr()

    def interrupting(copy):
        def copy_then_interrupt(*arguments):
            ok(copy(*arguments))
            raise KeyboardInterrupt

        return copy_then_interrupt

    with monkeypatch.context() as patch:
        for name in ("cuMemcpyAsync", "cuMemcpy2DAsync"):
            patch.setattr(cu, name, interrupting(getattr(cu, name)))
        with pytest.raises(KeyboardInterrupt):
            TRANSFERS[transfer](array)
    # With a stream, because a device-wide wait would end the copy too.
    for part in (other[:100], other[100:]):
        part.copy_from_host(twos[: part.size][::-1], stream=other.stream)
    assert (array.get() == 1).all()
    same(other.to_numpy(), twos)


def interrupt():
    raise KeyboardInterrupt


def at_call_boundary(count, action, operation, locked_too=False):
    """Run `operation`, and `action` at the `count`th point in devarray where Python could run a
    finalizer or, if `action` is `interrupt`, a signal handler. False if there are fewer points.
    """

    def profile(frame, event, argument):
        nonlocal count
        if not (gc.isenabled() or locked_too or action is interrupt):
            return
        module = frame.f_globals.get("__name__", "")
        if module == "contextlib":
            module = frame.f_back.f_globals.get("__name__", "")
        if event in ("call", "c_return") and module.startswith(("devarray._", "devarray.testing")):
            count -= 1
            if not count:
                sys.setprofile(None)
                action()

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        operation()
    finally:
        sys.setprofile(previous)
    return count <= 0


def interrupt_at_each_point(transfer, size, stream):
    ones, twos = np.ones(size, "u1"), np.full(1000, 2, "u1")
    array, other = exposed(size), exposed(1000, 0)
    operation = {
        "read": array.to_numpy,
        "read one": array[5].to_numpy,
        "write": lambda: array[:100].copy_from_host(ones[:100]),
        "check": devarray.check,
    }[transfer]

    for count in itertools.count(1):
        with contextlib.suppress(KeyboardInterrupt):
            at_call_boundary(count, interrupt, operation)
            break
        other.copy_from_host(twos, stream=stream)  # a device-wide wait would end them too
        same(other.to_numpy(), twos)
        same(array.to_numpy(), ones)
    assert count > 20


def test_ctrl_c_at_any_point_of_a_transfer_ends_its_copies():
    script = """
        from test_ownership import interrupt_at_each_point
        Device().set_current()
        for transfer in ("read", "read one", "write", "check"):
            for size in (100, 300_000):
                interrupt_at_each_point(transfer, size, Device().create_stream())
    """
    assert run_python(script) == ""


def use_and_close(size):
    with exposed(size) as array:
        DeviceArray.from_dlpack(array)
        assert (array.to_numpy(stream=array.stream) == 1).all()


OPERATIONS = {
    "small": lambda: use_and_close(10),
    "large": lambda: use_and_close(200_000),
    "check": lambda: (DeviceArray.from_dlpack(exposed(10)).shape, devarray.check()),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_finalizer_may_use_devarray_at_any_point(operation):
    count, reached = 0, True
    while reached:
        count += 1
        owner = exposed(10)
        producer = Interface(owner.__cuda_array_interface__, owner)
        doomed = [exposed(10), DeviceArray.from_cuda_array_interface(producer), exposed(10)]
        kept, alive = [DeviceArray.zeros(10, "u1")], weakref.ref(producer)
        del producer

        def finalizer(doomed=doomed, kept=kept):
            del doomed[:2]
            doomed.pop().close()
            kept[0].fill(3)
            kept += [exposed(200_000, 3), DeviceArray.full(10, 3, "u1")]

        if reached := at_call_boundary(count, finalizer, OPERATIONS[operation]):
            assert all((array.to_numpy() == 3).all() for array in kept), count
            devarray.check()
            assert alive() is None, count
    assert count > 20


WAITS = {
    "export": lambda count: exposed(10),
    "upload": lambda count: DeviceArray.from_numpy(np.ones(200_000 + count, "u1")),
    "copy": lambda count: DeviceArray.zeros(10, "u1").copy(),
}


@SIZES
@pytest.mark.parametrize("operation", WAITS)
def test_an_array_made_at_any_point_of_a_wait_is_ready_when_exported(operation, size, cuda_stream):
    made = []

    def finalizer():
        made.append(DeviceArray.full(size, len(made) % 251, "u1"))

    while at_call_boundary(len(made) + 1, finalizer, lambda: WAITS[operation](len(made))):
        count = len(made)
        assert peek(made[-1].data_ptr(), size, cuda_stream) == bytes([(count - 1) % 251]) * size
        made[-1] = None
    assert len(made) > 20


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only at call boundaries")
@SIZES
def test_a_finalizer_may_read_wherever_a_new_array_builds_a_container(size, cuda_stream):
    other, left = exposed(4), 0

    def trace(frame, event, argument):
        nonlocal left
        frame.f_trace_opcodes = True
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if event == "opcode" and instruction in ("BUILD_LIST", "BUILD_TUPLE"):
            left -= 1
            if not left and gc.isenabled():
                other.to_numpy()
        return trace if frame.f_globals["__name__"].startswith("devarray._") else None

    for count in itertools.count(1):
        left, previous = count, sys.gettrace()
        sys.settrace(trace)
        try:
            array = DeviceArray.full(size, count, "u1")
        finally:
            sys.settrace(previous)
        assert peek(array.data_ptr(), size, cuda_stream) == bytes([count]) * size
        if left > 0:
            break
    assert count > 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_finalizer_may_read_just_before_a_guard_is_sent(count, monkeypatch):
    other, copy, calls = exposed(4), cu.cuMemcpyAsync, itertools.count(1)

    def read_then_copy(*arguments):
        if next(calls) == count:
            other.to_numpy()
        return copy(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cu, "cuMemcpyAsync", read_then_copy)
        array = DeviceArray.zeros(140_001 + count, "u1")
    assert exposed(1000).to_numpy().all()
    assert not array.to_numpy().any()


def test_a_view_that_is_garbage_outlives_a_close_in_its_finalizer():
    array, seen = exposed(4), []
    Cycle(lambda view: (array.close(), seen.append(view.to_numpy().tolist())), array[1:])
    gc.collect()
    assert seen == [[1] * 3]


def test_a_finalizer_may_keep_an_array_that_was_garbage():
    kept = []
    Cycle(kept.append, exposed(4))
    gc.collect()
    devarray.check()
    assert kept[0].to_numpy().tolist() == [1] * 4


def overrun_scratch(stream):
    memset(exposed(4).data_ptr(), 0, 5, stream)


def findings_of(*calls):
    found = []
    for call in calls:
        try:
            call()
        except MemoryCheckError as error:
            found.append(str(error))
        except KeyboardInterrupt as error:  # Python shows what was on its way
            found += [str(error.__context__)] if error.__context__ else []
    return "".join(found).count("past the end")


# Unlike a signal, `interrupt` also runs as a generator is closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_of_a_check_loses_no_finding(cuda_device, cuda_stream):
    hits, count = [True], 0

    def check_until_interrupted():
        try:
            at_call_boundary(count, interrupt, devarray.check)
        except MemoryCheckError:
            hits.clear()
            raise

    while hits:
        count += 1
        overrun_scratch(cuda_stream)
        assert findings_of(check_until_interrupted, devarray.check), count
        cuda_device.set_current()
    assert count > 20


def test_a_finalizer_that_checks_repeats_no_finding(cuda_stream):
    found, points = [], itertools.count(1)

    def check():
        found.append(findings_of(devarray.check))

    while len(found) != 1:  # until no point is left for the second check
        found.clear()
        overrun_scratch(cuda_stream)
        at_call_boundary(next(points), check, check)
        assert sum(found) == 1
    assert next(points) > 20


@pytest.mark.parametrize("operation", OPERATIONS)
def test_ctrl_c_at_any_point_leaves_devarray_working_on_every_thread(operation):
    script = f"""
        import faulthandler, sys
        from concurrent.futures import ThreadPoolExecutor
        from test_ownership import *
        faulthandler.dump_traceback_later(120, exit=True)
        sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or print(lost)
        Device().set_current()
        stream, bystander, pool = Device().create_stream(), exposed(10, 5), ThreadPoolExecutor(1)

        count, reached = 0, True
        while reached:
            count += 1
            try:
                reached = at_call_boundary(count, interrupt, OPERATIONS["{operation}"])
            except KeyboardInterrupt:  # the traceback lives on, as at a prompt or in a debugger
                assert gc.isenabled()
                assert not ok(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(0)))
                array = exposed(10)
                pointer = array.data_ptr()
                array.close()
                assert_a_write_is_reported(pointer, stream)
                assert pool.submit(bystander.to_numpy).result().tolist() == [5] * 10
        print(count > 20)
    """
    assert run_python(script) == "True\n"


# At exit


@pytest.mark.parametrize(
    ("ending", "report"),
    [
        ("memset(pointer + 8, 1, 2, stream)", "2 bytes were written past the end"),
        ("memset(pointer - 1, 1, 1, stream); del array", "1 byte was written before the start"),
        ("memset(pointer + 8, 1, 1, stream); array.close()", "1 byte was written past the end"),
        ("array.close(); memset(pointer, 1, 1, stream)", "after close()"),
        ("memset(pointer, 1, 1, stream); raise SystemExit", "to read-only"),
        ("testing.hold(stream, 60); memset(pointer + 8, 1, 1, stream)", "past the end"),
    ],
)
def test_damage_that_was_never_reported_is_printed_at_exit(ending, report):
    script = f"""
        Device().set_current()
        stream = Device().create_stream()
        array = DeviceArray.from_numpy(np.zeros(8, "u1"), readonly=True)
        pointer = array.data_ptr()
        {ending}
    """
    result = run_child("-c", with_imports(script))
    assert result.stderr.startswith("devarray: damage that was never reported:\n")
    assert result.stderr.count(report) == result.stderr.count("allocated at <string>:") == 1


def test_damage_that_was_reported_is_not_printed_at_exit():
    script = """
        Device().set_current()
        array = DeviceArray.zeros(8, "u1")
        memset(array.data_ptr(), 1, 9, Device().create_stream())
        with pytest.raises(devarray.MemoryCheckError):
            array.to_numpy()
    """
    assert run_python(script) == ""


# Everything at once


class Shuffler:
    """One thread's random use of devarray, beside a NumPy twin of each array."""

    def __init__(self, seed, shared):
        Device(0).set_current()
        self.random, self.shared = random.Random(seed), shared
        self.stream = Device().create_stream()
        self.pinned = LegacyPinnedMemoryResource()
        self.pairs, self.finalized = [], []

    def values(self, size):
        return sample(size, "u1", self.random.randrange(1000))

    def pick(self, take=False):
        if not self.pairs:
            self.make()
        index = self.random.randrange(len(self.pairs))
        return self.pairs.pop(index) if take else self.pairs[index]

    def make(self):
        host = self.values(self.random.choice([1, 100, 100, 30_000, 140_000]))
        options = self.random.choice(
            [{}, {}, {"stream": self.stream}, {"memory_resource": self.pinned}]
        )
        if self.random.random() < 0.5:
            self.pairs.append((DeviceArray.from_numpy(host, **options), host))
        else:
            host[:] = host[0]
            self.pairs.append((DeviceArray.full(host.size, host[0], "u1", **options), host))

    def view(self):
        array, host = self.pick()
        key = slice(self.random.randrange(host.size), None)
        self.pairs.append((array[key], host[key]))

    def borrow(self):
        array, host = self.pick()
        borrow = self.random.choice(["from_dlpack", "from_cuda_array_interface"])
        lender = self.random.choice([array, Wrapped(array[:])])
        self.pairs.append((getattr(DeviceArray, borrow)(lender, stream=self.stream), host))

    def copy(self):
        array, host = self.pick()
        self.pairs.append((array.copy(), host.copy()))

    def read(self):
        array, host = self.pick()
        same(array.to_numpy(stream=self.random.choice([None, self.stream])), host)

    def write(self):
        array, host = self.pick()
        host[:] = self.values(host.size)
        array.copy_from_host(host, stream=self.random.choice([None, self.stream]))

    def launch(self):
        array, host = self.pick()
        host[:] = self.random.randrange(100)
        memset(array.data_ptr(), int(host[0]), host.size, self.stream)

    def launch_and_let_go(self):
        array, host = self.pick(take=True)
        result = DeviceArray.empty(host.size, "u1")
        memcpy(result.data_ptr(), array.data_ptr(), host.size, self.stream)
        self.pairs.append((result, host.copy()))
        if self.random.random() < 0.5:
            array.close()

    def drop(self):
        self.pick(take=True)

    def close(self):
        self.pick(take=True)[0].close()

    def share(self):
        """Swap a view for one that another thread has left."""
        host = self.values(100)
        with DeviceArray.from_numpy(host) as array:
            self.shared.extend([(array[:], host), (DeviceArray.from_dlpack(array), host)])
        for _ in range(2):
            array, host = self.shared.pop(0)
            assert peek(array.data_ptr(), 100, self.stream) == host.tobytes()
            array.close()

    def litter(self):
        def finalizer(array, host, finalized):
            finalized.append(np.array_equal(array.copy().to_numpy(), host))
            array.close()

        host = self.values(self.random.choice([100, 140_000]))
        Cycle(finalizer, DeviceArray.from_numpy(host), host, self.finalized)

    def check(self):
        devarray.check()

    def hold(self):
        host = self.values(100)
        with testing.hold(self.stream, timeout=60):
            source = DeviceArray.from_numpy(host, stream=self.stream)
            result = DeviceArray.empty(100, "u1", stream=self.stream)
            memcpy(result.data_ptr(), source.data_ptr(), 100, self.stream)
        self.pairs.append((result, host))

    def run(self, steps):
        often = [self.make, self.make, self.view, self.borrow, self.copy, self.read, self.write]
        often += [self.launch, self.launch_and_let_go, self.drop, self.close, self.share]
        actions = often * 4 + [self.litter, self.litter, self.check, self.hold]
        for _ in range(steps):
            self.random.choice(actions)()
            if len(self.pairs) > 30:
                self.drop()
        for array, host in self.pairs:
            same(array.to_numpy(), host)
        self.pairs.clear()
        return self.finalized


def shuffle(seed, threads, steps):
    host = sample(100, "u1")
    shared = [(DeviceArray.from_numpy(host), host) for _ in range(3)]
    with collecting_after(20), ThreadPoolExecutor(threads) as pool:
        results = list(
            pool.map(lambda n: Shuffler(seed * 100 + n, shared).run(steps), range(threads))
        )
    gc.collect()
    devarray.check()
    return [agreed for finalized in results for agreed in finalized]


# One thread's read ends another's hold.
@pytest.mark.filterwarnings("ignore::devarray.testing.HoldTimeoutWarning")
@pytest.mark.parametrize(("seed", "threads"), [(0, 1), (1, 4), (2, 4)])
@pytest.mark.usefixtures("eager_threads")
def test_random_use_agrees_with_numpy(seed, threads):
    assert set(shuffle(seed, threads, 1200 // threads)) == {True}
