"""Primary and created contexts, each thread's stack of them, and peer access."""

import contextlib

from devarray.simulator._abi import Int, put32, put64
from devarray.simulator._calls.events import Event
from devarray.simulator._driver import Driver
from devarray.simulator._model import HIGHEST_PRIORITY
from devarray.simulator._scheduler import Context, Stream
from devarray.simulator._status import Refusal, Status, require


def cuDevicePrimaryCtxRetain(d: Driver, out: int, device: Int) -> None:
    context = d.primaries[d.device(device).ordinal]
    d.retained.add(context)
    put64(out, d.handle(context))


def cuDevicePrimaryCtxGetState(d: Driver, device: Int, flags: int, active: int) -> None:
    put32(active, d.primaries[d.device(device).ordinal] in d.retained)
    put32(flags, 0)


def cuDevicePrimaryCtxReset(d: Driver, device: Int) -> None:
    context = d.primaries[d.device(device).ordinal]
    _clear(d, context)
    d.retained.discard(context)


def _clear(d: Driver, context: Context) -> None:
    """Destroy what belongs to `context`. Pools and mapped memory belong to none."""
    with contextlib.suppress(Refusal):
        context.finish()
    for thing in list(d.objects.values()):
        if isinstance(thing, Stream | Event) and thing.context is context:
            d.forget(thing)
    for region in d.regions.owned_by(context):
        d.regions.release(region)
    d.captures.active = [c for c in d.captures.active if c.origin.context is not context]
    context.peers.clear()


def cuCtxCreate(d: Driver, out: int, flags: Int, device: Int) -> None:
    context = Context(d.scheduler, d.device(device).ordinal)
    d.thread.contexts.append(context)
    put64(out, d.handle(context))


def cuCtxCreate_v3(d: Driver, out: int, affinity: int, count: Int, flags: Int, device: Int) -> None:
    cuCtxCreate(d, out, flags, device)


def cuCtxCreate_v4(d: Driver, out: int, parameters: int, flags: Int, device: Int) -> None:
    cuCtxCreate(d, out, flags, device)


def cuCtxDestroy(d: Driver, handle: int) -> None:
    context = d.lookup(handle, Context)
    require(context.root not in d.primaries, Status.INVALID_CONTEXT)
    require(not context.destroyed, Status.CONTEXT_IS_DESTROYED)
    _clear(d, context)
    context.destroyed = True
    if d.thread.contexts[-1:] == [context]:
        d.thread.contexts.pop()


def cuCtxGetCurrent(d: Driver, out: int) -> None:
    stack = d.thread.contexts
    put64(out, d.handle(stack[-1]) if stack else 0)


def cuCtxSetCurrent(d: Driver, context: int) -> None:
    d.thread.contexts[-1:] = [d.lookup(context, Context)] if context else []


def cuCtxPushCurrent(d: Driver, context: int) -> None:
    d.thread.contexts.append(d.lookup(context, Context))


def cuCtxPopCurrent(d: Driver, out: int) -> None:
    require(d.thread.contexts, Status.INVALID_CONTEXT)
    put64(out, d.handle(d.thread.contexts.pop()))


def cuCtxGetDevice(d: Driver, out: int) -> None:
    put32(out, d.context().ordinal)


def cuCtxGetDevice_v2(d: Driver, out: int, context: int) -> None:
    put32(out, d.context(context).ordinal)


def cuCtxGetId(d: Driver, context: int, out: int) -> None:
    put64(out, d.context(context).id)


def cuCtxSynchronize(d: Driver) -> None:
    cuCtxSynchronize_v2(d, 0)


def cuCtxSynchronize_v2(d: Driver, handle: int) -> None:
    context = d.context(handle)
    d.captures.forbid_in(context)
    d.captures.forbid_unsafe_call()
    context.finish()


def cuCtxGetStreamPriorityRange(d: Driver, least: int, greatest: int) -> None:
    d.context()
    put32(least, 0)
    put32(greatest, HIGHEST_PRIORITY)


def cuCtxEnablePeerAccess(d: Driver, handle: int, flags: Int) -> None:
    context, peer = d.context().root, d.lookup(handle, Context).root
    require(not flags)
    require(peer is not context, Status.INVALID_CONTEXT)
    require(peer.ordinal != context.ordinal, Status.PEER_ACCESS_UNSUPPORTED)
    require(peer not in context.peers, Status.PEER_ACCESS_ALREADY_ENABLED)
    context.peers.add(peer)


def cuCtxDisablePeerAccess(d: Driver, handle: int) -> None:
    context, peer = d.context().root, d.lookup(handle, Context).root
    require(peer in context.peers, Status.PEER_ACCESS_NOT_ENABLED)
    context.peers.remove(peer)
