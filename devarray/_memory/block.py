"""The record of one allocation, and the claims on it."""

import contextlib
import itertools
import linecache
import os
import sys
import traceback
import weakref
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from devarray import _settings
from devarray._cuda.streams import StreamRef
from devarray._layout import Layout
from devarray._memory.placements import Placement
from devarray._memory.plan import AFTER, BEFORE, Guards, Plan, Region, Span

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


class Lease(weakref.ref):
    """The claim of one view or capsule on a block.

    The heap ends it at `close()`, or after the holder has died. Its death only queues the lease,
    by a callback that is C code, so it is safe on any thread, in graph capture and at exit.
    """

    __slots__ = ("block",)
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    block: "Block"


class Block(weakref.ref):
    """It outlives its arrays, until the memory is safe to release. Only its heap changes it.

    Most blocks have one array and no view, so a block is also the lease of its first holder.
    """

    __slots__ = (
        "heap", "stream", "layout", "plan", "address", "placement", "home", "start", "size",
        "guards", "more", "origin", "from_empty", "state", "held", "leases", "checked", "seen",
    )  # fmt: skip
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    heap: "Heap"
    stream: StreamRef
    layout: Layout
    plan: Any  # a Plan, or None if it is borrowed and so has no guards
    address: int  # of the first element
    placement: Placement
    home: Any  # what the placement needs to free it
    start: int  # of all the memory that it takes up
    size: int
    guards: Guards
    more: tuple[Span, ...]  # its gaps, and then its contents if they must not change
    origin: Origin
    from_empty: bool  # it began as poison, and devarray has not written to it
    state: str
    held: bool  # by its first holder
    leases: int  # of others
    # Rounds of checks: the one since which any damage was done, and the latest in which its
    # address left devarray. Both are NEVER until it has.
    checked: int
    seen: int

    @property
    def spans(self) -> list[Span]:
        """All that must not change."""
        (front, back), layout = self.guards, self.layout
        edges = (
            Region(BEFORE, layout.low - len(front), len(front)),
            Region(AFTER, layout.high, len(back)),
        )
        return [*(span for span in zip(edges, self.guards, strict=True) if span[1]), *self.more]

    @property
    def placed_guards(self) -> list[tuple[int, bytes]]:
        """The address and the bytes of each guard that it has."""
        front, back = self.guards
        both = (self.start, front), (self.address + self.layout.high, back)
        return [guard for guard in both if guard[1]]

    def require_memory(self) -> None:
        if self.state is RELEASED:
            raise ValueError(
                f"the array {self.layout} was garbage, and its memory has been released; "
                "a finalizer that keeps an array must keep a .copy() of it"
            )

    def describe_origin(self) -> str:
        code, instruction, _ = self.origin
        path = code.co_filename
        line = next(n for _, end, n in code.co_lines() if instruction < end) or 0
        source = linecache.getline(path, line).strip()
        with contextlib.suppress(OSError):  # the test may have removed the working directory
            path = path.removeprefix(os.getcwd() + os.sep)
        return f"allocated at {path}:{line}" + (f": {source}" if source else "")

    def __repr__(self) -> str:
        return f"<{self.state} block {self.layout} at {self.address:#x}>"


def new_block(
    holder: object,
    heap: "Heap",
    stream: StreamRef,
    layout: Layout,
    plan: Plan | None,
    address: int,
    placement: Placement,
    home: object,
    start: int,
    size: int,
    guards: Guards,
    more: tuple[Span, ...],
    from_empty: bool,
    frame: FrameType,
) -> Block:
    """A weak reference takes no further arguments, so this stands in for `__init__`.

    Its origin is the nearest frame, from `frame` up, that is not just passing an allocation on.
    """
    if _passes_on.get((code := frame.f_code).co_filename, True):
        code = (frame := _origin_from(frame)).f_code
    block = Block(holder, heap.end)
    block.heap = heap
    block.stream = stream
    block.layout = layout
    block.plan = plan
    block.address = address
    block.placement = placement
    block.home = home
    block.start = start
    block.size = size
    block.guards = guards
    block.more = more
    block.origin = code, frame.f_lasti, _settings.policy.test
    block.from_empty = from_empty
    block.state = LIVE
    block.held = True
    block.leases = 0
    block.checked = block.seen = NEVER
    return block


class Holder:
    """A holder for a lease that belongs to no array."""

    __slots__ = ("block", "__weakref__")
    block: Block


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GO_BETWEENS = "cupy.", "cuda.core.", "numpy.lib.mixins.", "copy."
_passes_on: dict[str, bool] = {}  # for each file, whether it only allocates for its callers


def callers_level() -> int:
    """The `stacklevel` that makes a warning name the nearest line outside devarray."""
    frames = traceback.walk_stack(sys._getframe(1))
    inside = (frame.f_code.co_filename.startswith(_PACKAGE) for frame, _ in frames)
    return 1 + sum(itertools.takewhile(bool, inside))


def _origin_from(frame: FrameType) -> FrameType:
    while True:
        if (path := frame.f_code.co_filename) not in _passes_on:
            ours = path.startswith(_PACKAGE) and not path.endswith("__main__.py")
            module = f"{frame.f_globals.get('__name__')}."
            _passes_on[path] = ours or module.startswith(_GO_BETWEENS)
        if not (_passes_on[path] and frame.f_back):
            return frame
        frame = frame.f_back
