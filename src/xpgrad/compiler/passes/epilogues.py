"""Folding a bias into a library's matmul, which saves a pass over the result."""

from __future__ import annotations

from xpgrad.compiler.passes import PassOptions
from xpgrad.compiler.primitives import library
from xpgrad.core import dtypes
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.movement import cast, reshape


def fuse_epilogues(graph: Graph, options: PassOptions) -> Graph:
    """Makes a row vector that is added to a library's matmul the third operand of that call."""
    if not options.target.epilogues:
        return graph
    calls = [x for x in graph.nodes if x.op is library and x.params["name"] == "matmul"]
    return rewrite(graph, _fused, {_biased(graph, call) for call in calls}.__contains__)


def _biased(graph: Graph, call: Node) -> Node | None:
    """The node that is the result of `call` plus a row vector, in the dtype of that result."""
    ((shape, dtype),) = call.params["types"]
    node = graph.sole_user(call, "tuple_item")
    while (view := graph.sole_user(node, "reshape", "cast")) is not None:
        if view.dtype is not dtype and not (dtypes.is_half(dtype) and view.dtype is dtypes.float32):
            return None
        node = view
    total = graph.sole_user(node, "add")
    if total is None or len(shape) != 2 or total.shape[-1:] != shape[1:]:
        return None
    spread = total.args[total.args[0] is node]
    if spread.name != "broadcast" or spread.args[0].shape[-1:] != shape[1:]:
        return None
    if total.dtype is not dtype:  # Where the sum is kept wide, rounding it would lose digits.
        total = graph.sole_user(total, "cast")
    fits = total is not None and total.dtype is dtype and spread.args[0].size == shape[1]
    return total if fits else None


def _fused(node: Node, args: list[Value]) -> Value:
    """Replaces a node that `_biased` found, which is the addition or the cast after it."""
    terms = [x for x in args if isinstance(x, Node)]
    terms = list(terms[0].args) if node.name == "cast" else terms
    spread, call = sorted(terms, key=lambda x: x.name != "broadcast")
    while call.op is not library:
        (call,) = call.args
    bias = reshape(cast(spread.args[0], node.dtype), node.shape[-1:])
    layouts = call.params["layouts"]
    params = call.params | {"layouts": layouts._replace(operands=(*layouts.operands, (0,)))}
    return reshape(library.results(*call.args, bias, **params)[0], node.shape)
