"""The passes that turn a traced graph into one that fusion can take, in their order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.passes import (
    attention,
    branches,
    check_hoisting,
    checks,
    convolutions,
    dead_code,
    expand,
    lanes,
    library,
    lowering,
    matmul,
    overrides,
    reductions,
    scans,
    simplify,
)
from xpgrad.compiler.stages import after_stage
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import bodies, with_bodies
from xpgrad.graph.rewrite import rewrite


def compile_bodies(graph: Graph, context: CompileContext) -> Graph:
    """Runs all the passes on the body of each loop and each branch."""
    inner = partial(run_passes, context=replace(context, depth=context.depth + 1))

    def rule(node: Node, args: list[Value]) -> Value:
        assert node.op is not None
        return node.op(*args, **with_bodies(node.params, inner))

    return rewrite(graph, rule, lambda node: bodies(node.params))


PASSES: tuple[Callable[[Graph, CompileContext], Graph], ...] = (
    # On the operations that the user wrote.
    overrides.seal_overrides,
    check_hoisting.hoist_checks,
    checks.defer_checks,
    dead_code.eliminate_dead_code,
    branches.select_branches,
    scans.optimize_scans,
    lanes.fuse_loops,
    matmul.transpose_matmuls,
    # Down to the primitives that the target has loops or library calls for.
    lowering.apply_lowerings,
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
    compile_bodies,
)


def run_passes(graph: Graph, context: CompileContext) -> Graph:
    after_stage("trace", graph, depth=context.depth)
    for each in PASSES:
        before, graph = graph, each(graph, context)
        after_stage(each.__name__, "unchanged" if graph is before else graph, depth=context.depth)
    return graph
