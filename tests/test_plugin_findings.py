"""Every finding reaches the report of the test that caused it, once."""

import pytest
from plugin_support import XDIST, outcomes, reports

OVERRUN = """
        import threading, unittest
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


@XDIST
def test_unittest_hides_no_finding(run_pytest, workers):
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
    result = run_pytest(OVERRUN + source, "-rfE", "--show-capture=no", *workers)
    failed = ["passes", "skips", "fails", "reads", "reads_and_skips"]
    twice = {f"test_is_{place}_in_line": ["FAILED", "ERROR"] for place in ("second", "third")}
    assert_each_reported_once(result, {f"test_{name}": ["FAILED"] for name in failed} | twice)


def test_threads_hide_no_finding(run_pytest):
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
        "running_at_the_time",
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
        def test_innocent(): pass
    """
    result = run_pytest(OVERRUN + source, "-rfE")
    names = ["test_skipping", "test_failing", "test_failing_later"]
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
@pytest.mark.parametrize("failure", ["assert False", "pytest.skip()", "pytest.xfail()"])
def test_a_failed_tests_arrays_leave_room_for_other_libraries(run_pytest, monkeypatch, failure):
    monkeypatch.delenv("DEVARRAY_SIMULATE")
    source = f"""
        import gc
        gc.disable()
        simulator.install(memory=64 << 20)

        @pytest.fixture
        def other_library(cuda_device): ok(cu.cuMemFree(ok(cu.cuMemAlloc(48 << 20))))
        @pytest.fixture
        def argument(): return DeviceArray.empty(20 << 20, "u1")

        class TestIt:
            def test_fails(self, argument):
                self.array = DeviceArray.empty(20 << 20, "u1")
                cycle = [DeviceArray.empty(20 << 20, "u1")]
                cycle.append(cycle)
                {failure}
            def test_next(self, other_library): pass
    """
    counts = run_pytest(source).parseoutcomes()
    assert counts["passed"] == 1
    assert "errors" not in counts
