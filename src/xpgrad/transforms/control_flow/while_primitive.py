"""The primitive behind `while_loop`: a scan with no length, whose first carry is its condition."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.store import Flow
from xpgrad.core.tuples import MultiPullback
from xpgrad.core.values import Derivatives, Flags, Params, Value, Values
from xpgrad.graph import Graph
from xpgrad.graph.graph import UNBOUNDED, ScanSpec
from xpgrad.ops.linear import full, with_batch_dim
from xpgrad.ops.movement import cast, transfer
from xpgrad.transforms.ad.accumulation import accumulator_dtype, added
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.batching import upper_bound_p
from xpgrad.transforms.control_flow.base import (
    WORTH_COMPILING,
    ControlFlow,
    devices_of,
    home,
    operations,
)
from xpgrad.transforms.control_flow.checkpointing import Checkpoints
from xpgrad.transforms.control_flow.masks import any_of, where_active, with_stand_ins
from xpgrad.transforms.control_flow.scan_primitive import (
    FlatBody,
    Scan,
    filled,
    one_by_one,
    sources,
    stage_body,
)
from xpgrad.transforms.control_flow.switch_primitive import switch_flat
from xpgrad.transforms.higher_order import (
    Function,
    chosen,
    present,
    run,
    run_again,
    vmap_flat,
    with_gaps,
)


def first_carry(body: Graph, operands: Values) -> list[Value]:
    """The operands that a body carries, with those that belong to no device on that of the loop."""
    device = home(operands, [body])
    return [
        transfer(x, device) if x.device is NOWHERE else x for x in operands[: len(body.outputs)]
    ]


def apply_while(body: Graph, operands: Values) -> list[Value]:
    """The last carry. The body's inputs are the carry, and then constants."""
    count, init = len(body.outputs), first_carry(body, operands)
    # What the body passes on unchanged is a constant, which reverse mode need not keep.
    moves = [not n or x is not y for n, (x, y) in enumerate(zip(body.inputs, body.outputs))]
    stays = [not flag for flag in moves]
    inputs = *chosen(body.inputs, moves), *chosen(body.inputs, stays), *body.inputs[count:]
    last = while_p.results(
        *chosen(init, moves),
        *chosen(init, stays),
        *operands[count:],
        graph=Graph(inputs, tuple(chosen(body.outputs, moves)), body.checks),
        spec=ScanSpec(sum(moves), 0, UNBOUNDED, reverse=False, has_flag=True),
    )
    return [new or old for new, old in zip(with_gaps(last, moves), init)]


def while_flat(step: Function, init: Values) -> list[Value]:
    """Sets `carry = step(carry)` while the first of the carry is true. `step` uses no cell."""
    staged = stage_body(lambda carry, _: (step(carry), []), init, [], "while_loop")
    return apply_while(staged.body, staged.operands)


def _zero(like: Value) -> Value:
    return full((), 0, dtypes.int64, like.device)


