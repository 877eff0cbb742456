"""`custom_root` and `custom_linear_solve`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from xpgrad.core.boundary import Call
from xpgrad.core.values import Values
from xpgrad.ops.complex_parts import conj
from xpgrad.transforms.ad.tape import transpose, vjp_flat
from xpgrad.transforms.arguments import require_function
from xpgrad.transforms.higher_order import jvp_flat
from xpgrad.transforms.implicit.primitives import (
    LinearSystem,
    Operator,
    linear_solve,
    or_zeros,
    root_p,
)
from xpgrad.transforms.implicit.solvers import default_solve
from xpgrad.transforms.implicit.tracing import Constants, Unknowns, trace, trace_root_solver
from xpgrad.transforms.staging import assign


def _adjoint(linear: Operator) -> Operator:
    def adjoint(y: Values, constants: Values) -> Values:
        return or_zeros(transpose(lambda x: linear(or_zeros(x, y), constants), y, y), y)

    return adjoint


def _conjugated(linear: Operator) -> Operator:
    """From a transpose to the adjoint, and back."""
    return lambda y, constants: list(map(conj, linear(list(map(conj, y)), constants)))


def _default_solver(name: str, matvec: Operator, guess: Operator | None = None) -> Operator:
    def solve(b: Values, constants: Values) -> Values:
        rough = partial(_closed, guess, constants) if guess else None
        return default_solve(name, partial(_closed, matvec, constants), b, rough)

    return solve


def _closed(f: Operator, constants: Values, vector: Values) -> Values:
    return f(vector, constants)


def _require_functions(name: str, *functions: Any) -> None:
    for f in functions:
        if f is not None:
            require_function(f, name)


def _jacobian(
    residual: Operator,
    unknowns: Unknowns,
    constants: Constants,
    tangent_solve: Callable[..., Any] | None,
) -> LinearSystem:
    """The Jacobian of `residual`. Its constants are the point, and then those of `residual`."""
    name, n = unknowns.name, len(unknowns.values)

    def matvec(v: Values, at: Values) -> Values:
        return or_zeros(jvp_flat(partial(_closed, residual, at[n:]), at[:n], v)[1], v)

    def adjoint(v: Values, at: Values) -> Values:
        return or_zeros(vjp_flat(partial(_closed, residual, at[n:]), at[:n], [True] * n, v), v)

    if tangent_solve is None:
        solvers = _default_solver(name, matvec), _default_solver(name, adjoint)
        return LinearSystem(matvec, solvers[0], adjoint, solvers[1])

    def solver_of(linear: Operator) -> tuple[Operator, bool]:
        def g(point: Values) -> Callable[[Any], Any]:
            return unknowns.on_trees(partial(_closed, linear, [*point, *constants.values]), "g")

        traced = trace(tangent_solve, "tangent_solve", unknowns, g, with_point=True)
        solve = constants.operator(traced)
        return lambda b, at: solve([*b, *at[:n]], at[n:]), traced.is_linear(n)

    solve, is_linear = solver_of(matvec)
    # It may ignore the map that it is given, and then it does not solve the adjoint.
    adjoint_solve = (
        _adjoint(solve) if is_linear else _default_solver(name, adjoint, solver_of(adjoint)[0])
    )
    return LinearSystem(matvec, solve, adjoint, adjoint_solve)


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: Any,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    tangent_solve: Callable[[Callable[[Any], Any], Any], Any] | None = None,
) -> Any:
    """`solve(f, initial_guess)`, differentiated as the `x` for which `f(x)` is zero.

    Derivatives are by whatever `f` closes over, and never pass through `solve`. `x` is a tree of
    floating arrays, and `f(x)` has the same structure, shapes and dtypes.

    `tangent_solve(g, y)` gives the `v` with `g(v) == y`, where `g` is the Jacobian of `f` at the
    root, as a function. By default that is a dense solve for up to 512 unknowns, and else GMRES.
    Both raise `LinAlgError` if they fail.

    >>> def sqrt(a):
    ...     def newton(f, x):
    ...         return xg.fori_loop(0, 20, lambda i, x: x - f(x) / (2 * x), x)
    ...
    ...     return xg.custom_root(lambda x: x * x - a, 1.0, newton)
    >>> float(xg.grad(sqrt)(4.0))
    0.25
    """
    require_function(f, "custom_root")
    require_function(solve, "custom_root")
    _require_functions("custom_root", tangent_solve)
    with Call((initial_guess,), owner=f) as call:
        unknowns, constants = Unknowns(initial_guess, "custom_root", "initial_guess"), Constants()
        solver = trace_root_solver(solve, f, unknowns)
        residual = constants.operator(trace(f, "f", unknowns), is_quiet=True)
        n, count = len(unknowns.values), len(constants.values)
        system = _jacobian(residual, unknowns, constants, tangent_solve)
        find = partial(constants.operator(solver), [])
        outs = root_p.solve(
            find, constants.values, residual=residual, system=system, unknowns=n, count=count
        )
        assign(solver.cells, outs[n:])
        return call.result(unknowns.tree(outs[:n]))


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    transpose_solve: Callable[[Callable[[Any], Any], Any], Any] | None = None,
    symmetric: bool = False,
) -> Any:
    """`solve(matvec, b)`, differentiated as the `x` for which `matvec(x) == b`.

    Derivatives are by `b` and whatever the linear function `matvec` closes over. They call `solve`
    on other right sides, and never pass through it. `b` is a tree of floating arrays.

    Reverse mode solves with the transpose, by `transpose_solve(vecmat, y)`, or by `solve` if the
    matrix is `symmetric`. With neither, it transposes `solve` if that is a direct method, and else
    solves as `custom_root` does by default.

    >>> def divide(d, b):
    ...     return xg.custom_linear_solve(lambda x: d * x, b, lambda matvec, b: b / d)
    >>> float(xg.grad(divide)(2.0, 1.0))
    -0.25
    """
    name = "custom_linear_solve"
    require_function(matvec, name)
    require_function(solve, name)
    _require_functions(name, transpose_solve)
    with Call((b,), owner=matvec) as call:
        unknowns, constants = Unknowns(b, name, "b"), Constants()
        forward = constants.operator(trace(matvec, "matvec", unknowns), is_quiet=True)
        n, count = len(unknowns.values), len(constants.values)
        solver = trace(solve, "solve", unknowns, lambda _: matvec, may_write=True)
        with_writes = constants.operator(solver)

        def inverse(y: Values, constants: Values) -> Values:
            return with_writes(y, constants)[:n]

        # A Hermitian matrix is often called symmetric, so a complex one is not taken on trust.
        is_own_adjoint = symmetric and all(x.dtype.kind != "c" for x in unknowns.values)
        adjoint = forward if is_own_adjoint else _adjoint(forward)
        if transpose_solve is not None:
            vecmat = unknowns.on_trees(
                partial(_closed, _conjugated(adjoint), constants.values), "vecmat"
            )
            traced = trace(transpose_solve, "transpose_solve", unknowns, lambda _: vecmat)
            adjoint_solve = _conjugated(constants.operator(traced))
        elif is_own_adjoint:
            adjoint_solve = inverse
        elif solver.is_linear(n):
            adjoint_solve = _adjoint(inverse)
        else:
            guess = _conjugated(inverse) if symmetric else None
            adjoint_solve = _default_solver(name, adjoint, guess)
        system = LinearSystem(forward, inverse, adjoint, adjoint_solve)
        outs = linear_solve(system, unknowns.values, constants.values, count, with_writes)
        assign(solver.cells, outs[n:])
        return call.result(unknowns.tree(outs[:n]))
