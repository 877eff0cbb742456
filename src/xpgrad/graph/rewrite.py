"""Making a new graph from an old one. Every pass is built on `rewrite`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import TupleValue, tuple_item
from xpgrad.core.values import Value
from xpgrad.graph.graph import Graph, Node, NodeRule, apply
from xpgrad.graph.trace import GraphTrace


def rewrite(
    graph: Graph, rule: NodeRule, where: Callable[[Node], object], trace: GraphTrace | None = None
) -> Graph:
    """`graph`, with `rule(node, operands)` in place of each operation for which `where` is true.

    `node` is the old node, and `operands` are values of the new graph, to which the rule applies
    primitives. Its result must have the node's shape and dtype. Common subexpressions are merged
    and dead nodes dropped along the way. If nothing matches, `graph` itself is returned.
    """
    matches = {node for node in graph.nodes if node.op is not None and where(node)}
    if not matches:
        return graph
    return make_graph(lambda xs: inline(graph, xs, rule, matches), types_of(graph.inputs), trace)


def rewrite_to_fixpoint(graph: Graph, rule: NodeRule, where: Callable[[Node], object]) -> Graph:
    """As `rewrite`, for a rule whose results may match in their turn."""
    while (rewritten := rewrite(graph, rule, where)) is not graph:
        graph = rewritten
    return graph


def types_of(values: Iterable[Value]) -> list[tuple[Shape, DType, Device]]:
    return [(x.shape, x.dtype, x.device) for x in values]


def make_graph(
    f: Callable[[list[Node]], Iterable[Value]],
    types: Iterable[tuple[Shape, DType, Device]],
    trace: GraphTrace | None = None,
) -> Graph:
    """Traces `f` on inputs of these types."""
    trace = trace or GraphTrace()
    with trace.run():
        return trace.graph(f([trace.input(*each) for each in types]))


def inline(
    graph: Graph, inputs: Sequence[Value], rule: NodeRule = apply, matches: Container[Node] = ()
) -> list[Value]:
    """Records `graph` in the current trace: `matches` through `rule`, and the rest as copies."""
    trace = context.staging
    assert isinstance(trace, GraphTrace)
    copies = dict(zip(graph.inputs, map(trace.lift, inputs), strict=True))
    tuples: dict[Node, Sequence[Value]] = {}
    for node in graph.nodes:
        out: Value
        if node.op is None:
            out = copies.get(node) or apply(node, [])
        elif node.op is tuple_item and node.args[0] in tuples:
            out = tuples[node.args[0]][node.params["index"]]
        else:
            args = tuple(map(copies.__getitem__, node.args))
            is_foldable = node.device is NOWHERE and all(x.constant for x in args)
            if node not in matches and not is_foldable:
                copies[node] = trace.copy(node, args)
                continue
            trace.line = node.line
            out = (rule if node in matches else apply)(node, [x.constant or x for x in args])
        if isinstance(out, TupleValue):
            tuples[node] = out.parts
        else:
            copies[node] = trace.lift(out)
    return [copies[output] for output in graph.outputs]
