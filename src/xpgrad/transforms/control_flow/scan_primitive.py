"""The primitive behind `scan`. Each transform of it is a scan of the transformed body."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.store import Flow
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tuples import MultiPullback, ShapeDtype
from xpgrad.core.values import Derivatives, Flags, Params, Value, Values
from xpgrad.graph.graph import Graph, ScanSpec, ancestry
from xpgrad.graph.trace import GraphTrace
from xpgrad.ops.linear import full, with_batch_dim, zeros_like
from xpgrad.ops.movement import cast, concat, reshape, transfer
from xpgrad.transforms.ad.accumulation import accumulator_dtype, added
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.control_flow.base import WORTH_COMPILING, devices_of, finalized, operations
from xpgrad.transforms.control_flow.lanes import Mappable, element, swapped
from xpgrad.transforms.control_flow.residuals import rows_read, run_reusing, worth_saving
from xpgrad.transforms.higher_order import (
    Function,
    chosen,
    jvp_flat,
    present,
    run,
    vmap_flat,
    with_gaps,
)
from xpgrad.transforms.staging import StagingTrace, assign, passes_derivative

#: Takes the carries and the slices. Gives the next carries and the slices of the results.
FlatBody: TypeAlias = Callable[[Values, Values], tuple[Values, Values]]


class StagedBody(NamedTuple):
    """The traced body of a scan."""

    body: Graph
    operands: list[Value]
    #: The initial carry, moved to the devices that the body keeps it on.
    init: Values
    #: The cells that the body writes. They are carried after the other carries.
    cells: list[Cell]


def stage_body(step: FlatBody, init: Values, xs: Values, name: str = "scan") -> StagedBody:
    """Traces `step`, and again while the devices or the derivatives of the carry still change."""
    varying = [x.carries_derivative for x in init]
    while True:
        staging = StagingTrace(name, repeats=True)
        with staging.run():
            carry = [staging.argument(x, known=False) for x in init]
            slices = [staging.argument(x, known=False, is_sliced=True) for x in xs]
            staging.varying.update(chosen(carry, varying))
            new, ys = step(carry, slices)
            changes = staging.cells.changes()
            devices = [(y if x.device is NOWHERE else x).device for x, y in zip(init, new)]
            is_stable = all(x.device is device for x, device in zip(init, devices))
            # Writing a derivative to a Param is an error, which may first arise in a later step.
            before, varying = varying, [v or y.carries_derivative for v, y in zip(varying, new)]
            if is_stable and (before == varying or not any(isinstance(c, Param) for c in changes)):
                cells = [staging.lift(staging.cells.initial(cell)) for cell in changes]
                outputs = [*map(transfer, new, devices), *changes.values(), *ys]
                body, operands = staging.close([*carry, *cells, *slices], outputs)
                return StagedBody(body, operands, init, list(changes))
        init = list(map(transfer, init, devices))


def apply_scan(
    staged: StagedBody, num_xs: int, length: int, reverse: bool
) -> tuple[Values, Values]:
    """The last carry and the stacked results. It also writes the cells that were carried."""
    body, operands, init, cells = staged
    spec = ScanSpec(len(init) + len(cells), num_xs, length, reverse)
    if not length:
        ys = body.outputs[spec.num_carry :]
        return init, [full((0, *y.shape), 0, y.dtype, y.device) for y in ys]
    results = scan_p.results(*operands, graph=body, spec=spec)
    assign(cells, results[len(init) : spec.num_carry])
    return results[: len(init)], results[spec.num_carry :]


def scan_flat(
    step: FlatBody, init: Values, xs: Values, length: int, reverse: bool
) -> tuple[Values, Values]:
    """Scans over plain values. The cells that `step` writes are carried too."""
    return apply_scan(stage_body(step, init, xs), len(xs), length, reverse)


def one_by_one(f: Function, size: int, args: Values, mapped: Flags) -> Values:
    """As `vmap_flat`, but by a loop over the batch, so that each element has its own effects."""

    def step(_: Values, slices: Values) -> tuple[Values, Values]:
        return [], f([x or whole for x, whole in zip(with_gaps(slices, mapped), args)])

    return scan_flat(step, [], chosen(args, mapped), size, reverse=False)[1]


def filled(derivatives: Derivatives, likes: Values, flags: Flags) -> list[Value]:
    """The derivatives that `flags` marks, with zeros in place of None."""
    return [d or zeros_like(x) for d, x, flag in zip(derivatives, likes, flags) if flag]


def sources(body: Graph, carried: int, seeded: Flags) -> list[bool]:
    """The inputs that the cotangents of the `seeded` results reach, in any number of steps.

    The others must not get zeros: times an infinity, those would poison the gradient.
    """
    flags = list(seeded)
    while True:
        found = set(ancestry(chosen(body.outputs, flags), lambda x: not passes_derivative(x)))
        sources = [x in found for x in body.inputs]
        live = list(map(operator.or_, flags[:carried], sources))
        if live == flags[:carried]:
            return [*live, *sources[carried:]]
        flags[:carried] = live


class Scan(Mappable):
    """Repeats the body `graph` as `spec` says."""

    def repeat(
        self, step: FlatBody, init: Values, xs: Values, spec: ScanSpec
    ) -> tuple[Values, Values]:
        """Another loop of this kind and this length."""
        return scan_flat(step, init, xs, spec.length, spec.reverse)

    def _abstract_results(self, *args: Value, **params: Any) -> Sequence[ShapeDtype]:
        spec: ScanSpec = params["spec"]
        return spec.result_types(params["graph"])

    def places(self, args: Values, params: Params) -> Sequence[Device]:
        if "device" in params:
            return super().places(args, params)
        return [x.device for x in params["graph"].outputs]

    def op_by_op(self, args: Values, params: Params) -> Values:
        spec: ScanSpec = params["spec"]
        carry, xs, constants = spec.split(args)
        rows: list[list[Value]] = [[]] * spec.length
        for i in spec.order:
            outs = run(params["graph"], [*carry, *(element(x, i) for x in xs), *constants])
            carry, rows[i] = outs[: spec.num_carry], outs[spec.num_carry :]
        return [*carry, *(concat([reshape(y, (1, *y.shape)) for y in ys], 0) for ys in zip(*rows))]

    def expand(self, args: Values, params: Params) -> Values:
        body, spec, trace = params["graph"], params["spec"], context.staging
        if isinstance(trace, GraphTrace) and not trace.is_final:  # `check` examines each operation.
            return self.op_by_op(args, params)
        if trace is None and spec.length * operations(body) < WORTH_COMPILING:
            return self.op_by_op(args, params)
        body = finalized(body)
        device, *others = devices_of(args, [body]) or [NOWHERE]
        if others:
            return self.op_by_op(args, params)
        results = self.placed(args, params | {"graph": body}, device)
        on_host = {} if device is NOWHERE else self._host_results(body, spec, args)
        return [on_host.get(n, x) for n, x in enumerate(results)]

    def _host_results(self, body: Graph, spec: ScanSpec, args: Values) -> dict[int, Value]:
        """The results that belong to no device, from a second scan that never waits for one."""
        taken = [x.device is NOWHERE for x in body.inputs]
        positions = [n for n, x in enumerate(body.outputs) if x.device is NOWHERE]
        if not positions or any(x.device is not NOWHERE for x in chosen(args, taken)):
            return {}
        num_carry, num_xs, _ = map(sum, spec.split(taken))
        part = Graph(tuple(chosen(body.inputs, taken)), tuple(body.outputs[n] for n in positions))
        params = {"graph": part, "spec": replace(spec, num_carry=num_carry, num_xs=num_xs)}
        return dict(zip(positions, self.placed(chosen(args, taken), params, NOWHERE)))

    def in_any_step(self, flags: Flags, params: Params, by_derivative: bool = False) -> list[bool]:
        """`flags`, with each carry marked too that a marked operand reaches in some step."""
        flags = list(flags)
        while True:
            found = super().reach(flags, params, by_derivative)[: params["spec"].num_carry]
            if not any(map(operator.gt, found, flags)):
                return flags
            flags[: len(found)] = map(operator.or_, flags, found)

    def reach(self, flags: Flags, params: Params, by_derivative: bool = False) -> list[bool]:
        flags, carried = self.in_any_step(flags, params, by_derivative), params["spec"].num_carry
        return [*flags[:carried], *super().reach(flags, params, by_derivative)[carried:]]

    def flows(self, flows: Sequence[Flow], args: Values, params: Params) -> list[Flow]:
        carried = params["spec"].num_carry
        while True:
            found = super().flows(flows, args, params)
            later = [*map(max, flows[:carried], found), *flows[carried:]]
            if later == flows:
                return found
            flows = later

    def vectorized(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        spec: ScanSpec = params["spec"]
        inner, outer = self.in_any_step(mapped, params), self.reach(mapped, params)
        args = [
            with_batch_dim(x, size) if now > was else x for x, was, now in zip(args, mapped, inner)
        ]
        init, xs, constants = spec.split(args)
        xs = [swapped(x) if has else x for x, has in zip(xs, spec.split(inner)[1])]

        def step(carry: Values, slices: Values) -> tuple[Values, Values]:
            operands = [*carry, *slices, *constants]
            outs = vmap_flat(partial(run, params["graph"]), size, operands, inner, outer)
            return outs[: spec.num_carry], outs[spec.num_carry :]

        last, ys = self.repeat(step, init, xs, spec)
        return [*last, *(swapped(y) if has else y for y, has in zip(ys, outer[spec.num_carry :]))]

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: Params
    ) -> tuple[Values, Derivatives]:
        spec: ScanSpec = params["spec"]
        n, m = spec.num_carry, spec.num_xs
        in_carry, in_xs, _ = spec.split(self.in_any_step(present(tangents), params, True))
        in_ys = self.reach(present(tangents), params, True)[n:]
        init, xs, constants = spec.split(primals)
        d_init, d_xs, d_constants = spec.split(tangents)

        def step(carry: Values, slices: Values) -> tuple[Values, Values]:
            outs, found = jvp_flat(
                partial(run, params["graph"]),
                [*carry[:n], *slices[:m], *constants],
                [*with_gaps(carry[n:], in_carry), *with_gaps(slices[m:], in_xs), *d_constants],
            )
            d_carry, d_ys = filled(found, outs, in_carry), filled(found[n:], outs[n:], in_ys)
            return [*outs[:n], *d_carry], [*outs[n:], *d_ys]

        both = [*init, *filled(d_init, init, in_carry)], [*xs, *chosen(d_xs, in_xs)]
        last, ys = self.repeat(step, *both, spec)
        derivatives = [*with_gaps(last[n:], in_carry), *with_gaps(ys[len(in_ys) :], in_ys)]
        return [*last[:n], *ys[: len(in_ys)]], derivatives

    def vjp_results(
        self, primals: Values, wanted: Flags, params: Params
    ) -> tuple[Values, MultiPullback]:
        """Saves each step's carry and what is `worth_saving`, and recomputes the rest."""
        body: Graph = params["graph"]
        spec: ScanSpec = params["spec"]
        n, m = spec.num_carry, spec.num_xs
        by_rows = {x: rows for x in body.inputs[:n] if (rows := rows_read(body, x)) is not None}
        whole = [x not in by_rows for x in body.inputs[:n]]
        saved = worth_saving(body, sum(x.size for x in body.inputs[: n + m] if x not in by_rows))
        saved += [row for rows in by_rows.values() for row in rows]
        stacked = *chosen(body.inputs, whole), *saved
        keeping = Graph(body.inputs, (*body.outputs, *stacked), body.checks)
        results = self.results(*primals, graph=keeping, spec=spec)
        outs, kept = results[: len(body.outputs)], results[len(body.outputs) :]
        first_seed = len(stacked) + m
        varying = self.in_any_step(wanted, params, True)
        init, xs, constants = spec.split(primals)

        def pullback(cotangents: Derivatives) -> Derivatives:
            active = list(map(operator.and_, varying, sources(body, n, present(cotangents))))
            in_carry, in_xs, in_constants = spec.split(active)
            in_ys, moving = present(cotangents[n:]), sum(in_carry)
            # A carry that the body returns unchanged accumulates its cotangent, like a constant.
            is_total = chosen([*map(operator.is_, body.inputs[:n], body.outputs)], in_carry)
            is_total += [True] * sum(in_constants)

            def step(carry: Values, slices: Values) -> tuple[Values, Values]:
                passed = [None if flag else g for g, flag in zip(carry, is_total)]
                seeds = [*with_gaps(passed, in_carry), *with_gaps(slices[first_seed:], in_ys)]
                olds = (x or zeros_like(y) for x, y in zip(with_gaps(slices[m:], whole), init))
                operands = [*olds, *slices[:m], *constants]
                again = partial(run_reusing, body, dict(zip(saved, slices[m + sum(whole) :])))
                found = vjp_flat(again, operands, active, seeds)
                parts = spec.split(found), spec.split(operands), spec.split(active)
                d_carry, d_xs, d_constants = map(filled, *parts)
                terms = zip(carry, [*d_carry, *d_constants], is_total)
                return [added(g, term) if flag else term for g, term, flag in terms], d_xs

            shared = chosen(constants, in_constants)
            first = [*filled(cotangents, init, in_carry), *map(zeros_like, shared)]
            start = [
                cast(g, accumulator_dtype(g.dtype, spec.length)) if flag else g
                for g, flag in zip(first, is_total)
            ]
            along = [*xs, *kept, *chosen(cotangents[n:], in_ys)]
            last, d_xs = scan_flat(step, start, along, spec.length, not spec.reverse)
            last = [cast(total, g.dtype) for total, g in zip(last, first)]
            d_constants = with_gaps(last[moving:], in_constants)
            return [*with_gaps(last, in_carry), *with_gaps(d_xs, in_xs), *d_constants]

        return outs, pullback


scan_p = Scan("scan")
