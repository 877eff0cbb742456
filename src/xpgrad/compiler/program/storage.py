"""Buffer assignment: which buffer holds each materialised node, and how outputs reach theirs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.grouping import ELEMENTWISE, Group, reads_of
from xpgrad.compiler.fusion.in_place import Update, updates_between
from xpgrad.compiler.fusion.kinds import Kind, kind_of
from xpgrad.compiler.fusion.materialization import Materialization
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.index import Index
from xpgrad.compiler.program.carry_buffers import CarryBuffers
from xpgrad.graph import Graph, Node
from xpgrad.ops.elementwise import Elementwise

#: How many cells one loop may write. A launch takes only so many buffers.
_MOST_CELLS = 128


def buffer_like(role: Role, like: Node | Buffer, place: int = 0) -> Buffer:
    return Buffer(role, like.shape, like.dtype, place)


class Outputs:
    """The outputs of `graph` go to `results`, then to `cells`, and then to `status`."""

    def __init__(
        self,
        context: CompileContext,
        graph: Graph,
        results: Sequence[Buffer],
        cells: Sequence[Buffer] = (),
        status: Sequence[Buffer] = (),
        olds: Mapping[Buffer, Node] | None = None,
    ) -> None:
        """In a body the cells are carries, and `olds` has the input that each holds at first."""
        first, end = len(results), len(results) + len(cells)
        self.returned, reported = graph.outputs[:first], graph.outputs[end:]
        changes = dict(zip(cells, graph.outputs[first:end]))
        #: The steps that write a carry themselves, each with its buffer. The others are committed.
        self.updates: list[tuple[Update, Buffer]] = []
        for cell, old in (olds or {}).items():
            updates = updates_between(graph, old, changes[cell])
            self.updates += [(update, cell) for update in updates]
            if updates or changes[cell] is old:
                del changes[cell]
        cells, self.written = list(changes), list(changes.values())
        self.destinations = [*results, *status]
        # Carries are often made of each other's old values. Separate loops would need copies.
        sets = _sharing_work(self.written, graph.inputs if context.depth else ())
        #: The new value of each cell, in sets that one loop writes.
        self.commits = [{cells[n]: self.written[n] for n in x} for x in sets]
        #: The sets of outputs that need no buffer, since the loop that writes them computes them.
        self.fused: list[Collection[Node]] = [x.values() for x in self.commits]
        self.fused += [[x] for x in reported]
        #: The nodes that are computed straight into a destination, and its position.
        self.direct: dict[Node, int] = {}
        #: The node to copy into each of the other destinations.
        self.copied: dict[int, Node] = {}
        for n, node in enumerate(self.returned + reported):
            is_placed = node in self.direct or any(x.result is node for x, _ in self.updates)
            if n < first and not is_placed and _can_write(context, node, results[n]):
                self.direct[node] = n
            elif node.size:
                self.copied[n] = node


def _can_write(context: CompileContext, node: Node, destination: Buffer) -> bool:
    """Whether the step that computes `node` can write to `destination`."""
    kind = kind_of(node, context)
    if kind is Kind.TUPLE_ITEM:
        source = kind_of(node.args[0], context)
        return source is Kind.PROCEDURE or (source is Kind.LIBRARY and destination.suits_libraries)
    return kind not in (Kind.GIVEN, Kind.HOST_CALL)


def _sharing_work(values: Sequence[Node], inputs: Collection[Node]) -> list[list[int]]:
    """The positions of `values`, in sets that share elementwise work or `inputs`, and so a loop."""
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
            if not (isinstance(node.op, Elementwise) or node in inputs) or node.shape != root.shape:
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


class Storage:
    """The buffers of one graph. If that is the body of a scan, `carries` are the scan's."""

    def __init__(
        self,
        materialization: Materialization,
        groups: Sequence[Group],
        inputs: Sequence[Buffer],
        outputs: Outputs,
        carries: CarryBuffers | None,
    ) -> None:
        self.materialization = materialization
        self.graph, self.context = materialization.graph, materialization.context
        #: Constants and temporaries are added when they are first asked for.
        self.buffers = dict(zip(self.graph.inputs, inputs))
        self.destinations = list(outputs.destinations)
        committed = reads_of(materialization, ((x, None) for x in outputs.written))[0]
        if carries is not None:
            for position, old in carries.replaceable():
                if old not in committed and _can_overwrite(groups, outputs, position, old):
                    self.destinations[position] = self.buffers[old]
                    carries.update_in_place(old)
        self.buffers.update((x, self.destinations[n]) for x, n in outputs.direct.items())
        self.buffers.update((x.result, cell.shaped(x.result.shape)) for x, cell in outputs.updates)

        #: The nodes that are needed outside the loop that computes them. No others are stored.
        self.escaping = {*outputs.direct, *committed}
        self.scans: dict[Node, CarryBuffers] = {}
        for group in groups:
            self.escaping.update(group.reads.keys() - group.members)
            if (node := group.step) is not None and materialization.kinds[node] is Kind.REPEAT:
                given = {
                    n: self.buffers[x.result] for n, x in materialization.updates[node].items()
                }
                scan = CarryBuffers(
                    node.params["graph"], node.params["spec"], self.context.repeats, given
                )
                self.buffers.update((x, scan.results[n]) for n, x in self.items(node).items())
                self.scans[node] = scan

    def items(self, node: Node) -> dict[int, Node]:
        """The results of a node with several that are used, by position."""
        return {x.params["index"]: x for x in self.graph.uses[node] if x is not None}

    def of(self, node: Node) -> Buffer:
        """The node's buffer. That of a scan's constant may have another shape, of the same size."""
        if node not in self.buffers:
            if node.op is None:
                assert node.known is not None
                constant = buffer_like(Role.CONSTANT, node, len(self.context.constants))
                self.buffers[node] = self.context.constants.setdefault(node.known, constant)
            else:
                self.buffers[node] = buffer_like(Role.TEMPORARY, node)
        return self.buffers[node]

    def source(self, node: Node, position: Index) -> Buffer | None:
        """The buffer that a loop loads the node from, or None if the loop computes it."""
        is_number = node.op is None and node.known is not None and node.size == 1
        is_loaded = node in self.materialization.materialized and not is_number
        return self.of(node) if is_loaded else None


def _can_overwrite(groups: Sequence[Group], outputs: Outputs, position: int, old: Node) -> bool:
    """Whether the input `old` is only read elementwise, by the loop that writes this output."""
    readers = [group for group in groups if old in group.reads]
    if len(readers) != 1 or readers[0].reads[old] != {ELEMENTWISE}:
        return False
    space, works = readers[0].space, readers[0].works
    written = [outputs.direct.get(x.value) if x.owner is None else x.owner for x in works]
    return space is not None and space.is_flat and position in written
