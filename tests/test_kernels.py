"""Each kind of bug, from real kernels, with its correct twin."""

import re

import numpy as np
import pytest
from cuda.bindings import driver as cu
from kernel_support import Kernels, kernels
from plugin_support import reports
from support import memcpy, ok

import devarray
from devarray import DeviceArray, MemoryCheckError, testing
from devarray.testing import HoldTimeoutWarning, assert_array_equal, hold

HOST = np.arange(1, 1001, dtype="f4")
MATRIX = HOST[:40].reshape(5, 8)
ONE_WORKER = ["-p", "xdist", "-n1"]


def launcher(kernels):
    def run(name, x, y, stream, *sizes):
        kernels.launch(name, stream, x, y, *sizes or [np.int32(HOST.size)], grid=4, block=256)

    return run


@pytest.fixture(scope="module")
def run(cuda_device):
    return launcher(kernels)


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
        with pytest.raises((AssertionError, MemoryCheckError), match=report):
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


def test_loading_a_kernel_during_a_hold_does_not_hang(cuda_stream):
    fresh = launcher(Kernels())
    with pytest.warns(HoldTimeoutWarning), hold(cuda_stream, timeout=0.3):
        ordinary_test(fresh, "correct", cuda_stream)


def test_a_kept_argument_and_a_fault_each_fail_their_own_test(run_pytest):
    source = """
        from test_kernels import HOST, run
        cache = []

        @pytest.mark.parametrize("keeps", [True, False])
        def test_library(keeps, run, cuda_stream):
            x, y = DeviceArray.from_numpy(HOST), DeviceArray.empty(1000, "f4")
            run("correct", x.data_ptr(), y.data_ptr(), cuda_stream)
            cache.extend([x] * keeps)

        def test_faults(run, cuda_stream): run("correct", 8, 8, cuda_stream)
    """
    result = run_pytest(source, "--devarray-leaks")
    result.assert_outcomes(passed=1, failed=2)
    assert failures(result) == {"library[True]", "faults"}
    assert "ILLEGAL_ADDRESS: a kernel" in reports(result)["test_faults"]


def test_dropping_during_graph_capture(cuda_device):
    arrays = [DeviceArray.zeros(size, "u1") for size in (8, 1 << 20)]
    builder = cuda_device.create_graph_builder().begin_building(mode="global")
    arrays.clear()
    assert builder.end_building().complete() is not None


def failures(result):
    """The names of the tests that failed, which must be all that went wrong."""
    assert not result.parseoutcomes().keys() & {"errors", "skipped"}
    return set(re.findall(r"^FAILED \S+::test_(\S+)", str(result.stdout), re.M))


# Strict checks. A fault ruins the context, so those that cause one run in a child.


@pytest.mark.parametrize("kernel", ["discards_the_next", "discards_the_prior"])
def test_default_checks_cannot_see_a_discarded_read(run, kernel, cuda_stream):
    ordinary_test(run, kernel, cuda_stream)


def kept_pointer_test(run, lose, stream, late):
    x, y = DeviceArray.from_numpy(HOST), DeviceArray.empty(1000, "f4")
    arguments = "correct", x.data_ptr(), y.data_ptr(), stream
    run(*arguments)
    if lose == "close":
        x.close()
    else:
        del x
        y.to_numpy()
    if late:
        run(*arguments)
    assert_array_equal(y, 2 * HOST)


@pytest.mark.parametrize(
    ("level", "strays", "losses"),
    [
        ("strict", ["discards_the_next", "wraps_an_index"], ["close", "drop"]),
        ("strict-start", ["discards_the_prior"], []),
    ],
    ids=["strict", "strict-start"],
)
def test_strict_checks_add_faults_that_cost_one_test_each(run_pytest, level, strays, losses):
    # `correct` follows a fault. The last test faults too, which saves starting one more worker.
    found_by_default = ["skips_the_last", "writes_past_end", "writes_before", "overwrites_input"]
    calls = {
        kernel: f"ordinary_test(run, '{kernel}', cuda_stream)"
        for kernel in ["writes_far_away", "correct", *found_by_default, *strays]
    }
    for lose in losses:
        calls[f"before_{lose}"] = f"kept_pointer_test(run, '{lose}', cuda_stream, late=False)"
        calls[f"after_{lose}"] = f"kept_pointer_test(run, '{lose}', cuda_stream, late=True)"
    source = "from test_kernels import kept_pointer_test, ordinary_test, run\n" + "".join(
        f"def test_{name}(run, cuda_stream): {call}\n" for name, call in calls.items()
    )
    result = run_pytest(source, f"--devarray-checks={level}", *ONE_WORKER)
    faults = ["writes_far_away", *strays, *(f"after_{lose}" for lose in losses)]
    assert failures(result) == {*faults, *found_by_default}
    assert result.parseoutcomes()["passed"] == 1 + len(losses)
    report = r"(?s)ILLEGAL_ADDRESS: a kernel.*= DeviceArray\.from_numpy.*compute-sanitizer"
    for name in faults:
        assert re.search(report, reports(result)[f"test_{name}"]), name


