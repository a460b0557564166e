"""Making, exporting, borrowing and dropping arrays leaves anyone's graph capture valid."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import (
    PER_THREAD_DEFAULT_STREAM,
    LegacyPinnedMemoryResource,
    ManagedMemoryResource,
    StreamOptions,
)
from support import (
    BORROWS,
    Interface,
    borrow,
    delay,
    memcpy,
    memset,
    ok,
    peek,
    run_python,
    same,
    sample,
)
from test_ownership import exposed

import devarray
import devarray.cupy as cp
from devarray import DeviceArray, MemoryCheckError, testing

MODES = pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL", "RELAXED"])
NAMES_THE_CAPTURE = "being captured into a CUDA graph"


@contextlib.contextmanager
def captured(stream, mode="GLOBAL"):
    """Capture as another library would. It must stay valid, and is replayed on the way out."""
    mode = getattr(cu.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode}")
    ok(cu.cuStreamBeginCapture(stream.handle, mode))
    try:
        yield
    finally:
        ended = cu.cuStreamEndCapture(stream.handle)
    executable = ok(cu.cuGraphInstantiate(ok(ended), 0))
    ok(cu.cuGraphLaunch(executable, stream.handle))
    ok(cu.cuGraphExecDestroy(executable))
    ok(cu.cuGraphDestroy(ended[1]))


def nodes_on(stream):
    return ok(cu.cuGraphGetNodes(cu.cuStreamGetCaptureInfo(stream.handle)[3]))


@pytest.fixture(params=["non-blocking", "blocking", "per-thread"])
def stream(request, cuda_device):
    """A stream to capture, which devarray has never seen."""
    if request.param == "per-thread":
        return PER_THREAD_DEFAULT_STREAM
    options = StreamOptions(nonblocking=request.param == "non-blocking")
    return cuda_device.create_stream(options=options)


@pytest.fixture(params=["non-blocking", "blocking", "per-thread"])
def visible(request, cuda_stream_factory):
    """A stream to capture that devarray can ask: a default one, or one that it made."""
    if request.param == "per-thread":
        return PER_THREAD_DEFAULT_STREAM
    return cuda_stream_factory(nonblocking=request.param == "non-blocking")


def copy_on(stream, source):
    """Queue a copy of a contiguous array into a new one."""
    result = DeviceArray.empty(source.shape, source.dtype)
    memcpy(result.data_ptr(), source.data_ptr(), source.nbytes, stream)
    return result


@MODES
@pytest.mark.parametrize("named", [False, True])
def test_arrays_made_during_a_capture_are_ready_and_add_nothing_to_it(named, mode, stream):
    options, pairs = {"stream": stream} if named else {}, []
    with captured(stream, mode):
        for size in (10, 100_000, 700_000):
            host = sample(size, "f4")
            pairs += [
                (DeviceArray.from_numpy(host, readonly=True, **options), host),
                (DeviceArray.zeros(size, "f4", **options), np.zeros(size, "f4")),
                (DeviceArray.full(size, 1j, "c16", **options), np.full(size, 1j)),
            ]
        assert all(array.data_ptr() for array, _ in pairs)
        assert nodes_on(stream) == 0
        results = [copy_on(stream, array) for array, _ in pairs]
    for result, (_, host) in zip(results, pairs, strict=True):
        same(result.to_numpy(), host)


def managed():
    try:
        return ManagedMemoryResource()
    except RuntimeError as error:  # such a pool needs CUDA 13 and a platform that has it
        pytest.skip(str(error))


@pytest.mark.parametrize(
    "kind", ["pinned", "managed", "plain", "threaded", "library", *testing.LAYOUTS]
)
def test_every_kind_of_memory_can_be_made_during_a_capture(kind, stream):
    host = sample((2, 7 << 20 if kind == "threaded" else 500), "u1")
    makers = {"pinned": LegacyPinnedMemoryResource, "managed": managed}
    resource = makers[kind]() if kind in makers else None
    with captured(stream):
        if kind == "library":
            devarray.CheckedMemoryResource().allocate(100, stream=stream).close()
        if kind in testing.LAYOUTS:
            array = testing.with_layout(host, kind)
        elif kind == "plain":
            array = cp.asarray(host)
        else:
            array = DeviceArray.from_numpy(host, memory_resource=resource)
        result = DeviceArray.empty(1, "u1")
        memcpy(result.data_ptr(), array.__cuda_array_interface__["data"][0], 1, stream)
    assert result.to_numpy() == host[0, 0]
    same(array.to_numpy(), host)


@pytest.mark.parametrize("checks", ["on", "off", "strict"])
def test_the_first_array_of_a_process_may_be_made_during_a_capture(checks):
    script = """
        Device().set_current()
        builder = Device().create_graph_builder().begin_building("global")
        source, result = DeviceArray.full(300_000, 7, "u1"), DeviceArray.empty(4, "u1")
        source.__dlpack__(stream=int(builder.stream.handle))
        memcpy(result.data_ptr(), source.data_ptr(), 4, builder.stream)
        del source
        builder.end_building().complete().launch(Device().default_stream)
        print(result.to_numpy())
    """
    assert run_python(script, DEVARRAY_CHECKS=checks) == "[7 7 7 7]\n"


@MODES
@pytest.mark.parametrize("made", ["before", "during"])
def test_a_first_export_to_any_stream(made, mode, stream, cuda_stream_factory):
    streams = [None, stream, cuda_stream_factory(), cuda_stream_factory(nonblocking=False)]
    consumers = [None, -1, 1, 2, *(int(each.handle) for each in streams[1:])]
    cases = [(own, consumer) for own in streams for consumer in ["interface", *consumers]]

    def make():
        return [DeviceArray.full(4, 3, "u1", stream=own) for own, _ in cases]

    arrays = make() if made == "before" else None
    with captured(stream, mode):
        arrays = arrays or make()
        for array, (_, consumer) in zip(arrays, cases, strict=True):
            if consumer == "interface":
                assert array.__cuda_array_interface__["data"][0]
            else:
                array.__dlpack__(stream=consumer)
        results = [copy_on(stream, array) for array in arrays]
    assert all(result.to_numpy().tolist() == [3] * 4 for result in results)


def test_an_export_to_a_capturing_stream_waits_for_the_producer(stream, cuda_stream_factory):
    producer, reader = cuda_stream_factory(), cuda_stream_factory()
    array, result = exposed(4, 0, stream=producer), exposed(4, 0)
    delay(producer)
    memset(array.data_ptr(), 1, 4, producer)
    with captured(stream):
        array.__dlpack__(stream=int(stream.handle))
        memcpy(result.data_ptr(), array.data_ptr(), 4, stream)
    stream.sync()
    assert peek(result.data_ptr(), 4, reader) == b"\1" * 4


@MODES
@pytest.mark.parametrize("way", BORROWS)
def test_borrowing_between_any_streams(way, mode, stream, cuda_stream):
    streams = [None, stream, cuda_stream]
    lenders = [exposed(4, 3, stream=own) for own in streams]
    with captured(stream, mode):
        results = [
            copy_on(stream, borrow(way, lender, stream=own))
            for lender in lenders
            for own in streams
        ]
    assert all(result.to_numpy().tolist() == [3] * 4 for result in results)


@pytest.mark.parametrize("producer", ["capsule", "interface"])
def test_borrowing_from_a_producer_that_names_no_stream(producer, stream, cuda_stream):
    lender = exposed(4, 0)
    old = Interface({**lender.__cuda_array_interface__, "version": 2, "stream": None})
    capsule = lender.__dlpack__(stream=-1)
    delay(cuda_stream)
    memset(lender.data_ptr(), 1, 4, cuda_stream)
    with captured(stream):
        if producer == "capsule":
            borrowed = DeviceArray.from_dlpack(capsule)
        else:
            borrowed = DeviceArray.from_cuda_array_interface(old)
    assert peek(borrowed.data_ptr(), 4, stream) == b"\1" * 4


def test_such_a_borrow_may_be_exported_to_a_capture_that_it_names(stream):
    capsule = exposed(4).__dlpack__(stream=-1)
    with captured(stream):
        result = copy_on(stream, DeviceArray.from_dlpack(capsule, stream=stream))
    assert result.to_numpy().tolist() == [1] * 4


@pytest.mark.parametrize("way", ["own", "interface"])  # DLPack does not name the producer's stream
def test_a_borrow_during_a_capture_still_follows_the_work_before_it(way, stream, cuda_stream):
    lender = exposed(4, 0, stream=stream)
    delay(stream)
    memset(lender.data_ptr(), 1, 4, stream)
    with captured(stream):
        borrowed = borrow(way, lender, stream=cuda_stream)
    assert borrowed.to_numpy(stream=cuda_stream).tolist() == [1] * 4


def test_a_borrow_during_a_capture_leaves_its_lender_ready(stream, cuda_stream):
    lender = exposed(4, stream=stream)
    with captured(stream):
        borrow("own", lender, stream=cuda_stream)
    with testing.hold(cuda_stream, timeout=60):
        held = exposed(4, stream=cuda_stream)
        assert peek(lender.data_ptr(), 4, stream) == b"\1" * 4
        assert peek(held.data_ptr(), 4, stream) != b"\1" * 4


def test_a_failed_allocation_frees_nothing_when_its_traceback_goes(stream, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cu, "cuMemcpyAsync", None)
        with pytest.raises(TypeError) as caught:
            DeviceArray.zeros(1 << 20, "u1")
    with captured(stream):
        del caught
        gc.collect(0)


def test_many_borrows_of_one_large_array(cuda_device):
    lender = exposed(200 << 20)
    builder = cuda_device.create_graph_builder().begin_building("global")
    try:
        results = [copy_on(builder.stream, borrow("interface", lender[:4])) for _ in range(200)]
    finally:
        builder.end_building()
    builder.complete().launch(cuda_device.default_stream)
    assert results[-1].to_numpy().tolist() == [1] * 4


@MODES
def test_what_is_dropped_during_a_capture_is_there_for_the_replay(mode, stream, cuda_device):
    other = cuda_device.create_stream()
    arrays = [exposed(size) for size in (4, 1 << 20)]
    arrays += [exposed(4, memory_resource=LegacyPinnedMemoryResource()), exposed(4, stream=other)]
    arrays += [*(borrow(way, exposed(4)) for way in BORROWS), cp.ones(4, "u1")]
    other.close()
    with captured(stream, mode):
        results = [copy_on(stream, array) for array in arrays]
        arrays.append(arrays)
        del arrays
        gc.collect()
        others = [exposed(size, 2) for size in (4, 1 << 20, 1 << 20)]
    assert all((result.to_numpy() == 1).all() for result in results)
    assert all((array.to_numpy() == 2).all() for array in others)


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_graph_builder_with_a_full_quarantine(mode, cuda_device):
    result = DeviceArray.zeros(1200, "u1")
    for _ in range(1200):
        exposed(4)
    builder = cuda_device.create_graph_builder().begin_building(mode)
    try:
        for index in range(1200):
            source = DeviceArray.full(1 << 20 if index % 300 == 0 else 1, index % 100, "u1")
            memcpy(result.data_ptr() + index, source.data_ptr(), 1, builder.stream)
    finally:
        builder.end_building()
    builder.complete().launch(cuda_device.default_stream)
    assert result.to_numpy().tolist() == [index % 100 for index in range(1200)]


def test_no_limit_breaks_a_capture_that_devarray_can_see():
    script = """
        from test_graph_capture import captured, exposed
        simulator.install(memory=64 << 20)
        Device().set_current()
        stream = Device().create_stream()
        result = DeviceArray.zeros(30, "u1", stream=stream)
        with captured(stream):
            for index in range(30):
                source = exposed(1 << 20, index, stream=stream)
                memcpy(result.data_ptr() + index, source.data_ptr(), 1, stream)
            with pytest.raises(devarray.OutOfMemoryError):
                exposed(40 << 20, stream=stream)
        assert result.to_numpy().tolist() == list(range(30))
        exposed(40 << 20)
    """
    run_python(script, DEVARRAY_SIMULATE="0")


def test_another_thread_may_make_arrays_during_a_global_capture(stream):
    with ThreadPoolExecutor(1) as pool, captured(stream):
        result = copy_on(stream, pool.submit(exposed, 1 << 20).result())
    assert (result.to_numpy() == 1).all()


@MODES
def test_close_on_the_captured_stream_is_only_a_drop(mode, stream):
    source = exposed(4, stream=stream)
    with captured(stream, mode):
        result = copy_on(stream, source)
        source.close()
    assert result.to_numpy().tolist() == [1] * 4


@MODES
def test_close_and_check_during_a_visible_capture_release_nothing(mode, visible):
    source = exposed(4, stream=visible)
    kept = exposed(4, stream=visible)
    with captured(visible, mode):
        result = copy_on(visible, source)
        source.close()
        devarray.check()
        others = [exposed(4, 2) for _ in range(4)]
    assert result.to_numpy().tolist() == kept.to_numpy().tolist() == [1] * 4
    assert others[0].to_numpy().tolist() == [2] * 4


def test_check_during_a_visible_capture_still_finds_damage(visible, cuda_stream):
    array = exposed(4, stream=visible)
    memset(array.data_ptr(), 1, 5, cuda_stream)
    with captured(visible), pytest.raises(MemoryCheckError, match="past the end"):
        devarray.check()


def test_ending_a_hold_leaves_a_capture_valid(stream, cuda_stream):
    with testing.hold(cuda_stream, timeout=60):
        source, scratch = exposed(4, stream=cuda_stream), exposed(4, stream=stream)
        with captured(stream):
            result = copy_on(stream, source)
            scratch.close()
    assert result.to_numpy().tolist() == [1] * 4


WAITS = {
    "to_numpy": lambda array, stream: array.to_numpy(),
    "to_numpy on the stream": lambda array, stream: array.to_numpy(stream=stream),
    "copy_from_host": lambda array, stream: array.copy_from_host(np.zeros(4, "u1"), stream=stream),
    "fill": lambda array, stream: array.fill(0),
    "assignment": lambda array, stream: array.__setitem__(..., array[::-1]),
    "copy": lambda array, stream: array.copy(),
    "to the host": lambda array, stream: np.from_dlpack(array, device="cpu"),
    "assertion": lambda array, stream: testing.assert_array_equal(array, 1),
    "hold": lambda array, stream: testing.hold(stream),
}


@pytest.mark.parametrize("wait", ["to_numpy on the stream", "copy_from_host", "hold"])
def test_a_wait_on_the_captured_stream_is_refused_before_it_does_harm(wait, stream):
    array = exposed(4, stream=stream)
    with captured(stream):
        with pytest.raises(RuntimeError, match=NAMES_THE_CAPTURE):
            WAITS[wait](array, stream)
        result = copy_on(stream, array)
    assert result.to_numpy().tolist() == [1] * 4


@MODES
@pytest.mark.parametrize("wait", WAITS)
def test_every_wait_names_the_capture(wait, mode, stream):
    array = exposed(4)
    with pytest.raises(RuntimeError, match=NAMES_THE_CAPTURE), captured(stream, mode):
        WAITS[wait](array, stream)
    assert array.to_numpy().tolist() == [1] * 4


def test_the_host_cannot_have_managed_memory_during_a_capture(stream):
    array = exposed(4, stream=stream, memory_resource=managed())
    with captured(stream), pytest.raises(RuntimeError, match=NAMES_THE_CAPTURE):
        np.from_dlpack(array, device="cpu", copy=False)


@MODES
def test_a_read_on_another_stream_works_during_a_capture(mode, stream, cuda_stream):
    array = exposed(4, 0, stream=cuda_stream)
    memset(array.data_ptr(), 1, 4, cuda_stream)
    with captured(stream, mode):
        assert array.to_numpy(stream=cuda_stream).tolist() == [1] * 4


def test_the_threads_capture_mode_is_left_as_it_was():
    modes = cu.CUstreamCaptureMode
    before = ok(cu.cuThreadExchangeStreamCaptureMode(modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    try:
        exposed(1 << 20).copy().close()
        with pytest.raises(devarray.OutOfMemoryError):
            DeviceArray.empty(2**50, "u1")
    finally:
        after = ok(cu.cuThreadExchangeStreamCaptureMode(before))
    assert after == modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@pytest.mark.simulated
def test_check_spares_a_capture_on_a_device_that_holds_no_array():
    script = """
        from test_graph_capture import captured, exposed
        Device(0).set_current()
        array = exposed(10)
        Device(1).set_current()
        with captured(Device(1).create_stream()):
            devarray.check()
    """
    assert run_python(script, DEVARRAY_SIMULATE="2") == ""
