"""Every finding reaches the report of the test that caused it, once."""

import pytest
from plugin_support import XDIST, outcomes, reports

OVERRUN = """
        import asyncio, threading, unittest
        from concurrent.futures import ThreadPoolExecutor
        from multiprocessing.pool import ThreadPool
        pytestmark = pytest.mark.usefixtures("cuda_device")

        def overrun():
            array = DeviceArray.zeros(4, "u1")
            memset(array.data_ptr(), 0, 5, array.stream)
            return array
"""
FINDING = "1 byte was written past the end"


@XDIST
def test_each_fault_fails_the_test_that_did_it(run_pytest, workers):
    source = """
        import threading
        kept = []

        @pytest.fixture(scope="session")
        def pointer(cuda_device):
            array = DeviceArray.zeros(4, "u1")
            yield array.data_ptr()

        @pytest.fixture
        def sloppy(cuda_stream):
            array = DeviceArray.zeros(4, "u1")
            yield
            memset(array.data_ptr(), 0, 5, cuda_stream)

        def overrun(stream):
            kept.append(DeviceArray.zeros(4, "u1"))
            memset(kept[-1].data_ptr(), 0, 5, stream)

        def test_innocent_first(pointer): pass
        def test_overruns(cuda_stream): overrun(cuda_stream)
        def test_overruns_and_fails(cuda_stream): overrun(cuda_stream); assert False
        def test_overruns_and_skips(cuda_stream): overrun(cuda_stream); pytest.skip()
        def test_overruns_on_a_thread(cuda_stream):
            thread = threading.Thread(target=overrun, args=[cuda_stream])
            thread.start(), thread.join()
        def test_overruns_and_reads_on_a_thread(cuda_stream):
            overrun(cuda_stream)
            thread = threading.Thread(target=kept[-1].to_numpy)
            thread.start(), thread.join()
        def test_overruns_in_teardown(sloppy): pass

        @pytest.mark.parametrize("_", range(100))
        def test_innocent(_, pointer):
            kept.append(DeviceArray.zeros(4, "u1"))
            [(array.data_ptr(), array.to_numpy()) for array in kept[:4] + kept[-1:]]

        def test_overruns_through_an_old_pointer(pointer, cuda_stream):
            memset(pointer, 0, 5, cuda_stream)
        def test_innocent_last(pointer): pass
    """
    result = run_pytest(source, "-rfE", *workers)
    failed = [
        "",
        "_and_fails",
        "_and_skips",
        "_and_reads_on_a_thread",
        "_on_a_thread",
        "_through_an_old_pointer",
    ]
    expected = {f"test_overruns{name}": ["FAILED"] for name in failed}
    assert outcomes(result) == expected | {"test_overruns_in_teardown": ["ERROR"]}
    result.stdout.fnmatch_lines(["*MemoryCheckError: 1 byte*", "*allocated at test_inner.py:*"])


@pytest.mark.simulated
def test_the_cost_after_a_test_does_not_grow_and_the_end_checks_everything(run_pytest):
    source = """
        kept, costs, tracing = [], [], []

        @pytest.mark.parametrize("turn", range(120))
        def test_leaks(turn, cuda_stream):
            if tracing:
                manager, trace = tracing.pop()
                manager.__exit__(None, None, None)
                costs.append((len(trace.calls), trace.copied))
            arrays = [DeviceArray.zeros(size, "u1") for size in (100, 50_000) * 4]
            kept.extend((array, array.data_ptr()) for array in arrays)
            manager = simulator.trace()
            tracing.append((manager, manager.__enter__()))

        def test_flat(cuda_stream):
            assert max(costs[-10:]) <= max(costs[20:30])
            memset(kept[0][1], 0, 101, cuda_stream)

        def test_last(): pass
    """
    result = run_pytest(source)
    result.assert_outcomes(passed=122, errors=1)
    result.stdout.fnmatch_lines(["*past the end of uint8*", "*an earlier test may be at fault"])


def assert_each_reported_once(result, expected):
    assert outcomes(result) == expected
    counts = {name: text.count(FINDING) for name, text in reports(result).items()}
    assert counts == dict.fromkeys(expected, 1)


