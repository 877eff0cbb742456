"""Determinants and cofactors, as in `ops/determinants.py`. Operands have one leading axis."""

from __future__ import annotations

import math

from xpgrad.core import dtypes
from xpgrad.core.values import Value, Values
from xpgrad.graph.rewrite import make_graph, types_of
from xpgrad.ops import elementwise as op
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import by_part, magnitude, parts
from xpgrad.ops.determinants import CANCELLATION
from xpgrad.ops.elementwise import select
from xpgrad.ops.exponents import ldexp
from xpgrad.ops.linalg import adjoint, matmul, transposed
from xpgrad.ops.matrices import (
    any_last,
    by_column,
    by_matrix,
    by_row,
    columns,
    diagonal,
    identity_like,
    scale_columns,
    screened,
    sum_last,
    undefined,
)
from xpgrad.ops.movement import cast, iota, reshape
from xpgrad.transforms.control_flow.switch_primitive import switch_p
from xpgrad_numpy.codegen.lapack.factorisations import svd
from xpgrad_numpy.codegen.lapack.solvers import Factors, factorised


def _slogdet(f: Factors) -> tuple[Value, Value]:
    """Of the scaled matrix."""
    pivots = diagonal(f.lu)
    is_swapped = cast(f.pivots, dtypes.int64).ne(iota(pivots.shape, 1, pivots.device) + 1)
    flips = sum_last(cast(is_swapped.ne(parts(pivots)[0] < 0), dtypes.int64))
    sign = cast(1 - 2 * (flips & 1), pivots.dtype)
    if pivots.dtype.kind == "c":  # With the half turns counted apart, a real pivot rounds nothing.
        x, y = parts(pivots)
        angle = sum_last(op.atan2(select(x < 0, -y, y), op.absolute(x)))
        sign = sign * complex_p(op.cos(angle), op.sin(angle))
    return select(f.info.ne(0), 0, sign), sum_last(op.log(magnitude(pivots)))


def _split(sign: Value, logarithm: Value) -> tuple[Value, Value]:
    """The same number as a mantissa and an exponent."""
    exponent = select(logarithm > -math.inf, op.floor(logarithm / math.log(2) + 0.5), 0)
    size = op.exp(logarithm - exponent * math.log(2))
    return by_part(lambda part: part * size, sign), exponent


def _scaling(f: Factors) -> Value:
    return sum_last(f.rows + f.columns)


def slogdet(a: Value) -> Values:
    sign, logarithm = _slogdet(f := factorised(a))
    return [sign, logarithm + _scaling(f) * math.log(2)]


def det(a: Value) -> Values:
    a, bad = screened(a)
    mantissa, exponent = _split(*_slogdet(f := factorised(a)))
    return [undefined(bad, ldexp(mantissa, exponent + _scaling(f)))]


def _times(a: Value, sign: Value, logarithm: Value) -> Values:
    """`a` times a number for each matrix, less a power of two, and the exponent of that."""
    mantissa, exponent = _split(sign, logarithm)
    return [a * by_matrix(mantissa, a.shape), exponent]


def _adjugate_at_any_rank(a: Value) -> Values:
    """That of a diagonal matrix has the products of all its elements but one."""
    (u, s, vh), n = svd(a), a.shape[-1]
    least = by_matrix(reshape(columns(s, range(n - 1, n)), s.shape[:1]), s.shape)
    shares = select(s.eq(least), 1, least / s)
    turn = _slogdet(factorised(u))[0] * _slogdet(factorised(vh))[0]
    logarithm = sum_last(op.log(columns(s, range(n - 1))))
    return _times(matmul(scale_columns(adjoint(vh), shares), adjoint(u)), turn, logarithm)


def cofactors(a: Value) -> Values:
    """By the inverse if that is steady for the whole stack, and else by singular values."""
    f = factorised(a)
    inverse = f.solved(identity_like(f.matrix))  # Transposed, as the matrix and the result are.
    cancellation = sum_last(magnitude(f.matrix * transposed(inverse)), 2)
    is_unsteady = any_last(~(cancellation < CANCELLATION * a.shape[-1]))
    operands = [cast(is_unsteady, dtypes.int64), f.matrix, inverse, *_slogdet(f)]
    branches = (
        make_graph(lambda xs: _times(*xs[2:]), types_of(operands)),
        make_graph(lambda xs: _adjugate_at_any_rank(xs[1]), types_of(operands)),
    )
    found, exponent = switch_p.placed(operands, {"branches": branches}, a.device)
    lines = by_row(f.rows, a.shape) + by_column(f.columns, a.shape)
    return [ldexp(found, by_matrix(exponent + _scaling(f), a.shape) - lines)]
