"""`vmap` of a loop or a branch with a small state, kept as a map over its elements.

The compiler can then give each element a lane of one kernel, from start to end. The map is only a
hint: wherever that does not work out, it is expanded into operations on the whole batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from xpgrad.core.context import context
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.tuples import MultiPullback, ShapeDtype, TupleValue
from xpgrad.core.values import Derivatives, Flags, Params, Value, Values
from xpgrad.graph import Node, replay
from xpgrad.graph.graph import bodies
from xpgrad.ops.linear import with_batch_dim
from xpgrad.ops.movement import part_of, permute, reshape, transfer
from xpgrad.ops.reduction import sum_p
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.batching import BatchTrace
from xpgrad.transforms.control_flow.base import ControlFlow, devices_of, unplaced
from xpgrad.transforms.control_flow.lane_costs import MOST_ELEMENTS, lane_work
from xpgrad.transforms.higher_order import (
    Function,
    at_its_line,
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

#: A body with more scalar operations than this takes too long to compile, with its derivatives.
_MOST_WORK = 6000


def swapped(x: Value) -> Value:
    """`x` with its first two axes exchanged."""
    return permute(x, (1, 0, *range(2, x.ndim)))


def element(x: Value, n: int = 0) -> Value:
    return reshape(part_of(x, 0, range(n, n + 1)), x.shape[1:])


def map_flat(f: Function, size: int, args: Values, mapped: Flags) -> Values:
    """As `vmap_flat`, but as one `map`. `f` may close over values, which are not mapped."""
    staging = StagingTrace("vmap", repeats=True)
    with staging.run():
        inputs = [staging.argument(x, False, is_sliced=has) for x, has in zip(args, mapped)]
        graph, operands = staging.close(inputs, f(inputs))
    flags = (*mapped, *[False] * (len(operands) - len(args)))
    return map_p.results(*operands, graph=graph, size=size, mapped=flags)


class Mappable(ControlFlow):
    """A loop or a branch that `vmap` turns into a `map`, if it is small and may be compiled."""

    def batching_rule(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        is_small = sum(map(lane_work, bodies(params))) <= _MOST_WORK
        has_one_device = len(devices_of(args, bodies(params))) == 1
        if context.staging is None or not (size and is_small and has_one_device):
            return self.vectorized(size, args, mapped, params)
        outs = map_flat(lambda xs: self.results(*xs, **params), size, args, mapped)
        batched, places = self.reach(mapped, params), self.places(args, params)
        results = [x if has else element(x) for x, has in zip(outs, batched)]
        # The host computes what belongs to no device, such as the position of the random stream.
        if on_host := [n for n, at in enumerate(places) if at is NOWHERE and not batched[n]]:
            first = [element(x) if has else x for x, has in zip(args, mapped)]
            alone = self.results(*first, **params)
            results = [alone[n] if n in on_host else x for n, x in enumerate(results)]
        return results


class _Map(ControlFlow):
    """`graph` on each of `size` slices of the `mapped` operands, with the results stacked."""

    def _abstract_results(self, *args: Value, **params: Any) -> Sequence[ShapeDtype]:
        each = super()._abstract_results(*args, **params)
        return [ShapeDtype((params["size"], *shape), dtype) for shape, dtype in each]

    def places(self, args: Values, params: Params) -> Sequence[Device]:
        device = next(iter(devices_of(args, bodies(params))), NOWHERE)
        return [params.get("device", device)] * len(params["graph"].outputs)

    def op_by_op(self, args: Values, params: Params) -> Values:
        trace = BatchTrace(params["size"])

        def rule(node: Node, operands: list[Value]) -> Value:
            mapped = [x.trace is trace for x in operands]
            if not isinstance(node.op, Mappable) or not any(mapped):
                return at_its_line(node, operands)
            batch, own = unwrap_batched(trace, operands, mapped), unplaced(node.params)
            outs = node.op.vectorized(trace.size, batch, mapped, own)
            return TupleValue(wrap_batched(trace, outs, node.op.reach(mapped, own)))

        with trace.run():
            outs = replay(params["graph"], wrap_batched(trace, args, params["mapped"]), rule)
        return list(map(transfer, unwrap_batched(trace, outs), self.places(args, params)))

    def batching_rule(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        """The two batches become one."""
        inner: int = params["size"]

        def merged(x: Value, is_outer: bool, is_inner: bool) -> Value:
            if not (is_outer or is_inner):
                return x
            x = x if is_outer else with_batch_dim(x, size)
            x = x if is_inner else swapped(with_batch_dim(x, inner))
            return reshape(x, (size * inner, *x.shape[2:]))

        if not size:
            return self.vectorized(size, args, mapped, params)
        operands = list(map(merged, args, mapped, params["mapped"]))
        flags = tuple(map(max, mapped, params["mapped"]))
        outs = self.results(*operands, graph=params["graph"], size=size * inner, mapped=flags)
        outs = tuple(reshape(x, (size, inner, *x.shape[1:])) for x in outs)
        return [x if has else element(x) for x, has in zip(outs, self.reach(mapped, params))]

    def vectorized(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        expanded = partial(self.op_by_op, params=params)
        return vmap_flat(expanded, size, args, mapped, self.reach(mapped, params))

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: Params
    ) -> tuple[Values, Derivatives]:
        given, moving, count = present(tangents), list[bool](), len(primals)

        def both(xs: Values) -> Values:
            f = partial(run, params["graph"])
            outs, found = jvp_flat(f, xs[:count], with_gaps(xs[count:], given))
            moving.extend(present(found))
            return [*outs, *chosen(found, moving)]

        mapped = [*params["mapped"], *chosen(params["mapped"], given)]
        results = map_flat(both, params["size"], [*primals, *chosen(tangents, given)], mapped)
        return results[: len(moving)], with_gaps(results[len(moving) :], moving)

    def vjp_results(
        self, primals: Values, wanted: Flags, params: Params
    ) -> tuple[Values, MultiPullback]:
        """Each lane runs forwards again, and then backwards."""
        mapped, count = params["mapped"], len(primals)

        def pullback(cotangents: Derivatives) -> Derivatives:
            # Each lane would have to sum a whole cotangent of a large operand that all share.
            shared = [
                x for x, has in zip(chosen(primals, wanted), chosen(mapped, wanted)) if not has
            ]
            if any(x.size > MOST_ELEMENTS for x in shared):
                return vjp_flat(partial(self.op_by_op, params=params), primals, wanted, cotangents)
            given, reached = present(cotangents), list[bool]()

            def backward(xs: Values) -> Values:
                f, seeds = partial(run_again, params["graph"]), with_gaps(xs[count:], given)
                reached.extend(present(found := vjp_flat(f, xs[:count], wanted, seeds)))
                return chosen(found, reached)

            seeds = chosen(cotangents, given)
            flags = [*mapped, *[True] * len(seeds)]
            found = with_gaps(
                map_flat(backward, params["size"], [*primals, *seeds], flags), reached
            )
            return [g if has or g is None else sum_p(g, axes=(0,)) for g, has in zip(found, mapped)]

        return self.results(*primals, **params), pullback


map_p = _Map("map")
