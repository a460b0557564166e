"""Vet another library's memory, and order its stream with ours, before an array wraps it."""

from typing import NamedTuple

from cuda.core import Stream

from devarray import _memory
from devarray._context import CPU, CUDA, Lane, StreamLike, current_ordinal, lane_for, residence_of
from devarray._heap import heap_of
from devarray._hold import hold_on
from devarray._layout import Layout

WHOLE_DEVICE = -1


class Foreign(NamedTuple):
    """Memory as a protocol describes it."""

    address: int
    layout: Layout
    readonly: bool
    # The stream with pending work on it; None if there is none, WHOLE_DEVICE if nobody says.
    pending: int | None
    kind: int | None = None  # where the producer knows better than the driver


def vet(
    foreign: Foreign, stream: StreamLike | None, error: type[Exception], ordinal: int | None = None
) -> tuple[Lane, int]:
    """The lane and the kind of memory, or `error`. Touches nothing."""
    address, layout = foreign.address, foreign.layout
    if not layout.nbytes:
        return lane_for(stream, ordinal), CUDA
    current_ordinal()  # starts the driver, or says that there is none
    kind, owner, start, end = residence_of(address)
    if kind == CPU:
        raise error(
            f"address {address:#x} is ordinary host memory or has been freed, so a device cannot "
            "use it; upload host data with DeviceArray.from_numpy()"
        )
    lane = lane_for(stream, owner if kind == CUDA else ordinal)
    if block := heap_of(lane.gpu).block_at(address, start):
        kind, start, end = block.kind, block.address, block.address + block.layout.nbytes
    low, high = layout.bounds
    fits = start <= address + low and address + high <= end
    # For a growing virtual-memory segment, the driver's range includes unmapped addresses.
    if not fits or (not block and residence_of(address + high - 1).kind == CPU):
        raise error(
            f"{layout} with strides {layout.strides} covers bytes {address + low - start} to "
            f"{address + high - start} of an allocation of {end - start} bytes; "
            "the producer's shape, strides or pointer is wrong"
        )
    return lane, foreign.kind or kind


def adopt(foreign: Foreign, lane: Lane, kind: int, producer: object) -> _memory.Lease:
    """Wait for the producer's work. Ours always ends before it returns, which orders the rest."""
    pending = foreign.pending
    if pending is not None and foreign.layout.nbytes:
        with lane.gpu.current():
            if pending != WHOLE_DEVICE and (hold := hold_on(lane)):
                lane.stream.wait(Stream.from_handle(pending))
                hold.mark()
            else:
                heap_of(lane.gpu).wait(None if pending == WHOLE_DEVICE else pending)
    return _memory.borrow(lane, foreign.layout, foreign.address, kind, producer)
