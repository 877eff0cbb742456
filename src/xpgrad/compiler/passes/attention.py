"""Attention as a scan over blocks of queries, so that all its scores never exist at once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.passes.library import library_layouts
from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Params, Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import ScanSpec
from xpgrad.graph.rewrite import make_graph, rewrite, types_of
from xpgrad.ops.attention import attention, attention_backward
from xpgrad.ops.linear import zeros_like
from xpgrad.ops.movement import cast, concat, iota, part_of, permute, reshape
from xpgrad.transforms.control_flow.scan_primitive import scan_p

#: The axis of the queries. A matmul with fewer of them than this is slow.
_QUERIES, _FEWEST = 2, 64


def queries_at_a_time(name: str, args: Sequence[Value], max_scores: int | None) -> int | None:
    """How many queries a block has. None if this is no attention, or if it is best done whole."""
    if max_scores is None or name not in (attention.name, attention_backward.name):
        return None
    (batch, heads, queries, _), keys = args[0].shape, args[1].shape[2]
    count = max(max_scores // max(batch * heads * keys, 1) // _FEWEST, 1) * _FEWEST
    return count if queries > 2 * count and all(x.size for x in args) else None


def block_attention(graph: Graph, context: CompileContext) -> Graph:
    """Replaces each attention that has too many scores, and that no library takes, with a scan."""

    def block_size(node: Node) -> int | None:
        count = queries_at_a_time(node.name, node.args, context.target.max_scores)
        return count if count and not library_layouts(node, context) else None

    def rule(node: Node, args: list[Value]) -> Value:
        assert isinstance(node.op, Composite)
        return TupleValue(_in_blocks(node.op, args, node.params, counts[node]))

    counts = {x: count for x in graph.nodes if (count := block_size(x))}
    return rewrite(graph, rule, counts.__contains__)


def _in_blocks(op: Composite, args: Sequence[Value], params: Params, count: int) -> list[Value]:
    (q, k, v, *others), device = args, args[0].device
    queries, wide = q.shape[_QUERIES], dtypes.promote(q.dtype, dtypes.float32)
    even = queries - queries % count
    # The gradients of keys and values are summed over the blocks, and rounded only at the end.
    operands = [cast(q, wide), cast(k, wide), cast(v, wide), *others]
    operands.append(iota((1, 1, queries, 1), _QUERIES, device))
    sums = [zeros_like(x) for x in operands[1:3]] if op is attention_backward else []
    cut = [n for n, x in enumerate(operands) if n not in (1, 2) and x.shape[_QUERIES] > 1]
    whole = [n for n in range(len(operands)) if n not in cut]

    def step(inputs: Sequence[Value]) -> list[Value]:
        """Takes the sums, the blocks and the uncut operands. Gives the sums and result blocks."""
        given = dict(zip(cut + whole, inputs[len(sums) :]))
        *own, positions = (given[n] for n in range(len(operands)))
        outs = op.decompose(*own, **{**params, "causal": positions if params["causal"] else False})
        kept = len(outs) - len(sums)
        return [*(total + x for total, x in zip(inputs, outs[kept:])), *outs[:kept]]

    stacks = [_stacked(part_of(operands[n], _QUERIES, range(even)), count) for n in cut]
    constants = [operands[n] for n in whole]
    blocks = [(x.shape[1:], x.dtype, device) for x in stacks]
    types = [*types_of(sums), *blocks, *((x.shape, x.dtype, device) for x in constants)]
    spec = ScanSpec(len(sums), len(cut), even // count, reverse=False)
    loop = {"graph": make_graph(step, types), "spec": spec}
    outs = scan_p.placed([*sums, *stacks, *constants], loop, device)
    totals, results = outs[: len(sums)], [_unstacked(x) for x in outs[len(sums) :]]
    if even < queries:
        rest = [part_of(operands[n], _QUERIES, range(even, queries)) for n in cut]
        last = tuple(step([*totals, *rest, *constants]))
        totals = last[: len(sums)]
        results = [concat(pair, _QUERIES) for pair in zip(results, last[len(sums) :])]
    wanted = op.abstract_results(*args, **params)
    return [cast(x, dtype) for x, (_, dtype) in zip([*results, *totals], wanted, strict=True)]


def _stacked(x: Value, count: int) -> Value:
    blocks = reshape(x, (*x.shape[:2], x.shape[2] // count, count, *x.shape[3:]))
    return permute(blocks, (2, 0, 1, *range(3, blocks.ndim)))


def _unstacked(x: Value) -> Value:
    blocks = permute(x, (1, 2, 0, *range(3, x.ndim)))
    return reshape(blocks, (*blocks.shape[:2], math.prod(blocks.shape[2:4]), *blocks.shape[4:]))
