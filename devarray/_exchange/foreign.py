"""Another library's memory, and whether its description can be true."""

from typing import NamedTuple

from devarray._cuda.devices import start_driver
from devarray._cuda.pointers import CPU, CUDA, Residence, residence_of
from devarray._layout import Layout


class Foreign(NamedTuple):
    """Memory as a protocol describes it."""

    address: int
    layout: Layout
    readonly: bool
    # The stream with pending work on it; None if there is none, WHOLE_DEVICE if nobody says.
    pending: int | None
    kind: int | None = None  # where the producer knows better than the driver
    ordinal: int | None = None


def locate(foreign: Foreign, error: type[Exception]) -> Residence:
    """Where the memory is, or `error`. The device of memory that is on none is the producer's."""
    if not foreign.layout.nbytes:
        return Residence(CUDA, foreign.ordinal, 0, 0, False)
    start_driver()
    residence = residence_of(foreign.address)
    if residence.kind == CPU:
        raise error(
            f"address {foreign.address:#x} is ordinary host memory or has been freed, so a device "
            "cannot use it; upload host data with DeviceArray.from_numpy()"
        )
    return residence if residence.kind == CUDA else residence._replace(ordinal=foreign.ordinal)


def require_within(foreign: Foreign, residence: Residence, error: type[Exception]) -> None:
    layout, start, end = foreign.layout, residence.start, residence.end
    low, high = foreign.address + layout.low, foreign.address + layout.high
    # For a growing virtual-memory segment, the driver's range includes unmapped addresses.
    if low < start or end < high or (residence.mapped and not residence_of(high - 1).mapped):
        raise error(
            f"{layout} with strides {layout.strides} covers bytes {low - start} to {high - start} "
            f"of an allocation of {end - start} bytes; the producer's shape, strides or pointer is "
            "wrong"
        )
