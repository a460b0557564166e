"""--devarray-allocator."""

import os

import pytest
from plugin_support import XDIST, outcomes, reports
from support import run_python

# The parts of CuPy that the option uses, with CuPy's signatures.
FAKE_CUPY = """
from types import SimpleNamespace
from cuda.core import Device

def pool(size): raise AssertionError("CuPy's own allocator")
allocator = pool

def set_allocator(function=None):
    global allocator
    allocator = function

cuda = SimpleNamespace(
    set_allocator=set_allocator,
    get_allocator=lambda: allocator,
    alloc=lambda size: allocator(size),
    runtime=SimpleNamespace(getDevice=lambda: Device().device_id),
    UnownedMemory=lambda ptr, size, owner, device_id=-1: SimpleNamespace(**locals()),
    MemoryPointer=lambda mem, offset: SimpleNamespace(mem=mem, ptr=mem.ptr + offset),
)
"""
THROUGH_CUPY = """
    import cupy
    def test_poison(cuda_stream):
        memory = cupy.cuda.alloc(8)
        assert np.isnan(np.frombuffer(peek(memory.ptr, 8, cuda_stream), "f4")).all()
    def test_fits(cuda_stream):
        memory = cupy.cuda.alloc(8)
        memset(memory.ptr, 0, 8, cuda_stream)
        assert cupy.cuda.alloc(0).ptr == 0
    def test_overruns(cuda_stream):
        memory = cupy.cuda.alloc(8)
        memset(memory.ptr, 0, 9, cuda_stream)
"""


@pytest.fixture
def fake_cupy(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text(FAKE_CUPY, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def assert_only_the_overrun_fails(result, passed):
    assert outcomes(result) == {"test_overruns": ["FAILED"]}
    result.assert_outcomes(passed=passed, failed=1)
    assert "1 byte was written past the end" in reports(result)["test_overruns"]
    assert "allocated at test_inner.py:" in reports(result)["test_overruns"]


@XDIST
def test_cuda_core_allocates_checked_memory_on_every_thread(run_pytest, workers):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        def library(stream, written):
            Device().set_current()
            with Device().allocate(8, stream=stream) as scratch:
                memset(int(scratch.handle), 0, written, stream)

        def test_fits(cuda_stream): library(cuda_stream, 8)
        def test_overruns(cuda_stream):
            ThreadPoolExecutor().submit(library, cuda_stream, 9).result()
        def test_each_device(cuda_device):
            for device in Device.get_all_devices():
                assert isinstance(device.memory_resource, devarray.CheckedMemoryResource)
                assert device.memory_resource.device_id == device.device_id
        def test_our_own_arrays(cuda_device):
            for size in (10, 10 << 20):
                assert not DeviceArray.zeros(size, "u1").to_numpy().any()
        def test_a_suites_choice_wins(cuda_device, monkeypatch):
            from cuda.core import DeviceMemoryResource
            monkeypatch.setattr(cuda_device, "memory_resource", DeviceMemoryResource(0))
            assert type(Device().memory_resource) is DeviceMemoryResource
            with pytest.raises(TypeError, match="assign a cuda.core.MemoryResource"):
                cuda_device.memory_resource = None
    """
    assert_only_the_overrun_fails(run_pytest(source, "--devarray-allocator", "-rfE", *workers), 4)


@pytest.mark.parametrize("options", [[], ["--devarray-allocator"]])
def test_the_option_changes_no_verdict(run_pytest, options):
    source = """
        def test_a_capturing_stream_is_refused(cuda_device, cuda_stream):
            builder = cuda_device.create_graph_builder().begin_building("relaxed")
            for stream in (builder, builder.stream):
                with pytest.raises(RuntimeError, match="capturing stream"):
                    cuda_device.allocate(8, stream=stream)
            builder.end_building()
        def test_no_stream_is_refused(cuda_device):
            with pytest.raises(TypeError):
                cuda_device.allocate(8, stream=None)
        def test_the_pool_answers(cuda_device):
            resource = cuda_device.memory_resource
            assert int(resource.handle) == int(ok(cu.cuDeviceGetMemPool(cuda_device.device_id)))
            assert resource.attributes.release_threshold > 0 and not resource.is_ipc_enabled
    """
    run_pytest(source, *options).assert_outcomes(passed=3)


def test_cupy_allocates_checked_memory(run_pytest, fake_cupy):
    result = run_pytest(THROUGH_CUPY, "-odevarray_allocator=true", "-rfE", "--devarray-leaks")
    assert_only_the_overrun_fails(result, 2)


@pytest.mark.needs_gpu(kernels=True)
def test_the_real_cupy_allocates_checked_memory(run_pytest):
    pytest.importorskip("cupy")
    source = """
    def test_arithmetic(cuda_device):
        with cupy.cuda.Stream(non_blocking=True):
            assert cupy.isnan(cupy.empty(100, "f4")).all()
            assert cupy.arange(100).sum() == 4950
    """
    result = run_pytest(THROUGH_CUPY + source, "--devarray-allocator", "-rfE")
    assert_only_the_overrun_fails(result, 3)


def test_the_stand_in_keeps_its_own_allocator(run_pytest):
    source = "import cupy\ndef test_it(): assert cupy.arange(4).sum() == 6"
    run_pytest(source, "--devarray-allocator", "--devarray-as-cupy").assert_outcomes(passed=1)


def test_it_imports_neither_library(pytester, fake_cupy, monkeypatch):
    monkeypatch.delenv("DEVARRAY_SIMULATE", raising=False)
    pytester.makepyfile("""
        import sys
        def test_it(): assert not {"numpy", "cuda.core", "cupy"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess("--devarray-allocator").assert_outcomes(passed=1)


@pytest.mark.parametrize("before", ["pass", "import cupy, cuda.core"])
def test_both_are_undone_at_the_end(pytester, fake_cupy, before):
    pytester.makepyfile("""
        import cupy, cuda.core, devarray
        def test_it():
            assert cupy.allocator is not cupy.pool
            assert isinstance(cuda.core.Device().memory_resource, devarray.CheckedMemoryResource)
    """)
    script = f"""
        import sys, pytest, devarray
        {before}
        finders = sys.meta_path[:]
        assert pytest.main(["--devarray-allocator", "-Wignore"]) == 0
        import cupy, cuda.core
        assert cupy.allocator is cupy.pool
        assert not isinstance(cuda.core.Device().memory_resource, devarray.CheckedMemoryResource)
        assert not [f for f in sys.meta_path if f not in finders and "devarray" in repr(f)]
    """
    run_python(script, imports=False)
