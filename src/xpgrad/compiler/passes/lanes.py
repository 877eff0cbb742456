"""Making a whole loop with a small state one kernel: a lane for each element, if it is mapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.passes import branches, expand, lowering
from xpgrad.compiler.passes.dead_code import eliminate_dead_code
from xpgrad.compiler.passes.scans import optimize_scans
from xpgrad.compiler.target import Target
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Flags, Value, Values
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import apply, bodies
from xpgrad.graph.rewrite import make_graph, rewrite, types_of
from xpgrad.ops.movement import reshape
from xpgrad.transforms.control_flow.base import FinalTrace
from xpgrad.transforms.control_flow.lane_costs import lane_work
from xpgrad.transforms.control_flow.lanes import map_p
from xpgrad.transforms.control_flow.scan_primitive import Scan

#: A single lane has no vectors. So a loop that is not mapped gets one only if it is tiny.
_MOST_ELEMENTS_ALONE, _MOST_WORK_ALONE = 32, 3000
#: In a lane, a branch costs about as much as this many operations.
_SPECULATION = 64

#: What remains of the pipeline for a graph that becomes scalar code.
_IN_A_LANE: tuple[Callable[[Graph, CompileContext], Graph], ...] = (
    branches.select_branches,  # First, since what it inlines needs all the others.
    lowering.apply_lowerings,
    expand.decompose,
    expand.remove_empty_arrays,
    expand.widen_half_precision,
    expand.expand_operations,
)


def in_lanes(
    graph: Graph, size: int, args: Values, mapped: Flags, context: CompileContext
) -> list[Value] | None:
    """`graph` mapped over `size` lanes of one kernel. None if a lane cannot hold it."""
    # Only now, since a first call waits for imports.
    from xpgrad.compiler.procedure.from_graph import call_graph
    from xpgrad.compiler.procedure.scalarize import Unsupported

    target = replace(context.target, layouts=lambda *_: None, speculation=_SPECULATION)
    inner = replace(context, target=target, is_in_lane=True)

    def prepare(body: Graph) -> Graph:
        for each in _IN_A_LANE:
            body = each(body, inner)
        return body

    try:
        return call_graph(graph, size, args, mapped, prepare, context)
    except Unsupported:
        return None


def _is_tiny_loop(node: Node, target: Target) -> bool:
    if not isinstance(node.op, Scan):
        return False
    body = node.params["graph"]
    operations = sum(x.op is not None and x.op.computes for x in body.walk())
    most = min(_MOST_WORK_ALONE, target.most_work_alone * max(operations, 1))
    return lane_work(body, _MOST_ELEMENTS_ALONE) <= most


def _as_map(loop: Node, args: Values) -> Graph:
    op = loop.op
    assert isinstance(op, Scan)
    return make_graph(lambda xs: op.results(*xs, **loop.params), types_of(args))


def fuse_loops(graph: Graph, context: CompileContext) -> Graph:
    """Gives each map and each tiny loop a kernel. Other maps become operations on their batch."""
    target, expanded = context.target, list[Node]()

    def rule(node: Node, args: list[Value]) -> Value:
        if node.op is not map_p:
            outs = in_lanes(_as_map(node, args), 1, args, [False] * len(args), context)
            if outs is None:
                return apply(node, args)
            return TupleValue([reshape(x, x.shape[1:]) for x in outs])
        body, outs = branches.select_branches(node.params["graph"], context), None
        if target.has_lanes and any(bodies(x.params) for x in body.nodes):
            outs = in_lanes(body, node.params["size"], args, node.params["mapped"], context)
        if outs is None:
            expanded.append(node)
        return TupleValue(
            map_p.op_by_op(args, node.params | {"graph": body}) if outs is None else outs
        )

    def matches(node: Node) -> bool:
        return node.op is map_p or (target.has_lanes and _is_tiny_loop(node, target))

    graph = rewrite(graph, rule, matches, FinalTrace())
    for each in (eliminate_dead_code, branches.select_branches, optimize_scans, fuse_loops) * bool(
        expanded
    ):
        graph = each(graph, context)
    return graph
