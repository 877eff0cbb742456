"""Turning bounds checks into an error flag, since compiled code cannot raise."""

from __future__ import annotations

import operator
from functools import reduce

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.buffers import FAILED, PASSED
from xpgrad.compiler.primitives import clamp
from xpgrad.core import dtypes
from xpgrad.core.values import Value, literal
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import inline, make_graph, types_of
from xpgrad.ops.elementwise import where
from xpgrad.ops.indexing import Bounds, check_p
from xpgrad.ops.reduction import max_p, min_p


def bounds_checks(graph: Graph, context: CompileContext) -> list[Node]:
    return [x for x in graph.nodes if x.op is check_p and x.size and context.may_lower(x)]


def defer_checks(graph: Graph, context: CompileContext) -> Graph:
    """Turns bounds checks into outputs, from which the host raises after the call.

    The graph gets more outputs: the error flag, then the least and the greatest integer that each
    check saw. Indices are clamped, and every cell keeps its old value unless all checks pass.
    """
    checks = bounds_checks(graph, context)
    if not checks:
        return graph
    extremes: list[Value] = []

    def rule(node: Node, args: list[Value]) -> Value:
        extremes.extend(op(*args, axes=tuple(range(node.ndim))) for op in (min_p, max_p))
        return clamp(*args, **node.params)

    def checked(inputs: list[Node]) -> list[Value]:
        outputs = inline(graph, inputs, rule, set(checks))
        passed = reduce(operator.and_, map(_holds, checks, extremes[::2], extremes[1::2]))
        for position, cell in enumerate(context.written, len(outputs) - len(context.written)):
            outputs[position] = where(passed, outputs[position], inputs[cell])
        flag = where(passed, literal(PASSED, dtypes.int64), literal(FAILED, dtypes.int64))
        return [*outputs, flag, *extremes]

    return make_graph(checked, types_of(graph.inputs))


def _holds(check: Node, least: Value, greatest: Value) -> Value:
    bounds: Bounds = check.params["bounds"]
    return (least >= bounds.low) & (greatest <= bounds.high)
