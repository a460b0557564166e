"""The record of one allocation. It outlives its arrays, until the memory is safe to release."""

import contextlib
import linecache
import os
from types import CodeType
from typing import TYPE_CHECKING, Any

from devarray._context import CUDA, Lane
from devarray._layout import Layout

if TYPE_CHECKING:
    from devarray._heap import Heap


class Block:
    # There is no __init__: a block is made for each array, and most keep these defaults.
    heap: "Heap"
    lane: Lane
    layout: Layout
    test: str | None  # the test that allocated it, if one did
    code: CodeType
    instruction: int

    address = 0  # of the first element
    size = 0  # of all the memory that it takes up
    memory: Any = None  # a Slab, a Buffer, or the producer of borrowed memory
    resource: Any = None  # the caller's memory resource
    kind = CUDA
    owned = True
    guards: tuple[bytes, ...] = ()  # (front, back), once they are in place
    content = b""  # if set, the data must be this, repeated
    exposed = False  # its address has left devarray
    from_empty = False  # and devarray has not written to it since
    closing = closed = False

    def origin(self) -> str:
        path = self.code.co_filename
        line = next(n for _, end, n in self.code.co_lines() if self.instruction < end) or 0
        source = linecache.getline(path, line).strip()
        with contextlib.suppress(OSError):  # the test may have removed the working directory
            path = path.removeprefix(os.getcwd() + os.sep)
        return f"allocated at {path}:{line}" + (f": {source}" if source else "")
