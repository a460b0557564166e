"""Recorded work, and its replay."""

from collections.abc import Callable
from dataclasses import dataclass, field

from devarray.simulator._counted import Counted
from devarray.simulator._memory import Region, Shared
from devarray.simulator._scheduler import Stream, Work
from devarray.simulator._status import require

# Queues one operation on the stream that it is given.
Operation = Callable[[Stream], object]


@dataclass(eq=False)
class Node:
    operation: Operation
    after: list["Node"]


class GraphMemory(Shared):
    """A captured allocation. It has its address at once, and memory from a launch until a free."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        region.backed = self.live = False

    def allocate(self, stream: Stream) -> None:
        if not self.live:
            self.live = True
            self.hold()
        stream.enqueue(lambda: setattr(self.region, "backed", True))

    def free(self, stream: Stream) -> None:
        def unmap() -> None:
            self.region.backed = False
            self.drop()

        require(self.live)
        self.live = False
        stream.enqueue(unmap)


@dataclass(eq=False)
class Graph:
    """Nodes, each after those that it depends on, and what must live as long as they do."""

    nodes: list[Node] = field(default_factory=list)
    held: list[Counted] = field(default_factory=list)

    def copy(self) -> "Graph":
        for thing in self.held:
            thing.hold()
        return Graph(list(self.nodes), list(self.held))

    def destroy(self) -> None:
        while self.held:
            self.held.pop().drop()


class Executable:
    def __init__(self, graph: Graph, frees_on_launch: bool) -> None:
        self.graph, self._frees_on_launch = graph.copy(), frees_on_launch
        self._last_launch: list[Work] = []

    def launch(self, stream: Stream) -> None:
        """Each node gets a stream of its own, so that only the graph's edges order them."""
        unfreed = any(isinstance(thing, GraphMemory) and thing.live for thing in self.graph.held)
        require(self._frees_on_launch or not unfreed)
        start = stream.enqueue(after=self._last_launch)
        ends: dict[Node, Work] = {}
        for node in self.graph.nodes:
            branch = Stream(stream.context, blocking=False)
            branch.enqueue(after=[start, *(ends[other] for other in node.after)])
            node.operation(branch)
            ends[node] = branch.queue[-1]
        self._last_launch = [stream.enqueue(self.graph.copy().destroy, after=ends.values())]
