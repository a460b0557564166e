"""Driver functions for devices, contexts, streams and events. Parameters follow cuda.h."""

import ctypes
from typing import TYPE_CHECKING

from devarray.simulator._abi import Int, get32, put32, put64
from devarray.simulator._scheduler import Context, Stream, Work
from devarray.simulator._status import Status, require

if TYPE_CHECKING:
    from devarray.simulator._api import Driver

MAX_PITCH = 2**31 - 1
_DISABLE_TIMING = 2
_ATTRIBUTES = {
    1: 1024,  # MAX_THREADS_PER_BLOCK
    10: 32,  # WARP_SIZE
    11: MAX_PITCH,
    16: 1,  # MULTIPROCESSOR_COUNT
    19: 1,  # CAN_MAP_HOST_MEMORY
    41: 1,  # UNIFIED_ADDRESSING
    75: 9,  # COMPUTE_CAPABILITY_MAJOR
    83: 1,  # MANAGED_MEMORY
    89: 1,  # CONCURRENT_MANAGED_ACCESS
    115: 1,  # MEMORY_POOLS_SUPPORTED
    142: 1,  # HOST_NUMA_MEMORY_POOLS_SUPPORTED
    144: 1,  # HOST_MEMORY_POOLS_SUPPORTED
}


class _Event:
    def __init__(self, context: Context, flags: int) -> None:
        self.context, self.flags = context, flags
        self.recorded: list[Work] = []


def cuInit(d: "Driver", flags: Int) -> None:
    d.initialized = True


def cuDriverGetVersion(d: "Driver", out: int) -> None:
    from cuda.bindings.driver import CUDA_VERSION

    put32(out, CUDA_VERSION)


def cuGetErrorName(d: "Driver", status: Int, out: int) -> None:
    require(status in d.error_texts)
    put64(out, ctypes.addressof(d.error_texts[status]))


cuGetErrorString = cuGetErrorName


def cuDeviceGetCount(d: "Driver", out: int) -> None:
    put32(out, len(d.devices))


def cuDeviceGet(d: "Driver", out: int, device: Int) -> None:
    put32(out, d.device(device).ordinal)


def cuDeviceGetName(d: "Driver", out: int, length: Int, device: Int) -> None:
    name = f"Simulated GPU {d.device(device).ordinal}".encode()[: length - 1] + b"\0"
    ctypes.memmove(out, name, len(name))


def cuDeviceGetUuid(d: "Driver", out: int, device: Int) -> None:
    ctypes.memmove(out, (d.device(device).ordinal + 1).to_bytes(16), 16)


def cuDeviceGetAttribute(d: "Driver", out: int, attribute: Int, device: Int) -> None:
    d.device(device)
    put32(out, _ATTRIBUTES.get(attribute, 0))


def cuDeviceTotalMem(d: "Driver", out: int, device: Int) -> None:
    put64(out, d.device(device).capacity)


def cuDevicePrimaryCtxRetain(d: "Driver", out: int, device: Int) -> None:
    put64(out, d.handle(d.contexts[d.device(device).ordinal]))


def cuCtxGetCurrent(d: "Driver", out: int) -> None:
    put64(out, d.handle(d.context()) if d.thread.contexts else 0)


def cuCtxSetCurrent(d: "Driver", context: int) -> None:
    d.thread.contexts[-1:] = [d.context(context)] if context else []


def cuCtxPushCurrent(d: "Driver", context: int) -> None:
    d.thread.contexts.append(d.lookup(context, Context))


def cuCtxPopCurrent(d: "Driver", out: int) -> None:
    put64(out, d.handle(d.context()))
    d.thread.contexts.pop()


def cuCtxGetDevice(d: "Driver", out: int) -> None:
    cuCtxGetDevice_v2(d, out, 0)


def cuCtxGetDevice_v2(d: "Driver", out: int, context: int) -> None:
    put32(out, d.context(context).ordinal)


def cuCtxSynchronize(d: "Driver") -> None:
    cuCtxSynchronize_v2(d, 0)


def cuCtxSynchronize_v2(d: "Driver", handle: int) -> None:
    context = d.context(handle)
    context.finish(context.outstanding())


