"""Hiding the primitives that the user has overridden from all later passes."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from functools import partial

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.primitives import overridden
from xpgrad.core import dtypes
from xpgrad.core.composite import Composite, Decomposition
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype, TupleValue
from xpgrad.core.values import Params, Value, Values
from xpgrad.graph import Graph, GraphTrace
from xpgrad.graph.graph import apply, bodies, with_bodies
from xpgrad.graph.rewrite import make_graph, rewrite, types_of


def seal_overrides(graph: Graph, context: CompileContext) -> Graph:
    """Makes each a host call on the very operands that it would get eagerly.

    The rest of the graph is compiled as ever, and what later passes add is never overridden.
    """
    return _sealed(graph, context.overrides) if context.overrides and not context.depth else graph


def _sealed(graph: Graph, names: Collection[str]) -> Graph:
    return rewrite(graph, apply, lambda _: True, _Sealing(names))


def _definition(op: Primitive, args: Values, params: Params) -> Value | None:
    """The result by other primitives, if that is how `op` runs eagerly."""
    if isinstance(op, Composite):
        return TupleValue(op.decompose(*args, **params))
    if isinstance(op.impl, Decomposition) and all(x.size for x in args):
        return op.impl.function(*args, **params)
    return None


class _Sealing(GraphTrace):
    once = False

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self._names = names

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return False

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        is_half = op.computes and args and dtypes.is_half(args[-1].dtype)
        if is_half and (op.name in self._names or "cast" in self._names):
            return op.in_float32(operator.call, args, params)
        if op.name in self._names:
            return self._host_call(op, args, params)
        if bodies(params):
            params = with_bodies(params, partial(_sealed, names=self._names))
        elif self._is_defined_by_an_override(op, args, params):
            return _definition(op, args, params) or args[0]
        return super().apply(op, args, params)

    def _is_defined_by_an_override(self, op: Primitive, args: Values, params: Params) -> bool:
        def outputs(xs: Values) -> Values:
            out = _definition(op, xs, params)
            return out.parts if isinstance(out, TupleValue) else [out] if out else []

        if not isinstance(op, Composite) and not isinstance(op.impl, Decomposition):
            return False
        definition = make_graph(outputs, types_of(args), _Sealing(self._names))
        return any(x.op is overridden for x in definition.walk())

    def _host_call(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        types: Sequence[tuple[Shape, DType]] = [op.abstract_eval(*args, **params)]
        if isinstance(op, MultiPrimitive):
            types = op.abstract_results(*args, **params)
        outs = overridden.results(
            *args,
            op=op,
            options=tuple(params.items()),
            types=tuple(ShapeDtype(*each) for each in types),
            device=op.place(args, params),
        )
        return TupleValue(outs) if op.multiple_results else outs[0]
