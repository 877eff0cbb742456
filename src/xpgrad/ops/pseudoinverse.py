"""The pseudo-inverse. Unlike the singular vectors, it is smooth where singular values repeat."""

from __future__ import annotations

from functools import reduce

from xpgrad.core.backend import Backend, Native
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Derivatives, Params, Value, Values
from xpgrad.ops.factorisations import eigh_p, svd_p
from xpgrad.ops.linalg import adjoint, matmul
from xpgrad.ops.linear import add_tangents
from xpgrad.ops.matrices import in_double, native_adjoint


def _chain(*factors: Value) -> Value:
    return reduce(matmul, factors)


@in_double
def _stein(lib: Backend, left: Native, right: Native, b: Native) -> Native:
    xp = lib.xp
    (p, u), (q, v) = (lib.run(eigh_p, [side], {}) for side in (left, right))
    divisors = xp.astype(1 - p[..., :, None] * q[..., None, :], b.dtype)
    return u @ (native_adjoint(xp, u) @ b @ v / divisors) @ native_adjoint(xp, v)


class _Stein(Primitive):
    """The `x` with `x - left @ x @ right == b`, for Hermitian `left` and `right`."""

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        (left, right, _), (dleft, dright, db) = args, tangents
        terms = [dleft and _chain(dleft, out, right), dright and _chain(left, out, dright), db]
        change = add_tangents(terms)
        return change and self(left, right, change)

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        left, right, _ = args
        if index == 0:
            return lambda g: _chain(self(left, right, g), right, adjoint(out))
        if index == 1:
            return lambda g: _chain(adjoint(out), left, self(left, right, g))
        return lambda g: self(left, right, g)


stein_p = _Stein("stein", lambda left, right, b: (b.shape, b.dtype), _stein)


@in_double
def _pinv(lib: Backend, a: Native, rtol: Native, *, truncates: bool) -> tuple[Native]:
    xp = lib.xp
    u, s, vh = lib.run(svd_p, [a], {})
    kept = (s > rtol[..., None] * s[..., :1]) & (s > 0)
    inverses = xp.astype(xp.where(kept, 1 / s, 0.0), a.dtype)
    return ((native_adjoint(xp, vh) * inverses[..., None, :]) @ native_adjoint(xp, u),)


def _pinv_jvp(
    tangents: Derivatives, outs: Values, a: Value, rtol: Value, *, truncates: bool
) -> Derivatives:
    """At constant rank: the inverse changes within its spaces, and each of the two spaces turns."""
    da, (x,) = tangents[0], outs
    assert da is not None
    gram, within = matmul(x, adjoint(x)), matmul(x, da)
    row_turn = adjoint(within) - _chain(x, a, adjoint(within))
    column_turn = matmul(gram, adjoint(da))
    column_turn -= _chain(column_turn, a, x)
    if truncates:  # What is cut off pulls at the spaces too, the more the nearer it is to the rest.
        rest = a - matmul(a, matmul(x, a))
        rest_gram = matmul(adjoint(rest), rest)
        row_turn = stein_p(rest_gram, gram, row_turn + _chain(adjoint(rest), da, gram))
        column_turn += _chain(gram, within, adjoint(rest))
        pull = stein_p(gram, rest_gram, _chain(gram, column_turn, rest))
        column_turn += matmul(pull, adjoint(rest))
    return [matmul(row_turn - within, x) + column_turn]


#: Of a matrix that is not wide, with a constant cutoff for each. Unless it `truncates`, the
#: singular values that it drops are mere rounding.
pinv_p = MultiPrimitive(
    "pinv",
    lambda a, rtol, *, truncates: [((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype)],
    _pinv,
    _pinv_jvp,
)
