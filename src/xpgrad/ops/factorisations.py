"""QR, eigenvalues and singular values of finite matrices that are not empty.

The signs, phases and lengths of the vectors are the library's, and each rule lets them drift as
suits it. `xp.linalg` fixes them by differentiable operations, which cancels the drift at any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Derivatives, Value, Values, literal
from xpgrad.ops.complex_parts import conj, real
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.elementwise import mul_no_nan, select
from xpgrad.ops.grading import graded_eig, graded_svd
from xpgrad.ops.linalg import adjoint, matmul
from xpgrad.ops.matrices import (
    any_last,
    by_column,
    by_row,
    column_sums,
    diagonal,
    double_of,
    height,
    identity_like,
    in_double,
    max_last,
    not_a_number,
    resolution,
    undefined,
)
from xpgrad.ops.movement import cast
from xpgrad.ops.solving import solve_p, solve_triangular_p
from xpgrad.ops.spectra import Spectrum, without_derivative


def _spectral(
    name: str,
    abstract_results: Callable[[Value], Sequence[tuple[Shape, DType]]],
    routine: Callable[[Any, Native], Sequence[Native]],
    derivative: Callable[..., Derivatives],
) -> MultiPrimitive:
    """`derivative(da, a, *results)` gives the tangents of the results.

    These are in double precision, as `da` is, so that a rule knows all that the solver did.
    """

    def impl(lib: Backend, a: Native) -> tuple[Native, ...]:
        wide = lib.dtype(double_of(lib.describe(a)[1]))
        return tuple(routine(lib.xp, lib.xp.astype(a, wide, copy=False)))

    def rule(tangents: Values, outs: Values, a: Value) -> Derivatives:
        return derivative(cast(tangents[0], double_of(a.dtype)), a, *outs)

    def wide_results(a: Value) -> list[tuple[Shape, DType]]:
        return [(shape, double_of(dtype)) for shape, dtype in abstract_results(a)]

    op = MultiPrimitive(name, wide_results, impl, rule)
    op.can_raise = True  # They iterate, and might not converge.
    return op


def _square(a: Value) -> Shape:
    return (*a.shape[:-2], a.shape[-1], a.shape[-1])


def _real_values(a: Value) -> tuple[Shape, DType]:
    return _square(a)[:-1], dtypes.real_of(a.dtype)


def _turned(q: Value, turn: Value, moved: Value, within: Value) -> Value:
    """The tangent of `q`: a rotation by `turn`, plus the part of `moved` outside its span.

    `within` is `adjoint(q) @ moved`. For a square `q` that part is zero, and computing it would
    give only the rounding of terms as large as the inverse of the least pivot.
    """
    if q.shape[-2] == q.shape[-1]:
        return matmul(q, turn)
    return matmul(q, turn) + (moved - matmul(q, within))


# QR, of matrices that are not wide


def _dependent(a: Value, q: Value, r: Value) -> Value:
    """The columns whose pivot could be rounding, to judge by the terms that it is the sum of."""
    terms, pivots = conj(q) * a, diagonal(r)
    noise = column_sums(magnitude(terms) * resolution(a.dtype))
    return magnitude(pivots) <= noise + 2 * magnitude(column_sums(terms) - pivots)


def _qr_jvp(tangents: Values, outs: Values, a: Value) -> Derivatives:
    (da,), (q, r) = tangents, outs
    above, dependent = height(r), _dependent(a.detach(), q.detach(), r.detach())
    # Each column of `q` and row of `r` is smooth until the first column that adds no direction.
    free = any_last(by_column(dependent, r.shape) & (above <= 0))
    divisor = adjoint(select(by_column(free, r.shape), identity_like(r), r))
    moved = adjoint(solve_triangular_p(divisor, adjoint(da), lower=True))
    within = matmul(adjoint(q), moved)
    # `within` is this rotation of `q`, plus the upper triangle by which `r` grows.
    lower = select(above < 0, within, select(above.eq(0), within * 0.5, 0))
    turn = lower - adjoint(lower)
    dq = _turned(q, turn, moved, within)
    dr = select(above < 0, 0, matmul(adjoint(q), da) - matmul(turn, r))
    # Zero wins here, so that a range finder can slice the free columns away.
    spoiler = select(free, not_a_number(a.dtype), literal(1, a.dtype))
    return [mul_no_nan(dq, by_column(spoiler, q.shape)), mul_no_nan(dr, by_row(spoiler, r.shape))]


qr_p = MultiPrimitive(
    "qr",
    lambda a: [(a.shape, a.dtype), (_square(a), a.dtype)],
    in_double(lambda lib, a: tuple(lib.xp.linalg.qr(a, mode="reduced"))),
    _qr_jvp,
)

# Hermitian matrices


def _eigh_jvp(da: Value, a: Value, w: Value, v: Value) -> Derivatives:
    spectrum = Spectrum(a, w, v, v)
    coupling = matmul(adjoint(v), matmul(da, v))
    dv = without_derivative(spectrum.close, matmul(v, spectrum.over_gaps(coupling)))
    return [spectrum.shared(real(diagonal(coupling))), dv]


def _eigvalsh_jvp(da: Value, a: Value, _: Value) -> Derivatives:
    w, v = eigh_p.results(cast(a, da.dtype))
    return [Spectrum(a, w, v, v).shared(real(column_sums(conj(v) * matmul(da, v))))]


eigh_p = _spectral(
    "eigh",
    lambda a: [_real_values(a), (a.shape, a.dtype)],
    lambda xp, a: graded_eig(xp, xp.linalg.eigh, a),
    _eigh_jvp,
)
eigvalsh_p = _spectral(
    "eigvalsh",
    lambda a: [_real_values(a)],
    lambda xp, a: graded_eig(xp, lambda a: [xp.linalg.eigvalsh(a)], a),
    _eigvalsh_jvp,
)

# General square matrices


def _eig(xp: Any, a: Native) -> list[Native]:
    # NumPy's results are real if they can be.
    return [xp.astype(x, xp.complex128) for x in graded_eig(xp, xp.linalg.eig, a)]


def _eig_jvp(da: Value, a: Value, w: Value, v: Value) -> Derivatives:
    inverse = solve_p(v, identity_like(v))
    spectrum = Spectrum(a, w, v, v, adjoint(inverse))
    # A repeated eigenvalue that is short of eigenvectors splits like a root of the change.
    condition = max_last(magnitude(inverse.detach()))
    defective = spectrum.close & ~(condition < resolution(a.dtype) ** -0.25)
    coupling = matmul(inverse, matmul(undefined(any_last(defective), cast(da, v.dtype)), v))
    dv = without_derivative(spectrum.close, matmul(v, spectrum.over_gaps(coupling)))
    return [spectrum.shared(diagonal(coupling)), dv]


eig_p = _spectral(
    "eig",
    lambda a: [(shape, dtypes.complex_of(a.dtype)) for shape in (a.shape[:-1], a.shape)],
    _eig,
    _eig_jvp,
)

# Singular values, of matrices that are not wide


def _singular_changes(spectrum: Spectrum, changes: Value) -> Value:
    # At zero a singular value has a kink, and as for `abs` the derivative there is zero.
    return spectrum.shared(select(spectrum.vanishing, 0, real(changes)))


def _svd_jvp(da: Value, a: Value, u: Value, s: Value, vh: Value) -> Derivatives:
    v = adjoint(vh)
    spectrum, moved = Spectrum(a, s, u, v), matmul(da, v)
    coupling = matmul(adjoint(u), moved)
    shape, divisors = coupling.shape, cast(select(spectrum.vanishing, 1, s), u.dtype)
    sums = by_row(s, shape) + by_column(s, shape)

    def turn(weights: Value) -> Value:
        # These are eigenvectors of a Gram matrix, whose gaps are those of `s` times the sums.
        weighted = coupling * cast(weights / select(sums.eq(0), 1, sums), u.dtype)
        return spectrum.over_gaps(weighted + adjoint(weighted))

    dv = without_derivative(spectrum.close, matmul(v, turn(by_row(s, shape))))
    moved, within = (x / by_column(divisors, x.shape) for x in (moved, coupling))
    phases = select(height(within).eq(0), (within - conj(within)) * 0.5, 0)
    du = _turned(u, turn(by_column(s, shape)) + phases, moved, within)
    du = without_derivative(spectrum.close | spectrum.vanishing, du)
    return [du, _singular_changes(spectrum, diagonal(coupling)), adjoint(dv)]


def _svdvals_jvp(da: Value, a: Value, _: Value) -> Derivatives:
    u, s, vh = svd_p.results(cast(a, da.dtype))
    changes = column_sums(conj(u) * matmul(da, adjoint(vh)))
    return [_singular_changes(Spectrum(a, s, u, adjoint(vh)), changes)]


svd_p = _spectral(
    "svd",
    lambda a: [(a.shape, a.dtype), _real_values(a), (_square(a), a.dtype)],
    lambda xp, a: graded_svd(xp, partial(xp.linalg.svd, full_matrices=False), a),
    _svd_jvp,
)
svdvals_p = _spectral(
    "svdvals",
    lambda a: [_real_values(a)],
    lambda xp, a: graded_svd(xp, lambda a: [xp.linalg.svdvals(a)], a),
    _svdvals_jvp,
)
