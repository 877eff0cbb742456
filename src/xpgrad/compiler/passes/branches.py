"""If-conversion: replacing cheap branches with a select."""

from __future__ import annotations

from xpgrad.compiler.context import CompileContext
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import bodies
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.elementwise import where
from xpgrad.ops.movement import broadcast
from xpgrad.transforms.control_flow.switch_primitive import switch_p
from xpgrad.transforms.higher_order import run


def _work(branch: Graph) -> float:
    """What it costs to compute a branch that is not taken. Only pure arithmetic can be."""
    if branch.checks or any(bodies(x.params) for x in branch.nodes):
        return float("inf")
    computed = (x for x in branch.nodes if x.op is not None)
    return sum(x.size for x in branch.outputs) + sum(
        x.size * (x.args[0].shape[-1] if x.name == "matmul" else 1) for x in computed
    )


def select_branches(graph: Graph, context: CompileContext) -> Graph:
    """Computes all the branches of a cheap switch, which then fuse, and selects among the results.

    Derivatives have been taken by now, and checks are values, so that changes nothing.
    """

    def rule(node: Node, args: list[Value]) -> Value:
        first, *others = branches = [select_branches(x, context) for x in node.params["branches"]]
        if sum(map(_work, branches)) > context.target.speculation:
            return switch_p(*args, **node.params | {"branches": tuple(branches)})
        outs = run(first, args)
        for number, branch in enumerate(others, 1):
            is_taken, own = args[0].eq(number), run(branch, args)
            outs = [where(broadcast(is_taken, x.shape), x, y) for x, y in zip(own, outs)]
        return TupleValue(outs)

    return rewrite(graph, rule, lambda x: x.op is switch_p)