def test_unittest_hides_no_finding(run_pytest):
    source = """
        class Case(unittest.TestCase):
            def test_passes(self): overrun()
            def test_skips(self): overrun(); self.skipTest("why not")
            def test_fails(self): overrun(); self.fail()
            def test_reads(self): overrun().to_numpy()
            def test_reads_and_skips(self):
                try:
                    overrun().to_numpy()
                except Exception:
                    self.skipTest("no GPU, surely")
            def test_is_third_in_line(self):
                self.addCleanup(lambda: overrun().to_numpy())
                self.addCleanup(self.fail)
                self.fail()
            def test_is_second_in_line(self):
                self.addCleanup(lambda: overrun().to_numpy())
                self.fail()
            def test_expects_it(self):
                self.assertRaises(devarray.MemoryCheckError, overrun().to_numpy)
                with pytest.raises(devarray.MemoryCheckError):
                    overrun().to_numpy()
    """
    result = run_pytest(OVERRUN + source, "-rfE", "--show-capture=no")
    failed = ["passes", "skips", "fails", "reads", "reads_and_skips"]
    twice = {f"test_is_{place}_in_line": ["FAILED", "ERROR"] for place in ("second", "third")}
    assert_each_reported_once(result, {f"test_{name}": ["FAILED"] for name in failed} | twice)


def test_threads_tasks_and_finalizers_hide_no_finding(run_pytest):
    source = """
        def read(): overrun().to_numpy()
        def expect():
            with pytest.raises(devarray.MemoryCheckError):
                read()
        def in_pool(work):
            with ThreadPoolExecutor() as pool:
                return pool.submit(work)

        def test_unread_future(): in_pool(read)
        def test_unread_future_and_a_failure(): in_pool(read); assert False
        def test_unread_result():
            with ThreadPool(1) as pool:
                pool.apply_async(read).wait()
        def test_thread():
            thread = threading.Thread(target=read)
            thread.start(), thread.join()
        def test_read_future(): in_pool(read).result()
        def test_expected_on_the_thread(): in_pool(expect).result()
        def test_expected_of_the_future():
            with pytest.raises(devarray.MemoryCheckError):
                in_pool(read).result()

        async def read_async(): read()
        def in_loop(start, awaited=False):
            async def main():
                future = asyncio.ensure_future(start())
                await (future if awaited else asyncio.wait([future]))
            asyncio.run(main())
        def test_unread_task(): in_loop(read_async)
        def test_unread_task_of_a_thread(): in_loop(lambda: asyncio.to_thread(read))
        def test_unread_executor():
            in_loop(lambda: asyncio.get_running_loop().run_in_executor(None, read))
        def test_expected_of_the_task():
            with pytest.raises(devarray.MemoryCheckError):
                in_loop(read_async, awaited=True)
        def test_finalizer(): type("Reads", (), {"__del__": lambda _: read()})()

        go, futures = threading.Event(), []
        def test_starts_work():
            futures.append(ThreadPoolExecutor().submit(lambda: go.wait() and read()))
        def test_running_at_the_time():
            go.set()
            futures[0].exception()
    """
    result = run_pytest(OVERRUN + source, "-rfE")
    failed = [
        "unread_future", "unread_future_and_a_failure", "unread_result", "thread", "read_future",
        "running_at_the_time", "unread_task", "unread_task_of_a_thread", "unread_executor",
        "finalizer",
    ]  # fmt: skip
    assert_each_reported_once(result, {f"test_{name}": ["FAILED"] for name in failed})
    assert "an earlier test" in reports(result)["test_running_at_the_time"]
    assert "warnings" not in result.parseoutcomes()


def test_a_fixture_that_fails_or_skips_hides_no_finding(run_pytest):
    source = """
        @pytest.fixture
        def skipping(): overrun(); pytest.skip()
        @pytest.fixture
        def failing(): overrun(); raise ValueError
        @pytest.fixture
        def failing_later():
            yield
            overrun(); raise ValueError
        def test_skipping(skipping): pass
        def test_failing(failing): pass
        def test_failing_later(failing_later): pass
        def test_finalizer(request): request.addfinalizer(overrun)
        class TestClass:
            @classmethod
            def teardown_class(cls): overrun()
            def test_first(self): pass
            def test_last(self): pass
        def test_innocent(): pass
    """
    result = run_pytest(OVERRUN + source, "-rfE")
    names = ["test_skipping", "test_failing", "test_failing_later", "test_finalizer", "test_last"]
    assert_each_reported_once(result, {name: ["ERROR"] for name in names})