# Matrices and layouts


def matrix_test(run, kernel, stream, upload=DeviceArray.from_numpy, host=MATRIX):
    x, y = upload(host), upload(np.zeros_like(host))
    strides = np.array([*x.strides, *y.strides], "i8") // host.itemsize
    run(kernel, x.data_ptr(), y.data_ptr(), stream, *np.int32(host.shape), *strides)
    assert_array_equal(y, 2 * host)


@pytest.mark.parametrize(
    ("kernel", "report"),
    [("writes_row_before", "before the start"), ("writes_row_after", "past the end")],
)
def test_guards_cover_a_whole_row(run, kernel, report, cuda_stream):
    wide = HOST.reshape(2, 500)
    matrix_test(run, "strided", cuda_stream, host=wide)
    with pytest.raises(MemoryCheckError, match=rf"4 bytes .* {report} of float32\[2, 500\]"):
        matrix_test(run, kernel, cuda_stream, host=wide)


@pytest.mark.parametrize("layout", ["gaps", "padded-rows", "far-apart"])
def test_a_write_between_elements(run, layout, cuda_stream):
    def upload(host):
        return testing.with_layout(host, layout)

    matrix_test(run, "strided", cuda_stream, upload)
    with pytest.raises(MemoryCheckError, match=r"4 bytes .* float32\[5, 8\]"):
        matrix_test(run, "clears_the_padding", cuda_stream, upload)


def test_each_layout_bug_fails_in_its_own_layouts(run_pytest):
    bugs = {
        "assumes_dense_rows": ["padded-rows", "far-apart"],
        "has_32_bit_offsets": ["far-apart"],
        "checks_only_y": ["first-misaligned"],
        "checks_only_x": ["rest-misaligned"],  # last, as a test after a fault needs a new worker
    }
    source = "from test_kernels import matrix_test, run\n" + "".join(
        f"def test_{kernel}(run, cuda_stream, cuda_any_layout):\n"
        f"    matrix_test(run, '{kernel}', cuda_stream, cuda_any_layout)\n"
        for kernel in ["strided", "vectorised", *bugs]
    )
    result = run_pytest(source, *ONE_WORKER)
    assert failures(result) == {f"{bug}[{layout}]" for bug in bugs for layout in bugs[bug]}
    result.stdout.fnmatch_lines(["*MISALIGNED_ADDRESS: a kernel*"])


# Graph capture


def captured_test(run, stream, side, steps):
    """Capture y = 2x and z = 2y, the second on a side stream that is forked and joined."""
    x = DeviceArray.from_numpy(HOST, readonly=True)
    y, z = DeviceArray.empty(1000, "f4"), DeviceArray.empty(1000, "f4")
    actions = {
        "first": lambda: run("correct", x.data_ptr(), y.data_ptr(), stream),
        "fork": lambda: side.wait(stream),
        "second": lambda: run("correct", y.data_ptr(), z.data_ptr(), side),
        "join": lambda: stream.wait(side),
        "wait": stream.sync,
        "allocate": lambda: ok(cu.cuMemAlloc(256)),
        "stray": lambda: run("correct", x.data_ptr(), z.data_ptr(), side),
    }
    with testing.capture(stream):
        for step in steps.split():
            actions[step]()
    assert_array_equal(z, 4 * HOST)


