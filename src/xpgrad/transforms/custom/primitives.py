"""The primitives that hold a function together with its own rule for derivatives.

The first `count` operands are the function's arguments, by which the rule differentiates. The
others are what it closes over, and their derivatives come from the function's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, NotRequired, TypeAlias, TypedDict, TypeVar

from xpgrad.core import dtypes
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType
from xpgrad.core.store import Flow
from xpgrad.core.tuples import MultiPullback, TupleValue
from xpgrad.core.values import Derivatives, Flags, Value, Values
from xpgrad.graph.graph import Graph
from xpgrad.graph.trace import GraphTrace
from xpgrad.ops.linear import add_tangents, zeros_like
from xpgrad.ops.reduction import sum_p
from xpgrad.transforms.ad.base import primal_of
from xpgrad.transforms.ad.tape import Tape, transpose, vjp_flat
from xpgrad.transforms.batching import BatchTrace
from xpgrad.transforms.higher_order import (
    HigherOrderPrimitive,
    chosen,
    jvp_flat,
    present,
    run,
    run_again,
    unwrap_batched,
    vmap_flat,
    with_gaps,
    wrap_batched,
)
from xpgrad.transforms.staging import StagingTrace

#: (operands, argument tangents, will it be transposed) -> (results, their tangents)
JvpRule: TypeAlias = Callable[[Values, Derivatives, bool], tuple[Values, Derivatives]]
#: (residuals, cotangents, will it be transposed) -> argument cotangents
BackwardRule: TypeAlias = Callable[[Values, Derivatives, bool], Derivatives]
#: operands -> (results, residuals, backward rule)
VjpRule: TypeAlias = Callable[[Values], tuple[Values, Values, BackwardRule]]

#: The names of the functions whose rules are standing in for their transposes.
_standing_in: ContextVar[tuple[str, ...]] = ContextVar("standing_in", default=())


Rule = TypeVar("Rule")


class _CustomParams(TypedDict, Generic[Rule]):
    graph: Graph
    name: str
    count: int
    rule: Rule
    #: The dtypes and devices of the operands of the first call.
    kinds: tuple[tuple[DType, Device], ...]
    #: Calls the function anew, on operands that `check` has widened or moved.
    again: Callable[[Values], Values]
    #: In a call that a rule makes on its derivatives, which operands those are.
    linear: NotRequired[Flags]


class Custom(HigherOrderPrimitive, Generic[Rule]):
    def __call__(self, *args: Value, **params: Any) -> Value:
        kinds = tuple((x.dtype, x.device) for x in args)
        if params.setdefault("kinds", kinds) != kinds:
            return TupleValue(params["again"](args))
        return super().__call__(*args, **params)

    def stays_in(self, trace: GraphTrace) -> bool:
        return not trace.is_final

    def jvp_by_rule(
        self, rule: Rule, primals: Values, tangents: Derivatives
    ) -> tuple[Values, Derivatives]:
        """`jvp_results` for the arguments alone."""
        raise NotImplementedError

    def vjp_by_rule(
        self, rule: Rule, primals: Values, wanted: Flags
    ) -> tuple[Values, MultiPullback]:
        """`vjp_results` for the arguments alone."""
        raise NotImplementedError

    def batched_rule(self, rule: Rule, size: int, mapped: Flags) -> Rule:
        raise NotImplementedError

    def reach(
        self, flags: Flags, params: _CustomParams[Rule], by_derivative: bool = False
    ) -> list[bool]:
        # The rule may use any operand for any result.
        outputs = params["graph"].outputs
        return [any(flags) and (not by_derivative or dtypes.is_inexact(x.dtype)) for x in outputs]

    def flows(self, flows: Sequence[Flow], args: Values, params: _CustomParams[Rule]) -> list[Flow]:
        # The rule gives the arguments' derivatives, even if `f` passes them through cells.
        count = params["count"]
        closed = super().flows([*[Flow()] * count, *flows[count:]], args, params)
        return [max([flow, *flows[:count]]) for flow in closed]

    def batching_rule(
        self, size: int, args: Values, mapped: Flags, params: _CustomParams[Rule]
    ) -> Values:
        staging = StagingTrace(params["name"])
        with staging.run():
            inputs = [staging.argument(x) for x in args]
            outs = vmap_flat(partial(run, params["graph"]), size, inputs, mapped)
            graph, _ = staging.close(inputs, outs)
        rule = self.batched_rule(params["rule"], size, mapped)
        again = partial(vmap_flat, params["again"], size, mapped=mapped)
        return self.results(*args, **{**params, "graph": graph, "rule": rule, "again": again})

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: _CustomParams[Rule]
    ) -> tuple[Values, Derivatives]:
        count = params["count"]
        parts: list[Derivatives] = []
        if any(present(tangents[:count])):
            outs, found = self.jvp_by_rule(params["rule"], primals, tangents[:count])
            parts.append(found)
        else:
            outs = self.results(*primals, **params)
        if any(present(tangents[count:])):
            closed = [*[None] * count, *tangents[count:]]
            parts.append(jvp_flat(partial(run_again, params["graph"]), primals, closed)[1])
        return outs, [add_tangents(terms) for terms in zip(*parts)]

    def vjp_results(
        self, primals: Values, wanted: Flags, params: _CustomParams[Rule]
    ) -> tuple[Values, MultiPullback]:
        linear = params.get("linear")
        if linear is None or not all(chosen(linear, wanted)):
            return self._vjp_with_rule(primals, wanted, params)
        # A rule that is being transposed made this call. It needs the function's own transpose.
        # Only opaque code has to rely on its rule for that, unless the rule leads back here.
        under_way = _standing_in.get()
        if _is_opaque(params["graph"]) and params["name"] not in under_way:
            token = _standing_in.set((*under_way, params["name"]))
            try:
                return self._vjp_with_rule(primals, wanted, params)
            finally:
                _standing_in.reset(token)
        transposed = _Transposed(self, params, wanted)
        return self.results(*primals, **params), partial(transposed.pullback, primals)

    def _vjp_with_rule(
        self, primals: Values, wanted: Flags, params: _CustomParams[Rule]
    ) -> tuple[Values, MultiPullback]:
        count = params["count"]
        by_rule: MultiPullback | None = None
        if any(wanted[:count]):
            outs, by_rule = self.vjp_by_rule(params["rule"], primals, wanted[:count])
        else:
            outs = self.results(*primals, **params)
        closed = [*[False] * count, *wanted[count:]]
        kept = primals if any(closed) else ()

        def pullback(cotangents: Derivatives) -> Derivatives:
            found: Derivatives = [None] * len(closed)
            if kept:
                found = vjp_flat(partial(run_again, params["graph"]), kept, closed, cotangents)
            return [*by_rule(cotangents), *found[count:]] if by_rule else found

        return outs, pullback


def _is_opaque(graph: Graph) -> bool:
    return any(node.name == "callback" for node in graph.walk())


class _Transposed:
    """The transpose of a custom call in the `wanted` operands, in which it is linear.

    It is a custom call itself, so that the rule still differentiates by the other operands. Its own
    operands are those of the first call, and then a cotangent for each result that has one.
    """

    def __init__(
        self, op: Custom[Any], params: _CustomParams[Any], wanted: Flags, seeded: Flags = ()
    ) -> None:
        self._op, self._params, self._wanted, self._seeded = op, params, wanted, seeded

    def pullback(self, primals: Values, cotangents: Derivatives) -> Derivatives:
        call = _Transposed(self._op, self._params, self._wanted, present(cotangents))
        return with_gaps(call([*primals, *filter(None, cotangents)]), self._wanted)

    def _split(self, operands: Values) -> tuple[Values, Derivatives]:
        count = len(self._wanted)
        return operands[:count], with_gaps(operands[count:], self._seeded)

    def __call__(self, operands: Values) -> Values:
        staging = StagingTrace(self._params["name"])
        with staging.run():
            inputs = [staging.argument(x) for x in operands]
            primals, seeds = self._split(inputs)
            found = vjp_flat(partial(run, self._params["graph"]), primals, self._wanted, seeds)
            outs = [g or zeros_like(x) for g, x in chosen(list(zip(found, primals)), self._wanted)]
            graph, _ = staging.close(inputs, outs)
        linear = tuple(n >= len(primals) for n in range(len(operands)))
        params = {"name": staging.name, "count": len(operands), "linear": linear}
        return custom_jvp_p.results(*operands, graph=graph, rule=self._jvp, again=self, **params)

    def _jvp(self, operands: Values, tangents: Derivatives, _: bool) -> tuple[Values, Derivatives]:
        (primals, seeds), count = self._split(operands), len(self._wanted)
        moving = [None if is_wanted else t for t, is_wanted in zip(tangents, self._wanted)]

        def tangent_at(linear: Derivatives) -> Derivatives:
            point = [t or x for t, x in zip(linear, primals)]
            return jvp_flat(lambda xs: self._op.results(*xs, **self._params), point, moving)[1]

        parts: list[Derivatives] = []
        if any(present(moving)):
            likes = with_gaps(chosen(primals, self._wanted), self._wanted)
            parts.append(chosen(transpose(tangent_at, likes, seeds), self._wanted))
        if any(present(tangents[count:])):
            filled = [t or zeros_like(g) for t, g in zip(tangents[count:], operands[count:])]
            parts.append(self([*primals, *filled]))
        outs = self(operands)
        return outs, [add_tangents(p[n] for p in parts) for n in range(len(outs))]


class _CustomJvp(Custom[JvpRule]):
    def jvp_by_rule(
        self, rule: JvpRule, primals: Values, tangents: Derivatives
    ) -> tuple[Values, Derivatives]:
        return rule(primals, tangents, False)

    def vjp_by_rule(
        self, rule: JvpRule, primals: Values, wanted: Flags
    ) -> tuple[Values, MultiPullback]:
        tape = Tape()
        inputs = [tape.record(zeros_like(x)) for x, is_wanted in zip(primals, wanted) if is_wanted]
        with tape.run():
            outs, tangents = rule(primals, with_gaps(inputs, wanted), True)

        def pullback(cotangents: Derivatives) -> Derivatives:
            seeds = [(t, g) for t, g in zip(tangents, cotangents) if t and g]
            return with_gaps(tape.pull_back(seeds, inputs, keep=True), wanted)

        return [primal_of(x, tape) for x in outs], pullback

    def batched_rule(self, rule: JvpRule, size: int, mapped: Flags) -> JvpRule:
        def batched(
            primals: Values, tangents: Derivatives, linear: bool
        ) -> tuple[Values, Derivatives]:
            trace = BatchTrace(size)
            with trace.run():
                xs, ts = (wrap_batched(trace, each, mapped) for each in (primals, tangents))
                outs, found = rule(xs, ts, linear)
                return unwrap_batched(trace, outs), unwrap_batched(trace, found)

        return batched


class _CustomVjp(Custom[VjpRule]):
    def jvp_by_rule(
        self, rule: VjpRule, primals: Values, tangents: Derivatives
    ) -> tuple[Values, Derivatives]:
        outs, residuals, back = rule(primals)
        likes = [x if dtypes.is_inexact(x.dtype) else None for x in outs]
        return outs, transpose(lambda seeds: back(residuals, seeds, True), likes, tangents)

    def vjp_by_rule(
        self, rule: VjpRule, primals: Values, wanted: Flags
    ) -> tuple[Values, MultiPullback]:
        outs, residuals, back = rule(primals)
        return outs, lambda cotangents: back(residuals, cotangents, False)

    def batched_rule(self, rule: VjpRule, size: int, mapped: Flags) -> VjpRule:
        def batched(primals: Values) -> tuple[Values, Values, BackwardRule]:
            trace = BatchTrace(size)
            with trace.run():
                outs, residuals, back = rule(wrap_batched(trace, primals, mapped))
                differ = [x.trace is trace for x in residuals]
                outs, kept = unwrap_batched(trace, outs), unwrap_batched(trace, residuals, differ)

            def batched_back(kept: Values, cotangents: Derivatives, linear: bool) -> Derivatives:
                trace = BatchTrace(size)
                with trace.run():
                    seeds = wrap_batched(trace, cotangents, present(cotangents))
                    found = back(wrap_batched(trace, kept, differ), seeds, linear)
                    found = unwrap_batched(trace, found)
                return [g if has else g and sum_p(g, axes=(0,)) for g, has in zip(found, mapped)]

            return outs, kept, batched_back

        return batched


custom_jvp_p, custom_vjp_p = _CustomJvp("custom_jvp"), _CustomVjp("custom_vjp")