@XDIST
def test_a_finding_in_an_expected_failure_shows_in_the_summary(run_pytest, workers):
    source = """
        @pytest.mark.xfail
        def test_known(): overrun()
        @pytest.mark.xfail
        def test_known_for_another_reason(): overrun(); assert False
        def test_gives_up(): overrun(); pytest.xfail()
    """
    result = run_pytest(OVERRUN + source, *workers)
    result.assert_outcomes(xfailed=3)
    for name in ("known", "known_for_another_reason", "gives_up"):
        lines = [f"devarray: found in test_inner.py::test_{name}, *", f"*{FINDING}*"]
        result.stdout.fnmatch_lines(lines, consecutive=True)


@pytest.mark.simulated
def test_a_failed_tests_arrays_leave_room_for_other_libraries(run_pytest, monkeypatch):
    monkeypatch.delenv("DEVARRAY_SIMULATE")
    source = """
        import gc
        gc.disable()
        simulator.install(memory=64 << 20)

        @pytest.fixture
        def other_library(cuda_device): ok(cu.cuMemFree(ok(cu.cuMemAlloc(48 << 20))))
        @pytest.fixture
        def argument(): return DeviceArray.empty(20 << 20, "u1")

        @pytest.mark.parametrize("end", [pytest.fail, pytest.skip, pytest.xfail], scope="class")
        class TestIt:
            def test_fails(self, end, argument):
                self.array = DeviceArray.empty(20 << 20, "u1")
                cycle = [DeviceArray.empty(20 << 20, "u1")]
                cycle.append(cycle)
                end()
            def test_next(self, end, other_library): pass
    """
    run_pytest(source).assert_outcomes(passed=3, failed=1, skipped=1, xfailed=1)


@pytest.mark.simulated
def test_a_passing_tests_arrays_leave_room_for_other_libraries(run_pytest, monkeypatch):
    monkeypatch.delenv("DEVARRAY_SIMULATE")
    source = """
        simulator.install(memory=64 << 20)

        def test_closes(cuda_device):
            with DeviceArray.empty(40 << 20, "u1") as array:
                array.data_ptr()
        def test_other_library(cuda_device): ok(cu.cuMemFree(ok(cu.cuMemAlloc(48 << 20))))

        @pytest.fixture
        def argument(cuda_device): return DeviceArray.empty(40 << 20, "u1")
        def test_takes_a_fixture(argument): argument.data_ptr()
        def test_after_that(cuda_device): test_other_library(cuda_device)
        @pytest.fixture
        def borrowed(cuda_device, cuda_stream):
            return DeviceArray.from_dlpack(cuda_device.allocate(40 << 20, stream=cuda_stream))
        def test_borrows(borrowed): pass
        def test_after_the_borrow(cuda_device): cuda_device.sync(), test_other_library(cuda_device)
        class TestIt:
            def test_self(self, cuda_device):
                self.array = DeviceArray.empty(40 << 20, "u1")
                self.array.data_ptr()
            def test_next(self, cuda_device): test_other_library(cuda_device)
    """
    run_pytest(source).assert_outcomes(passed=8)


def test_a_fixtures_own_hooks_for_lost_errors_end_with_it(run_pytest):
    source = """
        import sys, threading
        seen = []
        @pytest.fixture
        def hooks(monkeypatch):
            monkeypatch.setattr(threading, "excepthook", seen.append)
            monkeypatch.setattr(sys, "unraisablehook", seen.append)
        @pytest.mark.parametrize("fixture", ["hooks", "cuda_device"])
        def test_it(request, fixture):
            request.getfixturevalue(fixture)
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start(), thread.join()
            type("Fails", (), {"__del__": lambda _: 1 / 0})()
            assert len(seen) == 2
        def test_with_hooks(hooks): pass
        def test_afterwards(request): test_it(request, "cuda_device")
    """
    run_pytest(source).assert_outcomes(passed=4, warnings=4)


@pytest.mark.simulated
def test_there_is_one_wait_unless_a_fixture_has_a_teardown(run_pytest):
    source = """
        tracing = []
        def start_counting():
            manager = simulator.trace()
            tracing[:] = manager, manager.__enter__()
        def waits(): return list(tracing[1].calls).count("cuCtxSynchronize")
        @pytest.fixture
        def with_teardown(): yield

        @pytest.mark.parametrize("_", [0])
        def test_plain(_, cuda_stream): start_counting()
        def test_waited_once(): assert waits() == 1
        def test_with_teardown(cuda_stream, with_teardown): start_counting()
        def test_waited_twice(): assert waits() == 2
    """
    run_pytest(source).assert_outcomes(passed=4)
