"""The part of a heap that waits, with regard to holds, captures and other devices."""

import contextlib

from devarray._cuda import streams
from devarray._cuda.devices import Gpu
from devarray._errors import CaptureError
from devarray._memory import holds
from devarray._memory.block import Block
from devarray._memory.gate import Hold
from devarray._memory.lock import Lock

_NO_SWITCH = contextlib.nullcontext()


class Waits:
    """Its methods need the device current. `previous` is the caller's context.

    It joins `peers`, as a kernel on one device may use another's memory.
    """

    def __init__(self, gpu: Gpu, lock: Lock, peers: list["Waits"]) -> None:
        self.gpu, self.peers = gpu, peers
        self.holds = holds.Holds(gpu, lock)
        # Borrowed blocks for which the device has yet to be waited for, with the producer's stream.
        self.unready: dict[Block, int] = {}
        peers.append(self)

    def on(self, gpu: Gpu) -> contextlib.AbstractContextManager:
        """Make a peer's device current."""
        return _NO_SWITCH if gpu is self.gpu else gpu.scope()

    def synchronize(self, stream: int | None, previous: int) -> None:
        """End all holds, then wait for a stream or for the device."""
        for peer in self.peers:
            if peer.holds.active:
                self.release_holds()
        unready = list(self.unready) if self.unready and stream is None else ()
        streams.synchronize(self.gpu, stream, previous)
        for block in unready:
            self.unready.pop(block, None)

    def synchronize_all(self, previous: int) -> None:
        if len(self.peers) == 1:
            return self.synchronize(None, previous)
        for peer in self.peers:
            with self.on(peer.gpu):
                peer.synchronize(None, previous)

    def follow(self, pending: int, stream: int, previous: int) -> bool:
        """Wait for a producer's stream; during a hold, have `stream` do so. False in a capture."""
        hold = self.holds.on(stream, previous) if self.holds.active else None
        if not hold:
            try:
                self.synchronize(pending, previous)
                return True
            except CaptureError:
                pass
        with self.gpu.stream_scope(previous):
            if pending != stream:
                streams.order(self.gpu, pending, stream)
        return hold is not None and self.holds.queue(hold, ())

    def is_capturing(self, previous: int, *handles: int) -> bool:
        """Whether a visible stream of any device, or one of these, is being captured."""
        if len(self.peers) == 1 and previous == self.gpu.context:
            return streams.is_capturing(handles)
        for peer in self.peers:
            with self.on(peer.gpu), peer.gpu.stream_scope(previous):
                if streams.is_capturing(handles if peer is self else ()):
                    return True
        return False

    def active_holds(self) -> list[Hold]:
        """On every device. Needs no context."""
        active = []
        for peer in self.peers:
            active += peer.holds.active
        return active

    def release_holds(self, warn: bool = True) -> None:
        """On every device. Needs no context."""
        holds.release([peer.holds for peer in self.peers], warn)