@pytest.mark.parametrize(
    ("steps", "report"),
    [
        ("first wait", "waited on the host"),
        ("first allocate", "made a call that capture forbids"),
        ("first fork second", "left a side stream unjoined"),
        ("stray", "nothing was recorded, so the code did its work on some other stream"),
        ("first stray", "some other stream\n.* changed before the replay"),
    ],
)
def test_capture_names_the_cause(run, steps, report, cuda_stream_factory):
    stream, side = cuda_stream_factory(), cuda_stream_factory()
    captured_test(run, stream, side, "first fork second join")
    with pytest.raises(AssertionError, match=report):
        captured_test(run, stream, side, steps)
    ordinary_test(run, "correct", stream)
    captured_test(run, stream, side, "first fork second join")


# The library's own memory


def library_test(run, kernel, stream, resource):
    """The library computes in scratch of its own, and frees that with its work still queued."""
    x, y = DeviceArray.from_numpy(HOST), DeviceArray.empty(1000, "f4")
    scratch = resource.allocate(HOST.nbytes, stream=stream)
    run(kernel, x.data_ptr(), int(scratch.handle), stream)
    memcpy(y.data_ptr(), int(scratch.handle), HOST.nbytes, stream)
    scratch.close(stream)
    assert_array_equal(y, 2 * HOST)
    devarray.check()


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        ("skips_the_last", "1 of 1000 elements"),
        ("assumes_zero", "1000 of 1000 elements differ"),
        ("writes_past_end", r"(?s)past the end.*scratch = resource\.allocate"),
        ("writes_before", r"(?s)before the start.*scratch = resource\.allocate"),
    ],
)
def test_a_checked_resource_catches_the_bug_in_scratch(run, kernel, report, cuda_stream):
    resource = devarray.CheckedMemoryResource()
    for _ in range(3):
        library_test(run, "correct", cuda_stream, resource)
        with pytest.raises((AssertionError, MemoryCheckError), match=report):
            library_test(run, kernel, cuda_stream, resource)


def test_the_allocator_option_checks_the_devices_resource(run_pytest):
    source = """
        from test_kernels import library_test, run

        @pytest.mark.parametrize("kernel", ["correct", "assumes_zero", "writes_past_end"])
        def test_kernel(kernel, run, cuda_device, cuda_stream):
            library_test(run, kernel, cuda_stream, cuda_device.memory_resource)
    """
    result = run_pytest(source, "--devarray-allocator")
    assert failures(result) == {"kernel[assumes_zero]", "kernel[writes_past_end]"}
    result.stdout.fnmatch_lines(["*past the end*", "*scratch = resource.allocate*"])


def test_the_allocator_option_places_scratch_strictly(run_pytest):
    source = """
        from test_kernels import HOST, run

        @pytest.mark.parametrize("kernel", ["correct", "discards_the_next"])
        def test_kernel(kernel, run, cuda_device, cuda_stream):
            scratch = cuda_device.memory_resource.allocate(4096, stream=cuda_stream)
            y = DeviceArray.empty(1024, "f4")
            run(kernel, int(scratch.handle), y.data_ptr(), cuda_stream, np.int32(1024))
            scratch.close(cuda_stream)
    """
    result = run_pytest(source, "--devarray-allocator", "--devarray-checks=strict")
    assert failures(result) == {"kernel[discards_the_next]"}
    result.stdout.fnmatch_lines(["*ILLEGAL_ADDRESS: a kernel*"])


@pytest.mark.needs_gpu(kernels=True)
def test_the_allocator_option_checks_real_cupy(run_pytest):
    pytest.importorskip("cupy")
    source = """
        import cupy as cp
        from test_kernels import HOST, run

        @pytest.mark.parametrize("kernel", ["correct", "assumes_zero", "writes_past_end"])
        def test_kernel(kernel, run, cuda_device):
            x = cp.asarray(HOST)
            y = cp.empty(1000, "f4")
            run(kernel, x.data.ptr, y.data.ptr, cuda_device.default_stream)
            cuda_device.sync()
            cp.testing.assert_array_equal(y, 2 * HOST)
    """
    result = run_pytest(source, "--devarray-allocator")
    assert failures(result) == {"kernel[assumes_zero]", "kernel[writes_past_end]"}
    result.stdout.fnmatch_lines(["*past the end*", "*y = cp.empty*"])
