"""Determinants, with derivatives of every order that hold at singular matrices too."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Derivatives, Params, Value, Values
from xpgrad.ops.complex_parts import conj, real
from xpgrad.ops.equilibration import equilibrated, has_even_rows
from xpgrad.ops.exponents import native_exponent, native_ldexp
from xpgrad.ops.factorisations import svd_p
from xpgrad.ops.linalg import transposed
from xpgrad.ops.linear import add_tangents
from xpgrad.ops.matrices import (
    identity_like,
    in_double,
    native_adjoint,
    or_nan,
    screened,
    sum_last,
    undefined,
)
from xpgrad.ops.movement import cast
from xpgrad.ops.polynomials import without
from xpgrad.ops.solving import solve_p

#: How much cancellation, for each row, the short way to the cofactors may suffer.
CANCELLATION = 1e3
#: A singular value so much greater than the least ones is as good as infinite beside them.
_VAST = 1e300


def _split_det(xp: Any, a: Native) -> tuple[Native, Native]:
    """The mantissa and the exponent of each determinant, in the shape (..., 1, 1)."""
    sign, logarithm = (xp.asarray(x)[..., None, None] for x in xp.linalg.slogdet(a))
    exponent = xp.where(xp.isfinite(logarithm), xp.round(logarithm / math.log(2)), 0.0)
    return sign * xp.exp(logarithm - exponent * math.log(2)), exponent


def _scaling(xp: Any, rows: Native, columns: Native) -> Native:
    """The exponent that equilibration has taken out of each determinant."""
    return xp.sum(rows, axis=-2, keepdims=True) + xp.sum(columns, axis=-1, keepdims=True)


def _det(lib: Backend, a: Native) -> tuple[Native]:
    if has_even_rows(lib.xp, a):
        return (lib.xp.linalg.det(a),)
    xp, is_finite = lib.xp, lib.xp.all(lib.xp.isfinite(a), axis=(-2, -1), keepdims=True)
    matrix, rows, columns = equilibrated(lib, xp.where(is_finite, a, xp.zeros_like(a)))
    mantissa, exponent = _split_det(xp, matrix)
    found = native_ldexp(lib, mantissa, exponent + _scaling(xp, rows, columns))
    return (xp.where(is_finite, found, found * math.nan)[..., 0, 0],)


def _slogdet(lib: Backend, a: Native) -> tuple[Native, ...]:
    if has_even_rows(lib.xp, a):
        return tuple(lib.xp.linalg.slogdet(a))
    xp, (matrix, rows, columns) = lib.xp, equilibrated(lib, a)
    sign, logarithm = xp.linalg.slogdet(matrix)
    return sign, logarithm + _scaling(xp, rows, columns)[..., 0, 0] * math.log(2)


def _adjugate_near_diagonal(xp: Any, values: Native, directions: Sequence[Native]) -> Native:
    """The derivative of the adjugate along all `directions`, at an invertible diagonal matrix.

    It is given as a multiple of the determinant.
    """
    eye = xp.eye(values.shape[-1], dtype=values.dtype, device=values.device)

    @functools.cache
    def along(chosen: tuple[int, ...]) -> Native:
        # Differentiate `a @ adjugate(a) == det(a) * eye`, and solve for the highest derivative.
        if not chosen:
            return eye / values[..., None]
        terms = [directions[i] @ along(tuple(j for j in chosen if j != i)) for i in chosen]
        of_det = xp.sum(terms[0] * eye, axis=(-2, -1), keepdims=True)
        return (of_det * eye - sum(terms[1:], terms[0])) / values[..., None]

    return along(tuple(range(len(directions))))


def _adjugate(lib: Backend, a: Native, directions: Sequence[Native]) -> tuple[Native, Native]:
    """The derivative of the adjugate along all `directions` at any rank, less a power of two.

    Adding `t` to the least few singular values makes it a polynomial in `t` of that degree, whose
    value at zero is its mean over a circle. The matrices on the circle are safely invertible.
    """
    xp, size, degree = lib.xp, a.shape[-1], len(directions) + 1
    u, s, vh = lib.run(svd_p, [a], {})
    turn = xp.linalg.det(u) * xp.linalg.det(vh)
    wide = lib.dtype(dtypes.complex128)
    uh, v = (xp.astype(native_adjoint(xp, x), wide) for x in (u, vh))
    rotated = [uh @ xp.astype(direction, wide) @ v for direction in directions]
    if degree == size:  # The last derivative that is not zero is a constant.
        s, radius = xp.zeros_like(s), xp.ones_like(s[..., :1])
    else:
        radius = 2 * s[..., size - degree - 1 : size - degree]
    # The least few are taken in a unit near the radius, and the others as mantissas.
    unit = native_exponent(lib, radius)
    lifted = xp.arange(size, device=s.device) >= size - degree
    logarithm = xp.sum(xp.log2(xp.where(lifted | (s == 0), 1.0, s)), axis=-1, keepdims=True)
    exponent = xp.round(logarithm)
    lift = xp.astype(xp.where(lifted, native_ldexp(lib, radius, -unit), 0.0), wide)
    s = xp.astype(xp.clip(native_ldexp(lib, s, -unit), max=_VAST), wide)

    def at(point: complex) -> Native:
        values = s + lift * point
        least = xp.prod(values[..., size - degree :], axis=-1)[..., None, None]
        return least * _adjugate_near_diagonal(xp, values, rotated)

    terms = [at(cmath.rect(1, cmath.tau * n / (degree + 1))) for n in range(degree + 1)]
    # With yet more singular values at zero, every minor of this order vanishes.
    mean = xp.where(radius[..., None] == 0, 0j, sum(terms[1:], terms[0]) / len(terms))
    factor = xp.astype(xp.asarray(turn), wide)[..., None] * 2.0 ** (logarithm - exponent)
    found = v @ mean @ uh * factor[..., None]
    return found if a.dtype == wide else xp.real(found), exponent[..., None]


def _equilibrated_adjugate(lib: Backend, a: Native) -> tuple[Native, Native]:
    """As `_adjugate`, by the inverse if that is steady."""
    xp, size = lib.xp, a.shape[-1]
    eye = xp.broadcast_to(xp.eye(size, dtype=a.dtype, device=a.device), a.shape)
    inverse = or_nan(xp, xp.linalg.solve, a, eye)
    cancellation = xp.sum(xp.abs(a * xp.matrix_transpose(inverse)), axis=(-2, -1))
    if not xp.all(cancellation < CANCELLATION * size):
        return _adjugate(lib, a, ())
    mantissa, exponent = _split_det(xp, a)
    return mantissa * inverse, exponent


@in_double
def _cofactors(lib: Backend, a: Native, *directions: Native) -> Native:
    xp = lib.xp
    if len(directions) >= a.shape[-1]:
        return xp.zeros_like(a)
    if directions:  # In the scales that suit the matrix, these would have elements of all sizes.
        return xp.matrix_transpose(native_ldexp(lib, *_adjugate(lib, a, directions)))
    matrix, rows, columns = equilibrated(lib, a)
    adjugate, exponent = _equilibrated_adjugate(lib, matrix)
    exponents = exponent + _scaling(xp, rows, columns) - rows - columns
    return native_ldexp(lib, xp.matrix_transpose(adjugate), exponents)


class _Cofactors(Primitive):
    """The gradient of the determinant at the first operand, differentiated along the others.

    Derivatives commute, so both modes come down to this primitive again.
    """

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        return add_tangents(t and self(*without(args, n, 1), t) for n, t in enumerate(tangents))

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        return lambda g: conj(self(*without(args, index, 1), conj(g)))


cofactors_p = _Cofactors("cofactors", lambda a, *directions: (a.shape, a.dtype), _cofactors)


def _det_jvp(tangents: Values, outs: Values, a: Value) -> Derivatives:
    a, bad = screened(a)
    return [sum_last(cofactors_p(a) * undefined(bad, tangents[0]), 2)]


#: It is NaN for a matrix that is not finite. So a stack of small ones is read only once.
det_p = MultiPrimitive("det", lambda a: [(a.shape[:-2], a.dtype)], in_double(_det), _det_jvp)


def _slogdet_jvp(tangents: Values, outs: Values, a: Value) -> Derivatives:
    (da,), (sign, _) = tangents, outs
    change = sum_last(transposed(solve_p(a, identity_like(a))) * da, 2)
    turn = sign * (change - cast(real(change), a.dtype)) if a.dtype.kind == "c" else None
    return [turn, real(change)]


slogdet_p = MultiPrimitive(
    "slogdet",
    lambda a: [(a.shape[:-2], a.dtype), (a.shape[:-2], dtypes.real_of(a.dtype))],
    in_double(_slogdet),
    _slogdet_jvp,
)
