"""Primitives that are defined by other primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.core.context import context
from xpgrad.core.devices import served_by
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import innermost, unstaged
from xpgrad.core.tuples import MultiPrimitive, MultiPullback, TupleValue
from xpgrad.core.values import Concrete, Derivatives, Flags, OwnParams, Value, Values


def as_values(lib: Backend, natives: Sequence[Native]) -> list[Concrete]:
    """The operands of an `impl` as values, for it to apply other primitives to."""
    device = served_by(lib)
    return [Concrete(x, *lib.describe(x), device) for x in natives]


@dataclass(frozen=True)
class Decomposition:
    """An `impl` that is written in other primitives, for a primitive with all its own rules.

    Unlike a composite's, its steps need no derivatives: only the compiler sees them.
    """

    function: Callable[..., Value]

    def __call__(self, lib: Backend, *operands: Native, **params: object) -> Native:
        with unstaged():  # A trace may be evaluating one of its nodes.
            out = self.function(*as_values(lib, operands), **params)
            return out.concrete("Evaluating a primitive").data


class Composite(MultiPrimitive):
    """A primitive that `decompose(*values, **params)` defines, and that a library may replace.

    A transform that has no rule for it sees the decomposition instead. The rules are `jvp_rule` for
    forward mode, `vjp_rule` for reverse mode and `batch` for `vmap`. `jit` decomposes it unless the
    backend `replaces` it.

    `vjp_rule(cotangents, outs, wanted, *primals, **params)` gives the operands' cotangents. If it
    applies another composite, a backend can replace the backward pass too.
    """

    def __init__(
        self,
        name: str,
        abstract_results: Callable[..., Sequence[tuple[Shape, DType]]],
        decompose: Callable[..., Values],
        vjp_rule: Callable[..., Derivatives] | None = None,
        batch: Callable[..., Value] | None = None,
        jvp_rule: Callable[..., Derivatives] | None = None,
    ) -> None:
        super().__init__(name, abstract_results, self._impl, jvp_rule, batch)
        self.decompose, self.vjp_rule = decompose, vjp_rule

    def __call__(self, *args: Value, **params: Any) -> Value:
        if context.hook is not None and not context.hook.is_busy:
            return context.hook.run_primitive(self, args, params)
        top = innermost(args)
        if top is not None and top.decomposes(self, args, params):
            return TupleValue(self.decompose(*args, **params))
        return super().__call__(*args, **params)

    def _impl(self, lib: Backend, *operands: Native, **params: Any) -> list[Native]:
        with unstaged():  # A trace may be evaluating one of its nodes.
            outs = self.decompose(*as_values(lib, operands), **params)
            return [x.concrete(self.name).data for x in outs]

    def vjp_results(
        self, primals: Values, wanted: Flags, params: OwnParams
    ) -> tuple[Values, MultiPullback]:
        outs, vjp_rule = self.results(*primals, **params), self.vjp_rule
        assert vjp_rule is not None
        return outs, lambda cotangents: vjp_rule(cotangents, outs, wanted, *primals, **params)
