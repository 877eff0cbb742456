"""How each output of a graph gets into its buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from xpgrad.compiler.fusion.kinds import Kind, kind_of
from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.program.context import Context
from xpgrad.graph import Graph, Node
from xpgrad.ops.elementwise import Elementwise

#: How many cells one loop may write. A launch takes only so many buffers.
_MOST_CELLS = 128


class Outputs:
    """The outputs of `graph` go to `results`, then to `cells`, and then to `status`."""

    def __init__(
        self,
        context: Context,
        graph: Graph,
        results: Sequence[Buffer],
        cells: Sequence[Buffer] = (),
        status: Sequence[Buffer] = (),
    ) -> None:
        first, end = len(results), len(results) + len(cells)
        self.returned, self.written = graph.outputs[:first], graph.outputs[first:end]
        reported = graph.outputs[end:]
        self.destinations = [*results, *status]
        #: The new value of each cell, in sets that one loop writes.
        self.commits = [{cells[n]: self.written[n] for n in x} for x in _sharing_work(self.written)]
        #: The sets of outputs that need no buffer, since the loop that writes them computes them.
        self.fused: list[Collection[Node]] = [x.values() for x in self.commits]
        self.fused += [[x] for x in reported]
        #: The nodes that are computed straight into a destination, and its position.
        self.direct: dict[Node, int] = {}
        #: The node to copy into each of the other destinations.
        self.copied: dict[int, Node] = {}
        for n, node in enumerate(self.returned + reported):
            if n < first and node not in self.direct and _can_write(context, node, results[n]):
                self.direct[node] = n
            elif node.size:
                self.copied[n] = node


def _can_write(context: Context, node: Node, destination: Buffer) -> bool:
    """Whether the step that computes `node` can write to `destination`."""
    kind = kind_of(node, context.target, context.overrides)
    if kind is Kind.TUPLE_ITEM:
        is_library = kind_of(node.args[0], context.target, context.overrides) is Kind.LIBRARY
        return is_library and context.suits_libraries(destination)
    return kind not in (Kind.GIVEN, Kind.HOST_FALLBACK)


def _sharing_work(values: Sequence[Node]) -> list[list[int]]:
    """The positions of `values`, in sets that share elementwise work, and so a loop."""
    leader = list(range(len(values)))

    def find(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    reached: dict[Node, int] = {}
    for position, root in enumerate(values):
        pending = [root]
        while pending:
            node = pending.pop()
            if not isinstance(node.op, Elementwise) or node.shape != root.shape:
                continue
            if node in reached:
                leader[find(reached[node])] = find(position)
            else:
                reached[node] = position
                pending += node.args
    sets: dict[int, list[int]] = defaultdict(list)
    for position in range(len(values)):
        sets[find(position)].append(position)
    return [x[n : n + _MOST_CELLS] for x in sets.values() for n in range(0, len(x), _MOST_CELLS)]
