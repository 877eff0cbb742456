"""Passes that replace single operations with simpler ones."""

from __future__ import annotations

import math
import operator
from functools import reduce

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.views import unreshaped
from xpgrad.compiler.passes.library import library_layouts
from xpgrad.compiler.primitives import set_rows, store_with, update_rows
from xpgrad.core import dtypes
from xpgrad.core.composite import Composite, Decomposition
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Value, literal
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import NodeRule, apply
from xpgrad.graph.rewrite import rewrite, rewrite_to_fixpoint
from xpgrad.ops.accumulation import accurate_scatter, scatter_drifts
from xpgrad.ops.barrier import optimization_barrier_p
from xpgrad.ops.elementwise import absolute, tanh, where
from xpgrad.ops.indexing import gather, last_writers, scatter_add_p, scatter_set_p, winners
from xpgrad.ops.linear import full
from xpgrad.ops.movement import (
    cast,
    concat,
    concat_p,
    iota,
    permute,
    reshape,
    stop_gradient,
    take_slice,
    to_front,
)
from xpgrad.ops.reduction import count_over, sum_p


def lower_scatters(graph: Graph, context: CompileContext) -> Graph:
    """Finds the last writer of each row of a `scatter_set`, so that rows can go in any order."""

    def rule(node: Node, args: list[Value]) -> Value:
        x, positions, rows = args
        if context.depth and 8 * rows.size <= x.size:
            return _set_rows(*args)
        if positions.size > 1:
            return update_rows(*args, last_writers(x, positions))
        # One row needs no table, which would take as long to fill as there are rows.
        is_set = iota(x.shape[:1], 0, context.device).eq(reshape(positions, ()))
        return update_rows(*args, cast(is_set, dtypes.int64) - 1)

    return rewrite(graph, rule, lambda x: x.op is scatter_set_p)


def _set_rows(x: Value, positions: Value, rows: Value) -> Value:
    """A scatter that a loop can do in place. It works on `x` in the order in which that lies."""
    if positions.size > 1:
        rows = gather(rows, winners(x, positions))
    base = unreshaped(x) if isinstance(x, Node) else x
    before = 1
    if isinstance(base, Node) and base.name == "permute" and base.shape[0] == x.shape[0]:
        axis = base.params["axes"][0]
        if list(base.params["axes"]) == to_front(axis, base.ndim):
            before, base = math.prod(base.args[0].shape[:axis]), base.args[0]
    after = x.size // x.shape[0] // before
    table = reshape(base if before > 1 else x, (before, x.shape[0], after))
    done = set_rows(
        table, positions, permute(reshape(rows, (positions.size, before, after)), (1, 0, 2))
    )
    return reshape(permute(done, (1, 0, 2)), x.shape)


def decompose(graph: Graph, context: CompileContext) -> Graph:
    """Inlines the definitions of primitives that are made of others, unless a library has one."""

    def is_decomposed(node: Node) -> bool:
        assert node.op is not None
        if isinstance(node.op, Composite):
            return library_layouts(node, context) is None
        is_kept = node.op is scatter_set_p and context.is_in_lane
        return isinstance(node.op.impl, Decomposition) and node.size > 0 and not is_kept

    def rule(node: Node, args: list[Value]) -> Value:
        if isinstance(node.op, Composite):
            return TupleValue(node.op.decompose(*args, **node.params))
        assert node.op is not None and isinstance(node.op.impl, Decomposition)
        return node.op.impl.function(*args, **node.params)

    return rewrite_to_fixpoint(graph, rule, is_decomposed)


def remove_empty_arrays(graph: Graph, context: CompileContext) -> Graph:
    """Makes each empty result a constant, and drops the empty parts of concatenations."""

    def is_affected(node: Node) -> bool:
        has_empty_part = node.op is concat_p and any(0 in part.shape for part in node.args)
        return 0 in node.shape or has_empty_part

    def rule(node: Node, args: list[Value]) -> Value:
        if not node.size:
            return full(node.shape, 0, node.dtype, node.device)
        return concat([part for part in args if part.size], node.params["axis"])

    return rewrite(graph, rule, is_affected)


def lower_barriers(graph: Graph, context: CompileContext) -> Graph:
    """Turns each optimisation barrier into a data dependency, by which programs are scheduled.

    It is a select that fuses into its users. A step of its own would copy the array.
    """

    def rule(node: Node, args: list[Value]) -> Value:
        x, awaited = args
        while isinstance(awaited, Node) and awaited.op is stop_gradient:
            (awaited,) = awaited.args
        if not awaited.size:
            return x
        first = reshape(take_slice(awaited, (range(1),) * awaited.ndim), ())
        always = first.eq(first) | first.ne(first)  # True for NaN too.
        return where(always, x, literal(0, x.dtype))

    return rewrite(graph, rule, lambda x: x.op is optimization_barrier_p)


def widen_half_precision(graph: Graph, context: CompileContext) -> Graph:
    """Does arithmetic on half precision in float32 and rounds the result, as eager code does."""

    def is_half(node: Node) -> bool:
        computes = node.op is not None and node.op.computes and len(node.args) > 0
        return computes and dtypes.is_half(node.args[-1].dtype)

    return rewrite(graph, in_float32, is_half)


def in_float32(node: Node, args: list[Value]) -> Value:
    assert node.op is not None
    return node.op.in_float32(operator.call, args, node.params)


def expand_operations(graph: Graph, context: CompileContext) -> Graph:
    """Spells out the operations that loops compute faster or more accurately in another form."""
    narrowest = context.target.narrowest_scatter

    def rule_for(node: Node) -> NodeRule | None:
        match node.name:
            case "mean":
                return _mean
            case "pow" if _has_small_exponent(node):
                return _power
            case "scatter_add" if scatter_drifts(node.args[2]):
                return lambda node, args: accurate_scatter(scatter_add_p, *args)
            case "scatter_add" | "scatter_max" if node.dtype.itemsize < narrowest:
                return _scatter_in_int32
            case "sech_squared" if context.target.store_tanh_derivative:
                return lambda node, args: store_with(apply(node, args), tanh(*args))
        return None

    rules = {x: rule for x in graph.nodes if (rule := rule_for(x))}
    return rewrite(graph, lambda node, args: rules[node](node, args), rules.__contains__)


def _mean(node: Node, args: list[Value]) -> Value:
    """The same loop also sums scaled-down terms, to fall back on if the plain sum overflows."""
    (x,), axes = args, node.params["axes"]
    count = count_over(x, axes)
    shrink = 0.5 ** count.bit_length()
    total, shrunk = sum_p(x, axes=axes), sum_p(x * shrink, axes=axes)
    fits = absolute(total) < math.inf
    return where(fits, total / count, shrunk / (count * shrink))


def _scatter_in_int32(node: Node, args: list[Value]) -> Value:
    x, positions, rows = args
    wide = [cast(x, dtypes.int32), positions, cast(rows, dtypes.int32)]
    return cast(apply(node, wide), node.dtype)


def _has_small_exponent(power: Node) -> bool:
    exponent = power.args[1].literal
    return power.dtype.kind == "f" and exponent is not None and exponent in (-1, 0, 1, 2, 3, 4)


def _power(node: Node, args: list[Value]) -> Value:
    x, exponent = args[0], int(args[1].concrete("").data)
    if exponent <= 0:
        return 1 / x if exponent else full(x.shape, 1, x.dtype, x.device)
    return reduce(operator.mul, [x] * exponent)
