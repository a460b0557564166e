"""Fills and the stand-in for a kernel. Unlike copies, they need access to the memory."""

from collections.abc import Callable

from devarray.simulator._abi import Int
from devarray.simulator._driver import Driver
from devarray.simulator._memory import READ_WRITE, Kind
from devarray.simulator._operands import Operand, access_from
from devarray.simulator._status import Status, require


def _write(target: Operand, unit: int, value: int) -> None:
    for _, part in target.parts():
        part.view(f"u{unit}").fill(value % 256**unit)


def _fill(
    d: Driver, unit: int, address: int, pitch: int, value: int, width: int, height: int, handle: int
) -> Kind | None:
    """Queue a fill of `height` rows of `width` units, and return the kind of memory filled."""
    if not width * height:
        return None
    d.context()
    stream = d.stream(handle)
    require(address % unit == 0)
    require(height == 1 or (pitch % unit == 0 and pitch >= width * unit))
    target = Operand(d, address, (1, height, width * unit), (0, pitch))
    require(access_from(d, stream.context, address, target.span) == READ_WRITE)
    write = d.scheduler.unless_ruined(_write, target, unit, value)
    d.captures.submit(stream, lambda s: s.enqueue(write))
    return target.kind


def _fillers(unit: int) -> tuple[Callable[..., None], ...]:
    def on_default_stream(d: Driver, address: int, value: Int, count: int) -> None:
        if _fill(d, unit, address, 0, value, count, 1, 0) in (Kind.PINNED, Kind.MANAGED):
            d.stream(0).finish()

    def on_stream(d: Driver, address: int, value: Int, count: int, stream: int) -> None:
        _fill(d, unit, address, 0, value, count, 1, stream)

    def rows_on_stream(
        d: Driver, address: int, pitch: int, value: Int, width: int, height: int, stream: int
    ) -> None:
        _fill(d, unit, address, pitch, value, width, height, stream)

    return on_default_stream, on_stream, rows_on_stream


cuMemsetD8, cuMemsetD8Async, cuMemsetD2D8Async = _fillers(1)
cuMemsetD16, cuMemsetD16Async, cuMemsetD2D16Async = _fillers(2)
cuMemsetD32, cuMemsetD32Async, cuMemsetD2D32Async = _fillers(4)


def cuStreamWriteValue32(d: Driver, stream: int, address: int, value: Int) -> None:
    cuMemsetD32Async(d, address, value, 1, stream)


def launch_read(d: Driver, address: int, size: int, handle: int) -> None:
    """Queue a kernel that reads a range. Nothing about the range is checked until it runs."""
    stream = d.stream(handle)

    def read() -> None:
        if size:
            region = d.regions.find(address)
            require(not region or region.backed, Status.ILLEGAL_ADDRESS)
            require(access_from(d, stream.context, address, size), Status.ILLEGAL_ADDRESS)

    d.captures.submit(stream, lambda s: s.enqueue(read))
