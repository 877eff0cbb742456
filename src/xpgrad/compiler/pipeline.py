"""The passes that turn a traced graph into one that fusion can take, in their order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.kinds import Kind, kind_of
from xpgrad.compiler.passes import (
    attention,
    checks,
    convolutions,
    expand,
    library,
    matmul,
    reductions,
    scans,
    simplify,
)
from xpgrad.compiler.stages import after_stage
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite
from xpgrad.transforms.control_flow.scan_primitive import scan_p


def compile_scan_bodies(graph: Graph, context: CompileContext) -> Graph:
    """Runs all the passes on each scan's body, and takes the scan's host loop away.

    A scan keeps its host loop, and its body as traced, if the body can raise or needs eager code.
    """
    bodies: dict[Node, Graph] = {}
    for node in graph.nodes:
        if node.op is scan_p and context.may_lower(node) and not node.can_raise:
            body = run_passes(node.params["graph"], replace(context, depth=context.depth + 1))
            if all(kind_of(x, context) is not Kind.HOST_FALLBACK for x in body.nodes):
                bodies[node] = body

    def rule(node: Node, args: list[Value]) -> Value:
        return scan_p(*args, graph=bodies[node], spec=node.params["spec"], device=context.device)

    return rewrite(graph, rule, bodies.__contains__)


PASSES: tuple[Callable[[Graph, CompileContext], Graph], ...] = (
    # On the operations that the user wrote.
    checks.defer_checks,
    scans.optimize_scans,
    matmul.transpose_matmuls,
    # Down to the primitives that the target has loops or library calls for.
    expand.lower_scatters,
    attention.block_attention,
    expand.decompose,
    expand.remove_empty_arrays,
    expand.lower_barriers,
    library.call_libraries,
    convolutions.lower_convolutions,
    matmul.lower_matmuls,
    expand.widen_half_precision,
    expand.expand_operations,
    # Layouts are settled here. No later pass adds a transpose.
    simplify.simplify,
    reductions.lower_reductions,
    library.fuse_epilogues,
    compile_scan_bodies,
)


def run_passes(graph: Graph, context: CompileContext) -> Graph:
    after_stage("trace", graph, depth=context.depth)
    for each in PASSES:
        before, graph = graph, each(graph, context)
        after_stage(each.__name__, "unchanged" if graph is before else graph, depth=context.depth)
    return graph
