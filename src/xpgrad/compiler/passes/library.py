"""Handing operations to a library, such as cuDNN, in the layouts and fusions that it takes."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.primitives import library
from xpgrad.compiler.target import Layouts
from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype, TupleValue
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.movement import cast, inverse, permute, reshape

CONVOLUTIONS = ("conv", "conv_input", "conv_weight")


def library_layouts(node: Node, context: CompileContext) -> Layouts | None:
    """None unless `node` is a convolution or a composite that a library takes."""
    if node.name in CONVOLUTIONS or isinstance(node.op, Composite):
        call = node.name, node.args, node.params
        return None if context.target.avoids_library(*call) else context.target.layouts(*call)
    return None


def call_libraries(graph: Graph, context: CompileContext) -> Graph:
    """Replaces each convolution or composite that a library takes with a call to it."""
    layouts = {x: found for x in graph.nodes if (found := library_layouts(x, context))}
    return rewrite(graph, lambda x, args: library_call(x, args, layouts[x]), layouts.__contains__)


def library_call(node: Node, args: Sequence[Value], layouts: Layouts) -> Value:
    """`node` as a library call. Its layouts appear as transposes, for `simplify` to cancel."""
    op, params = node.op, node.params
    results: Sequence[tuple[Shape, DType]] = [(node.shape, node.dtype)]
    if isinstance(op, MultiPrimitive):
        results = op.abstract_results(*args, **params)
    types = tuple(
        ShapeDtype(tuple(shape[axis] for axis in order), dtype)
        for (shape, dtype), order in zip(results, layouts.results)
    )
    operands = [permute(x, order) for x, order in zip(args, layouts.operands, strict=True)]
    options = tuple(sorted(params.items()))
    outs = library.results(*operands, name=node.name, options=options, layouts=layouts, types=types)
    permuted = [permute(out, inverse(order)) for out, order in zip(outs, layouts.results)]
    return TupleValue(permuted) if isinstance(op, MultiPrimitive) else permuted[0]


def fuse_epilogues(graph: Graph, context: CompileContext) -> Graph:
    """Makes a row vector that is added to a library's matmul the third operand of that call.

    That saves a pass over the result.
    """
    if not context.target.epilogues:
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
