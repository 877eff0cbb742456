"""The cost model: recomputing a value where it is used, against materialising and loading it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from xpgrad.compiler.fusion.kinds import INLINE, Kind
from xpgrad.compiler.fusion.reductions import COMBINE, terms
from xpgrad.core.values import PRIMITIVES
from xpgrad.graph import Node
from xpgrad.ops.special.primitive import Special

#: The longest chain of nodes in one loop, which bounds recursion and the time to compile it.
DEEPEST = 96
#: Reading this many extra bytes costs less than another pass over memory.
_NEGLIGIBLE_BYTES = 2**12
#: The latency of a load hides this much work.
_TRIVIAL_WORK = 8

_CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "relu", "mul_no_nan"}
    | {"equal", "not_equal", "less", "less_equal", "where", "cast", "clamp", "iota"}
    | {"real", "imag", "conj", "complex"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"}
)
_WORK = {
    **dict.fromkeys(["divide", "div_no_nan", "sqrt", "update_slice", "update_rows", "gather"], 4),
    "pow": 60,
    "random_bits": 120,
}


class _Expression(NamedTuple):
    """What computing one element takes: the arrays that are read, and the work of each node."""

    sources: frozenset[Node] = frozenset()
    steps: frozenset[tuple[Node, int]] = frozenset()

    @property
    def work(self) -> int:
        return sum(work for _, work in self.steps)

    def traffic(self, size: int) -> int:
        """The bytes that are read for `size` elements."""
        return sum(min(x.size, size) * x.dtype.itemsize for x in self.sources)


def _loaded(node: Node) -> _Expression:
    is_number = node.size <= 1 and node.known is not None
    return _Expression(frozenset([] if is_number else [node]))


def work_of(primitive: str) -> int:
    """About how many simple operations it takes for each element."""
    if isinstance(op := PRIMITIVES.get(primitive), Special):
        return op.work
    return 1 if primitive in _CHEAP else _WORK.get(primitive, 10)


def _own_work(node: Node, operands: Sequence[_Expression]) -> int:
    if node.name in COMBINE:
        return terms(node) * (1 + operands[0].work)
    return work_of(node.name)


class Costs:
    """Each node's expression, assuming that expensive nodes with several uses are materialised.

    `kinds` is in order of computation. `most_work` operations cost as much as a store and a load.
    """

    def __init__(
        self,
        kinds: Mapping[Node, Kind],
        uses: Mapping[Node, int],
        materialized: Collection[Node],
        most_work: int,
    ) -> None:
        self._kinds, self._most_work = kinds, most_work
        #: The given nodes, and those that are better materialised however they are used.
        self.materialized = set(materialized)
        self._expressions: dict[Node, _Expression] = {}
        #: What a node adds to the expression of its user.
        self._as_operand: dict[Node, _Expression] = {}
        for node, kind in kinds.items():
            is_inlined = kind in INLINE and self._weigh(node, uses[node])
            self._as_operand[node] = self._expressions[node] if is_inlined else _loaded(node)

    def work(self, node: Node) -> int:
        return self._expressions[node].work

    def is_cheap(self, node: Node) -> bool:
        """Whether computing it takes little arithmetic, and hardly more bytes than loading it."""
        allowed = node.size * node.dtype.itemsize * 4 // 3 + _NEGLIGIBLE_BYTES
        traffic = self._expressions[node].traffic(node.size)
        return self.work(node) <= self._most_work and traffic <= allowed

    def is_trivial(self, node: Node) -> bool:
        """Whether it costs about as much as a load, however often it is computed."""
        sources = self._expressions[node].sources
        if not sources:
            return self.work(node) <= self._most_work
        whole = [x for x in sources if x.size >= node.size]
        is_short = self.work(node) <= _TRIVIAL_WORK and len(whole) <= 1
        return node.name in _CHEAP and (node.size == 1 or is_short)

    def _weigh(self, node: Node, uses: int) -> bool:
        """Records the node's expression, and returns whether its users will probably inline it."""
        operands = [self._as_operand[arg] for arg in node.args]
        if node.name in ("broadcast", "patches") and 2 * node.args[0].size <= node.size:
            operands = [_Expression(frozenset(node.args if operands[0].sources else []))]
        own = 0 if self._kinds[node] is Kind.VIEW else _own_work(node, operands)
        sources = frozenset(x for operand in operands for x in operand.sources)
        steps = frozenset(step for operand in operands for step in operand.steps)
        self._expressions[node] = _Expression(sources, steps | {(node, own)} if own else steps)
        if len(steps) + len(sources) > DEEPEST or self._is_mask_of_wide_value(node):
            self.materialized.add(node)
        is_shared_and_expensive = own and uses > 1 and not self.is_cheap(node)
        return not (node in self.materialized or is_shared_and_expensive)

    def _is_mask_of_wide_value(self, node: Node) -> bool:
        """Whether it is a comparison that takes less memory to keep than its operand would."""
        sources = self._expressions[node].sources
        if node.dtype.kind != "b" or len(sources) != 1 or node.size < _NEGLIGIBLE_BYTES:
            return False
        (source,) = sources
        is_optional = self._kinds[source] is Kind.POINTWISE and source not in self.materialized
        return is_optional and source in node.args and source.dtype.itemsize >= 4
