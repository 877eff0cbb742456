"""Deciding which values are stored in memory. All others are computed where they are used."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from xpgrad.compiler.composites import COMPLEX
from xpgrad.compiler.passes import COMBINE
from xpgrad.compiler.program import Target
from xpgrad.compiler.views import VIEWS, Matrices, as_matrices
from xpgrad.graph import Graph, Node
from xpgrad.ops.elementwise import Elementwise

#: A reduction over no more terms than this is written out as an expression.
SHORT = 16
#: The longest chain of nodes in one loop, which bounds recursion and the time to compile it.
_DEEPEST = 96
#: The limits on computing a value more than once: in how many places, and how long a chain.
_MOST_PLACES, _MOST_REPEATED = 4, 4

SCATTERS = {"scatter_add": "add", "scatter_max": "maximum"}
_CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "relu", "scale"}
    | {"equal", "not_equal", "less", "less_equal", "where", "cast", "check"}
    | {"real", "imag", "conj", "complex"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"}
)


class Kind(Enum):
    GIVEN = auto()  # An input or a constant.
    VIEW = auto()
    POINTWISE = auto()  # Each element is a short expression in elements of the operands.
    REDUCTION = auto()
    CONCAT = auto()
    SCATTER = auto()
    PRODUCT = auto()
    OPAQUE = auto()


def terms(reduction: Node) -> int:
    return math.prod(reduction.args[0].shape[axis] for axis in reduction.params["axes"])


@dataclass
class _Demand:
    """How the consumers of a node would evaluate it, were it not stored."""

    #: Each place is a loop, and a hash of the views on the way from that loop.
    places: set[tuple[Hashable, int]] = field(default_factory=set)
    #: Whether some element is needed many times in one place, as under a broadcast.
    stretched: bool = False
    #: Whether it lies inside a short reduction, and so is written out for each term.
    unrolled: bool = False
    depth: int = 0
    repeated: int = 0


class Fusion:
    """The decisions for one graph. `writes` are the new values of cells, and `kept` the results."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        opaque: Collection[str],
        kept: Sequence[Node],
        writes: Sequence[Node],
    ) -> None:
        self.kinds = {node: _kind(node, target, opaque) for node in graph.nodes}
        self.stored = set(kept)
        #: How each operand of a product lies in memory.
        self.matrices: dict[Node, Matrices] = {}
        #: The positions in `writes` that share a loop, because they share work.
        self.groups = self._grouped(writes)
        self._demands: dict[Node, _Demand] = {}
        for number, group in enumerate(self.groups):
            for position in group:
                self._demand(writes[position]).places.add((number, 0))
        for node in graph.outputs[len(kept) + len(writes) :]:
            self._demand(node).places.add((node, 1))
        for node in reversed(graph.nodes):
            self._decide(node)

    def _demand(self, node: Node) -> _Demand:
        return self._demands.setdefault(node, _Demand())

    def _grouped(self, writes: Sequence[Node]) -> list[list[int]]:
        leader = list(range(len(writes)))

        def find(position: int) -> int:
            while leader[position] != position:
                leader[position] = leader[leader[position]]
                position = leader[position]
            return position

        reached: dict[Node, int] = {}
        for position, root in enumerate(writes):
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
        groups: dict[int, list[int]] = {}
        for position in range(len(writes)):
            groups.setdefault(find(position), []).append(position)
        return list(groups.values())

    def _is_whole_array(self, node: Node, user: Node) -> bool:
        """Whether reading `node` costs as much memory traffic as writing `user` would."""
        while self.kinds[node] is Kind.VIEW:
            node = node.args[0]
        return node.size >= user.size and node.known is None

    def _worth_repeating(self, node: Node, demand: _Demand) -> bool:
        if node.name not in _CHEAP or demand.repeated >= _MOST_REPEATED:
            return node.name == "iota"
        reads = sum(self._is_whole_array(arg, node) for arg in set(node.args))
        return node.size == 1 or (len(demand.places) <= _MOST_PLACES and reads <= 1)

    def _decide(self, node: Node) -> None:
        kind, demand = self.kinds[node], self._demands.pop(node, _Demand())
        if kind is Kind.GIVEN:
            return
        if kind is Kind.POINTWISE and (len(demand.places) > 1 or demand.stretched):
            if not self._worth_repeating(node, demand):
                self.stored.add(node)
            demand.repeated += 1
        if (
            kind not in (Kind.VIEW, Kind.POINTWISE)
            or demand.depth >= _DEEPEST
            or (demand.unrolled and node.name in COMBINE)
        ):
            self.stored.add(node)
        if node in self.stored:
            demand = _Demand({(node, 0)})
        if kind is Kind.OPAQUE:
            self.stored.update(node.args)
        elif kind is Kind.PRODUCT:
            for arg in node.args:
                self.matrices[arg] = as_matrices(arg, lambda n: self.kinds[n] is Kind.VIEW)
                self.stored.add(self.matrices[arg].base)
        elif demand.places:
            for position in range(len(node.args)):
                self._pass_on(node, position, demand)

    def _pass_on(self, node: Node, position: int, demand: _Demand) -> None:
        arg = node.args[position]
        theirs = self._demand(arg)
        in_step = node.op is not None and node.op.pointwise
        theirs.places |= {
            (loop, way if in_step else hash((way, node.number, position)))
            for loop, way in demand.places
        }
        if self.kinds[node] not in (Kind.CONCAT, Kind.SCATTER):
            picked_from = node.name == "gather" and position == 0
            theirs.stretched |= demand.stretched or picked_from or 2 * arg.size <= node.size
        theirs.unrolled |= demand.unrolled or (node.name in COMBINE and terms(node) <= SHORT)
        theirs.depth = max(theirs.depth, demand.depth + 1)
        theirs.repeated = max(theirs.repeated, demand.repeated)


def _has_no_expression(node: Node) -> bool:
    """Whether the loop IR cannot say what a primitive that it knows does to these operands."""
    if isinstance(node.op, Elementwise) and not node.op.fuses:
        return True
    is_arithmetic = node.op is not None and node.op.computes and node.name != "complex"
    is_complex = any(arg.dtype.kind == "c" for arg in node.args)
    return is_arithmetic and is_complex and node.name not in (*COMPLEX, "scale")


def _kind(node: Node, target: Target, opaque: Collection[str]) -> Kind:
    name = node.name
    if node.op is None:
        return Kind.GIVEN
    if name in opaque or _has_no_expression(node):
        return Kind.OPAQUE
    if name in VIEWS:
        return Kind.VIEW
    if node.op.pointwise or name in ("iota", "gather", "update_slice"):
        return Kind.POINTWISE
    if name in COMBINE:
        return Kind.POINTWISE if terms(node) <= SHORT else Kind.REDUCTION
    if name in SCATTERS and target.scatters(SCATTERS[name], node.dtype):
        return Kind.SCATTER
    return {"concat": Kind.CONCAT, "matmul": Kind.PRODUCT}.get(name, Kind.OPAQUE)
