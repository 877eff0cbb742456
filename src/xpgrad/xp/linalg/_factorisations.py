"""Factorisations, each made unique by a convention that does not depend on the library."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.complex_parts import conj, imag, real
from xpgrad.ops.complexes import magnitude, squared_magnitude
from xpgrad.ops.elementwise import select, sqrt
from xpgrad.ops.factorisations import eig_p, eigh_p, eigvalsh_p, qr_p, svd_p, svdvals_p
from xpgrad.ops.indexing import argsort_p, gather
from xpgrad.ops.linalg import adjoint, matmul, transposed
from xpgrad.ops.linear import full
from xpgrad.ops.matrices import (
    by_column,
    by_row,
    column_maxima,
    column_sums,
    columns,
    diagonal,
    height,
    identity_like,
    phase,
    rows,
    scale_columns,
    screened,
    undefined,
)
from xpgrad.ops.movement import cast, concat, iota, ravel, reshape
from xpgrad.ops.reduction import min_p
from xpgrad.ops.solving import cholesky_p, is_indefinite, refuse, solve_triangular_p
from xpgrad.ops.spectra import paired_p
from xpgrad.xp.linalg._operands import Matrices, hermitian
from xpgrad.xp.operands import Operand


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


#: Elements within this factor of the largest count as equally large. Symmetric problems are full
#: of exact ties, which rounding must not be left to break.
_NEARLY = 0.999


def _phase_fix(v: Value) -> Value:
    """For each column, the factor that makes its first largest element real and positive."""
    sizes, row = magnitude(v.detach()), iota(v.shape, v.ndim - 2, v.device)
    large = sizes >= by_column(column_maxima(sizes) * _NEARLY, v.shape)
    first = min_p(select(large, row, v.shape[-2]), axes=(v.ndim - 2,))
    pivots = column_sums(select(row.eq(by_column(first, v.shape)), v, 0))
    return conj(phase(pivots if v.dtype.kind == "c" else pivots.detach()))


def _paired(m: Matrices, values: Value, *vectors: Value) -> tuple[Value, ...]:
    return paired_p.results(*map(m.rounded, (values, *vectors)))


def _positive_qr(a: Value) -> tuple[Value, Value]:
    q, r = qr_p.results(a)
    rotation = phase(diagonal(r.detach()))  # The derivative of `qr_p` treats these as constant.
    # The zeros below the diagonal must not take a sign.
    return scale_columns(q, rotation), select(height(r) < 0, 0, r * by_row(conj(rotation), r.shape))


def _completed(q: Value) -> Value:
    """The orthonormal columns `q`, followed by a basis of the rest of the space.

    The basis is the identity's other columns, under a reflection that maps its first columns to the
    span of `q`. So it depends on that span alone, and smoothly while the top square of `q` is
    invertible.
    """
    *batch, m, k = q.shape
    if m == k:
        return q
    rotation, triangle = _positive_qr(adjoint(rows(q, range(k))))
    basis = matmul(q, rotation)
    lower = adjoint(rows(basis, range(k, m)))
    # The diagonal of this system is at least one, so nothing is lost where the top is singular.
    weights = solve_triangular_p(triangle + identity_like(triangle), lower, lower=False)
    rest = columns(identity_like(full((*batch, m, m), 0, q.dtype, q.device)), range(k, m))
    return concat([q, rest - matmul(basis + identity_like(basis), weights)], q.ndim - 1)


def cholesky(x: Operand, /, *, upper: bool = False) -> Array:
    """The lower or `upper` Cholesky factor, from that triangle of `x` alone.

    Raises `LinAlgError` unless each matrix is positive definite.
    """
    m = Matrices("cholesky", x, square=True)
    if m.is_empty:
        return m.result(m.value)
    a, bad = screened(hermitian(adjoint(m.value) if upper else m.value))
    (factor,) = cholesky_p.results(a)
    refuse(is_indefinite(a, factor), "cholesky got a matrix that is not positive definite")
    return m.result(undefined(bad, adjoint(factor) if upper else factor))


def qr(x: Operand, /, *, mode: str = "reduced") -> QRResult:
    """`x == Q @ R`, with orthonormal columns in `Q` and no negative on the diagonal of `R`."""
    if mode not in ("reduced", "complete"):
        raise ValueError(located(f"qr takes the mode 'reduced' or 'complete', got {mode!r}"))
    m = Matrices("qr", x)
    inner = m.rows if mode == "complete" else min(m.rows, m.columns)
    if m.is_empty:
        q, r = m.identity(m.rows, inner), m.constant(0, inner, m.columns)
        return QRResult(m.result(q), m.result(r))
    a, bad = screened(m.value)
    q, r = _positive_qr(columns(a, range(min(m.rows, m.columns))))
    if m.is_wide:
        r = concat([r, matmul(adjoint(q), columns(a, range(m.rows, m.columns)))], a.ndim - 1)
    elif inner > m.columns:
        q, r = _completed(q), concat([r, m.constant(0, inner - m.columns, m.columns)], a.ndim - 2)
    return QRResult(*(m.result(undefined(bad, part)) for part in (q, r)))


def eigh(x: Operand, /) -> EighResult:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix, from its lower half.

    The largest element of each vector is real and positive.
    """
    m = Matrices("eigh", x, square=True)
    if m.is_empty:
        return EighResult(eigvalsh(x), m.result(m.value))
    a, bad = screened(hermitian(m.value))
    w, v = eigh_p.results(a)
    w, v = _paired(m, w, scale_columns(v, _phase_fix(v)))
    return EighResult(*(m.result(undefined(bad, part)) for part in (w, v)))


