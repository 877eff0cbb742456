"""Determinants, with derivatives of every order that hold at singular matrices too."""

from __future__ import annotations

import cmath
import functools
from collections.abc import Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.multiple import Derivatives, Multiple
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Params, Value
from xpgrad.ops.factorisations import svd_p
from xpgrad.ops.linalg import transposed
from xpgrad.ops.linear import total
from xpgrad.ops.matrices import identity_like, in_double, native_adjoint, sum_last
from xpgrad.ops.movement import cast
from xpgrad.ops.parts import conj, real
from xpgrad.ops.solving import solve_p

#: How much cancellation, for each row, the short way to the cofactors may suffer.
_CANCELLATION = 1e3


def _adjugate_near_diagonal(xp: Any, values: Native, directions: Sequence[Native]) -> Native:
    """The derivative of the adjugate along all `directions`, at an invertible diagonal matrix."""
    eye = xp.eye(values.shape[-1], dtype=values.dtype, device=values.device)

    @functools.cache
    def along(chosen: tuple[int, ...]) -> Native:
        # Differentiate `a @ adjugate(a) == det(a) * eye`, and solve for the highest derivative.
        if not chosen:
            return xp.prod(values, axis=-1)[..., None, None] * eye / values[..., None]
        terms = [directions[i] @ along(tuple(j for j in chosen if j != i)) for i in chosen]
        of_det = xp.sum(terms[0] * eye, axis=(-2, -1), keepdims=True)
        return (of_det * eye - sum(terms[1:], terms[0])) / values[..., None]

    return along(tuple(range(len(directions))))


def _adjugate(lib: Backend, a: Native, directions: Sequence[Native]) -> Native:
    """The derivative of the adjugate along all `directions`, whatever the rank of `a`.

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
    lifted = xp.arange(size, device=s.device) >= size - degree
    lift, s = xp.astype(xp.where(lifted, radius, 0.0), wide), xp.astype(s, wide)
    circle = [cmath.rect(1, cmath.tau * n / (degree + 1)) for n in range(degree + 1)]
    terms = [_adjugate_near_diagonal(xp, s + lift * point, rotated) for point in circle]
    # With yet more singular values at zero, every minor of this order vanishes.
    mean = xp.where(radius[..., None] == 0, 0j, sum(terms[1:], terms[0]) / len(circle))
    found = v @ mean @ uh * xp.astype(xp.asarray(turn), wide)[..., None, None]
    return found if a.dtype == wide else xp.real(found)


@in_double
def _cofactors(lib: Backend, a: Native, *directions: Native) -> Native:
    xp, size = lib.xp, a.shape[-1]
    if len(directions) >= size:
        return xp.zeros_like(a)
    if not directions:
        eye = xp.broadcast_to(xp.eye(size, dtype=a.dtype, device=a.device), a.shape)
        inverse = xp.matrix_transpose(lib.run(solve_p, [a, eye], {}))
        quick = xp.asarray(xp.linalg.det(a))[..., None, None] * inverse
        steady = xp.sum(xp.abs(a * inverse), axis=(-2, -1), keepdims=True) < _CANCELLATION * size
        if xp.all(steady & xp.isfinite(quick) & xp.any(quick != 0, axis=(-2, -1), keepdims=True)):
            return quick
    return xp.matrix_transpose(_adjugate(lib, a, directions))


class _Cofactors(Primitive):
    """The gradient of the determinant at the first operand, differentiated along the others.

    Derivatives commute, so both modes come down to this primitive again.
    """

    def jvp(
        self, tangents: Sequence[Value | None], out: Value, args: Sequence[Value], params: Params
    ) -> Value | None:
        return total([self(*_others(args, n), t) for n, t in enumerate(tangents) if t is not None])

    def vjp(self, index: int, out: Value, args: Sequence[Value], params: Params) -> Pullback:
        return lambda g: conj(self(*_others(args, index), conj(g)))


def _others(args: Sequence[Value], index: int) -> Sequence[Value]:
    """The matrix, and the directions but the one at `index`."""
    return [x for n, x in enumerate(args) if not n or n != index]


cofactors_p = _Cofactors("cofactors", lambda a, *directions: (a.shape, a.dtype), _cofactors)


def _det_derivative(tangents: Derivatives, outs: Sequence[Value], a: Value) -> Derivatives:
    (da,) = tangents
    assert da is not None
    return [sum_last(cofactors_p(a) * da, 2)]


det_p = Multiple(
    "det",
    lambda a: [(a.shape[:-2], a.dtype)],
    in_double(lambda lib, a: (lib.xp.linalg.det(a),)),
    _det_derivative,
)


def _slogdet_derivative(tangents: Derivatives, outs: Sequence[Value], a: Value) -> Derivatives:
    (da,), (sign, _) = tangents, outs
    assert da is not None
    change = sum_last(transposed(solve_p(a, identity_like(a))) * da, 2)
    turn = sign * (change - cast(real(change), a.dtype)) if a.dtype.kind == "c" else None
    return [turn, real(change)]


slogdet_p = Multiple(
    "slogdet",
    lambda a: [(a.shape[:-2], a.dtype), (a.shape[:-2], dtypes.real_of(a.dtype))],
    in_double(lambda lib, a: tuple(lib.xp.linalg.slogdet(a))),
    _slogdet_derivative,
)
