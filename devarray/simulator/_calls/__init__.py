"""The driver's functions. Each takes the Driver, then the parameters that cuda.h gives it."""

from collections.abc import Callable

from devarray.simulator._calls import (
    allocations,
    contexts,
    copies,
    devices,
    events,
    fills,
    graphs,
    green,
    pointers,
    pools,
    streams,
    virtual,
)

FUNCTIONS: dict[str, Callable[..., None]] = {
    name: function
    for modules in (
        (devices, contexts, green, streams, events, graphs),
        (allocations, pools, virtual, pointers, copies, fills),
    )
    for module in modules
    for name, function in vars(module).items()
    if name.startswith("cu")
}
