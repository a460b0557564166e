"""One fault costs one test."""

import itertools
import re
import shlex
import sys

import pytest
from plugin_support import RERUNS, outcomes, reports

pytestmark = pytest.mark.simulated

FAULT = """
        import os
        def fault(stream=None):
            stream = stream or Device().create_stream()
            simulator.access(8, 4, stream)
            return stream
        def use_the_gpu(): DeviceArray.zeros(1, "u1").to_numpy()
"""
GUILTY_AND_INNOCENT = """
        @pytest.fixture(scope="session", autouse=True)
        def waits_at_the_end(cuda_device):
            yield
            ok(cu.cuCtxSynchronize())
        @pytest.fixture
        def waits(cuda_stream):
            yield
            cuda_stream.sync()
        @pytest.fixture
        def faults_in_setup(cuda_stream): fault(cuda_stream).sync()
        @pytest.fixture
        def faults_in_teardown(cuda_stream):
            yield
            fault(cuda_stream)

        def test_first(cuda_stream): fault(cuda_stream)
        def test_innocent_1(): use_the_gpu()
        def test_waits_for_it(cuda_stream, waits): fault(cuda_stream).sync()
        def test_setup(faults_in_setup): pass
        def test_innocent_2(): use_the_gpu()
        def test_teardown(faults_in_teardown): pass
        def test_innocent_3(): use_the_gpu()
        def test_skips(): fault(); pytest.skip()
        def test_last(): fault()
"""
_BEGIN = "ok(cu.cuStreamBeginCapture(stream.handle, cu.CUstreamCaptureMode(0)))"
CAPTURES = [
    f"stream = cuda_stream; {_BEGIN}; del stream, cuda_stream",
    f"stream = cuda_device.create_stream(); {_BEGIN}",
    "builder = cuda_stream.create_graph_builder().begin_building('global')",
    "builder = cuda_device.create_graph_builder().begin_building('global')",
]


def verdicts(result):
    """Each line of the short summary of a run with -rA, without its message."""
    return sorted(re.findall(r"^([A-Z]+) \S+::([\w\[\]-]+)", str(result.stdout), re.M))


@pytest.mark.parametrize("fixture", ["", "cuda_stream", "cuda_held_stream"])
def test_later_failures_name_the_guilty_test(run_pytest, fixture):
    source = f"""
        @pytest.mark.needs_gpu
        def test_faults({fixture}):
            Device().set_current()
            fault()
        def test_on_the_host(): pass
        def test_fixture(cuda_stream): pass
        @pytest.mark.needs_gpu
        def test_marker(): pass
        def test_bare(): Device().create_stream()
    """
    result = run_pytest(FAULT + source, "-rfE")
    later = {"test_fixture": ["ERROR"], "test_marker": ["ERROR"], "test_bare": ["FAILED"]}
    assert outcomes(result) == {"test_faults": ["FAILED"]} | later
    for name in later:
        assert reports(result)[name].count("unusable since test_inner.py::test_faults") == 1
    result.stdout.fnmatch_lines(["devarray: test_inner.py::test_faults ruined *`-n 1` carries on*"])


@pytest.mark.parametrize("ending", ["pass", "cuda_stream.sync()", "given.to_numpy()"])
def test_the_report_explains_and_lists_the_arrays(run_pytest, ending):
    source = f"""
        kept = []
        def test_earlier(cuda_device):
            kept.append(DeviceArray.zeros(9, "i2"))
            kept[0].data_ptr()
        def test_faults(cuda_stream):
            given, private = DeviceArray.zeros((2, 3), "f4"), DeviceArray.zeros(7, "i8")
            given.data_ptr()
            fault(cuda_stream)
            {ending}
    """
    result = run_pytest(FAULT + source, "-rfE", "--show-capture=no", "--tb=short")
    assert outcomes(result) == {"test_faults": ["FAILED"]}
    result.stdout.fnmatch_lines(
        [
            "*CUDA_ERROR_ILLEGAL_ADDRESS: a kernel read or wrote an address with no memory*",
            "*This test took the pointers of:",
            "*float32[[]2, 3[]]*allocated at test_inner.py:*: given, private = *",
            "*compute-sanitizer * -m pytest *",
        ]
    )
    result.stdout.no_re_match_line(r".*int(16|64)\[")


