"""Linear systems and the Cholesky factor.

None of these primitives raises: a failure leaves infinities or NaN. `refuse` makes the error, and
as it is an ordinary check, it holds back the writes of a compiled step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.composite import Decomposition
from xpgrad.core.context import context
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Derivatives, Flags, Value, Values
from xpgrad.ops.complex_parts import real
from xpgrad.ops.complexes import magnitude, squared_magnitude
from xpgrad.ops.elementwise import exp, log, select, sin, sqrt
from xpgrad.ops.equilibration import equilibrated, has_even_rows
from xpgrad.ops.exponents import native_ldexp
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.linalg import adjoint, matmul
from xpgrad.ops.linear import add_tangents
from xpgrad.ops.matrices import (
    any_last,
    by_matrix,
    by_row,
    column_maxima,
    column_sums,
    columns,
    diagonal,
    height,
    in_double,
    max_last,
    or_nan,
    resolution,
    sum_last,
)
from xpgrad.ops.movement import cast, concat, inverse, iota, permute, reshape


def refuse(failed: Value, problem: str) -> None:
    """Raises `LinAlgError` if any of `failed` holds: under `jit`, as the call runs."""
    check(cast(failed, dtypes.int64), Bounds(0, 0, np.linalg.LinAlgError, problem))


class _SolveParams(TypedDict, total=False):
    #: Which triangle `solve_triangular` reads.
    lower: bool


class _Solver(Primitive):
    """The `x` with `a @ x == b`. Both operands have the same leading axes."""

    def jvp(
        self, tangents: Derivatives, out: Value, args: Values, params: _SolveParams
    ) -> Value | None:
        da, db = tangents
        change = add_tangents([db, da and -matmul(da, out)])
        return change and self(args[0], change, **params)

    def vjp(self, index: int, out: Value, args: Values, params: _SolveParams) -> Pullback:
        a = args[0]
        mirrored = {"lower": not params["lower"]} if params else {}

        def to_right_side(g: Value) -> Value:
            return self(adjoint(a), g, **mirrored)

        return to_right_side if index else lambda g: -matmul(to_right_side(g), adjoint(out))

    def batched(self, size: int, args: Values, mapped: Flags, params: _SolveParams) -> Value:
        """An unbatched matrix is factorised once: the batch becomes more right-hand sides."""
        a, b = args
        if mapped[0] or not size:
            return super().batched(size, args, mapped, params)
        order = (*range(1, b.ndim), 0)
        moved = permute(b, order)
        x = self(a, reshape(moved, (*a.shape[:-1], b.shape[-1] * size)), **params)
        return permute(reshape(x, moved.shape), inverse(order))


@in_double
def _solve(lib: Backend, a: Native, b: Native) -> Native:
    xp = lib.xp
    if has_even_rows(xp, a):
        return or_nan(xp, xp.linalg.solve, a, b)
    matrix, rows, columns = equilibrated(lib, a)
    x = or_nan(xp, xp.linalg.solve, matrix, native_ldexp(lib, b, -rows))
    return native_ldexp(lib, x, -xp.matrix_transpose(columns))


def _solve_triangular(lib: Backend, a: Native, b: Native, *, lower: bool) -> Native:
    # Elimination leaves an upper triangle as it is, so that a general solver just substitutes.
    if not lower:
        return _solve(lib, a, b)
    flip = lib.xp.flip
    return flip(_solve(lib, flip(a, axis=(-2, -1)), flip(b, axis=-2)), axis=-2)


solve_p = _Solver("solve", lambda a, b, **_: (b.shape, b.dtype), _solve)
#: The other triangle of the matrix holds zeros, and so does that of its tangent.
solve_triangular_p = _Solver("solve_triangular", solve_p.abstract_eval, _solve_triangular)

#: Up to this size, the compiler writes the code for a matrix itself.
SMALL = 16
PROBES = 4
#: The condition number from which a matrix counts as singular.
HOPELESS = 1 / resolution(dtypes.float64)


def _probes(scales: Value) -> Value:
    """A few columns of no special direction, with rows of the given `scales`."""
    shape = (*scales.shape, PROBES)
    row, column = (iota(shape, axis, scales.device) for axis in (scales.ndim - 1, scales.ndim))
    count = row * PROBES + column + 1
    return sin(cast(count * count, scales.dtype)) * by_row(scales, shape)


def _verdict(name: str, judge: Callable[..., Value]) -> Primitive:
    """`judge` as one primitive, of which the compiler makes far less code than of its steps."""
    impl = Decomposition(judge).__call__
    return Primitive(name, lambda a, *_: (a.shape[:-2], dtypes.bool_), impl)


def _may_be_generated(a: Value) -> bool:
    return context.staging is not None and a.shape[-1] <= SMALL


def solve_and_judge(a: Value, b: Value) -> tuple[Value, Value]:
    """The solutions, and whether each matrix is singular to double precision.

    Whether a pivot of a singular matrix comes out as exactly zero is a matter of rounding, and so
    of the device. Instead, a few more right-hand sides of no special direction show how much the
    inverse magnifies, once rows and columns are brought to one scale.
    """
    return (solve_p(a, b), is_singular(a)) if _may_be_generated(a) else _solve_with_probes(a, b)


def _solve_with_probes(a: Value, b: Value) -> tuple[Value, Value]:
    # In logarithms, since the quotient of two elements may be out of range.
    sizes = log(magnitude(a.detach()))
    row_scale = max_last(sizes)
    column_scale = column_maxima(sizes - by_row(row_scale, a.shape))
    middle = by_matrix(max_last(-column_scale) * -0.5, row_scale.shape)
    both = solve_p(a, concat([b, cast(_probes(exp(row_scale + middle)), a.dtype)], a.ndim - 1))
    given = b.shape[-1]
    answers = columns(both, range(given, given + PROBES)).detach()
    growth = column_sums(magnitude(answers) * by_row(exp(column_scale - middle), answers.shape))
    return columns(both, range(given)), any_last(~(growth < HOPELESS))


def _is_singular(a: Value) -> Value:
    return _solve_with_probes(a, columns(a, range(0)))[1]


singular_p = _verdict("singular", _is_singular)


def is_singular(a: Value) -> Value:
    """The verdict of `solve_and_judge` alone."""
    return (singular_p if _may_be_generated(a) else _is_singular)(a.detach())


def _cholesky_jvp(tangents: Values, outs: Values, a: Value) -> Derivatives:
    (da,), (factor,) = tangents, outs
    half = solve_triangular_p(factor, da, lower=True)
    whole = solve_triangular_p(factor, adjoint(half), lower=True)
    above = height(a)
    return [matmul(factor, select(above < 0, whole, select(above.eq(0), whole * 0.5, 0)))]


@in_double
def _cholesky(lib: Backend, a: Native) -> tuple[Native]:
    return (or_nan(lib.xp, lib.xp.linalg.cholesky, a),)


#: The lower factor of a Hermitian matrix.
cholesky_p = MultiPrimitive("cholesky", lambda a: [(a.shape, a.dtype)], _cholesky, _cholesky_jvp)


def _is_indefinite(a: Value, factor: Value) -> Value:
    scales = sqrt(real(diagonal(a)))
    half = solve_triangular_p(factor, cast(_probes(scales), a.dtype), lower=True)
    whole = solve_triangular_p(adjoint(factor), half, lower=False)
    after = sum_last((magnitude(whole) * by_row(scales, whole.shape)) ** 2, 2)
    return ~(after / sum_last(squared_magnitude(half), 2) < HOPELESS)


indefinite_p = _verdict("indefinite", _is_indefinite)


def is_indefinite(a: Value, factor: Value) -> Value:
    """Whether the Cholesky `factor` of each matrix failed, or came about by rounding alone.

    One step of inverse iteration finds the least eigenvalue, with the diagonal scaled to one.
    """
    return (indefinite_p if _may_be_generated(a) else _is_indefinite)(a.detach(), factor.detach())
