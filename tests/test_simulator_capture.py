"""Stream capture: what is recorded, how it replays, and what spoils it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import LEGACY_DEFAULT_STREAM, GraphMemoryResource
from simulator_support import PAGE, allocated, attribute, grant, map_page, mapped_pages, status
from support import memcpy, memset, ok, peek

from devarray import simulator

pytestmark = pytest.mark.simulated
GLOBAL, THREAD_LOCAL, RELAXED = map(cu.CUstreamCaptureMode, range(3))
UNSUPPORTED, INVALIDATED = "STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED"


@pytest.fixture
def address():
    with allocated(8) as address:
        yield address


@pytest.fixture
def streams(cuda_stream_factory, address):
    """Two non-blocking streams and a blocking one, which must all work after the test."""
    made = cuda_stream_factory(), cuda_stream_factory(), cuda_stream_factory(nonblocking=False)
    yield made
    for stream in made:
        cu.cuStreamEndCapture(stream.handle)  # after a failure
    for value, stream in enumerate([*made, LEGACY_DEFAULT_STREAM], 100):
        memset(address, value, 1, stream)
        assert peek(address, 1, stream)[0] == value


def begin(stream, mode=GLOBAL):
    ok(cu.cuStreamBeginCapture(stream.handle, mode))


def end(stream):
    result = cu.cuStreamEndCapture(stream.handle)
    if not result[0]:
        ok(cu.cuGraphDestroy(result[1]))
    return status(result)


def executable(stream, flags=0):
    graph = ok(cu.cuStreamEndCapture(stream.handle))
    instance = ok(cu.cuGraphInstantiate(graph, flags))
    ok(cu.cuGraphDestroy(graph))
    return instance


def state(stream):
    return ok(cu.cuStreamIsCapturing(stream.handle)).name.rpartition("_")[2]


def elsewhere(device, function):
    with ThreadPoolExecutor(1, initializer=device.set_current) as pool:
        return pool.submit(function).result()


def test_captured_work_runs_at_each_launch_and_not_before(address, streams):
    main, side, _ = streams
    begin(main)
    memcpy(address + 1, address, 1, main)
    side.wait(main)
    memcpy(address + 2, address + 1, 1, side)
    simulator.access(address, 8, side)
    assert (state(main), state(side)) == ("ACTIVE", "ACTIVE")
    ids = [int(cu.cuStreamGetCaptureInfo(stream.handle)[2]) for stream in (main, side)]
    assert ids[0] == ids[1]
    main.wait(side)
    graph = ok(cu.cuStreamEndCapture(main.handle))
    assert (state(main), state(side), ok(cu.cuGraphGetNodes(graph))) == ("NONE", "NONE", 3)
    instance = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    memset(address, 1, 1, main)
    assert peek(address, 3, main) == b"\1\0\0"
    for value in (2, 3):
        memset(address, value, 1, main)
        ok(cu.cuGraphLaunch(instance, main.handle))
        assert peek(address + 2, 1, side)[0] != value
        assert peek(address, 3, main) == bytes([value] * 3)
    ok(cu.cuGraphExecDestroy(instance))


def test_a_missing_edge_lets_the_consumer_go_first(address, streams):
    main, side, _ = streams
    begin(main)
    side.wait(main)
    memset(address, 1, 1, main)
    memcpy(address + 1, address, 1, side)
    main.wait(side)
    ok(cu.cuGraphLaunch(executable(main), main.handle))
    assert peek(address, 2, main) == b"\1\0"


def test_a_launch_follows_the_graphs_previous_one(address, streams):
    main, side, _ = streams
    memset(address, 1, 1, main)
    begin(main)
    memcpy(address + 2, address + 1, 1, main)
    memcpy(address + 1, address, 1, main)
    instance = executable(main)
    for stream in (main, side):
        ok(cu.cuGraphLaunch(instance, stream.handle))
    assert peek(address, 3, side) == b"\1\1\1"


def test_a_captured_upload_reads_its_source_at_the_launch(address, streams):
    main, source = streams[0], np.ones(1, "u1")
    begin(main)
    ok(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, 1, main.handle))
    source[0] = 2
    ok(cu.cuGraphLaunch(executable(main), main.handle))
    assert peek(address, 1, main) == b"\2"


def test_cuda_cores_graph_builder(address, streams, cuda_device):
    main, called = streams[0], []
    free = cu.cuMemGetInfo()[1]
    builder = main.create_graph_builder().begin_building("global")
    scratch = GraphMemoryResource(cuda_device).allocate(2, stream=builder)
    left, right = builder.split(2)
    memset(int(scratch.handle), 1, 1, left.stream)
    memset(int(scratch.handle) + 1, 2, 1, right.stream)
    type(builder).join(left, right)
    memcpy(address, scratch.handle, 2, main)
    scratch.close(builder)
    builder.callback(lambda: called.append(True))
    graph = builder.end_building().complete()
    builder.close()
    graph.upload(main)
    graph.launch(main)
    graph.launch(main)
    graph.close()
    assert not called
    assert (peek(address, 2, main), called) == (b"\1\2", [True] * 2)
    assert cu.cuMemGetInfo()[1] == free


def test_a_captured_allocation_outlives_its_launch_until_it_is_freed(address, streams):
    main = streams[0]
    begin(main)
    made = int(ok(cu.cuMemAllocAsync(1, main.handle)))
    memset(made, 7, 1, main)
    assert status(cu.cuMemFreeAsync(address, main.handle)) == "INVALID_VALUE"
    instance = executable(main)
    ok(cu.cuGraphLaunch(instance, main.handle))
    assert status(cu.cuGraphLaunch(instance, main.handle)) == "INVALID_VALUE"
    ok(cu.cuMemFreeAsync(made, main.handle))
    ok(cu.cuGraphLaunch(instance, main.handle))
    ok(cu.cuGraphExecDestroy(instance))
    assert peek(made, 1, main) == b"\7"
    ok(cu.cuMemFreeAsync(made, main.handle))


def test_an_external_event_is_recorded_by_the_launch(address, streams):
    main, side, _ = streams
    event = ok(cu.cuEventCreate(0))
    assert status(cu.cuEventRecordWithFlags(event, main.handle, 1)) == "ILLEGAL_STATE"
    begin(main)
    memset(address, 1, 1, main)
    ok(cu.cuEventRecordWithFlags(event, main.handle, 1))
    ok(cu.cuGraphLaunch(executable(main), main.handle))
    ok(cu.cuStreamWaitEvent(side.handle, event, 0))
    assert peek(address, 1, side) == b"\1"


UNSAFE = {
    "cuStreamSynchronize": lambda x: (x.side,),
    "cuStreamQuery": lambda x: (x.side,),
    "cuEventSynchronize": lambda x: (x.event,),
    "cuEventQuery": lambda x: (x.event,),
    "cuMemAlloc": lambda x: (8,),
    "cuMemHostAlloc": lambda x: (8, 0),
    "cuMemAllocManaged": lambda x: (8, 1),
    "cuMemAllocAsync": lambda x: (8, x.side),
    "cuMemFree": lambda x: (x.plain,),
    "cuMemFreeHost": lambda x: (x.pinned,),
    "cuMemFreeAsync": lambda x: (x.pooled, x.side),
    "cuMemPoolTrimTo": lambda x: (x.pool, 0),
    "cuMemPoolSetAccess": lambda x: (x.pool, grant(0), 1),
    "cuMemPoolGetAttribute": lambda x: (x.pool, cu.CUmemPool_attribute(4)),
}


@pytest.mark.parametrize("name", UNSAFE)
@pytest.mark.parametrize(
    ("begun", "own", "same_thread", "allowed"),
    [
        (GLOBAL, GLOBAL, True, False),
        (GLOBAL, GLOBAL, False, False),
        (GLOBAL, THREAD_LOCAL, True, False),
        (GLOBAL, THREAD_LOCAL, False, True),
        (GLOBAL, RELAXED, True, True),
        (THREAD_LOCAL, GLOBAL, True, False),
        (THREAD_LOCAL, GLOBAL, False, True),
        (RELAXED, GLOBAL, True, True),
    ],
    ids=lambda value: str(int(value)),
)
def test_the_modes_decide_on_unsafe_calls(
    name, begun, own, same_thread, allowed, streams, cuda_device
):
    main, side, _ = streams
    things = SimpleNamespace(
        side=side.handle,
        event=ok(cu.cuEventCreate(0)),
        plain=ok(cu.cuMemAlloc(8)),
        pinned=ok(cu.cuMemAllocHost(8)),
        pooled=ok(cu.cuMemAllocAsync(8, side.handle)),
        pool=ok(cu.cuDeviceGetMemPool(0)),
    )

    def call():
        previous = ok(cu.cuThreadExchangeStreamCaptureMode(own))
        result = getattr(cu, name)(*UNSAFE[name](things))
        assert ok(cu.cuThreadExchangeStreamCaptureMode(previous)) == own
        return status(result)

    begin(main, begun)
    outcome = call() if same_thread else elsewhere(cuda_device, call), end(main)
    assert outcome == (("SUCCESS", "SUCCESS") if allowed else (UNSUPPORTED, INVALIDATED))


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED], ids=int)
@pytest.mark.parametrize("name", ["cuCtxSynchronize", "cuStreamSynchronize", "cuStreamQuery"])
def test_waiting_for_the_capturing_stream_spoils_it_in_every_mode(
    name, mode, address, streams, cuda_device
):
    main = streams[0]

    def call():
        ok(cu.cuThreadExchangeStreamCaptureMode(RELAXED))
        return cu.cuCtxSynchronize() if "Ctx" in name else getattr(cu, name)(main.handle)

    begin(main, mode)
    assert status(elsewhere(cuda_device, call)) == UNSUPPORTED
    assert state(main) == "INVALIDATED"
    assert status(cu.cuMemsetD8Async(address, 1, 1, main.handle)) == INVALIDATED
    assert end(main) == INVALIDATED


def test_other_streams_mappings_and_queries_work_outside_the_graph(address, streams):
    main, side, _ = streams
    host = np.zeros(1, "u1")
    with mapped_pages(1) as page:
        begin(main)
        memset(address, 4, 1, LEGACY_DEFAULT_STREAM)
        side.wait(LEGACY_DEFAULT_STREAM)
        ok(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, 1, side.handle))
        ok(cu.cuMemUnmap(page, PAGE))
        map_page(page)
        assert (host[0], attribute(address, "RANGE_SIZE")) == (4, 8)
        assert ok(cu.cuGraphGetNodes(ok(cu.cuStreamEndCapture(main.handle)))) == 0


def test_an_event_from_outside_breaks_the_isolation(streams):
    main, side, _ = streams
    event = side.record()
    begin(main, RELAXED)
    assert status(cu.cuStreamWaitEvent(main.handle, event.handle, 0)) == "STREAM_CAPTURE_ISOLATION"
    assert end(main) == INVALIDATED


def test_the_legacy_stream_is_unusable_while_a_blocking_stream_captures(address, streams):
    blocking = streams[2]
    begin(blocking, RELAXED)
    assert status(cu.cuStreamIsCapturing(1)) == "STREAM_CAPTURE_IMPLICIT"
    assert state(blocking) == "ACTIVE"
    assert status(cu.cuMemsetD8Async(address, 1, 1, 1)) == "STREAM_CAPTURE_IMPLICIT"
    assert end(blocking) == INVALIDATED


def test_a_forked_stream_must_be_joined(address, streams):
    main, side, _ = streams
    begin(main)
    side.wait(main)
    memset(address, 1, 1, side)
    main.wait(side)
    memset(address, 2, 1, side)
    assert end(main) == "STREAM_CAPTURE_UNJOINED"


@pytest.mark.parametrize("call", [cu.cuEventQuery, cu.cuEventSynchronize], ids=["query", "wait"])
def test_the_host_cannot_watch_a_captured_event(call, streams):
    begin(streams[0], RELAXED)
    event = streams[0].record()
    assert (status(call(event.handle)), end(streams[0])) == ("CAPTURED_EVENT", INVALIDATED)


def test_only_a_relaxed_capture_ends_on_another_thread(streams, cuda_device):
    main = streams[0]
    begin(main, THREAD_LOCAL)
    assert elsewhere(cuda_device, lambda: end(main)) == "STREAM_CAPTURE_WRONG_THREAD"
    end(main)
    begin(main, RELAXED)
    assert elsewhere(cuda_device, lambda: end(main)) == "SUCCESS"


def test_captures_begin_and_end_on_one_stream_and_never_merge(streams):
    main, side, _ = streams
    assert status(cu.cuStreamBeginCapture(1, GLOBAL)) == UNSUPPORTED
    assert end(main) == "ILLEGAL_STATE"
    begin(main)
    assert status(cu.cuStreamBeginCapture(main.handle, GLOBAL)) == "ILLEGAL_STATE"
    side.wait(main)
    assert (end(side), end(main)) == ("STREAM_CAPTURE_UNMATCHED", INVALIDATED)
    begin(main)
    begin(side)
    event = side.record()
    assert status(cu.cuStreamWaitEvent(main.handle, event.handle, 0)) == "STREAM_CAPTURE_MERGE"
    assert (end(side), end(main)) == (INVALIDATED, INVALIDATED)
