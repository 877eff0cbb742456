"""Deciding which values get a loop of their own. All others are computed where they are used.

A value that is needed in several places is computed in each, if that reads no more bytes than
loading it would and takes little arithmetic. So a backward pass keeps the narrowest arrays from
which it can cheaply get the rest.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xpgrad.compiler.kinds import Kind, kind_of, terms
from xpgrad.compiler.program import Tensor
from xpgrad.compiler.reductions import COMBINE
from xpgrad.compiler.target import Layouts, Target
from xpgrad.compiler.views import placements, within
from xpgrad.graph import Graph, Node
from xpgrad.ops.elementwise import Elementwise

#: The longest chain of nodes in one loop, which bounds recursion and the time to compile it.
_DEEPEST = 96
#: The limits on computing a value more than once: how many operations in all places together,
#: and how long a chain of values whose repetition is not weighed.
_MOST_REPEATED_WORK, _LONGEST_REPEATED = 256, 4
#: Reading so many bytes more costs less than another pass over memory does.
_NEGLIGIBLE_BYTES = 2**12

_CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "relu", "scale"}
    | {"equal", "not_equal", "less", "less_equal", "where", "cast", "check", "iota"}
    | {"real", "imag", "conj", "complex"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"}
)
_WORK = {"divide": 4, "sqrt": 4, "update_slice": 4, "gather": 4, "pow": 60, "random_bits": 120}
_INLINE = (Kind.VIEW, Kind.POINTWISE)


def _bytes(node: Node) -> int:
    return node.size * node.dtype.itemsize


def _widens(cast: Node) -> bool:
    return cast.dtype.itemsize > cast.args[0].dtype.itemsize


def unreshaped(node: Node) -> Node:
    return unreshaped(node.args[0]) if node.name == "reshape" else node


class _Expression(NamedTuple):
    """What computing one element takes: the arrays that are read, and the work of each node."""

    sources: frozenset[Node]
    steps: frozenset[tuple[Node, int]] = frozenset()

    @property
    def work(self) -> int:
        return sum(work for _, work in self.steps)

    def traffic(self, size: int) -> int:
        """The bytes that are read for `size` elements."""
        return sum(min(x.size, size) * x.dtype.itemsize for x in self.sources)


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
    """The decisions for one graph.

    Its outputs are the results, which are `kept`, the new values of cells, then the status.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        opaque: Collection[str],
        kept: Sequence[Node],
        writes: Sequence[Node],
    ) -> None:
        self.kinds = {node: kind_of(node, target, opaque) for node in graph.nodes}
        self.stored = {*kept, *(x for x in graph.nodes if self.kinds[x] not in _INLINE)}
        #: For each library call, the arrays that its operands lie in, and how.
        self.operands: dict[Node, list[tuple[Node, Tensor]]] = {}
        #: The results that a library writes straight into a concatenation: that, and how.
        self.parts: dict[Node, tuple[Node, Tensor]] = {}
        #: The positions in `writes` that share a loop, because they share work.
        self.commits = _grouped(writes)
        self._most_work = target.operations_per_store
        self._expressions: dict[Node, _Expression] = {}
        self._demands: dict[Node, _Demand] = defaultdict(_Demand)
        self._uses = Counter(graph.outputs)
        for node in reversed(graph.nodes):
            self._note_operands(node)
        for node in graph.nodes:
            if self.kinds[node] is Kind.CONCAT and node not in kept:
                self._note_parts(node)
        self._weigh(graph.nodes)
        for number, group in enumerate(self.commits):
            for position in group:
                self._demands[writes[position]].places.add((number, 0))
        for node in graph.outputs[len(kept) + len(writes) :]:
            self._demands[node].places.add((node, 1))
        for node in reversed(graph.nodes):
            self._decide(node)

    def _note_operands(self, node: Node) -> None:
        """Counts uses, and stores what steps other than loops read."""
        kind = self.kinds[node]
        for arg in set(node.args):
            self._uses[arg] += self._uses[node] if kind is Kind.VIEW else 1
        if kind is Kind.OPAQUE:
            self.stored.update(node.args)
        elif kind is Kind.REPEAT:
            self.stored.update(map(unreshaped, node.args[node.params["steps"].carried :]))
        elif kind is Kind.TILES:  # Each element is read many times, so it had better be ready.
            for x in node.args:
                while self.kinds[x] is Kind.VIEW or (x.name == "cast" and _widens(x)):
                    x = x.args[0]
                self.stored.add(x)
        elif kind is Kind.LIBRARY:
            layouts = node.params["layouts"]
            self.operands[node] = [self._place(n, x, layouts) for n, x in enumerate(node.args)]
            self.stored.update(base for base, _ in self.operands[node])

    def _place(self, position: int, operand: Node, layouts: Layouts) -> tuple[Node, Tensor]:
        """Looks through views as long as the library can read the result where it lies."""
        order = layouts.operands[position]
        found = [
            (base, logical(tensor, order))
            for base, tensor in placements(operand, lambda x: self.kinds[x] is Kind.VIEW)
        ]
        return next((x for x in found[:0:-1] if layouts.accepts(position, x[1])), found[0])

    def _note_parts(self, concat: Node) -> None:
        results = list(map(unreshaped, concat.args))
        for position, x in enumerate(results):
            is_sole = self._uses[x] == 1 and results.count(x) == 1
            if is_sole and self.kinds[x] is Kind.ITEM and self.kinds[x.args[0]] is Kind.LIBRARY:
                layouts, tensor = x.args[0].params["layouts"], within(concat, position, x.shape)
                tensor = tensor and logical(tensor, layouts.results[x.params["index"]])
                if tensor and layouts.fills(tensor):
                    self.parts[x] = concat, tensor

    def _weigh(self, nodes: Sequence[Node]) -> None:
        """Finds each node's expression, supposing that what is shared and dear is stored."""
        seen: dict[Node, _Expression] = {}
        for node in nodes:
            loaded = _Expression(frozenset([node] if node.size > 1 or node.known is None else []))
            if self.kinds[node] not in _INLINE:
                seen[node] = loaded
                continue
            if node.name in ("broadcast", "patches") and 2 * node.args[0].size <= node.size:
                parts = [_Expression(frozenset(node.args if seen[node.args[0]].sources else []))]
            else:
                parts = [seen[arg] for arg in node.args]
            own = 0 if self.kinds[node] is Kind.VIEW else _work(node, parts)
            sources, steps = (
                frozenset().union(*each) for each in zip(_Expression(frozenset()), *parts)
            )
            self._expressions[node] = found = _Expression(
                sources, steps | {(node, own)} if own else steps
            )
            if self._is_mask_of_wide_value(node):
                self.stored.add(node)
            is_dear = own and not self._is_cheap(node)
            is_long = len(steps) + len(sources) > _DEEPEST
            is_stored = node in self.stored or is_long or (is_dear and self._uses[node] > 1)
            seen[node] = loaded if is_stored else found

    def _is_cheap(self, node: Node) -> bool:
        expression = self._expressions[node]
        allowed = _bytes(node) * 4 // 3 + _NEGLIGIBLE_BYTES
        return expression.work <= self._most_work and expression.traffic(node.size) <= allowed

    def _is_mask_of_wide_value(self, node: Node) -> bool:
        """Whether it is a comparison that is better kept than the value that it looks at."""
        expression = self._expressions[node]
        if node.dtype.kind != "b" or len(expression.sources) != 1 or node.size < _NEGLIGIBLE_BYTES:
            return False
        (source,) = expression.sources
        is_optional = self.kinds[source] is Kind.POINTWISE and source not in self.stored
        return is_optional and source in node.args and source.dtype.itemsize >= 4

    def _is_trivial(self, node: Node) -> bool:
        """Whether it costs about as much as a load, however often it is computed."""
        expression = self._expressions[node]
        whole = [x for x in expression.sources if x.size >= node.size]
        if not expression.sources:
            return expression.work <= self._most_work
        is_short = expression.work <= 2 * _LONGEST_REPEATED and len(whole) <= 1
        return node.name in _CHEAP and (node.size == 1 or is_short)

    def _worth_repeating(self, node: Node, demand: _Demand) -> bool:
        work, count = self._expressions[node].work, len(demand.places)
        if demand.stretched:
            demand.repeated += node.name != "cast"
            return self._is_trivial(node) and demand.repeated <= _LONGEST_REPEATED
        if count * work > _MOST_REPEATED_WORK:
            return False
        if self._uses[node] == 1 or self._is_cheap(node):
            return True
        # The caches serve a stencil, whose places are all in one loop.
        demand.repeated += 1
        is_stencil = work <= 2 and count <= 9 and len({loop for loop, _ in demand.places}) == 1
        return is_stencil and demand.repeated <= 1

    def _decide(self, node: Node) -> None:
        kind, demand = self.kinds[node], self._demands.pop(node, _Demand())
        is_repeated = kind is Kind.POINTWISE and (len(demand.places) > 1 or demand.stretched)
        if (
            (is_repeated and not self._worth_repeating(node, demand))
            or demand.depth >= _DEEPEST
            or len(demand.places) > _MOST_REPEATED_WORK
            or (demand.unrolled and node.name in COMBINE)
        ):
            self.stored.add(node)
        if node in self.stored:
            demand = _Demand({(node, 0)})
        if kind is Kind.REPEAT:
            for position in range(node.params["steps"].carried):
                self._pass_on(node, position, demand)
        elif kind not in (Kind.OPAQUE, Kind.LIBRARY, Kind.ITEM) and demand.places:
            for position in range(len(node.args)):
                self._pass_on(node, position, demand)

    def _pass_on(self, node: Node, position: int, demand: _Demand) -> None:
        arg, kind = node.args[position], self.kinds[node]
        theirs = self._demands[arg]
        in_step = node.op is not None and node.op.pointwise
        theirs.places |= {
            (loop, way if in_step else hash((way, node.number, position)))
            for loop, way in demand.places
        }
        if kind in _INLINE:
            theirs.stretched |= demand.stretched or 2 * arg.size <= node.size
        theirs.unrolled |= demand.unrolled or (node.name in COMBINE and kind is Kind.POINTWISE)
        theirs.depth = max(theirs.depth, demand.depth + 1)
        theirs.repeated = max(theirs.repeated, demand.repeated)


def logical(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A tensor whose axes were permuted by `order`, with its axes as they were before."""
    back = sorted(range(len(order)), key=order.__getitem__)
    shape, strides = (tuple(x[axis] for axis in back) for x in (tensor.shape, tensor.strides))
    return tensor._replace(shape=shape, strides=strides)


def _work(node: Node, operands: Sequence[_Expression]) -> int:
    if node.name in COMBINE:
        return terms(node) * (1 + operands[0].work)
    return 1 if node.name in _CHEAP else _WORK.get(node.name, 10)


def _grouped(writes: Sequence[Node]) -> list[list[int]]:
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
