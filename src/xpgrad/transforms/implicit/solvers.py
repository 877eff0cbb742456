"""Solving a linear system that is given only as a function, when the user has no solver for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate, pairwise

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.forks import cached_property
from xpgrad.core.values import Value, Values
from xpgrad.graph.graph import bodies
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import parts
from xpgrad.ops.elementwise import select, sin
from xpgrad.ops.linalg import transposed
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.matrices import any_last, identity_like, is_finite, screened, undefined
from xpgrad.ops.movement import cast, concat, iota, part_of, ravel, reshape, transfer
from xpgrad.ops.norms import norm_p
from xpgrad.ops.solving import refuse, solve_and_judge
from xpgrad.transforms.control_flow.switch_primitive import switch_flat
from xpgrad.transforms.control_flow.while_primitive import while_flat
from xpgrad.transforms.higher_order import Function, reached, vmap_flat
from xpgrad.transforms.implicit.gmres import VectorMap, gmres_cycle, length
from xpgrad.transforms.staging import StagingTrace

#: A system of up to this many real unknowns is written out as a matrix.
MOST_DENSE = 512
_MOST_CYCLES = 1000
#: Iteration has stalled once a cycle leaves more than this share of the residual.
_STALLED, _STALLED_FOR_GUESS = 0.999, 0.5


class _Raveled:
    """A system on lists of values, as one on real vectors in single or double precision.

    A complex number is two unknowns, since a Jacobian need only be linear over the reals.
    """

    def __init__(self, matvec: Function, b: Values) -> None:
        self._likes, reals = b, [dtypes.real_of(x.dtype) for x in b]
        self._dtype = reduce(dtypes.promote, reals, dtypes.float32)
        self.b, self.matvec = self.ravel(b), self.on_vectors(matvec)

    @cached_property
    def eps(self) -> float:
        """The coarsest rounding on the way through `matvec`, which may use mixed precision."""
        staging = StagingTrace("a solver")
        with staging.run():
            x = staging.argument(self.b, known=False)
            graph, _ = staging.close([x], [self.matvec(x)])
        nodes = reached(graph, [node is x for node in graph.inputs])
        nodes |= {inner for node in nodes for body in bodies(node.params) for inner in body.walk()}
        kinds = {dtypes.float16 if node.params.get("tf32") else node.dtype for node in nodes}
        reals = {dtypes.real_of(dtype) for dtype in kinds if dtypes.is_inexact(dtype)}
        return max(float(np.spacing(dtype.type(1))) for dtype in reals)

    def ravel(self, values: Values) -> Value:
        pieces = (part for x in values for part in parts(x))
        device = self._likes[0].device
        return concat([transfer(cast(ravel(x), self._dtype), device) for x in pieces], 0)

    def unravel(self, vector: Value) -> Values:
        sizes = [x.size for x in self._likes for _ in range(1 + (x.dtype.kind == "c"))]
        pieces = (part_of(vector, 0, range(*ends)) for ends in pairwise([0, *accumulate(sizes)]))

        def taken(like: Value) -> Value:
            x = complex_p(next(pieces), next(pieces)) if like.dtype.kind == "c" else next(pieces)
            return transfer(cast(reshape(x, like.shape), like.dtype), like.device)

        return list(map(taken, self._likes))

    def on_vectors(self, f: Function) -> VectorMap:
        return lambda x: self.ravel(f(self.unravel(x)))


def _dense(system: _Raveled, name: str) -> Value:
    b, n = system.b, system.b.size
    problem = f"The derivative of {name} needs the inverse of a singular matrix"
    if n == 1:
        slope = system.matvec(full((1,), 1, b.dtype, b.device))
        refuse(slope.eq(0), problem)
        return b / slope
    identity = identity_like(full((n, n), 0, b.dtype, b.device))
    (columns,) = vmap_flat(lambda xs: [system.matvec(xs[0])], n, [identity], [True])
    matrix, is_undefined = screened(transposed(columns))
    x, is_singular = solve_and_judge(matrix, reshape(b, (n, 1)))
    refuse(is_singular, problem)
    return undefined(is_undefined | any_last(~is_finite(b)), ravel(x))


class _Refinement:
    """Iterative refinement, on the system scaled so that its matrix and right side have size one.

    It aims for a residual that is no more than rounding would leave.
    """

    def __init__(self, system: _Raveled) -> None:
        self._system, b = system, system.b
        count = cast(iota(b.shape, 0, b.device) + 1, dtypes.float64)
        probe = cast(sin(count * count), b.dtype)  # It has no special direction.
        gain, size = (norm_p(x, axes=(0,), order=2) for x in (system.matvec(probe), b))
        self._is_undefined = ~(is_finite(gain) & is_finite(size))
        self.gain = select(gain > 0, gain / length(probe), 1)
        self._size = select(size > 0, size, 1)

    def matvec(self, x: Value) -> Value:
        return self._system.matvec(x) / self.gain

    def run(
        self, cycle: Callable[[Value, Value, Value], Value], stalled: float
    ) -> tuple[Value, Value]:
        """The solution, and whether it failed. `cycle` solves roughly, and is called as GMRES."""
        b, eps = self._system.b / self._size, self._system.eps

        def step(state: Values) -> Values:
            _, cycles, x, residual, error, previous = state
            change = cycle(residual / error, 0.5 * eps * (length(x) + 1) / error, previous)
            new = x + error * change
            residual = b - self.matvec(new)
            after = length(residual)
            goes_on = (after < stalled * error) & (after > eps * (length(new) + 1))
            x, error = select(after < error, new, x), select(after < error, after, error)
            return [goes_on & (cycles < _MOST_CYCLES), cycles + 1, x, residual, error, change]

        zero, error, one = zeros_like(b), length(b), full((), 1, dtypes.int64, b.device)
        start = [(error > 0) & ~self._is_undefined, one, zero, b, error, zero]
        _, _, x, _, error, _ = while_flat(step, start)
        # The first test alone would pass the huge solution of a singular system.
        is_solved = (error <= eps**0.75 * (length(x) + 1)) & (error <= eps ** (1 / 3))
        x = undefined(self._is_undefined, x * (self._size / self.gain))
        return x, ~(is_solved | self._is_undefined)


def _krylov(system: _Raveled, name: str) -> Value:
    refinement = _Refinement(system)
    x, has_failed = refinement.run(partial(gmres_cycle, refinement.matvec), _STALLED)
    solver = "tangent_solve" if name == "custom_root" else "transpose_solve"
    problem = (
        f"GMRES did not converge on the {x.size} unknowns of the derivative of {name}. "
        f"The system is singular, or needs a {solver} that suits it"
    )
    refuse(has_failed, problem)
    return x


def default_solve(name: str, matvec: Function, b: Values, guess: Function | None = None) -> Values:
    """The `x` with `matvec(x) == b`, or `LinAlgError`. It is NaN if the system is not finite.

    `guess` is a solver that may or may not suit this system. It is used if its residual is small.
    """
    if not any(x.size for x in b):
        return b
    system = _Raveled(matvec, b)
    solve = partial(_dense if system.b.size <= MOST_DENSE else _krylov, system, name)
    if guess is None:
        return system.unravel(solve())
    refinement, rough = _Refinement(system), system.on_vectors(guess)
    x, has_failed = refinement.run(lambda r, *_: rough(r) * refinement.gain, _STALLED_FOR_GUESS)
    return system.unravel(switch_flat(has_failed, [lambda: [x], lambda: [solve()]])[0])
