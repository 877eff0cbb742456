"""The primitives whose results solve an equation, and are differentiated through that.

If `residual(x, operands)` is zero, then `J dx = -dr`, where `J` is its Jacobian by `x`, and `dr` is
its change with the operands. So each derivative is a linear solve, to any order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from xpgrad.core.store import Flow
from xpgrad.core.tuples import MultiPullback
from xpgrad.core.values import Derivatives, Flags, Params, Values
from xpgrad.graph import GraphTrace
from xpgrad.ops.linear import zeros_like
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.higher_order import (
    Function,
    HigherOrderPrimitive,
    jvp_flat,
    present,
    run,
    vmap_flat,
)
from xpgrad.transforms.staging import StagingTrace

T = TypeVar("T")

#: From a vector and some constants to a vector of the same types. A vector is a list of values.
#: It closes over no value, so it can run later, under any transform.
Operator: TypeAlias = Callable[[Values, Values], Values]


def or_zeros(derivatives: Derivatives, likes: Values) -> Values:
    return [d or zeros_like(x) for d, x in zip(derivatives, likes)]


def _padded(derivatives: Derivatives, likes: Values) -> Derivatives:
    return [*derivatives, *[None] * (len(likes) - len(derivatives))]


def _batched(f: Operator, size: int, mapped: Flags) -> Operator:
    """`f` on a batch of vectors. `mapped` marks the constants that are batched too."""

    def batched(vector: Values, constants: Values) -> Values:
        n, flags = len(vector), [*[True] * len(vector), *mapped]
        return vmap_flat(lambda xs: f(xs[:n], xs[n:]), size, [*vector, *constants], flags)

    return batched


class LinearSystem(NamedTuple):
    """A linear map and its inverse, and the adjoint of each."""

    matvec: Operator
    solve: Operator
    adjoint_matvec: Operator
    adjoint_solve: Operator

    @property
    def adjoint(self) -> LinearSystem:
        return LinearSystem(self.adjoint_matvec, self.adjoint_solve, self.matvec, self.solve)


class Implicit(HigherOrderPrimitive):
    """The zero of `residual`, from the solver `graph`, which is never differentiated.

    The equation uses the first `count` operands, and only the solver uses the rest. The first
    `unknowns` results are the solution, and the rest are what the solver writes to cells.
    `system` is the Jacobian of the residual.
    """

    def solve(self, solver: Function, operands: Values, **params: object) -> Values:
        """Applies the primitive, with a trace of `solver` as its graph."""
        staging = StagingTrace(self.name, repeats=True)
        with staging.run():
            inputs = [staging.argument(x) for x in operands]
            graph, operands = staging.close(inputs, solver(inputs))
        return self.results(*operands, **params | {"graph": graph})

    def system_constants(self, x: Sequence[T], operands: Sequence[T]) -> Sequence[T]:
        """The constants of `system`, at the solution `x`."""
        return [*x, *operands]

    def stays_in(self, trace: GraphTrace) -> bool:
        return not trace.is_final

    def reach(self, flags: Flags, params: Params, by_derivative: bool = False) -> list[bool]:
        found, n = any(flags[: params["count"]] if by_derivative else flags), params["unknowns"]
        return [*[found] * n, *super().reach(flags, params, by_derivative)[n:]]

    def flows(self, flows: Sequence[Flow], args: Values, params: Params) -> list[Flow]:
        flow, n = max(flows[: params["count"]], default=Flow()), params["unknowns"]
        return [*[flow] * n, *super().flows(flows, args, params)[n:]]

    def batching_rule(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        in_system = self.system_constants([True] * params["unknowns"], mapped)
        batched = {
            "residual": _batched(params["residual"], size, mapped),
            "system": LinearSystem(*(_batched(f, size, in_system) for f in params["system"])),
        }
        solver, outer = partial(run, params["graph"]), self.reach(mapped, params)
        return self.solve(
            lambda xs: vmap_flat(solver, size, xs, mapped, outer), args, **params | batched
        )

    def _minus_solved(
        self, system: LinearSystem, b: Derivatives, x: Values, args: Values, count: int
    ) -> Values:
        used = len(self.system_constants(x, args[:count]))
        b = or_zeros([each and -each for each in b], x)
        return linear_solve(system, b, self.system_constants(x, args), used)[: len(x)]

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: Params
    ) -> tuple[Values, Derivatives]:
        outs, count = self.results(*primals, **params), params["count"]
        x, moving = outs[: params["unknowns"]], _padded(tangents[:count], primals)
        _, change = jvp_flat(partial(params["residual"], x), primals, moving)
        if not any(present(change)):
            return outs, _padded([], outs)
        return outs, _padded(self._minus_solved(params["system"], change, x, primals, count), outs)

    def vjp_results(
        self, primals: Values, wanted: Flags, params: Params
    ) -> tuple[Values, MultiPullback]:
        outs, count = self.results(*primals, **params), params["count"]
        x, wanted = outs[: params["unknowns"]], [n < count and w for n, w in enumerate(wanted)]

        def pullback(cotangents: Derivatives) -> Derivatives:
            seeds = cotangents[: len(x)]
            if not (any(wanted) and any(present(seeds))):
                return _padded([], primals)
            seeds = self._minus_solved(params["system"].adjoint, seeds, x, primals, count)
            return vjp_flat(partial(params["residual"], x), primals, wanted, seeds)

        return outs, pullback


class _LinearSolve(Implicit):
    """Its operands are the right side, and then the constants of `system`."""

    def system_constants(self, x: Sequence[T], operands: Sequence[T]) -> Sequence[T]:
        return operands[len(x) :]


root_p, linear_solve_p = Implicit("custom_root"), _LinearSolve("custom_linear_solve")


def linear_solve(
    system: LinearSystem, b: Values, constants: Values, count: int, solve: Operator | None = None
) -> Values:
    """The `x` with `system.matvec(x, constants) == b`. That uses the first `count` constants.

    `solve` stands in for that of the system this once, and may give further results.
    """
    n, solve = len(b), solve or system.solve

    def residual(x: Values, operands: Values) -> Values:
        return list(map(operator.sub, system.matvec(x, operands[n:]), operands[:n]))

    return linear_solve_p.solve(
        lambda operands: solve(operands[:n], operands[n:]),
        [*b, *constants],
        residual=residual,
        system=system,
        unknowns=n,
        count=n + count,
    )
