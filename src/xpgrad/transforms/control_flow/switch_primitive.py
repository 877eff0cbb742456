"""The primitive behind `cond` and `switch`. Its transforms are switches of transformed branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.tuples import MultiPullback
from xpgrad.core.values import Derivatives, Flags, Params, Value, Values
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import ancestry
from xpgrad.ops.linear import full
from xpgrad.ops.movement import cast, transfer
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.control_flow.base import home
from xpgrad.transforms.control_flow.lanes import Mappable
from xpgrad.transforms.control_flow.masks import any_of, where_active, with_stand_ins
from xpgrad.transforms.control_flow.scan_primitive import filled, one_by_one
from xpgrad.transforms.higher_order import (
    chosen,
    jvp_flat,
    present,
    run,
    run_again,
    vmap_flat,
    with_gaps,
)
from xpgrad.transforms.staging import StagingTrace, passes_derivative

#: It closes over its operands, and uses no cell.
FlatBranch: TypeAlias = Callable[[], Values]


def switch_flat(index: Value, branches: Sequence[FlatBranch]) -> Values:
    """The results of the branch with this index, which is a bool or an int64 that is in range."""
    staged = []
    for branch in branches:
        staging = StagingTrace("a branch", repeats=True)
        with staging.run():
            staged.append(staging.close([], branch()))
    operands = list(dict.fromkeys(x for _, captured in staged for x in captured))
    device = home([index, *operands], (graph for graph, _ in staged))
    operands.insert(0, transfer(cast(index, dtypes.int64), device))
    graphs = tuple(_taking(operands, *each) for each in staged)
    return switch_p.results(*operands, branches=graphs)


def _taking(operands: Values, graph: Graph, captured: Values) -> Graph:
    """`graph` with an input for each of `operands`. It has one for each that it has `captured`."""
    own, trace = dict(zip(captured, graph.inputs)), StagingTrace("a branch")
    inputs = (
        (n and own.get(x)) or Node(trace, x.shape, x.dtype, x.device)
        for n, x in enumerate(operands)
    )
    return Graph(tuple(inputs), graph.outputs, graph.checks)


def _sources(branch: Graph, seeded: Flags) -> list[bool]:
    """The inputs that the cotangents of the `seeded` results reach."""
    found = set(ancestry(chosen(branch.outputs, seeded), lambda x: not passes_derivative(x)))
    return [x in found for x in branch.inputs]


class _Switch(Mappable):
    """Runs one of `branches`. The first operand is its index, and each branch takes them all."""

    def op_by_op(self, args: Values, params: Params) -> Values:
        index = int(args[0].host("Choosing a branch"))
        outs = run(params["branches"][index], args)
        return list(map(transfer, outs, self.places(args, params)))

    def reach(self, flags: Flags, params: Params, by_derivative: bool = False) -> list[bool]:
        found = super().reach(flags, params, by_derivative)
        return [True] * len(found) if flags[0] and not by_derivative else found

    def vectorized(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        branches: Sequence[Graph] = params["branches"]

        def batched(branch: Graph, operands: Values) -> Values:
            f = partial(run, branch)
            return vmap_flat(f, size, operands, mapped, self.reach(mapped, params))

        if not mapped[0]:
            return switch_flat(args[0], [partial(batched, branch, args) for branch in branches])
        if any(branch.has_effect for branch in branches):
            return one_by_one(lambda xs: self.results(*xs, **params), size, args, mapped)
        likes = zip(branches[0].outputs, self.places(args, params))
        results = [full((size, *x.shape), 0, x.dtype, device) for x, device in likes]
        for number, branch in enumerate(branches if size else ()):
            active = args[0].eq(number)

            def taken(branch: Graph = branch, active: Value = active) -> Values:
                outs = batched(branch, with_stand_ins(active, args, mapped))
                return list(map(partial(where_active, active), outs, results))  # noqa: B023

            results = list(switch_flat(any_of(active), [partial(list, results), taken]))
        return results

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: Params
    ) -> tuple[Values, Derivatives]:
        moving = self.reach(present(tangents), params, by_derivative=True)

        def both(branch: Graph) -> Values:
            outs, found = jvp_flat(partial(run, branch), primals, tangents)
            return [*outs, *filled(found, outs, moving)]

        results = switch_flat(primals[0], [partial(both, x) for x in params["branches"]])
        return results[: len(moving)], with_gaps(results[len(moving) :], moving)

    def vjp_results(
        self, primals: Values, wanted: Flags, params: Params
    ) -> tuple[Values, MultiPullback]:
        """The backward pass runs the branch again, so nothing is kept for those not taken."""

        def pullback(cotangents: Derivatives) -> Derivatives:
            each = (_sources(branch, present(cotangents)) for branch in params["branches"])
            active = [is_wanted and any(found) for is_wanted, *found in zip(wanted, *each)]

            def backward(branch: Graph) -> Values:
                found = vjp_flat(partial(run_again, branch), primals, active, cotangents)
                return filled(found, primals, active)

            results = switch_flat(primals[0], [partial(backward, x) for x in params["branches"]])
            return with_gaps(results, active)

        return self.results(*primals, **params), pullback


switch_p = _Switch("switch")
