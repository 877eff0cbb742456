"""Linear systems and Cholesky factors. Operands are stacks with one leading axis.

Fortran reads rows as columns, so what it is given is transposed.
"""

from __future__ import annotations

from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.values import Value, Values
from xpgrad.ops.elementwise import select
from xpgrad.ops.exponents import frexp, ldexp
from xpgrad.ops.linalg import transposed
from xpgrad.ops.matrices import (
    by_column,
    by_matrix,
    by_row,
    column_maxima,
    double_of,
    height,
    max_last,
    not_a_number,
    sum_last,
)
from xpgrad.ops.movement import cast
from xpgrad_numpy.codegen.lapack.calls import Output, Overwritten, Special, call

_INFO = Output((), dtypes.int32)
#: Far below the exponent of any quotient of two numbers, and still exact in single precision.
_OF_ZERO = -(2.0**20)


def in_double(x: Value) -> Value:
    return cast(x, double_of(x.dtype))


def _unless_failed(info: Value, x: Value) -> Value:
    return select(by_matrix(info.ne(0), x.shape), not_a_number(x.dtype), x)


class Factors(NamedTuple):
    """Of a matrix with `2**(rows + columns)` taken out, as in `ops/equilibration.py`."""

    #: What is left of it, transposed.
    matrix: Value
    lu: Value
    pivots: Value
    info: Value
    rows: Value
    columns: Value

    def solved(self, sides: Value, trans: str = "N") -> Value:
        """By the scaled matrix, for each row of `sides`. They are NaN if a pivot is zero."""
        _, count, n = sides.shape
        x, _ = call("getrs", trans, n, count, self.lu, n, self.pivots, Overwritten(sides), n, _INFO)
        return _unless_failed(self.info, x)


def factorised(a: Value) -> Factors:
    shape, sizes = a.shape, select(a.eq(0), _OF_ZERO, frexp(a)[1] - 1)

    def unless_zero(largest: Value) -> Value:
        return select(largest < _OF_ZERO / 2, 0, largest)

    rows, columns = unless_zero(max_last(sizes)), unless_zero(column_maxima(sizes))
    rows_after = unless_zero(max_last(sizes - by_column(columns, shape)))
    columns_after = unless_zero(column_maxima(sizes - by_row(rows, shape)))
    by_rows = sum_last(rows + columns_after - rows_after - columns) <= 0
    by_rows = by_matrix(by_rows, rows.shape)
    rows = in_double(select(by_rows, rows, rows_after))
    columns = in_double(select(by_rows, columns_after, columns))
    exponents = by_column(rows, shape) + by_row(columns, shape)
    matrix, n = ldexp(in_double(transposed(a)), -exponents), shape[-1]
    lu, pivots, info = call(
        "getrf", n, n, Overwritten(matrix), n, Output((n,), dtypes.int32), _INFO
    )
    return Factors(matrix, lu, pivots, info, rows, columns)


def solve(a: Value, b: Value, *, trans: str) -> Values:
    """`trans` is "T" or "C" to solve by the transpose or the adjoint, with the factors of `a`."""
    f, sides = factorised(a), in_double(transposed(b))
    before, after = (f.rows, f.columns) if trans == "N" else (f.columns, f.rows)
    x = f.solved(ldexp(sides, by_column(-before, sides.shape)), trans)
    return [transposed(ldexp(x, by_column(-after, x.shape)))]


def solve_triangular(a: Value, b: Value, *, lower: bool, trans: str) -> Values:
    """It solves the transposed system from the right, which needs no transposing."""
    (_, n, count), triangle = b.shape, "U" if lower == (trans == "N") else "L"
    return call(
        "trsm", "R", triangle, trans, "N", count, n, Special.ONE, a, n, Overwritten(b), count
    )


def cholesky(a: Value) -> Values:
    n = a.shape[-1]
    factor, info = call("potrf", "U", n, Overwritten(in_double(a)), n, _INFO)
    return [_unless_failed(info, select(height(a) > 0, 0, factor))]
