"""--devarray-leaks."""

import re
from xml.etree import ElementTree

import pytest
from plugin_support import RERUNS, outcomes

LEAKY = """
        cache = []
        def test_leaks(cuda_device): cache.append(DeviceArray.zeros(1, "u1"))
"""


@pytest.mark.parametrize(
    "options", [[], RERUNS, [*RERUNS, "-pxdist", "-n2"]], ids=["once", "reruns", "xdist"]
)
def test_leaks(run_pytest, options):
    source = """
        cache = []
        pytestmark = pytest.mark.needs_gpu

        @pytest.fixture(scope="module")
        def shared(): return DeviceArray.zeros(1, "u1")
        @pytest.fixture
        def argument(): return DeviceArray.zeros(1, "u1")
        @pytest.fixture
        def holder(): return []

        def test_leaks():
            result = DeviceArray.zeros(7, "i4")
            cache.append(result[1:])
        def test_leaks_a_capsule_of_a_fixture(argument): cache.append(argument.__dlpack__())
        def test_fails():
            array = DeviceArray.zeros(1, "u1")
            assert False
        def test_fixtures(request, argument, holder):
            holder.append(DeviceArray.zeros(1, "u1"))
            cache.append(request.getfixturevalue("shared"))
        @pytest.fixture(scope="session")
        def table():
            made = {}
            return lambda size: made.setdefault(size, DeviceArray.zeros(size, "u1"))
        def test_caching_fixture(table): table(3)
        def test_cycle():
            cycle = [DeviceArray.from_dlpack(DeviceArray.zeros(1, "u1"))]
            cycle += cycle, cycle[0].data_ptr()
        def test_closed():
            with DeviceArray.zeros(1, "u1") as array:
                cache.append(array)
        class TestAttribute:
            def test_self(self): self.array = DeviceArray.zeros(1, "u1")
    """
    result = run_pytest(source, "--devarray-leaks", "-rfE", *options)
    failed = ["test_leaks", "test_leaks_a_capsule_of_a_fixture", "test_fails"]
    assert outcomes(result) == {name: ["FAILED"] for name in failed}
    result.stdout.fnmatch_lines(["leak: int32[[]7[]] is still alive*", "*: result = DeviceArray*"])
    result.assert_outcomes(failed=3, passed=5)


def test_leaks_pass_without_the_option(run_pytest):
    run_pytest(LEAKY).assert_outcomes(passed=1)


def test_other_plugins_get_each_report_once_and_in_order(run_pytest, pytester):
    pytester.makeconftest("""
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_logreport(report):
            print(f"<{report.when} {report.outcome}>")
            return (yield)
        def pytest_runtest_logfinish(): print("<finish>")
    """)
    result = run_pytest(
        LEAKY + "        def test_next(): pass",
        "--devarray-leaks",
        "-x",
        "--show-capture=no",
        "--junitxml=r",
    )
    events = ["setup passed", "call failed", "teardown passed", "finish"]
    assert re.findall("<(.*)>", str(result.stdout)) == events
    (case,) = ElementTree.parse(pytester.path / "r").iter("testcase")
    assert "leak: uint8[1]" in case.find("failure").text


def test_what_teardown_lets_go_of_is_no_leak(run_pytest):
    source = """
        import sys, unittest
        pytestmark = pytest.mark.needs_gpu
        slot, attempts = None, []

        def test_patches(monkeypatch):
            monkeypatch.setattr(sys.modules[__name__], "slot", DeviceArray.zeros(1, "u1"))
        def test_flaky():
            array = DeviceArray.zeros(1, "u1")
            attempts.append(1)
            assert len(attempts) > 1
        class Case(unittest.TestCase):
            def setUp(self): self.array = DeviceArray.zeros(1, "u1")
            def test_it(self): pass
    """
    run_pytest(source, "--devarray-leaks", *RERUNS).assert_outcomes(passed=3)


def test_a_doctests_last_value_is_no_leak(run_pytest):
    source = """
        cache = []
        def shows():
            '''
            >>> DeviceArray.zeros(1, "u1")  # doctest: +ELLIPSIS
            <DeviceArray ...>
            '''
        def leaks():
            '''
            >>> cache.append(DeviceArray.zeros(1, "u1"))
            '''
    """
    result = run_pytest(source, "--devarray-leaks", "--doctest-modules")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED *::test_inner.leaks*"])


def test_an_interrupted_teardown_loses_no_report(run_pytest):
    source = """
        @pytest.fixture
        def array(cuda_device):
            yield DeviceArray.zeros(1, "u1")
            pytest.exit("enough")
        def test_it(array): pass
    """
    run_pytest(source, "--devarray-leaks").assert_outcomes(passed=1)


def test_a_wider_fixture_owns_the_buffers_that_it_keeps_and_no_others(run_pytest):
    source = """
        cache = []
        @pytest.fixture(scope="session")
        def resource(cuda_device): return devarray.CheckedMemoryResource()
        @pytest.fixture(scope="session")
        def workspace(): return []

        def test_keeps(resource, workspace):
            workspace.extend(resource.allocate(size) for size in (0, 7, 8))
            workspace[1].close()
        def test_leaks(resource, workspace): cache.append(resource.allocate(9))
    """
    assert outcomes(run_pytest(source, "--devarray-leaks", "-rfE")) == {"test_leaks": ["FAILED"]}


def test_a_fixtures_arrays_add_no_work_to_later_tests(run_pytest):
    source = """
        import sys
        lines = []

        @pytest.fixture(scope="module")
        def many(cuda_device): return [DeviceArray.empty(1, "u1") for _ in range(3000)]
        def count(frame, event, argument):
            lines.extend([1] * (event == "line"))
            return count if "devarray" in frame.f_globals["__name__"] else None
        def test_first(many): pass
        def test_starts_counting(many): sys.settrace(count)
        def test_counted(many): DeviceArray.zeros(1, "u1").data_ptr()
        def test_last(many):
            sys.settrace(None)
            print("lines", len(lines))
    """
    result = run_pytest(source, "--devarray-leaks", "-s")
    result.assert_outcomes(passed=4)
    assert 100 < int(re.search(r"lines (\d+)", str(result.stdout))[1]) < 3000
