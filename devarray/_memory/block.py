"""The record of one allocation, and the claims on it."""

import contextlib
import linecache
import os
import sys
import weakref
from types import CodeType
from typing import TYPE_CHECKING, Any

from devarray._cuda.streams import StreamRef
from devarray._layout import Layout
from devarray._memory.placements import Placement
from devarray._memory.plan import Span

if TYPE_CHECKING:
    from devarray._memory.heap import Heap

# A block's state. It only ever moves down this list.
LIVE = "live"
DROPPED = "dropped"  # its last lease has ended; kernels may use it until the device is waited for
CLOSED = "closed"  # nothing may use it
RELEASED = "released"  # the memory has gone

NEVER = -1

# Where a block was made: the code, the instruction in it, and the test that was running.
Origin = tuple[CodeType, int, str | None]


class Block:
    """It outlives its arrays, until the memory is safe to release. Only its heap changes it."""

    __slots__ = (
        "heap", "stream", "layout", "address", "placement", "home", "start", "size", "spans",
        "origin", "from_empty", "state", "claims", "checked",
    )  # fmt: skip

    def __init__(
        self,
        heap: "Heap",
        stream: StreamRef,
        layout: Layout,
        address: int,
        placement: Placement,
        home: Any,
        start: int,
        size: int,
        spans: list[Span],
        origin: Origin,
        from_empty: bool,
    ) -> None:
        self.heap = heap
        self.stream = stream
        self.layout = layout
        self.address = address  # of the first element
        self.placement = placement
        self.home = home  # what the placement needs to free it
        self.start = start  # of all the memory that it takes up
        self.size = size
        self.spans = spans
        self.origin = origin
        self.from_empty = from_empty  # it began as poison, and devarray has not written to it
        self.state = LIVE
        self.claims = 0
        # The round of checks since which any damage was done; NEVER until its address has left.
        self.checked = NEVER

    def describe_origin(self) -> str:
        return describe_origin(self.origin)

    def __repr__(self) -> str:
        return f"<{self.state} block {self.layout} at {self.address:#x}>"


class Lease(weakref.ref):
    """The claim of one array or capsule on a block.

    The heap ends it at `close()`, or after the holder has died. Its death only queues the lease,
    by a callback that is C code, so it is safe on any thread, in graph capture and at exit.
    """

    __slots__ = ("block",)
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    block: Block


class Holder:
    """A holder for a lease that belongs to no array."""

    __slots__ = ("block", "__weakref__")
    block: Block


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_passed_over: dict[str, bool] = {}


def caller(depth: int, test: str | None) -> Origin:
    """The nearest frame, from `depth` up, that is not just passing an allocation on."""
    frame: Any = sys._getframe(depth)
    while True:
        code = frame.f_code
        try:
            if not _passed_over[code.co_filename] or not frame.f_back:
                return code, frame.f_lasti, test
            frame = frame.f_back
        except KeyError:
            path, module = code.co_filename, f"{frame.f_globals.get('__name__')}."
            ours = path.startswith(_PACKAGE) and not path.endswith("__main__.py")
            _passed_over[path] = ours or module.startswith(("cupy.", "cuda.core."))


def describe_origin(origin: Origin) -> str:
    code, instruction, _ = origin
    path = code.co_filename
    line = next(n for _, end, n in code.co_lines() if instruction < end) or 0
    source = linecache.getline(path, line).strip()
    with contextlib.suppress(OSError):  # the test may have removed the working directory
        path = path.removeprefix(os.getcwd() + os.sep)
    return f"allocated at {path}:{line}" + (f": {source}" if source else "")
