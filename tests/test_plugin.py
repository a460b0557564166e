import re

import numpy as np
import pytest
from plugin_support import XDIST
from support import DTYPES, memset, same, sample

from devarray import DeviceArray, MemoryCheckError
from devarray.testing import assert_array_equal, with_layout


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv("DEVARRAY_SIMULATE", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_a_suite_that_does_not_use_devarray_imports_nothing_heavy(pytester, no_gpu):
    pytester.makepyfile("""
        import sys, pytest
        @pytest.mark.parametrize("turn", range(2))
        def test_light(turn):
            assert "devarray.pytest_plugin" in sys.modules
            assert not {"numpy", "cuda.core", "cuda.bindings.driver"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


def test_a_process_can_run_pytest_twice(pytester):
    pytester.makepyfile("def test_it(cuda_stream): pass")
    result = pytester.runpython_c("import pytest; pytest.main([]); pytest.main([])")
    result.stdout.fnmatch_lines(["*= 1 passed in *"] * 2)


def test_teardown_waits_for_and_closes_streams(run_pytest):
    source = """
        from cuda.core import LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM
        made, events = [], []

        @pytest.fixture
        def busy_stream(cuda_stream_factory):
            stream = cuda_stream_factory(nonblocking=False)
            yield stream
            delay(stream)
            events.append(stream.record())
            stream.close()

        def test_fails(cuda_stream, cuda_stream_factory, busy_stream):
            made.extend([cuda_stream, cuda_stream_factory(priority=-1)])
            assert False

        def test_closes_its_own(cuda_any_stream):
            made.append(cuda_any_stream)
            cuda_any_stream.close()

        def test_afterwards():
            assert len(made) == 6 and all(stream.is_closed for stream in made)
            assert events[0].is_done
            assert not LEGACY_DEFAULT_STREAM.is_closed and not PER_THREAD_DEFAULT_STREAM.is_closed
    """
    run_pytest(source).assert_outcomes(failed=1, passed=5)


def test_cuda_any_stream_gives_each_kind(request, cuda_any_stream):
    kind = request.node.callspec.params["cuda_any_stream"]
    handle = {"legacy-default": 1, "per-thread-default": 2}.get(kind)
    assert int(cuda_any_stream.handle) == handle or (not handle and int(cuda_any_stream.handle) > 2)
    assert cuda_any_stream.is_nonblocking == (kind == "non-blocking")


@pytest.mark.needs_gpu(devices=2)
def test_each_test_starts_on_its_device_and_fixtures_can_be_replaced(run_pytest):
    source = """
        def test_switches(cuda_device):
            Device(1).set_current()

        def test_is_back(cuda_device):
            assert Device().device_id == 0

        class TestTorchStyle:
            @pytest.fixture
            def cuda_device(self): return "cuda"
            @pytest.fixture
            def cuda_stream_factory(self): return None
            def test_stream(self, cuda_stream): assert cuda_stream.device.device_id == 0

        class TestSecondDevice:
            @pytest.fixture
            def cuda_device(self): return Device(1)
            def test_stream(self, cuda_stream): assert cuda_stream.device.device_id == 1
    """
    run_pytest(source).assert_outcomes(passed=4)


NEEDS_A_GPU = """
    def test_fixture(cuda_stream): pass
    @pytest.mark.needs_gpu
    def test_marker(): pass
    @pytest.mark.skip
    @pytest.mark.needs_gpu
    def test_skipped_anyway(): pass
    def test_plain(): pass
"""


@XDIST
def test_without_a_gpu_tests_skip_and_are_counted(run_pytest, no_gpu, workers):
    result = run_pytest(NEEDS_A_GPU, *workers)
    result.assert_outcomes(passed=1, skipped=3)
    result.stdout.fnmatch_lines(["devarray: 2 test(s) skipped because there is no GPU"])


@pytest.mark.parametrize("option", ["--devarray-require-gpu", "-odevarray_require_gpu=true"])
def test_require_gpu(run_pytest, no_gpu, option):
    run_pytest(NEEDS_A_GPU, option).assert_outcomes(passed=1, skipped=1, errors=2)
    result = run_pytest(NEEDS_A_GPU, option, "--devarray-simulate")
    result.stderr.fnmatch_lines(["*asks for a real GPU, but the simulator is on*"])


@XDIST
def test_simulate_shows_in_the_header(run_pytest, no_gpu, workers):
    result = run_pytest(NEEDS_A_GPU, "--devarray-simulate", *workers)
    result.assert_outcomes(passed=3, skipped=1)
    result.stdout.fnmatch_lines(["devarray: SIMULATED driver with 1 device(s), checks on"])


def test_a_broken_driver_fails_instead_of_skipping(run_pytest, no_gpu, driver_path):
    driver_path.write_text("not a library")
    result = run_pytest(NEEDS_A_GPU)
    result.assert_outcomes(passed=1, skipped=1, errors=2)
    result.stdout.fnmatch_lines(["*the CUDA driver does not load*reinstall it"])


def test_needs_gpu_requirements(run_pytest):
    source = """
        needs = pytest.mark.needs_gpu
        @pytest.mark.parametrize("_", [pytest.param(0, marks=mark) for mark in [
            needs(min_cc=(3, 5)), needs(35), needs("3.5"), needs(3.5, 1, 1 << 20),
            needs(min_cc=(99, 0)), needs(990), needs(devices=99), needs(memory=1 << 50),
            needs(cc=1), needs(min_cc="new"),
        ]])
        def test_it(_): pass
    """
    result = run_pytest(source)
    result.assert_outcomes(passed=4, skipped=4, errors=2)
    result.stdout.fnmatch_lines(["devarray: 4 test(s) skipped because the GPU is unsuitable"])


@pytest.mark.parametrize("option", ["--devarray-checks=OFF", "-odevarray_checks=Off"])
def test_checks_off(run_pytest, option):
    source = """
        def test_exact(cuda_device):
            array = DeviceArray.empty(5, "u1")
            assert cu.cuMemGetAddressRange(array.data_ptr())[2] == 5
    """
    result = run_pytest(source, option, "--devarray-simulate")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["devarray: *checks off"])


@pytest.mark.parametrize("dtype", DTYPES[::3], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (2, 3, 4)], ids=str)
def test_any_layout_keeps_the_values(cuda_any_layout, shape, dtype, cuda_stream):
    host = sample(shape, dtype)
    same(cuda_any_layout(host, stream=cuda_stream, readonly=True).to_numpy(), host)


def test_any_layout_gives_each_layout(request, cuda_any_layout):
    name = request.node.callspec.id
    arrays = [cuda_any_layout(np.ones((2, 3), "f4")) for _ in range(3)]
    misaligned = {
        "element-aligned": [True, True, True],
        "first-misaligned": [True, False, False],
        "rest-misaligned": [False, True, True],
    }
    for array, is_misaligned in zip(arrays, misaligned.get(name, [False] * 3), strict=True):
        layout = ["c-order", "element-aligned"][is_misaligned] if name in misaligned else name
        expected = with_layout(np.ones((2, 3), "f4"), layout)
        assert array.strides == expected.strides
        assert array.data_ptr() % 256 == expected.data_ptr() % 256
        assert name not in misaligned or bool(array.data_ptr() % 8) == is_misaligned


def test_a_suite_chooses_among_the_layouts(run_pytest):
    source = """
        @pytest.mark.parametrize("cuda_any_layout", ["Gaps", "far-apart", "wavy"], indirect=True)
        def test_one(cuda_any_layout):
            assert cuda_any_layout(np.ones((1, 3), "f4")).strides[1] == 8

        class TestMany:
            @pytest.fixture(params=["f-order", "rest-misaligned"])
            def cuda_any_layout(self, cuda_any_layout): return cuda_any_layout
            def test_it(self, request, cuda_any_layout):
                flags = cuda_any_layout(np.ones((2, 3))).flags
                assert flags.f_contiguous == (request.node.callspec.id == "f-order")
    """
    result = run_pytest(source, "-rs")
    result.assert_outcomes(passed=3, skipped=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "cuda_any_layout was given 'wavy'; choose from c-order, *, rest-misaligned",
            "SKIPPED * test_inner.py:*far-apart*",
        ]
    )


@XDIST
@pytest.mark.simulated
def test_the_summary_counts_arrays_that_fell_back_to_guards(run_pytest, monkeypatch, workers):
    monkeypatch.delenv("DEVARRAY_SIMULATE")
    source = """
        simulator.install(memory=64 << 20)  # a quarter of it is 8 pages
        @pytest.mark.parametrize("count", [11, 8, 10])
        def test_it(count, cuda_device):
            arrays = [DeviceArray.zeros(1, "u1") for _ in range(count)]
    """
    result = run_pytest(source, "--devarray-checks=Strict", *workers)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["devarray: checks strict", "devarray: 5 array(s) had only guards*"]
    )


def test_any_protocol_gives_one_protocol(request, cuda_any_protocol):
    obj, kind = cuda_any_protocol(np.arange(3)), request.node.callspec.id
    assert not [name for name in dir(obj) if not name.startswith("_")]
    assert hasattr(obj, "__cuda_array_interface__") == (kind == "array-interface")
    assert hasattr(obj, "__dlpack__") == (kind != "array-interface")
    if kind == "dlpack-legacy":
        with pytest.raises(TypeError):
            obj.__dlpack__(max_version=(1, 0))
    if kind == "dlpack-versioned":
        with pytest.raises(BufferError):
            obj.__dlpack__()
    if kind != "array-interface":
        same(DeviceArray.from_dlpack(obj).to_numpy(), np.arange(3))


def test_a_hold_that_times_out_only_warns_even_if_warnings_are_errors(run_pytest):
    source = """
        def test_waits(cuda_stream):
            with testing.hold(cuda_stream, timeout=0.01):
                cuda_stream.sync()
    """
    run_pytest(source, "-Werror").assert_outcomes(passed=1, warnings=1)


@pytest.mark.parametrize("side", ["past the end", "before the start"])
def test_any_layout_has_guards_at_its_edges(cuda_any_layout, side, cuda_stream):
    array = cuda_any_layout(np.zeros(8, "i4"))
    low, high = sorted([array[0].data_ptr(), array[-1].data_ptr()])
    memset(high + 4 if side == "past the end" else low - 1, 0, 1, cuda_stream)
    with pytest.raises(MemoryCheckError, match=side):
        array.to_numpy()


def test_any_protocol_takes_a_readonly_input(cuda_any_protocol):
    assert_array_equal(cuda_any_protocol(np.arange(3), readonly=True), [0, 1, 2])


@pytest.mark.parametrize("source", ["--devarray-checks", "devarray_checks"])
def test_a_bad_check_level_stops_the_run(run_pytest, source):
    result = run_pytest("", f"{source}=loud" if source[0] == "-" else f"-o{source}=loud")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*{source} is 'loud'; set it to *strict*"])


def test_the_option_overrides_the_variable_which_overrides_the_key(run_pytest, monkeypatch):
    monkeypatch.setenv("DEVARRAY_CHECKS", "Off")
    run_pytest("", "-odevarray_checks=on").stdout.fnmatch_lines(["devarray: *checks off"])
    run_pytest("", "--devarray-checks", "On").stdout.fnmatch_lines(["devarray: *checks on"])


@pytest.mark.parametrize("way", ["conftest", "main"])
def test_options_apply_however_the_plugin_is_loaded(pytester, monkeypatch, way):
    monkeypatch.delenv("PYTEST_PLUGINS")
    pytester.makeini("[pytest]\naddopts = --devarray-checks=off")
    pytester.makepyfile("import os\ndef test_it(): assert os.environ['DEVARRAY_CHECKS'] == 'off'")
    if way == "conftest":
        pytester.makeconftest("pytest_plugins = ['devarray.pytest_plugin']")
        script = "import pytest; pytest.main()"
    else:  # as an entry point of an editable install is: not marked for rewriting
        script = "import pytest, devarray.pytest_plugin as plugin; pytest.main([], [plugin])"
    pytester.runpython_c(script).assert_outcomes(passed=1, warnings=0)


def test_a_skip_is_placed_at_the_test(run_pytest, no_gpu):
    result = run_pytest(NEEDS_A_GPU, "-rs")
    result.stdout.fnmatch_lines(["SKIPPED * test_inner.py:?: devarray: no GPU*"] * 2)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["012", "120"]), ("2,0", ["02", "20"]), ("1,-1,0", ["1", "1"])],
)
def test_spread_rotates_the_visible_devices(run_pytest, monkeypatch, visible, expected):
    monkeypatch.setenv("DEVARRAY_SIMULATE", "3")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    source = """
        @pytest.mark.parametrize("faults", [True, False])
        def test_it(faults, cuda_stream):
            print("sees", "".join(device.name[-1] for device in Device.get_all_devices()))
            assert cuda_stream.device.device_id == 0
            if faults:
                simulator.access(8, 4, cuda_stream)
    """
    result = run_pytest(source, "--devarray-spread", "-pxdist", "-n2", "--dist=each", "-rA")
    result.assert_outcomes(passed=2, failed=2)
    # Once for each worker, and once for its replacement.
    assert sorted(re.findall(r"^sees (\d+)", str(result.stdout), re.M)) == sorted(expected * 2)


def test_spread_needs_neither_workers_nor_a_gpu(run_pytest, no_gpu):
    for workers in ([], ["-pxdist", "-n1"]):
        run_pytest(NEEDS_A_GPU, "--devarray-spread", *workers).assert_outcomes(passed=1, skipped=3)


def test_simulate_works_when_no_real_device_is_visible(run_pytest, no_gpu):
    run_pytest("def test_it(cuda_stream): pass", "--devarray-simulate").assert_outcomes(passed=1)


@pytest.mark.parametrize("options", [("--devarray-as-cupy",), ("--devarray-allocator",)])
def test_a_run_ends_well_after_a_test_has_removed_our_finders(options, run_pytest):
    source = """
        import sys

        def test_restores_the_import_system():
            ours = [f for f in sys.meta_path if f.__module__.startswith("devarray.")]
            assert ours
            sys.meta_path[:] = [f for f in sys.meta_path if f not in ours]
    """
    result = run_pytest(source, *options)
    result.assert_outcomes(passed=1)
    assert result.ret == 0
