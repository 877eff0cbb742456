"""Forward mode: each value carries its tangent along."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boundary import Call
from xpgrad.core.composite import Composite
from xpgrad.core.errors import located
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Params, Trace, Value
from xpgrad.ops.linear import zeros_like
from xpgrad.transforms.ad.base import ADTrace, ADValue, Results, Variables, primal_of, split_aux
from xpgrad.transforms.ad.provenance import rule_of, track_results, tracked
from xpgrad.transforms.arguments import describe, fitted, like, require_function


class Dual(ADValue):
    __slots__ = ("tangent",)

    def __init__(self, trace: Trace, primal: Value, tangent: Value) -> None:
        super().__init__(trace, primal)
        self.tangent, self.producer = tangent, None

    def over(self, primal: Value) -> Dual:
        return Dual(self.trace, primal, self.tangent)


class ForwardTrace(ADTrace):
    def tangent_of_result(self, result: Value) -> Value:
        self.require_whole(result)
        return self.tangent_of(result) or zeros_like(result)

    def tangent_of(self, value: Value) -> Value | None:
        return value.tangent if isinstance(value, Dual) and value.trace is self else None

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return op.jvp_rule is None

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        primals = [primal_of(arg, self) for arg in args]
        if self.running and isinstance(op, MultiPrimitive):
            outs, tangents = op.jvp_results(primals, [self.tangent_of(arg) for arg in args], params)
            # A custom rule may close over values of this very trace.
            pairs = [(primal_of(x, self), t and primal_of(t, self)) for x, t in zip(outs, tangents)]
            duals = [x if t is None else Dual(self, x, t) for x, t in pairs]
            track_results(duals, op, args, params)
            return self.with_drops(op, args, duals, params)
        out = op(*primals, **params)
        if not self.running or not dtypes.is_inexact(out.dtype):
            return out
        tangents = [self.tangent_of(arg) for arg in args]
        tangent = rule_of(op, args, self).jvp(tangents, out, primals, params)
        return out if tangent is None else tracked(Dual(self, out, tangent), op, args, params)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative in the direction `tangents`.

    `tangents` has the structure of `primals`, where None means zero. With `has_aux`, `f` returns a
    pair whose second half is not differentiated, and comes back as a third result.

    >>> [float(y) for y in xg.jvp(lambda x: x**2, (3.0,), (1.0,))]
    [9.0, 6.0]
    """
    require_function(f, "jvp")
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        repair = "For one argument, write jvp(f, (x,), (t,))."
        raise TypeError(located("jvp takes its primals and tangents as tuples", repair))
    with Call((*primals, *tangents)) as call:
        variables, trace = Variables(primals), ForwardTrace()
        given = variables.flat.align(tangents, "the tangents")
        duals: dict[int, Value] = {}
        for position, primal in variables.primals.items():
            if given[position] is not None:
                what = describe("The tangent", variables.flat.paths[position])
                tangent = fitted(given[position], primal, what)
                duals[position] = Dual(trace, primal, tangent).as_argument()
        with variables.traced(trace, variables.primals | duals) as arguments:
            out, aux = split_aux(f(*arguments), has_aux)
            results, extras = Results(out, trace), Results(aux, trace)
        results.flat.refuse_hidden("jvp")
        derivatives = [
            like(leaf, trace.tangent_of_result(value)) if dtypes.is_inexact(value.dtype) else None
            for leaf, value in zip(results.flat.leaves, results.values)
        ]
        pair = results.lowered(), results.flat.rebuild(derivatives)
        return tuple(call.result((*pair, extras.lowered(keep_scalars=True)) if has_aux else pair))
