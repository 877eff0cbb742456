"""Gaussian elimination of one matrix in one lane, with the scaling of `ops/equilibration.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.lowerings.linalg.code import Array, Code
from xpgrad.compiler.lowerings.linalg.numbers import (
    Exponents,
    nan_where,
    pivot_size,
    quotient,
    widened,
)
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.ops.matrices import double_of


def substitute(code: Code, entry: Callable[[Any, Any], Expr], x: Array, lower: bool) -> None:
    """Overwrites the vector `x` with its solution by the triangle that has these entries."""
    for k in code.over() if lower else code.backwards():
        x[k] = known = quotient(x[k], entry(k, k))
        for i in code.over(k + 1) if lower else code.over(0, k):
            x[i] -= entry(i, k) * known


class Equilibrated:
    """`a[i, j]` as `entry(i, j) * 2**(rows[i] + columns[j])`."""

    def __init__(self, code: Code, a: Array, given: DType) -> None:
        self._a, self.exponents = a, Exponents(given)
        m, least = code.math, self.exponents.least
        sizes = code.matrix(lambda i, j: self.exponents.of(widened(a[i, j])), dtypes.int32)

        def maxima(size: Callable[[Any, Any], Expr]) -> Array:
            def of_line(line: Any) -> Expr:
                largest = code.max(lambda along: size(line, along))
                return m.where(largest < least, 0, largest)  # A line of zeros stays as it is.

            return code.vector(of_line, dtypes.int32)

        rows, columns = maxima(lambda i, j: sizes[i, j]), maxima(lambda j, i: sizes[i, j])
        rows_after = maxima(lambda i, j: sizes[i, j] - columns[j])
        columns_after = maxima(lambda j, i: sizes[i, j] - rows[i])
        bound = code.sum(lambda k: rows[k] + columns_after[k])
        by_rows = bound <= code.sum(lambda k: rows_after[k] + columns[k])
        for k in code.over():
            rows[k] = m.where(by_rows, rows[k], rows_after[k])
            columns[k] = m.where(by_rows, columns_after[k], columns[k])
        self.rows, self.columns = rows, columns

    def entry(self, i: Any, j: Any) -> Expr:
        scaled, x = self.exponents.scaled, widened(self._a[i, j])
        if self.exponents.is_single:  # The powers are shared.
            return scaled(scaled(x, -self.rows[i]), -self.columns[j])
        return scaled(x, -self.rows[i] - self.columns[j])


class Elimination(Equilibrated):
    """The LU factors of the equilibrated matrix, by partial pivoting.

    `factors` has U, and below it the multipliers of each step in the order that the rows then had.
    """

    def __init__(self, code: Code, a: Array, given: DType) -> None:
        super().__init__(code, a, given)
        self._code, self.dtype = code, double_of(given)
        self.swaps = code.empty((code.size,), dtypes.int64)
        self.factors = lu = code.matrix(self.entry, self.dtype)
        for k in code.over():
            self.swaps[k] = row = self._pivot_row(k)
            for j in code.over(k):
                code.swap(lu, k, row, j)
            divisor = code.math.where(lu[k, k] == 0, 1, lu[k, k])
            for i in code.over(k + 1):
                lu[i, k] = multiplier = quotient(lu[i, k], divisor)
                for j in code.over(k + 1):
                    lu[i, j] -= multiplier * lu[k, j]

    def _pivot_row(self, k: Any) -> Expr:
        code, where = self._code, self._code.math.where

        def step(i: Any, row: Expr, best: Expr) -> list[Expr]:
            size = pivot_size(self.factors[i, k])
            return [where(size > best, i, row), where(size > best, size, best)]

        first = code.builder.integer(k), pivot_size(self.factors[k, k])
        return code.fold(step, *first, start=k + 1)[0]

    def eliminate(self, x: Array) -> None:
        """Does to the vector `x` what was done to the columns."""
        code = self._code
        for k in code.over(0, code.size - 1):
            code.swap(x, k, self.swaps[k])
            known = x[k]
            for i in code.over(k + 1):
                x[i] -= self.factors[i, k] * known

    def solve(self, x: Array) -> None:
        """Overwrites `x` with its solution by the equilibrated matrix: NaN, if a pivot is zero."""
        code, lu, last = self._code, self.factors, self._code.size - 1
        self.eliminate(x)
        (fails,) = code.fold(lambda k, seen: [seen | (lu[k, k] == 0)], lu[0, 0] == 0, start=1)
        x[last] = nan_where(fails, x[last])
        substitute(code, lambda i, j: lu[i, j], x, lower=False)

    def signed(self, z: Expr) -> Expr:
        """`z` times the sign of the permutation."""
        code, swaps = self._code, self.swaps
        (is_odd,) = code.fold(lambda k, odd: [odd != (swaps[k] != k)], swaps[0] != 0, start=1)
        return code.math.where(is_odd, -z, z)

    def scaling(self) -> Expr:
        """The exponent that equilibration has taken out of the determinant."""
        return self._code.sum(lambda k: self.rows[k] + self.columns[k])
