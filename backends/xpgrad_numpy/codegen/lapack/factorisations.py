"""QR, eigenvalues and singular values, with the sorting of `ops/grading.py`.

Operands are stacks with one leading axis. Fortran reads rows as columns, so what it is given and
what it gives are transposed.
"""

from __future__ import annotations

from collections.abc import Callable

from xpgrad.core import dtypes
from xpgrad.core.values import Value, Values
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.elementwise import select
from xpgrad.ops.indexing import argsort_p, gather
from xpgrad.ops.linalg import adjoint, matmul, transposed
from xpgrad.ops.matrices import (
    by_column,
    by_matrix,
    by_row,
    column_maxima,
    columns,
    diagonal,
    height,
    max_last,
    rows,
    scale_columns,
)
from xpgrad.ops.movement import cast, concat, iota, ravel, reshape
from xpgrad_numpy.codegen.lapack.calls import Argument, Output, Overwritten, Special, Work, call
from xpgrad_numpy.codegen.lapack.solvers import in_double

#: The routines are fastest with room for a block of so many rows or columns, beyond their least.
_BLOCK = 64


def _work(size: int, dtype: dtypes.DType) -> tuple[Argument, Argument]:
    return Work(size, dtype), size


def _take_rows(a: Value, order: Value) -> Value:
    count, m, n = a.shape
    positions = ravel(order + iota(order.shape, 0, a.device) * m)
    return reshape(gather(reshape(a, (count * m, n)), positions), a.shape)


def _sorted_for_fortran(a: Value, row_order: Value, column_order: Value) -> Overwritten:
    return Overwritten(in_double(_take_rows(transposed(_take_rows(a, row_order)), column_order)))


def qr(a: Value) -> Values:
    (_, m, n), a = a.shape, in_double(a)
    work, info = _work(n * _BLOCK, a.dtype), Output((), dtypes.int32)
    packed, scales, _ = call(
        "geqrf", m, n, Overwritten(transposed(a)), m, Output((n,), a.dtype), *work, info
    )
    name = "ungqr" if a.dtype.kind == "c" else "orgqr"
    q, _ = call(name, m, n, n, Overwritten(packed), m, scales, *work, info)
    r = rows(transposed(packed), range(n))
    return [transposed(q), select(height(r) < 0, 0, r)]


def _graded(solver: Callable[[Overwritten], Values], a: Value) -> Values:
    order = argsort_p(-magnitude(diagonal(a)))
    values, *vectors = solver(_sorted_for_fortran(a, order, order))
    return [values, *(_take_rows(transposed(v), argsort_p(order)) for v in vectors)]


def eigh(a: Value, *, has_vectors: bool = True) -> Values:
    n = a.shape[-1]
    size = 2 * n * n * has_vectors + (_BLOCK + 6) * n + 1

    def solver(matrix: Overwritten) -> Values:
        name, work = "syevd", [*_work(size, dtypes.float64), *_work(5 * n + 3, dtypes.int32)]
        if a.dtype.kind == "c":
            name, work = "heevd", [*_work(size, dtypes.complex128), *work]
        job, values = "V" if has_vectors else "N", Output((n,), dtypes.float64)
        v, w = call(name, job, "L", n, matrix, n, values, *work, Special.CONVERGED)
        return [w, v] if has_vectors else [w]

    return _graded(solver, a)


def _eig(matrix: Overwritten) -> Values:
    n, dtype = matrix.value.shape[-1], matrix.value.dtype
    values, start = Output((n,), dtype), ("N", "V", n, matrix, n)
    vectors = Work(1, dtype), 1, Output((n, n), dtype), n, *_work(2 * (_BLOCK + 2) * n, dtype)
    if dtype.kind == "c":
        return call(
            "geev", *start, values, *vectors, Work(2 * n, dtypes.float64), Special.CONVERGED
        )[1:]
    _, x, y, v = call("geev", *start, values, values, *vectors, Special.CONVERGED)
    # A conjugate pair has the real and the imaginary part of its first vector.
    before, after = (concat([rows(v, range(k, n)), rows(v, range(k))], 1) for k in (n - 1, 1))
    is_first, is_second = (by_row(mask, v.shape) for mask in (y > 0, y < 0))
    imaginary = select(is_first, after, select(is_second, -v, 0))
    return [complex_p(x, y), complex_p(select(is_second, before, v), imaginary)]


def eig(a: Value) -> Values:
    return _graded(_eig, a)


def svd(a: Value, *, has_vectors: bool = True) -> Values:
    (_, m, n), sizes = a.shape, magnitude(a)
    row_order, column_order = argsort_p(-max_last(sizes)), argsort_p(-column_maxima(sizes))
    matrix = _sorted_for_fortran(a, row_order, column_order)
    dtype, kept = matrix.value.dtype, n if has_vectors else 1
    work = list(_work(4 * n * kept + m + (2 * _BLOCK + 10) * n, dtype))
    if dtype.kind == "c":
        work.append(Work((2 * m + 5 * n) * kept + 7 * n, dtypes.float64))
    results = Output((n,), dtypes.float64), Output((kept, m), dtype), m, Output((kept, n), dtype), n
    job, indices = "S" if has_vectors else "N", Work(8 * n, dtypes.int32)
    _, s, u, vh = call("gesdd", job, m, n, matrix, m, *results, *work, indices, Special.CONVERGED)
    if not has_vectors:
        return [s]
    u = _take_rows(transposed(u), argsort_p(row_order))
    return [u, s, transposed(_take_rows(vh, argsort_p(column_order)))]


def pinv(a: Value, rtol: Value, *, truncates: bool) -> Values:
    u, s, vh = svd(a)
    cutoff = in_double(rtol) * reshape(columns(s, range(1)), rtol.shape)
    inverses = select((s > by_matrix(cutoff, s.shape)) & (s > 0), 1 / s, 0)
    return [matmul(scale_columns(adjoint(vh), inverses), adjoint(u))]


def stein(left: Value, right: Value, b: Value) -> Values:
    (p, u), (q, v) = eigh(left), eigh(right)
    divisors = cast(1 - by_row(p, b.shape) * by_column(q, b.shape), u.dtype)
    turned = matmul(matmul(adjoint(u), in_double(b)), v)
    return [matmul(matmul(u, turned / divisors), adjoint(v))]
