"""Composites: primitives that are defined by other primitives, and that a library may replace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.core.context import context
from xpgrad.core.devices import served_by
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import innermost, unstaged
from xpgrad.core.tuples import Derivatives, MultiPrimitive, TupleValue
from xpgrad.core.values import Concrete, Params, Value


class Composite(MultiPrimitive):
    """`decompose(*values, **params)` gives the results by other primitives, and is their meaning.

    A transform that has no rule for the whole sees only those primitives: forward mode unless there
    is a `derivative`, reverse mode unless there is a `pullback`, `vmap` unless there is a `batch`
    that gives a `TupleValue`, and `jit` unless the backend `replaces` it.

    `pullback(cotangents, outs, wanted, *primals, **params)` gives the operands' cotangents. If it
    does so by another composite, a backend can replace the backward pass too.
    """

    def __init__(
        self,
        name: str,
        abstract_results: Callable[..., Sequence[tuple[Shape, DType]]],
        decompose: Callable[..., Sequence[Value]],
        pullback: Callable[..., Derivatives] | None = None,
        batch: Callable[..., Value] | None = None,
        derivative: Callable[..., Derivatives] | None = None,
    ) -> None:
        super().__init__(name, abstract_results, self._impl, derivative, batch)
        self.decompose, self.pullback = decompose, pullback

    def __call__(self, *args: Value, **params: Any) -> Value:
        if context.hook is not None and not context.hook.is_busy:
            return context.hook.run_primitive(self, args, params)
        top = innermost(args)
        if top is not None and top.decomposes(self, args, params):
            return TupleValue(self.decompose(*args, **params))
        return super().__call__(*args, **params)

    def _impl(self, lib: Backend, *operands: Native, **params: Any) -> list[Native]:
        device = served_by(lib)
        values = [Concrete(x, *lib.describe(x), device) for x in operands]
        with unstaged():  # A trace may be asking for the numbers of one of its nodes.
            return [x.concrete(self.name).data for x in self.decompose(*values, **params)]

    def vjp_results(
        self, primals: Sequence[Value], wanted: Sequence[bool], params: Params
    ) -> tuple[Sequence[Value], Callable[[Derivatives], Derivatives]]:
        outs, pullback = self.results(*primals, **params), self.pullback
        assert pullback is not None
        return outs, lambda cotangents: pullback(cotangents, outs, wanted, *primals, **params)
