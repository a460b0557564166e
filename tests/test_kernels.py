"""Each kind of bug, from real kernels, with its correct twin."""

import numpy as np
import pytest
from cuda.core import LaunchConfig, Program, ProgramOptions, launch
from support import HERE

import devarray
from devarray import DeviceArray, MemoryCheckError
from devarray.testing import HoldTimeoutWarning, assert_array_equal, hold

pytestmark = pytest.mark.real_gpu
HOST = np.arange(1, 1001, dtype="f4")


def launcher(device, source):
    code = Program(source, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin")

    def run(name, x, y, stream):
        config = LaunchConfig(grid=4, block=256)
        launch(stream, config, code.get_kernel(name), x, y, np.int32(HOST.size))

    return run


@pytest.fixture(scope="module")
def run(cuda_device):
    return launcher(cuda_device, (HERE / "kernels.cu").read_text())


def ordinary_test(run, kernel, stream, launch_stream=None):
    x = DeviceArray.from_numpy(HOST, readonly=True, stream=stream)
    y = DeviceArray.empty(HOST.shape, HOST.dtype, stream=stream)
    run(kernel, x.data_ptr(), y.data_ptr(), launch_stream or stream)
    assert_array_equal(y, 2 * HOST)
    devarray.check()


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        ("skips_the_last", r"1 of 1000 elements was never written: \[999\]"),
        ("assumes_zero", "1000 of 1000 elements differ"),
        ("writes_past_end", "1 byte was written past the end"),
        ("writes_before", "1 byte was written before the start"),
        ("copies_too_many", r"past the end.*\(element 1000\)"),
        ("reads_past_end", r"\[999\]: nan"),
        ("overwrites_input", "to read-only float32"),
    ],
)
def test_an_ordinary_test_catches_the_bug(run, kernel, report, cuda_stream):
    for _ in range(3):
        ordinary_test(run, "correct", cuda_stream)
        with pytest.raises(AssertionError, match=report):
            ordinary_test(run, kernel, cuda_stream)


def test_dropped_scratch_may_be_used_but_not_overrun(run, cuda_stream):
    x = DeviceArray.from_numpy(HOST)
    run("correct", x.data_ptr(), DeviceArray.empty(1000, "f4").data_ptr(), cuda_stream)
    devarray.check()
    run("correct", x.data_ptr(), DeviceArray.empty(999, "f4").data_ptr(), cuda_stream)
    with pytest.raises(MemoryCheckError, match="past the end"):
        devarray.check()


def test_a_write_after_close(run, cuda_stream):
    x = DeviceArray.from_numpy(HOST)
    with DeviceArray.empty(1000, "f4") as y:
        pointer = y.data_ptr()
        run("correct", x.data_ptr(), pointer, cuda_stream)
    devarray.check()
    with DeviceArray.empty(1000, "f4") as y:
        pointer = y.data_ptr()
    run("correct", x.data_ptr(), pointer, cuda_stream)
    with pytest.raises(MemoryCheckError, match="after close"):
        devarray.check()


@pytest.mark.filterwarnings("error::devarray.testing.HoldTimeoutWarning")
def test_a_launch_on_the_wrong_stream(run, cuda_stream, cuda_any_stream):
    ordinary_test(run, "correct", cuda_stream)
    with hold(cuda_stream):
        ordinary_test(run, "correct", cuda_stream)
    with hold(cuda_stream), pytest.raises(AssertionError, match="1000 of 1000 elements differ"):
        ordinary_test(run, "correct", cuda_stream, cuda_any_stream)


def test_loading_a_kernel_during_a_hold_does_not_hang(cuda_device, cuda_stream):
    fresh = launcher(cuda_device, (HERE / "kernels.cu").read_text())
    with pytest.warns(HoldTimeoutWarning), hold(cuda_stream, timeout=0.3):
        ordinary_test(fresh, "correct", cuda_stream)


def test_a_library_that_keeps_its_argument(run_pytest):
    source = """
        from test_kernels import HOST, run
        cache = []

        @pytest.mark.parametrize("keeps", [True, False])
        def test_it(keeps, run, cuda_stream):
            x, y = DeviceArray.from_numpy(HOST), DeviceArray.empty(1000, "f4")
            run("correct", x.data_ptr(), y.data_ptr(), cuda_stream)
            cache.extend([x] * keeps)
    """
    run_pytest(source, "--devarray-leaks").assert_outcomes(passed=1, failed=1)


def test_a_faulting_kernel_fails_its_own_test(run_pytest):
    source = """
        from test_kernels import run
        def test_faults(run, cuda_stream): run("correct", 8, 8, cuda_stream)
    """
    result = run_pytest(source)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*left a CUDA error pending*"])


def test_dropping_during_graph_capture(cuda_device):
    arrays = [DeviceArray.zeros(size, "u1") for size in (8, 1 << 20)]
    builder = cuda_device.create_graph_builder().begin_building(mode="global")
    arrays.clear()
    assert builder.end_building().complete() is not None