def eigvalsh(x: Operand, /) -> Array:
    """The ascending eigenvalues of a Hermitian matrix, from its lower triangle."""
    m = Matrices("eigvalsh", x, square=True)
    if m.is_empty:
        return m.result(m.constant(0, m.rows, dtype=m.real_dtype))
    a, bad = screened(hermitian(m.value))
    return m.result(undefined(bad, m.rounded(*eigvalsh_p.results(a))))


def _in_order(w: Value, v: Value, given: DType) -> tuple[Value, Value]:
    # A small weight on the imaginary part breaks ties between real parts that differ by rounding.
    tilt = math.sqrt(np.finfo(given).eps)
    key = w.detach()
    size, shape = w.shape[-1], (w.size // w.shape[-1], w.shape[-1])
    order = reshape(argsort_p(real(key) + imag(key) * tilt), shape)
    positions = ravel(order + iota(shape, 0, w.device) * size)
    vectors = gather(reshape(transposed(v), (w.size, size)), positions)
    values = gather(ravel(w), positions)
    return reshape(values, w.shape), transposed(reshape(vectors, v.shape))


def _eig(name: str, x: Operand) -> EigResult:
    m = Matrices(name, x, square=True)
    if m.is_empty:
        dtype = dtypes.complex_of(m.dtype)
        return EigResult(Array(m.constant(0, m.rows, dtype=dtype)), Array(cast(m.value, dtype)))
    a, bad = screened(m.value)
    w, v = eig_p.results(a)
    w, v = _in_order(w, v, m.dtype)
    lengths = cast(sqrt(column_sums(squared_magnitude(v))), v.dtype)
    w, v = _paired(m, w, scale_columns(v, _phase_fix(v) / lengths))
    return EigResult(Array(undefined(bad, w)), Array(undefined(bad, v)))


def eig(x: Operand, /) -> EigResult:
    """The complex eigenvalues, by real and then by imaginary part, and the eigenvectors.

    Each vector has length one, and its largest element is real and positive.
    """
    return _eig("eig", x)


def eigvals(x: Operand, /) -> Array:
    """The complex eigenvalues, by real and then by imaginary part."""
    return _eig("eigvals", x).eigenvalues


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """`x == U * S @ Vh`, with descending `S`.

    The largest element of each right singular vector is real and positive, or for a wide matrix
    that of each left one.
    """
    m = Matrices("svd", x)
    if m.is_empty:
        k = min(m.rows, m.columns)
        u = m.identity(m.rows, m.rows if full_matrices else k)
        vh = m.identity(m.columns if full_matrices else k, m.columns)
        return SVDResult(m.result(u), svdvals(x), m.result(vh))
    a, bad = screened(m.tall(m.value))
    long, s, short = svd_p.results(a)
    short = adjoint(short)
    rotation = _phase_fix(short)
    s, long, short = _paired(m, s, scale_columns(long, rotation), scale_columns(short, rotation))
    if full_matrices:
        long = _completed(long)
    u, v = (short, long) if m.is_wide else (long, short)
    return SVDResult(*(m.result(undefined(bad, part)) for part in (u, s, adjoint(v))))


def singular_values(m: Matrices) -> Value:
    if m.is_empty:
        return m.constant(0, min(m.rows, m.columns), dtype=m.real_dtype)
    a, bad = screened(m.tall(m.value))
    return undefined(bad, m.rounded(*svdvals_p.results(a)))


def svdvals(x: Operand, /) -> Array:
    """The singular values, in descending order."""
    m = Matrices("svdvals", x)
    return m.result(singular_values(m))
