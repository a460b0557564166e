"""One test chooses its checks, and no finding is swallowed."""

from plugin_support import outcomes, reports
from test_plugin_findings import FINDING, OVERRUN


def test_a_marker_chooses_the_level_of_one_test(run_pytest):
    source = """
        import os
        from check_support import is_mapped
        pytestmark = pytest.mark.usefixtures("cuda_device")
        def is_strict(array): return not is_mapped(array.data_ptr() + 16)
        def make(): return DeviceArray.zeros(16, "u1")

        @pytest.fixture(scope="module")
        def shared(): return make()
        @pytest.fixture
        def argument(): return make()

        @pytest.mark.devarray(checks="ON")
        def test_on(shared, argument):
            assert is_strict(shared) and not is_strict(argument) and not is_strict(make())
            assert os.environ["DEVARRAY_CHECKS"] == "on"
        def test_the_next_is_strict_again(): assert is_strict(make())

        @pytest.mark.devarray(checks="on")
        class TestNearest:
            def test_class(self): assert not is_strict(make())
            @pytest.mark.devarray(checks="strict")
            def test_method(self): assert is_strict(make())
            @pytest.mark.devarray(leaks=False)
            def test_keys_combine(self): assert not is_strict(make())

        @pytest.mark.devarray(checks="lax")
        def test_bad_level(): pass
        @pytest.mark.devarray(leak=True)
        def test_bad_name(): pass
        @pytest.mark.devarray("on")
        def test_unnamed(): pass
        @pytest.mark.needs_gpu(kernels=True)
        def test_kernels(): assert not simulator.installed_devices()

        cache = []
        @pytest.mark.devarray(leaks=True)
        def test_leaks(): cache.append(make())
        def test_may_keep(): cache.append(make())
    """
    result = run_pytest(source, "--devarray-checks=strict", "--strict-markers", "-rfE")
    errors = {f"test_{name}": ["ERROR"] for name in ("bad_level", "bad_name", "unnamed")}
    assert outcomes(result) == errors | {"test_leaks": ["FAILED"]}
    assert "checks is 'lax'; set it to one of" in reports(result)["test_bad_level"]
    assert "there is no argument 'leak'" in reports(result)["test_bad_name"]
    counted = "devarray: 1 test(s) skipped because the simulator runs no kernels"
    assert (counted in result.outlines) == ("SIMULATED" in str(result.stdout))


def test_a_marker_excuses_a_leak_and_leaves_checks_off(run_pytest):
    source = """
        cache = []
        @pytest.mark.devarray(checks="strict", leaks=False)
        def test_caches(cuda_device):
            cache.append(DeviceArray.zeros(5, "u1"))
            assert cu.cuMemGetAddressRange(cache[0].data_ptr())[2] == 5
        def test_leaks(cuda_device): cache.append(DeviceArray.zeros(5, "u1"))
    """
    result = run_pytest(source, "--devarray-checks=off", "--devarray-leaks", "-rfE")
    assert outcomes(result) == {"test_leaks": ["FAILED"]}


def test_a_finding_fails_the_test_unless_it_is_asked_for_by_name(run_pytest):
    source = """
        from hypothesis import given, settings, strategies

        def library():
            try:
                return overrun().to_numpy()
            except Exception:
                return None

        def test_swallowed_by_a_library(): library()
        def test_taken_for_an_assertion():
            with pytest.raises(AssertionError):
                testing.assert_array_equal(overrun(), 1)
        def test_swallowed_on_a_thread(): ThreadPoolExecutor().submit(library).result()
        def test_swallowed_in_a_pool():
            with ThreadPool(1) as pool:
                pool.apply(library)
        def test_swallowed_after_a_pool():
            with ThreadPool(1) as pool, pytest.raises(KeyError):
                pool.apply(lambda: overrun().to_numpy())
        def test_named():
            with pytest.raises(devarray.MemoryCheckError):
                library()
            try:
                library()
            except devarray.MemoryCheckError:
                pass
        class Case(unittest.TestCase):
            def test_unittest(self):
                with self.assertRaises(AssertionError):
                    library()
            def test_named_in_unittest(self): self.assertRaises(devarray.MemoryCheckError, library)

        @settings(database=None, derandomize=True, deadline=None)
        @given(strategies.integers(0, 1000))
        def test_hypothesis(count):
            if count > 37:
                library()
    """
    result = run_pytest(OVERRUN + source, "-rfE")
    names = ["swallowed_by_a_library", "taken_for_an_assertion", "swallowed_on_a_thread"]
    names += ["swallowed_in_a_pool", "swallowed_after_a_pool", "unittest", "hypothesis"]
    assert outcomes(result) == {f"test_{name}": ["FAILED"] for name in names}
    assert all(FINDING in text for text in reports(result).values())
    assert "count=38" in reports(result)["test_hypothesis"]
