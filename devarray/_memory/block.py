"""The record of one allocation: where it lies, what must not change in it, and who made it."""

import contextlib
import functools
import linecache
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from devarray._memory.guards import AFTER, BEFORE, Plan, Span

# Where a block was made: the code, and the instruction in it.
Origin = tuple[CodeType, int]


@dataclass(frozen=True, slots=True)
class Placement:
    """What kind of memory a block lies in, and what giving it back takes."""

    kind: int  # DLPack's code for device, pinned or managed memory
    resource: Any = None  # the `memory_resource=` that gives more of it
    borrowed: bool = False
    may_wait: bool = False  # freeing it may wait for the device, or run the caller's code
    due_at_wait: bool = False  # once dropped, it goes at the caller's next wait for the device


class LeaseRef(weakref.ref):
    """A weak reference to a lease, which tells its callback whose lease has died."""

    __slots__ = ("block",)
    block: "Block"


class Block:
    """It outlives its arrays, until no kernel can be using the memory."""

    __slots__ = (
        "plan", "layout", "placement", "owner", "base", "start", "address", "size", "guards",
        "gaps", "contents", "lease", "stream", "origin", "test", "from_empty", "made_on_hold",
        "pending", "exported", "checked", "closed", "released",
    )  # fmt: skip

    def __init__(self, plan: Plan, placement: Placement, owner: Any, base: int, start: int) -> None:
        self.plan, self.layout, self.placement = plan, plan.layout, placement
        self.owner = owner  # the Buffer that it lies in, or the producer of borrowed memory
        self.base = base  # where its slot or its allocation begins
        self.start = start  # where its front guard begins
        self.address = start + plan.first  # of the first element
        self.size = plan.size  # of the memory that it keeps from other uses
        self.guards = plan.cut_guards()  # the bytes right before and right after the elements
        self.gaps: Sequence[Span] = ()
        self.contents: Span | None = None  # if it is read-only or closed
        # The heap sets these four as it adopts the block.
        self.lease: LeaseRef | None
        self.stream: Any  # kept here, as destroying it is a CUDA call
        self.origin: Origin
        self.test: str | None
        self.from_empty = False  # it began as poison, and devarray has not written to it
        self.made_on_hold = False
        self.pending: int | None = None  # a producer's stream that has yet to be waited for
        self.exported = False  # its address has left devarray, so a kernel may be using it
        self.checked: int  # once exported: any damage was done in this round of checks or later
        self.closed = self.released = False

    @property
    def guard_spans(self) -> list[Span]:
        (front, back), layout = self.guards, self.layout
        both = (BEFORE, front, layout.low - len(front)), (AFTER, back, layout.high)
        return [Span(role, guard, offset, len(guard)) for role, guard, offset in both if guard]

    @property
    def spans(self) -> list[Span]:
        """All that must not change."""
        return [*self.guard_spans, *self.gaps, *filter(None, [self.contents])]

    @property
    def is_live(self) -> bool:
        return (ref := self.lease) is not None and ref() is not None

    def describe_origin(self) -> str:
        code, instruction = self.origin
        path = code.co_filename
        line = next(n for _, end, n in code.co_lines() if instruction < end) or 0
        source = linecache.getline(path, line).strip()
        with contextlib.suppress(OSError):  # the test may have removed the working directory
            path = path.removeprefix(os.getcwd() + os.sep)
        return f"allocated at {path}:{line}" + (f": {source}" if source else "")

    def __repr__(self) -> str:
        return f"<block {self.layout} at {self.address:#x}>"


def callers_origin(skip: int) -> Origin:
    """The nearest line outside devarray, which is at least `skip` calls above the caller."""
    try:
        frame = sys._getframe(skip + 1)
    except ValueError:  # C code is the caller, as when a thread starts
        frame = sys._getframe(1)
    while is_go_between(frame.f_globals.get("__name__")) and (caller := frame.f_back):
        frame = caller
    return frame.f_code, frame.f_lasti


@functools.cache
def is_go_between(module: str | None) -> bool:
    """Whether a module only passes its callers' requests on."""
    return f"{module}.".startswith(
        ("devarray.", "cupy.", "cuda.core.", "numpy.lib.mixins.", "copy.")
    )
