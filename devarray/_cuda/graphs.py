"""Record a stream's work into a graph, and replay it."""

from cuda.bindings import driver as cu
from cuda.core import Stream

from devarray._cuda.devices import Scope
from devarray._cuda.driver import GLOBAL, ok
from devarray._cuda.streams import StreamRef, context_of, make_visible


class Recording:
    """A capture in the strictest mode, from construction until `end`."""

    def __init__(self, stream: StreamRef) -> None:
        self._stream = stream
        self._graph: cu.CUgraph | None = None
        with stream.gpu.callers_scope():
            self._context = context_of(stream.handle)
            ok(cu.cuStreamBeginCapture(stream.handle, GLOBAL))
        self._visible = make_visible(Stream.from_handle(stream.handle))

    def end(self) -> str | None:
        """The name of the driver's error, if the capture failed."""
        self._visible.close()
        with Scope(self._context):
            status, graph = cu.cuStreamEndCapture(self._stream.handle)
        self._graph = None if status else graph
        return status.name if status else None

    @property
    def is_empty(self) -> bool:
        return not ok(cu.cuGraphGetNodes(self._graph))

    def replay(self) -> None:
        """Queue the work on the stream."""
        with Scope(self._context):
            executable = ok(cu.cuGraphInstantiate(self._graph, 0))
            try:
                ok(cu.cuGraphLaunch(executable, self._stream.handle))
            finally:
                cu.cuGraphExecDestroy(executable)  # the driver lets the launch finish first

    def close(self) -> None:
        if self._graph is not None:
            cu.cuGraphDestroy(self._graph)
