import os
import re

import numpy as np
import pytest
from support import DTYPES, memset, run_python, same, sample

from devarray import DeviceArray, MemoryCheckError
from devarray.testing import assert_array_equal

XDIST = pytest.mark.parametrize("workers", [[], ["-pxdist", "-n2"]], ids=["serial", "xdist"])


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv("DEVARRAY_SIMULATE", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def outcomes(result):
    """{test name: [each outcome other than passing]} from a run with -rfE."""
    found = {}
    for outcome, name in re.findall(r"^(FAILED|ERROR) \S+::(\w+)", str(result.stdout), re.M):
        found.setdefault(name, []).append(outcome)
    return found


def test_a_suite_that_does_not_use_devarray_imports_nothing_heavy(pytester, no_gpu):
    pytester.makepyfile("""
        import sys, pytest
        @pytest.mark.parametrize("turn", range(2))
        def test_light(turn):
            assert "devarray.pytest_plugin" in sys.modules
            assert not {"numpy", "cuda.core", "cuda.bindings"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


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


@pytest.mark.simulated
@pytest.mark.parametrize("fixture", ["", "cuda_stream", "cuda_held_stream"])
def test_a_pending_cuda_error_fails_the_test_that_left_it(run_pytest, fixture):
    source = f"""
        @pytest.mark.needs_gpu
        def test_faults({fixture}):
            Device().set_current()
            cuda_stream = Device().create_stream()
            address = ok(cu.cuMemAlloc(64))
            memset(address, 0, 64, cuda_stream)
            ok(cu.cuMemFreeAsync(address, 1))
            ok(cu.cuStreamSynchronize(1))
        def test_on_the_host(): pass
        def test_later(cuda_stream): pass
    """
    result = run_pytest(source, "-rfE")
    assert outcomes(result) == {"test_faults": ["FAILED"], "test_later": ["ERROR"]}
    result.stdout.fnmatch_lines(["*left a CUDA error pending: CUDA_ERROR_ILLEGAL_ADDRESS*"])
    result.stdout.fnmatch_lines(["*unusable since test_inner.py::test_faults*"])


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


@pytest.mark.parametrize("option", ["--devarray-checks=off", "-odevarray_checks=off"])
def test_checks_off(run_pytest, option):
    source = """
        def test_exact(cuda_device):
            array = DeviceArray.empty(5, "u1")
            assert cu.cuMemGetAddressRange(array.data_ptr())[2] == 5
    """
    result = run_pytest(source, option, "--devarray-simulate")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["devarray: *checks off"])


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
    result.stdout.fnmatch_lines(["*past the end of uint8*", "*Found at the end of the run*"])


@XDIST
def test_leaks(run_pytest, workers):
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
    result = run_pytest(source, "--devarray-leaks", "-rfE", *workers)
    failed = ["test_leaks", "test_leaks_a_capsule_of_a_fixture", "test_fails"]
    assert outcomes(result) == {name: ["FAILED"] for name in failed}
    result.stdout.fnmatch_lines(["leak: int32[[]7[]] is still alive*", "*: result = DeviceArray*"])
    run_pytest(source, *workers).assert_outcomes(failed=1, passed=7)


@pytest.mark.parametrize("dtype", DTYPES[::3], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (2, 3, 4)], ids=str)
def test_any_layout_keeps_the_values(cuda_any_layout, shape, dtype, cuda_stream):
    host = sample(shape, dtype)
    same(cuda_any_layout(host, stream=cuda_stream, readonly=True).to_numpy(), host)


def test_any_layout_gives_each_layout(request, cuda_any_layout):
    array = cuda_any_layout(np.ones((2, 3), "f4"))
    assert (array.strides, array.data_ptr() % 256) == {
        "c-order": ((12, 4), 0),
        "f-order": ((4, 8), 0),
        "gaps": ((24, 8), 0),
        "reversed": ((-12, -4), 20),
        "element-aligned": ((12, 4), 4),
    }[request.node.callspec.id]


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


@XDIST
@pytest.mark.parametrize("installed", [False, True])
def test_as_cupy(run_pytest, pytester, workers, installed, tmp_path, monkeypatch):
    if installed:
        (tmp_path / "cupy.py").write_text("raise SystemExit('the real one')")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    pytester.makeconftest("import cupy; assert cupy.__name__ == 'devarray.cupy'")
    source = """
        import importlib.util, subprocess, sys
        import cupy.cuda.runtime, cupy.linalg, cupy.testing
        from cupy.cuda import runtime
        from cupy.lib.stride_tricks import as_strided
        cp = pytest.importorskip("cupy", minversion="13")

        def test_it_is_ours():
            assert cp is devarray.cupy and runtime is devarray.cupy.cuda.runtime
            assert importlib.util.find_spec("cupy")
            with pytest.raises(ImportError, match="cupyx needs CuPy's compiler.*SciPy"):
                import cupyx.scipy

        def test_child():
            code = "from cupy.random import rand; print(type(rand(2)).__module__)"
            assert subprocess.check_output([sys.executable, "-c", code]) == b"devarray.cupy\\n"

        def test_checks_apply():
            array = cp.zeros(1, "i4")
            runtime.memset(array.data.ptr, 0, 8)
    """
    result = run_pytest(source, "--devarray-as-cupy", "-rfE", *workers)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["devarray: *standing in for cupy", "*allocated at*cp.zeros*"])


def test_as_cupy_leaves_no_trace_and_refuses_to_come_second(pytester):
    pytester.makepyfile("import cupy.cuda\ndef test_it(): pass")
    script = """
        import contextlib, importlib.util, os, sys, types, pytest, devarray.cupy
        state = lambda: (os.environ.get("PYTHONPATH"), importlib.util.find_spec("cupy"))
        before = state()
        options = ["--devarray-as-cupy", "-Wignore"]
        assert pytest.main(options) == 0
        assert state() == before and "cupy.cuda" not in sys.modules
        sys.modules["cupy"] = types.ModuleType("cupy")
        with contextlib.redirect_stderr(sys.stdout):
            assert pytest.main(options) == pytest.ExitCode.USAGE_ERROR
    """
    assert "the real CuPy is already imported" in run_python(script, imports=False)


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