@pytest.mark.skipif(sys.platform == "win32", reason="splits the command as a POSIX shell does")
def test_the_sanitizer_command_runs_that_one_test(run_pytest, pytester):
    source = """
        @pytest.mark.parametrize("text", ["a b; $(c) 'd'", "other"])
        def test_it(text, cuda_stream):
            if os.environ.get("DEVARRAY_CHECKS") != "off" and text != "other":
                fault(cuda_stream)
    """
    output = str(run_pytest(FAULT + source, "--rootdir=..").stdout)
    command = shlex.split(re.search("compute-sanitizer (.*)", output)[1])
    pytester.run(*command).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "options",
    [["-n2"], ["-n1", "--max-worker-restart=0", "--devarray-leaks", *RERUNS]],
    ids=" ".join,
)
def test_under_xdist_every_other_test_runs_once(run_pytest, options):
    result = run_pytest(FAULT + GUILTY_AND_INNOCENT, "-rA", "-pxdist", *options)
    expected = [
        *(("FAILED", f"test_{name}") for name in ("first", "waits_for_it", "skips", "last")),
        *(("PASSED", f"test_innocent_{number}") for number in (1, 2, 3)),
        ("ERROR", "test_setup"),
        ("PASSED", "test_teardown"),
        ("ERROR", "test_teardown"),
    ]
    assert verdicts(result) == sorted(expected)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.no_re_match_line(".*(crashed|RERUN|unusable)")


@pytest.mark.parametrize("mode", ["load", "worksteal", "loadgroup", "each"])
def test_a_new_worker_takes_the_tests_in_the_same_order(run_pytest, mode):
    source = """
        turn = int(os.environ["PYTEST_XDIST_WORKER"][2:]) // 2 * 7
        @pytest.mark.parametrize("number", [*range(turn, 60), *range(turn)])
        def test_it(number, cuda_stream):
            fault() if number in (0, 5, 59) else use_the_gpu()
    """
    result = run_pytest(FAULT + source, "-rA", "-pxdist", "-n2", f"--dist={mode}")
    expected = [("FAILED" if n in (0, 5, 59) else "PASSED", f"test_it[{n}]") for n in range(60)]
    assert verdicts(result) == sorted(expected * (2 if mode == "each" else 1))


def test_xdist_is_left_alone_until_a_fault(run_pytest, pytester):
    pytester.makeconftest("""
        import os, pytest
        from xdist.scheduler import LoadFileScheduling
        from xdist.workermanage import WorkerController

        class Mine(LoadFileScheduling):
            def add_node(self, node):
                assert type(node) is WorkerController
                super().add_node(node)

        def pytest_xdist_make_scheduler(config, log): return Mine(config, log)

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_protocol(item):
            with open("started", "a") as file:
                print(item.name, file=file)
            return (yield)
    """)
    source = """
        def test_faults(cuda_stream): fault()
        def test_innocent(): use_the_gpu()
    """
    result = run_pytest(FAULT + source, "-v", "-pxdist", "-n1")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["scheduling tests via Mine"])
    assert (pytester.path / "started").read_text().split() == ["test_faults", "test_innocent"]


def test_a_new_worker_that_collects_other_tests_stops_the_run(run_pytest):
    source = """
        @pytest.mark.parametrize("_", range(4 + (os.environ["PYTEST_XDIST_WORKER"] != "gw0")))
        def test_it(_, cuda_stream): fault()
    """
    result = run_pytest(FAULT + source, "-pxdist", "-n1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*collected 5 tests where the one that it replaces had 4*"])


def test_maxfail_and_crashes_work_as_ever(run_pytest):
    source = """
        def test_faults(cuda_stream): fault()
        def test_crashes(): os._exit(1)
        def test_innocent(): use_the_gpu()
        def test_faults_again(cuda_stream): fault()
    """
    result = run_pytest(FAULT + source, "-rA", "-pxdist", "-n1")
    failed = [("FAILED", f"test_{name}") for name in ("crashes", "faults", "faults_again")]
    assert verdicts(result) == [*failed, ("PASSED", "test_innocent")]
    assert verdicts(run_pytest(FAULT + source, "-rA", "-pxdist", "-n1", "-x")) == [failed[1]]


def test_the_ruined_process_ends_so_that_its_memory_is_free(run_pytest):
    source = """
        import atexit, pathlib, time
        ended = pathlib.Path("ended").resolve()
        def test_faults(cuda_stream):
            atexit.register(ended.touch)
            fault()
        def test_next():
            assert any(ended.exists() or time.sleep(0.05) for _ in range(600))
    """
    run_pytest(FAULT + source, "-pxdist", "-n1").assert_outcomes(failed=1, passed=1)


def test_reruns_keep_the_explanation(run_pytest):
    result = run_pytest(FAULT + "        def test_it(cuda_stream): fault()", "-rfE", *RERUNS)
    assert outcomes(result) == {"test_it": ["FAILED"]}
    assert "compute-sanitizer" in reports(result)["test_it"]