class _While(Scan):
    def repeat(
        self, step: FlatBody, init: Values, xs: Values, spec: ScanSpec
    ) -> tuple[Values, Values]:
        return while_flat(lambda carry: step(carry, [])[0], init), []

    def places(self, args: Values, params: Params) -> list[Device]:
        return list(ControlFlow.places(self, args, params))

    def op_by_op(self, args: Values, params: Params, most_steps: int = UNBOUNDED) -> Values:
        spec: ScanSpec = params["spec"]
        carry, _, constants = spec.split(args)
        places = self.places(args, params)
        for _ in range(most_steps):
            if not carry[0].host("The condition of a while_loop"):
                break
            carry = list(map(transfer, run(params["graph"], [*carry, *constants]), places))
        return carry

    def expand(self, args: Values, params: Params) -> Values:
        body: Graph = params["graph"]
        if context.staging is not None or len(devices_of(args, [body])) > 1:
            return ControlFlow.expand(self, args, params)
        # How long it will run is unknown, so it is compiled once that would have paid.
        carry = self.op_by_op(args, params, WORTH_COMPILING // operations(body))
        if not carry[0].host("The condition of a while_loop"):
            return carry
        return self.on_one_device([*carry, *args[len(carry) :]], params)

    def in_any_step(self, flags: Flags, params: Params, by_derivative: bool = False) -> list[bool]:
        found, carried = super().in_any_step(flags, params, by_derivative), params["spec"].num_carry
        # Every carry depends on the number of steps.
        return [*[True] * carried, *found[carried:]] if found[0] and not by_derivative else found

    def flows(self, flows: Sequence[Flow], args: Values, params: Params) -> list[Flow]:
        """It may take no step, and then gives its first carry."""
        return list(map(max, super().flows(flows, args, params), flows))

    def vectorized(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        inner, body = self.in_any_step(mapped, params), params["graph"]
        if not inner[0]:
            return super().vectorized(size, args, mapped, params)
        if body.has_effect:
            return one_by_one(lambda xs: self.results(*xs, **params), size, args, mapped)
        args = [
            with_batch_dim(x, size) if now > was else x for x, was, now in zip(args, mapped, inner)
        ]
        init, _, constants = params["spec"].split(args)

        def step(state: Values) -> Values:
            active, carry = state[1], state[1:]
            operands = with_stand_ins(active, [*carry, *constants], inner)
            outs = vmap_flat(partial(run, body), size, operands, inner)
            following = list(map(partial(where_active, active), outs, carry))
            return [any_of(following[0]), *following]

        return while_flat(step, [any_of(init[0]), *init])[1:] if size else init

    def vjp_results(
        self, primals: Values, wanted: Flags, params: Params
    ) -> tuple[Values, MultiPullback]:
        """Saves only the number of steps. The backward pass recomputes them from checkpoints."""
        body: Graph = params["graph"]
        init, _, constants = params["spec"].split(primals)
        varying = self.in_any_step(wanted, params, True)

        def counting(state: Values) -> Values:
            return [*run(body, [*state[:-1], *constants]), state[-1] + 1]

        *outs, steps = while_flat(counting, [*init, _zero(init[0])])

        def pullback(cotangents: Derivatives) -> Derivatives:
            active = list(
                map(operator.and_, varying, sources(body, len(init), present(cotangents)))
            )
            first = filled([*cotangents, *[None] * len(constants)], primals, active)
            last = _Backward(body, constants, active).run(init, steps, first)
            return with_gaps(last, active)

        return outs, pullback


class _Backward:
    """The backward pass of a loop. `active` marks the operands that have cotangents."""

    def __init__(self, body: Graph, constants: Values, active: Flags) -> None:
        self._body, self._constants, self._active = body, constants, active
        self._in_carry = active[: len(body.outputs)]

    def run(self, init: Values, steps: Value, cotangents: Values) -> Values:
        """The cotangents of the operands, from those of the results. A constant's start at zero."""
        moving, count = sum(self._in_carry), len(cotangents)
        totals = [cast(g, accumulator_dtype(g.dtype, UNBOUNDED)) for g in cotangents[moving:]]
        # Under `vmap` all elements follow one schedule, and skip the steps that they did not take.
        start = Checkpoints.of(init, upper_bound_p(steps), [*self._constants, *cotangents])

        def step(state: Values) -> Values:
            known, checkpoints = state[1 : 1 + count], Checkpoints.unpack(state[1 + count :])
            earlier, stride, is_last = checkpoints.plan()
            carry = self._advanced(earlier, stride)
            step_back = partial(self._step_back, carry, known)
            new = switch_flat(is_last & carry[0], [lambda: known, step_back])
            checkpoints = checkpoints.after(carry, stride, is_last)
            return [checkpoints.remaining > 0, *new, *checkpoints.pack()]

        state = [start.remaining > 0, *cotangents[:moving], *totals, *start.pack()]
        return [cast(x, g.dtype) for x, g in zip(while_flat(step, state)[1:], cotangents)]

    def _advanced(self, carry: Values, steps: Value) -> Values:
        """The carry so many steps later, or where the loop ends if that comes first."""

        def step(state: Values) -> Values:
            following, left = run_again(self._body, [*state[2:], *self._constants]), state[1] - 1
            return [following[0] & (left > 0), left, *following]

        return while_flat(step, [carry[0] & (steps > 0), steps, *carry])[2:]

    def _step_back(self, carry: Values, cotangents: Values) -> Values:
        operands, moving = [*carry, *self._constants], sum(self._in_carry)
        seeds = with_gaps(cotangents, self._in_carry)
        found = vjp_flat(partial(run_again, self._body), operands, self._active, seeds)
        terms = filled(found, operands, self._active)
        return [*terms[:moving], *map(added, cotangents[moving:], terms[moving:])]


while_p = _While("while")
