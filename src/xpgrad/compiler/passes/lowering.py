"""Applying the target's lowering table to the primitives that no loop or matmul can express."""

from __future__ import annotations

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.kinds import needs_lowering
from xpgrad.compiler.passes.expand import in_float32
from xpgrad.compiler.target import How, Lowering
from xpgrad.core import dtypes
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite_to_fixpoint

_IN_A_LANE = How.DECOMPOSITION, How.UNROLLED
_OUTSIDE = How.DECOMPOSITION, How.KERNEL, How.LIBRARY


def apply_lowerings(graph: Graph, context: CompileContext) -> Graph:
    """Takes the first entry that applies to each. What has none will be a host call."""
    allowed = _IN_A_LANE if context.is_in_lane else _OUTSIDE

    def entry(node: Node) -> Lowering | None:
        entries = context.target.lowerings().get(node.name, ()) if needs_lowering(node) else ()
        return next((x for x in entries if x.how in allowed and x.applies(node)), None)

    def rule(node: Node, args: list[Value]) -> Value:
        found = entry(node)
        assert node.op is not None and found is not None
        if node.op.computes and args and dtypes.is_half(args[-1].dtype):
            return in_float32(node, args)
        return found.rule(node, args, context)

    return rewrite_to_fixpoint(graph, rule, entry)