def test_a_failure_during_capture_costs_one_test(run_pytest):
    endings = ["assert False", "ok(cu.cuCtxSynchronize())", "pytest.skip()"]
    source, expected = FAULT, {}
    for case, (begin, ending) in enumerate(itertools.product(CAPTURES, endings)):
        source += f"""
        def test_stops_{case}(cuda_device, cuda_stream):
            {begin}
            {ending}
        def test_innocent_{case}(cuda_stream):
            ok(cu.cuMemFree(ok(cu.cuMemAlloc(1))))
            ok(cu.cuCtxSynchronize())
            use_the_gpu()
        def test_overruns_{case}(cuda_stream):
            memset(DeviceArray.zeros(4, "u1").data_ptr(), 0, 5, cuda_stream)
        """
        expected[f"test_overruns_{case}"] = ["FAILED"]
        if "skip" not in ending:
            expected[f"test_stops_{case}"] = ["FAILED"]
    result = run_pytest(source, "-rfE", "--tb=short")
    assert outcomes(result) == expected
    for name, report in reports(result).items():
        assert ("past the end of uint8[4]" in report) == ("overruns" in name)


def test_a_passing_tests_capture_lasts_until_its_fixtures_are_gone(run_pytest):
    source = f"""
        @pytest.fixture
        def capturing(cuda_stream):
            stream = cuda_stream
            {_BEGIN}
            yield
            ok(cu.cuGraphDestroy(ok(cu.cuStreamEndCapture(stream.handle))))
        def test_fixture_ends_it(capturing): pass
        def test_leaves_it_open(cuda_device):
            stream = cu.CUstream(2)  # the per-thread default, which outlives the test
            ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0)))
        def test_innocent(cuda_device): ok(cu.cuCtxSynchronize())
    """
    run_pytest(FAULT + source).assert_outcomes(passed=3)


def test_a_unittest_failure_during_capture_costs_one_test(run_pytest):
    source = f"""
        import unittest
        class Case(unittest.TestCase):
            def test_1_stops(self):
                use_the_gpu()
                stream = DeviceArray.zeros(1, "u1").device.create_stream()
                {_BEGIN}
                self.fail()
            def test_2_innocent(self): use_the_gpu()
    """
    run_pytest(FAULT + source).assert_outcomes(failed=1, passed=1)


def test_a_new_worker_keeps_the_coverage_of_the_last(run_pytest):
    pytest.importorskip("pytest_cov")
    source = """
        def test_faults(cuda_stream):
            fault()
        def test_innocent():
            use_the_gpu()
    """
    result = run_pytest(FAULT + source, "-pxdist", "-n1", "-ppytest_cov.plugin", "--cov=.")
    result.stdout.fnmatch_lines(["test_inner.py * 100%"])


def test_strict_checks_fault_and_recover(run_pytest):
    source = """
        def test_reads_past_the_end(cuda_stream):
            array = DeviceArray.zeros(4, "f4")
            simulator.access(array.data_ptr(), 20, cuda_stream)
        def test_reads_it_all(cuda_stream):
            array = DeviceArray.zeros(4, "f4")
            simulator.access(array.data_ptr(), 16, cuda_stream)
        def test_keeps_a_pointer(cuda_stream):
            with DeviceArray.zeros(5, "i2") as array:
                pointer = array.data_ptr()
            simulator.access(pointer, 2, cuda_stream)
        def test_reads_past_a_librarys_buffer(cuda_device, cuda_stream):
            buffer = cuda_device.allocate(512, stream=cuda_stream)
            simulator.access(int(buffer.handle), 513, cuda_stream)
    """
    options = ["--devarray-checks=strict", "--devarray-allocator", "-rfE", "-pxdist", "-n1"]
    result = run_pytest(source, *options)
    result.assert_outcomes(passed=1, failed=3)
    for name, array in [
        ("test_reads_past_the_end", "float32[4]"),
        ("test_keeps_a_pointer", "int16[5]"),
        ("test_reads_past_a_librarys_buffer", "uint8[512]"),
    ]:
        assert f"{array}, allocated at test_inner.py:" in reports(result)[name]


@pytest.mark.parametrize("uses_devarray", [True, False])
def test_a_fault_before_devarray_has_used_the_gpu(pytester, uses_devarray):
    pytester.makepyfile(f"""
        import pytest
        from cuda.core import Device
        from devarray import simulator

        @pytest.mark.parametrize("_", range(2))
        def test_faults(_):
            Device().set_current()
            simulator.access(8, 4, Device().default_stream)
        def test_innocent({"cuda_stream" * uses_devarray}): pass
    """)
    if uses_devarray:
        pytester.runpytest_subprocess("-pxdist", "-n1").assert_outcomes(failed=2, passed=1)
    else:
        pytester.runpytest_subprocess().assert_outcomes(passed=3)
