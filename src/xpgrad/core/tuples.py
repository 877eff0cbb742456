"""Primitives with several results, such as factorisations and higher-order primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.backend import Implementation
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive
from xpgrad.core.store import Flow
from xpgrad.core.values import Concrete, Derivatives, Flags, OwnParams, Value, Values

MultiPullback: TypeAlias = Callable[[Derivatives], Derivatives]


class ShapeDtype(NamedTuple):
    shape: Shape
    dtype: DType


class TupleValue(Concrete):
    """The results of a `MultiPrimitive`. They may be traced, but the tuple has no trace."""

    __slots__ = ("parts",)

    def __init__(self, parts: Values, device: Device = NOWHERE) -> None:
        super().__init__(None, (), dtypes.bool_, device)
        self.parts = tuple(parts)


class MultiPrimitive(Primitive):
    """A primitive whose result is a `TupleValue`.

    `abstract_results(*values, **params)` gives the shape and dtype of each result.
    `jvp_rule(tangents, outs, *primals, **params)` gives their tangents, linearly in `tangents`.
    Reverse mode transposes it, unless a subclass overrides `vjp_results`.
    """

    multiple_results = True
    computes = False
    #: Whether it stands for a traced function, whose results may each depend on other operands.
    is_higher_order = False

    def __init__(
        self,
        name: str,
        abstract_results: Callable[..., Sequence[tuple[Shape, DType]]],
        impl: Implementation,
        jvp_rule: Callable[..., Derivatives] | None = None,
        batch: Callable[..., Value] | None = None,
    ) -> None:
        super().__init__(name, lambda *args, **params: ((), dtypes.bool_), impl, batch)
        self.abstract_results, self.jvp_rule = abstract_results, jvp_rule

    def results(self, *args: Value, **params: Any) -> tuple[Value, ...]:
        out = self(*args, **params)
        assert isinstance(out, TupleValue)
        return out.parts

    def places(self, args: Values, params: OwnParams) -> Sequence[Device]:
        """The device of each result."""
        return [self.place(args, params)] * len(self.abstract_results(*args, **params))

    def may_raise(self, params: OwnParams) -> bool:
        """`can_raise`, for a primitive whose parameters decide it."""
        return False

    def flows(self, flows: Sequence[Flow], args: Values, params: OwnParams) -> list[Flow]:
        """The flow of each result, from those of the operands."""
        return [max(flows, default=Flow())] * len(self.abstract_results(*args, **params))

    def evaluate(self, args: Sequence[Any], params: OwnParams) -> Concrete:
        whole = super().evaluate(args, params)
        specs, places = self.abstract_results(*args, **params), self.places(args, params)
        found = zip(whole.data, specs, places, strict=True)
        return TupleValue([Concrete(x, *spec, device) for x, spec, device in found], whole.device)

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: OwnParams
    ) -> tuple[Values, Derivatives]:
        """The results and their tangents."""
        outs = self.results(*primals, **params)
        if self.jvp_rule is None:
            return outs, [None] * len(outs)
        return outs, self.jvp_rule(tangents, outs, *primals, **params)

    def vjp_results(
        self, primals: Values, wanted: Flags, params: OwnParams
    ) -> tuple[Values, MultiPullback] | None:
        """The results and their pullback, or None to have `jvp_rule` transposed.

        Only the cotangents of the `wanted` operands are used.
        """
        return None


class _TupleItem(Primitive):
    """One element of a tuple. It occurs only in graphs, whose nodes have one value each."""

    computes = False

    def __call__(self, *args: Value, **params: Any) -> Value:
        part: Value = self.evaluate(args, params)
        return part

    def evaluate(self, args: Sequence[Any], params: OwnParams) -> Any:
        return args[0].parts[params["index"]]


tuple_item = _TupleItem(
    "tuple_item", lambda xs, *, index: ((), dtypes.bool_), lambda lib, xs, *, index: xs[index]
)
