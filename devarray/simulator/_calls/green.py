"""Green contexts, and the multiprocessor resources that they are made of."""

import ctypes
from dataclasses import dataclass

from devarray.simulator._abi import Int, get32, put32, put64
from devarray.simulator._calls.streams import new_stream
from devarray.simulator._driver import PER_THREAD_STREAM, Driver
from devarray.simulator._model import MULTIPROCESSORS
from devarray.simulator._scheduler import Context
from devarray.simulator._status import Status, require

# CUdevResource: its size, the type of a set of multiprocessors, and where their count lies.
_RESOURCE_SIZE, _SM_TYPE, _SM_COUNT = 144, 1, 96
_GROUP_PARAMETERS_SIZE = 64
_PARTITION = 8


@dataclass(eq=False)
class _Description:
    multiprocessors: int


@dataclass(eq=False)
class _Green:
    """A green context under its other handle, the CUgreenCtx."""

    context: Context
    multiprocessors: int


def _green(d: Driver, context: Context) -> _Green | None:
    things = list(d.objects.values()) if context.parent else []
    return next((t for t in things if isinstance(t, _Green) and t.context is context), None)


def _put_resource(out: int, count: int, kind: int = _SM_TYPE) -> None:
    require(kind == _SM_TYPE, Status.INVALID_RESOURCE_TYPE)
    if out:
        ctypes.memset(out, 0, _RESOURCE_SIZE)
        put32(out, _SM_TYPE if count else 0)
        for position, value in enumerate((count, _PARTITION, _PARTITION)):
            put32(out + _SM_COUNT + 4 * position, value)


def _count(resource: int) -> int:
    require(get32(resource) == _SM_TYPE, Status.INVALID_RESOURCE_TYPE)
    return get32(resource + _SM_COUNT)


def cuDeviceGetDevResource(d: Driver, device: Int, out: int, kind: Int) -> None:
    d.device(device)
    _put_resource(out, MULTIPROCESSORS, kind)


def cuCtxGetDevResource(d: Driver, context: int, out: int, kind: Int) -> None:
    green = _green(d, d.context(context))
    _put_resource(out, green.multiprocessors if green else MULTIPROCESSORS, kind)


def cuGreenCtxGetDevResource(d: Driver, green: int, out: int, kind: Int) -> None:
    _put_resource(out, d.lookup(green, _Green).multiprocessors, kind)


def cuStreamGetDevResource(d: Driver, stream: int, out: int, kind: Int) -> None:
    cuCtxGetDevResource(d, d.handle(d.stream(stream).context), out, kind)


def cuDevSmResourceSplitByCount(
    d: Driver, out: int, groups: int, resource: int, rest: int, flags: Int, minimum: Int
) -> None:
    total = _count(resource)
    require(minimum <= total, Status.INVALID_RESOURCE_CONFIGURATION)
    each = min(total, -(-max(minimum, 1) // _PARTITION) * _PARTITION)
    made = min(get32(groups), total // each) if out else total // each
    put32(groups, made)
    _put_groups(out, [each] * made, rest, total)


def cuDevSmResourceSplit(
    d: Driver, out: int, groups: Int, resource: int, rest: int, flags: Int, parameters: int
) -> None:
    total = _count(resource)
    counts: list[int] = []
    for group in range(groups):
        wanted, left = parameters + group * _GROUP_PARAMETERS_SIZE, total - sum(counts)
        count = get32(wanted) or left - left % _PARTITION  # 0 asks for as many as there are
        require(0 < count <= left, Status.INVALID_RESOURCE_CONFIGURATION)
        put32(wanted, count)
        counts.append(count)
    _put_groups(out, counts, rest, total)


def _put_groups(out: int, counts: list[int], rest: int, total: int) -> None:
    for group, count in enumerate(counts if out else ()):
        _put_resource(out + group * _RESOURCE_SIZE, count)
    _put_resource(rest, total - sum(counts))


def cuDevResourceGenerateDesc(d: Driver, out: int, resources: int, count: Int) -> None:
    total = sum(_count(resources + index * _RESOURCE_SIZE) for index in range(count))
    require(0 < total <= MULTIPROCESSORS, Status.INVALID_RESOURCE_CONFIGURATION)
    put64(out, d.handle(_Description(total)))


def cuGreenCtxCreate(d: Driver, out: int, description: int, device: Int, flags: Int) -> None:
    count = d.lookup(description, _Description).multiprocessors
    primary = d.primaries[d.device(device).ordinal]
    d.retained.add(primary)
    put64(out, d.handle(_Green(Context(d.scheduler, device, primary), count)))


def cuGreenCtxDestroy(d: Driver, green: int) -> None:
    d.forget(d.lookup(green, _Green)).context.destroyed = True


def cuCtxFromGreenCtx(d: Driver, out: int, green: int) -> None:
    put64(out, d.handle(d.lookup(green, _Green).context))


def cuGreenCtxStreamCreate(d: Driver, out: int, green: int, flags: Int, priority: Int) -> None:
    require(flags == 1)  # CU_STREAM_NON_BLOCKING
    put64(out, new_stream(d, d.lookup(green, _Green).context, flags, priority))


def cuStreamGetGreenCtx(d: Driver, stream: int, out: int) -> None:
    green = _green(d, d.stream(stream).context)
    put64(out, d.handle(green) if green else 0)


def cuStreamGetCtx_v2(d: Driver, stream: int, out: int, green: int) -> None:
    context = d.stream(stream).context
    require(not context.parent or stream != PER_THREAD_STREAM, Status.INVALID_HANDLE)
    put64(out, d.handle(context.root))
    cuStreamGetGreenCtx(d, stream, green)
