"""Making branches smaller, and replacing cheap ones with a select."""

from __future__ import annotations

from xpgrad.compiler.context import CompileContext
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import bodies
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.elementwise import where
from xpgrad.ops.linear import full
from xpgrad.ops.movement import broadcast
from xpgrad.transforms.control_flow.switch_primitive import switch_p
from xpgrad.transforms.higher_order import chosen, run, with_gaps


def used_results(graph: Graph, node: Node) -> list[bool]:
    """For each result of a branch or a map, whether anything uses it."""
    used = {x.params["index"] for x in graph.uses[node] if x is not None}
    return [n in used for n in range(len(bodies(node.params)[0].outputs))]


def _work(branch: Graph) -> float:
    """What it costs to compute a branch that is not taken. Only pure arithmetic can be."""
    if branch.checks or any(bodies(x.params) for x in branch.nodes):
        return float("inf")
    computed = (x for x in branch.nodes if x.op is not None)
    return sum(x.size * (x.args[0].shape[-1] if x.name == "matmul" else 1) for x in computed)


def simplify_branches(graph: Graph, context: CompileContext) -> Graph:
    """Drops the results and operands that nothing uses. Cheap branches are all computed, and fuse.

    Derivatives have been taken by now, and checks are values, so that changes nothing.
    """

    def rule(node: Node, args: list[Value]) -> Value:
        used, types = used_results(graph, node), bodies(node.params)[0].outputs
        trimmed = (
            Graph(x.inputs, (*chosen(x.outputs, used),), x.checks) for x in bodies(node.params)
        )
        branches = [simplify_branches(x, context) for x in trimmed]
        if sum(map(_work, branches)) <= context.target.speculation:
            outs = run(branches[0], args)
            for number, branch in enumerate(branches[1:], 1):
                is_taken, others = args[0].eq(number), run(branch, args)
                outs = [where(broadcast(is_taken, x.shape), x, y) for x, y in zip(others, outs)]
        else:
            read = [not n or any(x.uses[x.inputs[n]] for x in branches) for n in range(len(args))]
            kept = tuple(Graph((*chosen(x.inputs, read),), x.outputs, x.checks) for x in branches)
            outs = list(switch_p.placed(chosen(args, read), {"branches": kept}, context.device))
        found = zip(with_gaps(outs, used), types)
        return TupleValue(
            [x or full(like.shape, 0, like.dtype, context.device) for x, like in found]
        )

    return rewrite(graph, rule, lambda x: x.op is switch_p)
