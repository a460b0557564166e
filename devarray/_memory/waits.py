"""Waiting for callers' work, with regard to holds, graph captures and other devices.

Call these functions in the caller's context, whose default streams are the ones that it means.
"""

from typing import Protocol

from cuda.bindings import driver as cu

from devarray._cuda import streams
from devarray._cuda.devices import Gpu, current_context
from devarray._cuda.driver import ok, relaxed
from devarray._cuda.streams import WHOLE_DEVICE


class Hold(Protocol):
    """All that a wait knows of a held stream."""

    @property
    def in_force(self) -> bool: ...
    def release_all(self, warn: bool) -> None: ...


gpus: list[Gpu] = []  # all in use, as a kernel on one may use another's memory
holds: list[Hold] = []  # on any device, as any wait might depend on one


def release_holds(warn: bool = True) -> None:
    for hold in holds[:1]:
        hold.release_all(warn)


def for_device(gpu: Gpu) -> None:
    release_holds()
    if current_context() != gpu.context:
        with gpu.scope():
            ok(cu.cuCtxSynchronize())
        if gpu.callers_context() == gpu.context:
            return
    ok(cu.cuCtxSynchronize())


@relaxed
def for_all_devices() -> None:
    for gpu in gpus:
        for_device(gpu)


@relaxed
def for_stream(gpu: Gpu, handle: int) -> None:
    """`handle` may be WHOLE_DEVICE."""
    if handle == WHOLE_DEVICE:
        return for_device(gpu)
    release_holds()
    with gpu.callers_scope():
        streams.refuse_capture(handle)
        ok(cu.cuStreamSynchronize(handle))


@relaxed
def for_uncaptured_streams(gpu: Gpu) -> None:
    """The nearest to a wait for the device that a capture allows."""
    release_holds()
    with gpu.scope():
        for handle in streams.visible_handles():
            if not streams.capture_of(handle):
                ok(cu.cuStreamSynchronize(handle))


def is_capturing(gpu: Gpu, *handles: int) -> bool:
    """Whether a visible stream of any device, or one of these on `gpu`, is being captured."""
    for other in gpus:
        with other.callers_scope():
            if streams.is_capturing(handles if other is gpu else ()):
                return True
    return False


def order(gpu: Gpu, first: int, then: int) -> None:
    """Have work on the stream `then` follow what is queued on `first`."""
    with gpu.callers_scope():
        is_ordered = streams.order(first, then)
    if not is_ordered:
        for_stream(gpu, first)
