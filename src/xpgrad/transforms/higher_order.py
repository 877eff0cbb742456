"""Higher-order primitives, and the transforms on flat lists of values that their rules use."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.primitive import innermost, never_run, unstaged
from xpgrad.core.store import Flow
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype, TupleValue, tuple_item
from xpgrad.core.values import PRIMITIVES, Concrete, Derivatives, Flags, OwnParams, Value, Values
from xpgrad.graph.graph import Graph, Node, ancestry, apply, bodies, replay, with_bodies
from xpgrad.graph.rewrite import rewrite
from xpgrad.graph.trace import GraphTrace
from xpgrad.transforms.ad.base import primal_of
from xpgrad.transforms.ad.dropped import flow_through
from xpgrad.transforms.ad.forward import Dual, ForwardTrace
from xpgrad.transforms.batching import Batched, BatchTrace, upper_bound_p
from xpgrad.transforms.staging import StagingTrace, passes_derivative

Function: TypeAlias = Callable[[Values], Values]


class HigherOrderPrimitive(MultiPrimitive):
    """A primitive whose parameter `graph`, or each of its `branches`, maps operands to results.

    It is kept while a transform may still need it, and then expanded, so no backend ever sees it.
    """

    is_higher_order = True

    def __init__(self, name: str) -> None:
        super().__init__(name, self._abstract_results, never_run)
        del PRIMITIVES[name]

    def __call__(self, *args: Value, **params: Any) -> Value:
        top = innermost(args)
        if isinstance(top, GraphTrace) and top.running and not self.stays_in(top):
            return TupleValue(self.expand(args, params))
        if isinstance(top, BatchTrace) and top.running:
            # Unbatched results, such as the position of the random stream, have to stay so.
            mapped = [x.trace is top for x in args]
            outs = self.batching_rule(top.size, unwrap_batched(top, args, mapped), mapped, params)
            return TupleValue(wrap_batched(top, outs, self.reach(mapped, params)))
        return super().__call__(*args, **params)

    def stays_in(self, trace: GraphTrace) -> bool:
        """Whether `trace` records it as one node, instead of expanding it."""
        return isinstance(trace, StagingTrace)

    def _abstract_results(self, *args: Value, **params: OwnParams) -> Sequence[ShapeDtype]:
        return [ShapeDtype(x.shape, x.dtype) for x in bodies(params)[0].outputs]

    def places(self, args: Values, params: OwnParams) -> Sequence[Device]:
        return [x.device for x in params["graph"].outputs]

    def place(self, args: Values, params: OwnParams) -> Device:
        devices = [*(x.device for x in args), *self.places(args, params)]
        return next((device for device in devices if device is not NOWHERE), NOWHERE)

    def may_raise(self, params: OwnParams) -> bool:
        return any(body.checks for body in bodies(params))

    def evaluate(self, args: Sequence[Any], params: OwnParams) -> Concrete:
        with unstaged():
            return TupleValue(self.expand(args, params))

    def expand(self, args: Values, params: OwnParams) -> Values:
        """Computes the results with primitives that backends run."""
        return run(params["graph"], args)

    def reach(self, flags: Flags, params: OwnParams, by_derivative: bool = False) -> list[bool]:
        """Which results depend on the operands that `flags` marks."""
        each = ((x.outputs, reached(x, flags, by_derivative)) for x in bodies(params))
        return list(map(any, zip(*([x in found for x in outputs] for outputs, found in each))))

    def flows(self, flows: Sequence[Flow], args: Values, params: OwnParams) -> list[Flow]:
        return list(map(max, zip(*(_flows(body, flows) for body in bodies(params)))))

    def batching_rule(self, size: int, args: Values, mapped: Flags, params: OwnParams) -> Values:
        """As `batched`, but only the results that depend on `mapped` operands are batched."""
        raise NotImplementedError


def _flows(graph: Graph, flows: Sequence[Flow]) -> list[Flow]:
    found = dict(zip(graph.inputs, flows, strict=True))
    parts: dict[Node, list[Flow]] = {}
    for node in graph.nodes:
        operands = [found.get(x, Flow()) for x in node.args]
        if isinstance(node.op, MultiPrimitive):
            parts[node] = node.op.flows(operands, node.args, node.params)
        elif node.op is None or not dtypes.is_inexact(node.dtype):
            continue
        elif node.op is tuple_item:
            found[node] = parts[node.args[0]][node.params["index"]]
        else:
            found[node] = flow_through(node.op, operands, node.params)
    return [found.get(x, Flow()) for x in graph.outputs]


def at_its_line(node: Node, args: list[Value]) -> Value:
    """Computes a node. If that is recorded in turn, it keeps the user's line."""
    trace = context.staging
    if not isinstance(trace, GraphTrace):
        return apply(node, args)
    outer, trace.line = trace.line, node.line
    try:
        return apply(node, args)
    finally:
        trace.line = outer


