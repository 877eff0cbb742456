"""Checking before a scan, for all its steps at once, the indices that no carry feeds."""

from __future__ import annotations

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.primitives import clamp
from xpgrad.core.values import Value, Values
from xpgrad.graph import Graph, Node, replay
from xpgrad.graph.graph import ScanSpec, ancestry
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.indexing import check_p
from xpgrad.transforms.control_flow.base import on_device
from xpgrad.transforms.control_flow.scan_primitive import scan_p
from xpgrad.transforms.higher_order import vmap_flat

#: The most elements that anything on the way to a check may have, in all steps together.
_MOST_ELEMENTS = 2**23


def _can_hoist(scan: Node) -> bool:
    """Only if all its checks go, and raise alike: the order in which they fail will change."""
    body: Graph = scan.params["graph"]
    spec: ScanSpec = scan.params["spec"]
    if not body.checks or any(x.op is not check_p for x in body.checks):
        return False
    needed = ancestry(body.checks)
    return (
        len({x.params["bounds"].error for x in body.checks}) == 1
        and set(needed).isdisjoint(body.inputs[: spec.num_carry])
        and not any(x.op and x.op.multiple_results for x in needed)
        and spec.length * max(x.size for x in needed if x.op) <= _MOST_ELEMENTS
    )


def hoist_checks(graph: Graph, context: CompileContext) -> Graph:
    """A scan that looks up each of its slices in a table is then left with nothing to check."""

    def rule(node: Node, args: list[Value]) -> Value:
        body: Graph = node.params["graph"]
        spec: ScanSpec = node.params["spec"]
        checks = Graph(body.inputs[spec.num_carry :], (), body.checks)

        def run_checks(operands: Values) -> Values:
            return replay(checks, operands, lambda x, xs: on_device(context.device, x, xs))

        mapped = [n < spec.num_xs for n in range(len(checks.inputs))]
        vmap_flat(run_checks, spec.length, args[spec.num_carry :], mapped)
        clamped = rewrite(body, lambda x, xs: clamp(*xs, **x.params), lambda x: x.op is check_p)
        return scan_p(*args, **node.params | {"graph": clamped})

    return rewrite(graph, rule, lambda x: x.op is scan_p and _can_hoist(x))
