"""QR, eigenvalues and singular values of finite matrices that are not empty.

The signs, phases and lengths of the vectors are the library's, and each rule lets them drift as
suits it. `xp.linalg` fixes them by differentiable operations, which cancels the drift at any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.multiple import Derivatives, Multiple
from xpgrad.core.values import Value, literal
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.elementwise import maximum, minimum, scale, select
from xpgrad.ops.linalg import adjoint, matmul
from xpgrad.ops.matrices import (
    any_last,
    by_column,
    by_matrix,
    by_row,
    column_maxima,
    column_sums,
    diagonal,
    height,
    identity_like,
    in_double,
    max_last,
    not_a_number,
    resolution,
    scale_columns,
    sum_last,
    undefined,
)
from xpgrad.ops.movement import cast
from xpgrad.ops.parts import conj, real
from xpgrad.ops.solving import solve_p, solve_triangular_p


def _factorisation(
    name: str,
    specs: Callable[[Value], Sequence[tuple[Shape, DType]]],
    routine: Callable[[Backend, Native], Any],
    derivative: Callable[..., Derivatives],
) -> Multiple:
    """`derivative(da, a, *results)` gives the tangents of the results."""
    op = Multiple(
        name,
        specs,
        in_double(lambda lib, a: tuple(routine(lib, a))),
        lambda tangents, outs, a: derivative(tangents[0], a, *outs),
    )
    op.can_raise = name != "qr"  # The others iterate, and might not converge.
    return op


def _square(a: Value) -> Shape:
    return (*a.shape[:-2], a.shape[-1], a.shape[-1])


def _real_values(a: Value) -> tuple[Shape, DType]:
    return _square(a)[:-1], dtypes.real_of(a.dtype)


def _noise(values: Value) -> Value:
    """For each of the values of a matrix, how much of it may be rounding."""
    largest = max_last(magnitude(values.detach()))
    return by_matrix(largest * resolution(values.dtype), values.shape)


class _Spectrum:
    """Eigenvalues or singular values, and which of them are repeated as far as `noise` shows."""

    def __init__(self, values: Value, noise: Value) -> None:
        self._shape = shape = (*values.shape, values.shape[-1])
        self._gaps = by_column(values, shape) - by_row(values, shape)
        limit = minimum(by_column(noise, shape), by_row(noise, shape))
        self._apart = magnitude(self._gaps.detach()) > limit
        self.tied = ~self._apart & height(self._gaps).ne(0)

    def shared(self, changes: Value) -> Value:
        """Repeated values share their derivatives equally, which no choice of basis affects."""
        tied = cast(self.tied, dtypes.real_of(changes.dtype))
        counts = sum_last(tied) + 1
        # Symmetric weights keep the total, even where a chain of close values has far ends.
        weights = tied / maximum(by_row(counts, self._shape), by_column(counts, self._shape))
        differences = by_column(changes, self._shape) - by_row(changes, self._shape)
        return changes + sum_last(differences * cast(weights, changes.dtype))

    def over_gaps(self, coupling: Value) -> Value:
        """How far each vector turns towards each other one. Within a tie there is no telling."""
        gaps = cast(select(self._apart, self._gaps, 1), coupling.dtype)
        return undefined(self.tied, select(height(coupling).eq(0), 0, coupling)) / gaps


# QR, of matrices that are not wide


def _qr_derivative(da: Value, a: Value, q: Value, r: Value) -> Derivatives:
    sizes, above = magnitude(r.detach()), height(r)
    dependent = diagonal(sizes) <= column_maxima(sizes) * resolution(a.dtype)
    # Each column of `q` and row of `r` is smooth until the first column that adds no direction.
    free = any_last(by_column(dependent, r.shape) & (above <= 0))
    divisor = adjoint(select(by_column(free, r.shape), identity_like(r), r))
    moved = adjoint(solve_triangular_p(divisor, adjoint(da), lower=True))
    within = matmul(adjoint(q), moved)
    # `within` is a rotation of `q` plus this, the upper triangle by which `r` grows.
    growth = select(above < 0, 0, within + adjoint(within))
    dq = moved - matmul(q, select(above.eq(0), growth * 0.5, growth))
    dr = select(above < 0, 0, matmul(adjoint(dq), a) + matmul(adjoint(q), da))
    # Zero wins here, so that a range finder can slice the free columns away.
    spoiler = select(free, not_a_number(a.dtype), literal(1, a.dtype))
    return [scale(dq, by_column(spoiler, q.shape)), scale(dr, by_row(spoiler, r.shape))]


qr_p = _factorisation(
    "qr",
    lambda a: [(a.shape, a.dtype), (_square(a), a.dtype)],
    lambda lib, a: lib.xp.linalg.qr(a, mode="reduced"),
    _qr_derivative,
)

# Hermitian matrices


def _eigh_derivative(da: Value, a: Value, w: Value, v: Value) -> Derivatives:
    spectrum = _Spectrum(w, _noise(w))
    coupling = matmul(adjoint(v), matmul(da, v))
    return [spectrum.shared(real(diagonal(coupling))), matmul(v, spectrum.over_gaps(coupling))]


def _eigvalsh_derivative(da: Value, a: Value, w: Value) -> Derivatives:
    v = eigh_p.results(a)[1]
    return [_Spectrum(w, _noise(w)).shared(real(column_sums(conj(v) * matmul(da, v))))]


eigh_p = _factorisation(
    "eigh",
    lambda a: [_real_values(a), (a.shape, a.dtype)],
    lambda lib, a: lib.xp.linalg.eigh(a),
    _eigh_derivative,
)
eigvalsh_p = _factorisation(
    "eigvalsh",
    lambda a: [_real_values(a)],
    lambda lib, a: [lib.xp.linalg.eigvalsh(a)],
    _eigvalsh_derivative,
)

# General square matrices


def _eig(lib: Backend, a: Native) -> list[Native]:
    # NumPy's results are real if they can be.
    return [lib.xp.astype(x, lib.dtype(dtypes.complex128)) for x in lib.xp.linalg.eig(a)]


def _eig_derivative(da: Value, a: Value, w: Value, v: Value) -> Derivatives:
    left = solve_p(v, identity_like(v))
    # Rounding moves an eigenvalue by more, the longer its left eigenvector is.
    condition = max_last(magnitude(left.detach()))
    rounding = max_last(magnitude(a.detach()), 2) * resolution(a.dtype)
    spectrum = _Spectrum(w, (_noise(w) + by_matrix(rounding, w.shape)) * condition)
    # A repeated eigenvalue that is short of eigenvectors splits like a root of the change.
    defective = any_last(spectrum.tied) & ~(condition < resolution(a.dtype) ** -0.25)
    coupling = matmul(left, matmul(undefined(any_last(defective), cast(da, v.dtype)), v))
    return [spectrum.shared(diagonal(coupling)), matmul(v, spectrum.over_gaps(coupling))]


eig_p = _factorisation(
    "eig",
    lambda a: [(shape, dtypes.complex_of(a.dtype)) for shape in (a.shape[:-1], a.shape)],
    _eig,
    _eig_derivative,
)

# Singular values, of matrices that are not wide


def _singular_changes(s: Value, changes: Value) -> Value:
    # At zero a singular value has a kink, and as for `abs` the derivative there is zero.
    noise = _noise(s)
    return _Spectrum(s, noise).shared(select(s <= noise, 0, real(changes)))


def _svd_derivative(da: Value, a: Value, u: Value, s: Value, vh: Value) -> Derivatives:
    v, noise = adjoint(vh), _noise(s)
    moved = matmul(da, v)
    coupling = matmul(adjoint(u), moved)
    shape, vanishes = coupling.shape, s <= noise
    # The right vectors are the eigenvectors of `adjoint(a) @ a`, whose gaps are those of `s`
    # times these sums.
    sums = by_row(s, shape) + by_column(s, shape)
    weighted = coupling * cast(by_row(s, shape) / select(sums.eq(0), 1, sums), a.dtype)
    turn = _Spectrum(s, noise).over_gaps(weighted + adjoint(weighted))
    # The left ones follow from `a @ v == u * s`.
    stretch = scale_columns(identity_like(coupling), real(diagonal(coupling)))
    du = moved + matmul(u, turn * cast(by_row(s, shape), a.dtype) - stretch)
    du = scale_columns(undefined(by_column(vanishes, u.shape), du), 1 / select(vanishes, 1, s))
    return [du, _singular_changes(s, diagonal(coupling)), matmul(adjoint(turn), vh)]


def _svdvals_derivative(da: Value, a: Value, s: Value) -> Derivatives:
    u, _, vh = svd_p.results(a)
    return [_singular_changes(s, column_sums(conj(u) * matmul(da, adjoint(vh))))]


svd_p = _factorisation(
    "svd",
    lambda a: [(a.shape, a.dtype), _real_values(a), (_square(a), a.dtype)],
    lambda lib, a: lib.xp.linalg.svd(a, full_matrices=False),
    _svd_derivative,
)
svdvals_p = _factorisation(
    "svdvals",
    lambda a: [_real_values(a)],
    lambda lib, a: [lib.xp.linalg.svdvals(a)],
    _svdvals_derivative,
)
