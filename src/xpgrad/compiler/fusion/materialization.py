"""Deciding which values to materialise. All others are inlined: computed where they are used.

A value that is needed in several places is computed in each, if that reads no more bytes than
loading it would and takes little arithmetic. So a backward pass keeps the narrowest arrays from
which it can cheaply get the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion import placement
from xpgrad.compiler.fusion.costs import DEEPEST, Costs
from xpgrad.compiler.fusion.in_place import Update
from xpgrad.compiler.fusion.kinds import INLINE, Kind, kind_of
from xpgrad.compiler.fusion.placement import Placement
from xpgrad.compiler.fusion.reductions import COMBINE
from xpgrad.compiler.fusion.views import unreshaped
from xpgrad.compiler.primitives import store_with
from xpgrad.graph import Graph, Node

#: The limits on recomputing a value: the operations in all places together, and the length of a
#: chain of recomputed values that the cost model has not weighed.
_MOST_REPEATED_WORK, _LONGEST_REPEATED = 256, 4
#: These compute nothing of their operands.
_READ_FROM_MEMORY = Kind.HOST_CALL, Kind.LIBRARY, Kind.PROCEDURE, Kind.SWITCH, Kind.TUPLE_ITEM


def _widens(node: Node) -> bool:
    return node.name == "cast" and node.dtype.itemsize > node.args[0].dtype.itemsize


@dataclass
class _Demand:
    """How the users of a node would evaluate it if it were inlined."""

    #: Each place is a loop, and a hash of the views on the way from that loop.
    places: set[tuple[Hashable, int]] = field(default_factory=set)
    #: Whether some element is needed many times in one place, as under a broadcast.
    broadcast: bool = False
    #: Whether it is inside an unrolled reduction, and so is repeated for each term.
    unrolled: bool = False
    depth: int = 0
    #: How many nodes on the way from a loop are computed more than once.
    repeated: int = 0


class Materialization:
    """The decisions for one graph.

    Some outputs are `kept` in buffers. The others come in sets, and each set is computed
    `together` by the loop that writes it out.
    """

    def __init__(
        self,
        graph: Graph,
        context: CompileContext,
        kept: Collection[Node],
        together: Sequence[Iterable[Node]],
        updates: Sequence[Update] = (),
    ) -> None:
        self.graph, self.context = graph, context
        #: For each step, what it does in place, by operand.
        self.updates: dict[Node, dict[int, Update]] = defaultdict(dict)
        for update in updates:
            self.updates[update.step][update.operand] = update
        self.kinds = kinds = {node: kind_of(node, context) for node in graph.nodes}
        #: How many outputs and nodes use each node, directly or through views.
        self._uses: dict[Node, int] = {}
        for node in reversed(graph.nodes):
            users = {user for user in graph.uses[node] if user is not None}
            self._uses[node] = graph.uses[node].count(None) + sum(
                self._uses[user] if kinds[user] is Kind.VIEW else 1 for user in users
            )
        #: Where the operands of each library call lie.
        self.operands = {
            call: [placement.of_operand(call, n, kinds) for n in range(len(call.args))]
            for call in graph.nodes
            if kinds[call] is Kind.LIBRARY
        }
        #: The results that a library writes straight into a concatenation.
        self.concat_parts: dict[Node, Placement] = {}
        needed = {*kept, *(reader for update in updates for reader in update.readers)}
        for node, kind in kinds.items():
            if kind is Kind.CONCAT and node not in kept:
                self.concat_parts.update(placement.of_parts(node, kinds, self._uses))
            if node.op is store_with:
                needed.update([node, node.args[1]])
            if kind not in INLINE:
                needed.update([node, *self._materialized_operands(node)])

        self._costs = Costs(kinds, self._uses, needed, context.target.operations_per_store)
        self.materialized = set(self._costs.materialized)
        self._demands: dict[Node, _Demand] = defaultdict(_Demand)
        for loop, outputs in enumerate(together):
            for node in outputs:
                self._demands[node].places.add((loop, 0))
        for node in reversed(graph.nodes):
            self._decide(node)

    def _materialized_operands(self, node: Node) -> Iterable[Node]:
        """The nodes that have to be in memory before `node` is computed."""
        match self.kinds[node]:
            case Kind.HOST_CALL:
                return node.args
            case Kind.PROCEDURE | Kind.SWITCH:
                return map(unreshaped, node.args)
            case Kind.REPEAT:
                return map(unreshaped, node.args[node.params["spec"].num_carry :])
            case Kind.LIBRARY:
                return (base for base, _ in self.operands[node])
            case Kind.TILED_MATMUL:  # It reads each element many times.
                return map(self._narrowest_base, node.args)
        return ()

    def _narrowest_base(self, node: Node) -> Node:
        while self.kinds[node] is Kind.VIEW or (self.context.target.half_matmul and _widens(node)):
            node = node.args[0]
        return node

    def _worth_repeating(self, node: Node, demand: _Demand) -> bool:
        work, count = self._costs.work(node), len(demand.places)
        if demand.broadcast:
            demand.repeated += node.name != "cast"
            return self._costs.is_trivial(node) and demand.repeated <= _LONGEST_REPEATED
        if count * work > _MOST_REPEATED_WORK:
            return False
        if self._uses[node] == 1 or self._costs.is_cheap(node):
            return True
        # The caches serve a stencil, whose places are all in one loop.
        demand.repeated += 1
        is_stencil = work <= 2 and count <= 9 and len({loop for loop, _ in demand.places}) == 1
        return is_stencil and demand.repeated <= 1

    def _decide(self, node: Node) -> None:
        kind, demand = self.kinds[node], self._demands.pop(node, _Demand())
        is_repeated = kind is Kind.POINTWISE and (len(demand.places) > 1 or demand.broadcast)
        if (
            (is_repeated and not self._worth_repeating(node, demand))
            or demand.depth >= DEEPEST
            or len(demand.places) > _MOST_REPEATED_WORK
            or (demand.unrolled and node.name in COMBINE)
        ):
            self.materialized.add(node)
        if node in self.materialized:
            demand = _Demand({(node, 0)})
        if kind not in _READ_FROM_MEMORY and demand.places:
            inlined = node.params["spec"].num_carry if kind is Kind.REPEAT else len(node.args)
            for position in range(inlined):
                self._pass_on(node, position, demand)

    def _pass_on(self, node: Node, position: int, demand: _Demand) -> None:
        arg, kind = node.args[position], self.kinds[node]
        theirs = self._demands[arg]
        elementwise = node.op is not None and node.op.pointwise
        theirs.places |= {
            (loop, path if elementwise else hash((path, node.number, position)))
            for loop, path in demand.places
        }
        if kind in INLINE:
            theirs.broadcast |= demand.broadcast or 2 * arg.size <= node.size
        theirs.unrolled |= demand.unrolled or (node.name in COMBINE and kind is Kind.POINTWISE)
        theirs.depth = max(theirs.depth, demand.depth + 1)
        theirs.repeated = max(theirs.repeated, demand.repeated)