def run(graph: Graph, args: Values) -> list[Value]:
    return replay(graph, args, at_its_line)


def for_recomputing(graph: Graph) -> Graph:
    """`graph`, to run a second time: with no effects, and only the checks that its outputs use."""
    used = set(ancestry(graph.outputs))
    return Graph(graph.inputs, graph.outputs, tuple(x for x in graph.checks if x in used))


def recompute(node: Node, args: list[Value]) -> Value:
    """Computes a node of a graph `for_recomputing`, and leaves out the effects in its bodies."""
    if not node.has_effect or not bodies(node.params):
        return at_its_line(node, args)

    def quiet(body: Graph) -> Graph:
        return rewrite(for_recomputing(body), recompute, lambda _: True, StagingTrace(node.name))

    twin = copy.copy(node)
    twin.params = with_bodies(node.params, quiet)
    return at_its_line(twin, args)


def run_again(graph: Graph, args: Values) -> list[Value]:
    """As `run`, for a backward pass: the graph has run on these operands before."""
    return replay(for_recomputing(graph), args, recompute)


def reached(graph: Graph, flags: Flags, by_derivative: bool = False) -> set[Node]:
    """The nodes that depend on the inputs that `flags` marks, or whose derivatives do."""
    found = {node for node, flag in zip(graph.inputs, flags, strict=True) if flag}
    parts: dict[Node, Flags] = {}
    for node in graph.nodes:
        if found.isdisjoint(node.args) or (by_derivative and not passes_derivative(node)):
            continue
        if node.op is upper_bound_p:  # It is never batched.
            continue
        if isinstance(node.op, HigherOrderPrimitive):
            parts[node] = node.op.reach([x in found for x in node.args], node.params, by_derivative)
        if node.op is tuple_item and node.args[0] in parts:
            if parts[node.args[0]][node.params["index"]]:
                found.add(node)
        else:
            found.add(node)
    return found


def jvp_flat(f: Function, primals: Values, tangents: Derivatives) -> tuple[Values, Derivatives]:
    """The results of `f` and their tangents."""
    trace = ForwardTrace()
    with trace.run():
        outs = f([x if t is None else Dual(trace, x, t) for x, t in zip(primals, tangents)])
    return [primal_of(x, trace) for x in outs], [trace.tangent_of(x) for x in outs]


def wrap_batched(trace: BatchTrace, values: Sequence[Any], mapped: Flags) -> list[Any]:
    """Wraps each `mapped` value as a `Batched` one of `trace`. None stays None."""
    return [Batched(trace, x) if x and has else x for x, has in zip(values, mapped)]


def unwrap_batched(
    trace: BatchTrace, values: Sequence[Any], mapped: Flags | None = None
) -> list[Any]:
    """Undoes `wrap_batched`, by default for all values. Unbatched ones are broadcast."""
    flags = [True] * len(values) if mapped is None else mapped
    return [trace.batch_of(x) if x and has else x for x, has in zip(values, flags)]


def vmap_flat(
    f: Function, size: int, args: Values, mapped: Flags, mapped_out: Flags | None = None
) -> list[Value]:
    """Maps `f` over a batch of `size`, along the first axis of the `mapped` operands."""
    trace = BatchTrace(size)
    with trace.run():
        return unwrap_batched(trace, f(wrap_batched(trace, args, mapped)), mapped_out)


def chosen(values: Sequence[Any], flags: Flags) -> list[Any]:
    return [x for x, flag in zip(values, flags) if flag]


def with_gaps(values: Derivatives, flags: Flags) -> list[Value | None]:
    """Undoes `chosen`, with None for what was left out."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def present(values: Derivatives) -> list[bool]:
    return [x is not None for x in values]
