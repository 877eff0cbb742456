"""Handing a library the bias that is added to its product, which saves a pass over the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from xpgrad.compiler.primitives import library
from xpgrad.compiler.target import Target
from xpgrad.core import dtypes
from xpgrad.core.values import Value
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import apply
from xpgrad.ops.movement import cast, reshape

Users = Mapping[Node, Sequence[Node | None]]


def _sole(users: Users, node: Node | None, *names: str) -> Node | None:
    """The only user of `node`, if it is one of these primitives."""
    user = users[node][0] if node is not None and len(users[node]) == 1 else None
    return user if user is not None and user.name in names else None


def _biased(call: Node, users: Users) -> tuple[Node, Node] | None:
    """The node that is the product `call` plus a row vector, in the product's dtype, and that."""
    ((shape, dtype),) = call.params["specs"]
    node = _sole(users, call, "tuple_item")
    while (view := _sole(users, node, "reshape", "cast")) is not None:
        if view.dtype is not dtype and not (dtypes.is_half(dtype) and view.dtype is dtypes.float32):
            return None
        node = view
    total = _sole(users, node, "add")
    if total is None or len(shape) != 2 or total.shape[-1:] != shape[1:]:
        return None
    spread = total.args[total.args[0] is node]
    if spread.name != "broadcast" or spread.args[0].shape[-1:] != shape[1:]:
        return None
    if total.dtype is not dtype:  # Where the sum is kept wide, rounding it would lose digits.
        total = _sole(users, total, "cast")
    fits = total is not None and total.dtype is dtype and spread.args[0].size == shape[1]
    return (total, spread.args[0]) if total is not None and fits else None


def fuse_epilogues(graph: Graph, target: Target) -> Graph:
    calls = [x for x in graph.nodes if x.op is library and x.params["name"] == "matmul"]
    if not target.epilogues or not calls:
        return graph
    users: dict[Node, list[Node | None]] = defaultdict(list, {x: [None] for x in graph.outputs})
    for node in graph.nodes:
        for arg in node.args:
            users[arg].append(node)
    fused = {found[0]: (x, found[1]) for x in calls if (found := _biased(x, users)) is not None}
    if not fused:
        return graph
    trace = GraphTrace()
    values: dict[Node, Value] = {}

    def rewrite(node: Node, args: list[Value]) -> Value:
        trace.line = node.line
        if node in fused:
            call, vector = fused[node]
            bias = reshape(cast(values[vector], node.dtype), (vector.size,))
            layouts = call.params["layouts"]
            layouts = layouts._replace(operands=(*layouts.operands, (0,)))
            params = {**call.params, "layouts": layouts}
            (out,) = library.results(*(values[x] for x in call.args), bias, **params)
            values[node] = reshape(out, node.shape)
        else:
            values[node] = apply(node, args)
        return values[node]

    with trace.run():
        values |= {x: trace.input(x.shape, x.dtype, x.device) for x in graph.inputs}
        return trace.graph(replay(graph, [values[x] for x in graph.inputs], rewrite))
