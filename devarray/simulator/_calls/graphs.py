"""Capturing a graph, and launching it."""

import ctypes
import threading

from devarray.simulator._abi import HostFunction, Int, get32, get64, put32, put64
from devarray.simulator._capture import RELAXED, Capture, invalidate
from devarray.simulator._counted import Counted
from devarray.simulator._driver import Driver
from devarray.simulator._graphs import Executable, Graph
from devarray.simulator._status import Refusal, Status, require

# CUstreamCaptureStatus
_NOT_CAPTURING, _ACTIVE, _INVALIDATED = range(3)
_AUTO_FREE_ON_LAUNCH = 1
_USER_OBJECT_MOVE = 1


def cuThreadExchangeStreamCaptureMode(d: Driver, mode: int) -> None:
    wanted = get32(mode)
    require(wanted <= RELAXED)
    put32(mode, d.captures.thread.mode)
    d.captures.thread.mode = wanted


def cuStreamBeginCapture(d: Driver, handle: int, mode: Int) -> None:
    stream = d.stream(handle)
    require(mode <= RELAXED)
    require(stream is not stream.context.legacy, Status.STREAM_CAPTURE_UNSUPPORTED)
    require(not d.captures.of(stream), Status.ILLEGAL_STATE)
    d.captures.active.append(Capture(stream, mode))


def cuStreamEndCapture(d: Driver, handle: int, out: int) -> None:
    stream = d.stream(handle)
    put64(out, 0)
    capture = d.captures.of(stream)
    if not capture:
        raise Refusal(Status.ILLEGAL_STATE)
    if stream is not capture.origin:
        invalidate([capture], Status.STREAM_CAPTURE_UNMATCHED)
    here = capture.thread is threading.current_thread()
    require(here or capture.mode == RELAXED, Status.STREAM_CAPTURE_WRONG_THREAD)
    d.captures.active.remove(capture)
    if not (capture.valid and capture.is_joined()):
        _destroy(d, capture.graph)
        require(capture.valid, Status.STREAM_CAPTURE_INVALIDATED)
        raise Refusal(Status.STREAM_CAPTURE_UNJOINED)
    put64(out, d.handle(capture.graph))


def cuStreamIsCapturing(d: Driver, stream: int, status: int) -> None:
    cuStreamGetCaptureInfo_v3(d, stream, status, 0, 0, 0, 0, 0)


def cuStreamGetCaptureInfo(
    d: Driver, stream: int, status: int, id_out: int, graph: int, nodes: int, count: int
) -> None:
    cuStreamGetCaptureInfo_v3(d, stream, status, id_out, graph, nodes, 0, count)


def cuStreamGetCaptureInfo_v3(
    d: Driver, handle: int, status: int, id_out: int, graph: int, nodes: int, edges: int, count: int
) -> None:
    stream = d.stream(handle)
    require(not d.captures.blocking(stream), Status.STREAM_CAPTURE_IMPLICIT)
    capture = d.captures.of(stream)
    put32(status, _NOT_CAPTURING if not capture else _ACTIVE if capture.valid else _INVALIDATED)
    if not (capture and capture.valid):
        return
    tips = capture.tips[stream]
    put64(id_out, capture.id)
    put64(graph, d.handle(capture.graph))
    put64(count, len(tips))
    if nodes:
        # The handles, then as many CUgraphEdgeData, whose default is 8 zero bytes.
        answer = (ctypes.c_uint64 * (2 * len(tips)))(*map(d.handle, tips))
        capture.answers[stream] = answer
        put64(nodes, ctypes.addressof(answer))
        put64(edges, ctypes.addressof(answer) + 8 * len(tips))


def cuGraphGetNodes(d: Driver, graph: int, out: int, count: int) -> None:
    nodes = d.lookup(graph, Graph).nodes
    if out:
        room = get64(count)
        nodes = nodes[:room]
        for position in range(room):
            put64(out + 8 * position, d.handle(nodes[position]) if position < len(nodes) else 0)
    put64(count, len(nodes))


def _destroy(d: Driver, graph: Graph) -> None:
    for node in graph.nodes:
        d.forget(node)
    d.forget(graph).destroy()


def cuGraphDestroy(d: Driver, handle: int) -> None:
    graph = d.lookup(handle, Graph)
    require(all(c.graph is not graph for c in d.captures.active), Status.ILLEGAL_STATE)
    _destroy(d, graph)


def cuGraphInstantiateWithFlags(d: Driver, out: int, graph: int, flags: int) -> None:
    put64(out, d.handle(Executable(d.lookup(graph, Graph), bool(flags & _AUTO_FREE_ON_LAUNCH))))


def cuGraphInstantiateWithParams(d: Driver, out: int, graph: int, parameters: int) -> None:
    result = parameters + 24
    put32(result, 1)  # CUDA_GRAPH_INSTANTIATE_ERROR, which stays if the next line refuses
    cuGraphInstantiateWithFlags(d, out, graph, get64(parameters))
    put32(result, 0)


def cuGraphUpload(d: Driver, executable: int, stream: int) -> None:
    d.lookup(executable, Executable)
    d.captures.forbid_on(d.stream(stream))


def cuGraphLaunch(d: Driver, executable: int, stream: int) -> None:
    cuGraphUpload(d, executable, stream)
    d.lookup(executable, Executable).launch(d.stream(stream))


def cuGraphExecDestroy(d: Driver, executable: int) -> None:
    d.forget(d.lookup(executable, Executable)).graph.destroy()


def cuUserObjectCreate(d: Driver, out: int, pointer: int, destroy: int, count: Int) -> None:
    def release() -> None:
        d.forget(thing)
        HostFunction(destroy)(pointer)

    require(count)
    thing = Counted(release)
    thing.hold(count - 1)
    put64(out, d.handle(thing))


def cuUserObjectRetain(d: Driver, thing: int, count: Int) -> None:
    d.lookup(thing, Counted).hold(count)


def cuUserObjectRelease(d: Driver, thing: int, count: Int) -> None:
    d.lookup(thing, Counted).drop(count)


def cuGraphRetainUserObject(d: Driver, graph: int, handle: int, count: Int, flags: Int) -> None:
    held, thing = d.lookup(graph, Graph).held, d.lookup(handle, Counted)
    held += [thing] * count
    thing.hold(0 if flags & _USER_OBJECT_MOVE else count)


def cuGraphReleaseUserObject(d: Driver, graph: int, handle: int, count: Int) -> None:
    held, thing = d.lookup(graph, Graph).held, d.lookup(handle, Counted)
    require(held.count(thing) >= count)
    for _ in range(count):
        held.remove(thing)
    thing.drop(count)
