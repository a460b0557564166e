"""The record of one allocation. It outlives its arrays, until the memory is safe to release."""

import linecache
import os
from types import CodeType
from typing import TYPE_CHECKING, Any

from devarray._context import CUDA, Lane
from devarray._layout import Layout
from devarray._patterns import GUARD

if TYPE_CHECKING:
    from devarray._heap import Heap


class Block:
    """Memory from `start` to `end`: a guard, the data from `address` to `data_end`, a guard."""

    __slots__ = (
        "heap", "lane", "layout", "memory", "resource", "kind", "owned",
        "start", "address", "data_end", "end", "tape", "cut", "content",
        "code", "line", "test", "exposed", "watched", "closing", "closed",
    )  # fmt: skip

    code: CodeType
    line: int
    cut: int

    def __init__(self, heap: "Heap", lane: Lane, layout: Layout, test: object) -> None:
        self.heap, self.lane, self.layout = heap, lane, layout
        self.test = test  # the test that allocated it, if one did
        self.memory: Any = None  # a Slab, a Buffer, or the producer of borrowed memory
        self.resource: Any = None  # the caller's memory resource
        self.kind = CUDA
        self.owned = True
        self.start = self.address = self.data_end = self.end = 0
        self.tape = b""  # empty unless guards are in place
        self.content = b""  # if set, the data must be this, repeated
        self.exposed = False  # its address has left devarray
        self.watched = False  # ... since the last check
        self.closing = self.closed = False

    def guards(self, tape: bytes) -> tuple[bytes, bytes]:
        cut = self.cut
        return tape[cut - GUARD : cut], tape[cut : cut + self.end - self.data_end]

    def origin(self) -> str:
        path = self.code.co_filename
        source = linecache.getline(path, self.line).strip()
        if os.path.isabs(path) and not (relative := os.path.relpath(path)).startswith(".."):
            path = relative
        return f"allocated at {path}:{self.line}" + (f": {source}" if source else "")