def cuCtxGetStreamPriorityRange(d: "Driver", least: int, greatest: int) -> None:
    d.context()
    put32(least, 0)
    put32(greatest, -5)


def cuStreamCreate(d: "Driver", out: int, flags: Int) -> None:
    cuStreamCreateWithPriority(d, out, flags, 0)


def cuStreamCreateWithPriority(d: "Driver", out: int, flags: Int, priority: Int) -> None:
    d.context().raise_error()
    put64(out, d.handle(Stream(d.context(), blocking=not flags & 1, priority=priority)))


def cuStreamDestroy(d: "Driver", stream: int) -> None:
    d.destroy(stream, Stream)


def cuStreamGetFlags(d: "Driver", handle: int, out: int) -> None:
    stream = d.stream(handle)
    put32(out, not stream.blocking and stream is not stream.context.legacy)


def cuStreamGetPriority(d: "Driver", stream: int, out: int) -> None:
    put32(out, d.stream(stream).priority)


def cuStreamGetCtx(d: "Driver", stream: int, out: int) -> None:
    put64(out, d.handle(d.stream(stream).context))


def cuStreamGetCtx_v2(d: "Driver", stream: int, out: int, green: int) -> None:
    cuStreamGetCtx(d, stream, out)
    put64(green, 0)


def cuStreamGetGreenCtx(d: "Driver", stream: int, out: int) -> None:
    d.stream(stream)
    put64(out, 0)


def cuStreamGetDevice(d: "Driver", stream: int, out: int) -> None:
    put32(out, d.stream(stream).context.ordinal)


def cuStreamIsCapturing(d: "Driver", stream: int, out: int) -> None:
    d.stream(stream)
    put32(out, 0)


def cuThreadExchangeStreamCaptureMode(d: "Driver", mode: int) -> None:
    put32(mode, 0)


def cuStreamSynchronize(d: "Driver", handle: int) -> None:
    stream = d.stream(handle)
    stream.context.finish(stream.outstanding())


def cuStreamQuery(d: "Driver", handle: int) -> None:
    stream = d.stream(handle)
    stream.context.poll(stream.outstanding())


def cuStreamWaitEvent(d: "Driver", stream: int, event: int, flags: Int) -> None:
    d.stream(stream).enqueue(after=d.lookup(event, _Event).recorded)


def cuStreamWaitValue32(d: "Driver", stream: int, address: int, value: Int, flags: Int) -> None:
    d.space.resolve(address, 4, pageable=False)
    require(flags < 4, Status.NOT_SUPPORTED)

    def is_open() -> bool:
        word = get32(address)
        at_least = (word - value) % 2**32 < 2**31
        return bool((at_least, word == value, word & value, ~(word | value) % 2**32)[flags])

    d.stream(stream).enqueue(gate=is_open)


def cuLaunchHostFunc(d: "Driver", stream: int, function: int, argument: int) -> None:
    d.stream(stream).enqueue(lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument))


def cuEventCreate(d: "Driver", out: int, flags: Int) -> None:
    put64(out, d.handle(_Event(d.context(), flags)))


def cuEventDestroy(d: "Driver", event: int) -> None:
    d.destroy(event, _Event)


def cuEventRecord(d: "Driver", handle: int, stream: int) -> None:
    event = d.lookup(handle, _Event)
    require(event.context is d.stream(stream).context, Status.INVALID_HANDLE)
    event.recorded = [d.stream(stream).enqueue()]


def cuEventSynchronize(d: "Driver", handle: int) -> None:
    event = d.lookup(handle, _Event)
    event.context.finish(event.recorded)


def cuEventQuery(d: "Driver", handle: int) -> None:
    event = d.lookup(handle, _Event)
    event.context.poll(event.recorded)


def cuEventElapsedTime(d: "Driver", out: int, start: int, end: int) -> None:
    events = d.lookup(start, _Event), d.lookup(end, _Event)
    require(
        all(e.recorded and not e.flags & _DISABLE_TIMING for e in events), Status.INVALID_HANDLE
    )
    first, last = (event.recorded[0].finished_at for event in events)
    require(first and last, Status.NOT_READY)
    ctypes.c_float.from_address(out).value = (last - first) * 1000
