"""Scaling the rows and columns of a matrix by powers of two, before it is eliminated.

Otherwise the units of its rows would choose the pivots, and a multiplier could leave the range.
"""

from __future__ import annotations

from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.ops.exponents import OF_ZERO, native_exponent, native_ldexp

#: Rows within this factor of each other cost a solver at most as many roundings.
ALIKE = 2.0**10
MODERATE = 2.0**500


def has_even_rows(xp: Any, a: Native) -> bool:
    """Whether elimination does well enough without scaling, which is far quicker to find out."""
    if not all(a.shape):
        return True
    sizes = xp.sum(xp.abs(a), axis=-1)
    least, greatest = xp.min(sizes), xp.max(sizes)
    return bool((greatest <= least * ALIKE) & (least > 1 / MODERATE) & (greatest < MODERATE))


def equilibrated(lib: Backend, a: Native) -> tuple[Native, Native, Native]:
    """`a` as `matrix * 2**(rows + columns)`, with exponents of shapes (..., m, 1) and (..., 1, n).

    The largest element of each row and column of `matrix` is about one.
    """
    xp, is_zero = lib.xp, a == 0
    exponents = native_exponent(lib, a) - 1  # So that ones stay as they are.

    def largest(x: Native, axis: int) -> Native:
        return xp.max(xp.where(is_zero, OF_ZERO, x), axis=axis, keepdims=True)

    def total(x: Native) -> Native:
        return xp.sum(x, axis=(-2, -1), keepdims=True)

    rows, columns = largest(exponents, -1), largest(exponents, -2)
    columns_after, rows_after = largest(exponents - rows, -2), largest(exponents - columns, -1)
    # Either may go first. Each way bounds the determinant, and the lower bound is the better fit.
    by_rows = total(rows) + total(columns_after) <= total(columns) + total(rows_after)
    rows, columns = xp.where(by_rows, rows, rows_after), xp.where(by_rows, columns_after, columns)
    return native_ldexp(lib, a, -(rows + columns)), rows, columns
