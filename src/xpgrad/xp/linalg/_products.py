"""Small products and diagonals, which work on integers too."""

from __future__ import annotations

import operator
from typing import Any

from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.ops import matrices
from xpgrad.xp._elementwise import multiply, subtract
from xpgrad.xp._manipulation import reshape, stack, unstack
from xpgrad.xp._statistics import sum
from xpgrad.xp.linalg._operands import require_matrices
from xpgrad.xp.operands import Operand, array, colocated, normalize_axis, promoted


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements along `axis`, broadcast over the others."""
    first, second = colocated("cross", promoted("cross", (x1, x2)))
    if any(x.shape[normalize_axis(axis, x.ndim)] != 3 for x in (first, second)):
        problem = f"cross needs 3 elements along axis {axis}, got {first.shape} and {second.shape}"
        raise ValueError(located(problem))
    a, b = unstack(first, axis=axis), unstack(second, axis=axis)
    parts = [
        subtract(multiply(a[i], b[j]), multiply(a[j], b[i])) for i, j in ((1, 2), (2, 0), (0, 1))
    ]
    return stack(parts, axis=axis)


def outer(x1: Operand, x2: Operand, /) -> Array:
    """The product of each element of one vector with each of another."""
    a, b = colocated("outer", promoted("outer", (x1, x2)))
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(located(f"outer needs two vectors, got shapes {a.shape} and {b.shape}"))
    return multiply(reshape(a, (a.shape[0], 1)), b)


def _diagonal(name: str, x: Operand, offset: int) -> Array:
    value = array(x)._read()
    require_matrices(name, value.shape)
    return Array(matrices.diagonal(value, operator.index(offset)))


def diagonal(x: Operand, /, *, offset: int = 0) -> Array:
    """A copy of the diagonal of each matrix, or of the one `offset` above it."""
    return _diagonal("diagonal", x, offset)


def trace(x: Operand, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of the diagonal of each matrix, or of the one `offset` above it."""
    return sum(_diagonal("trace", x, offset), axis=-1, dtype=dtype)
