"""Handing operations to a library, such as cuDNN, in the layouts that it wants."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.compiler.passes import PassOptions
from xpgrad.compiler.primitives import library
from xpgrad.compiler.target import Layouts
from xpgrad.core.composite import Composite
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype, TupleValue
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.movement import inverse, permute

CONVOLUTIONS = ("conv", "conv_input", "conv_weight")


def library_layouts(node: Node, options: PassOptions) -> Layouts | None:
    """None unless `node` is a convolution or a composite that a library takes."""
    if (node.name in CONVOLUTIONS or isinstance(node.op, Composite)) and options.may_lower(node):
        return options.target.layouts(node.name, node.args, node.params)
    return None


def call_libraries(graph: Graph, options: PassOptions) -> Graph:
    """Replaces each convolution or composite that a library takes with a call to it."""
    layouts = {x: found for x in graph.nodes if (found := library_layouts(x, options))}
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
