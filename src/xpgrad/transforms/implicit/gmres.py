"""One cycle of GMRES, as a loop that compiles whole. Its vectors are real, and have one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from xpgrad.core.values import Value, Values
from xpgrad.ops.elementwise import select, sqrt
from xpgrad.ops.indexing import gather, scatter_set
from xpgrad.ops.linalg import matmul
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.matrices import identity_like, sum_last
from xpgrad.ops.movement import cast, iota, ravel, reshape
from xpgrad.transforms.control_flow.while_primitive import while_flat

VectorMap: TypeAlias = Callable[[Value], Value]

#: The most steps in a cycle. It keeps one vector for each.
RESTART = 32
#: From this length of a vector on, reading the basis costs more than starting kernels does.
_LONG = 4096


def length(x: Value) -> Value:
    return sqrt(sum_last(x * x))


def _times(matrix: Value, x: Value) -> Value:
    return ravel(matmul(matrix, reshape(x, (x.size, 1))))


def _combination(weights: Value, rows: Value) -> Value:
    return ravel(matmul(reshape(weights, (1, weights.size)), rows))


def _row(matrix: Value, j: Value) -> Value:
    return reshape(gather(matrix, ravel(j)), matrix.shape[1:])


def _with_row(matrix: Value, j: Value, row: Value) -> Value:
    return scatter_set(matrix, ravel(j), reshape(row, (1, *row.shape)))


def _classical_gram_schmidt(w: Value, basis: Value, last: Value) -> Values:
    """`w` less its parts along the rows of `basis`, and those. Rows after the `last` are zero."""
    first = _times(basis, w)
    w -= _combination(first, basis)
    second = _times(basis, w)  # One pass would leave too much.
    return w - _combination(second, basis), first + second


def _modified_gram_schmidt(w: Value, basis: Value, last: Value) -> Values:
    """The same, a row at a time. It takes more kernels, but reads only the rows in use, once."""

    def step(state: Values) -> Values:
        _, i, w, parts = state
        row = _row(basis, i)
        part = sum_last(row * w)
        return [i < last, i + 1, w - part * row, _with_row(parts, i, part)]

    parts = full(basis.shape[:1], 0, w.dtype, w.device)
    return while_flat(step, [last >= 0, zeros_like(last), w, parts])[2:]


def gmres_cycle(matvec: VectorMap, b: Value, tolerance: Value, previous: Value) -> Value:
    """The `x` in a Krylov space with the least residual, or the first within `tolerance`.

    `b` has length one, and `matvec` has a norm of about one. The last step searches along
    `previous`, the result of the cycle before, as LGMRES does: plain restarts keep undoing each
    other's progress.

    Givens rotations make the Hessenberg matrix a triangle. Their product and the inverse of the
    triangle are kept as matrices, so that applying them needs no loop.
    """
    size, dtype, device = RESTART + 1, b.dtype, b.device
    positions, noise = iota((size,), 0, device), 16 * float(np.finfo(dtype).eps)
    orthogonalize = _modified_gram_schmidt if b.size >= _LONG else _classical_gram_schmidt

    def unit(j: Value | int) -> Value:
        return cast(positions.eq(j), dtype)

    def step(state: Values) -> Values:
        _, j, basis, rotation, inverse, weights = state
        image = matvec(select(j.eq(RESTART - 1), previous, _row(basis, j)))
        w, column = orthogonalize(image, basis, j)
        column, below = _times(rotation, column), length(w)
        above = _row(column, j)
        pivot = sqrt(above * above + below * below)
        is_new = pivot > noise * length(image)  # Otherwise the image adds nothing to the space.
        reciprocal = select(is_new, 1 / pivot, 0)

        cosine, sine, last = above * reciprocal, below * reciprocal, _row(rotation, j)
        upper, lower = cosine * last + sine * unit(j + 1), cosine * unit(j + 1) - sine * last
        solved = (unit(j) - _combination(column, inverse)) * reciprocal
        residual = sum_last(lower * unit(0))
        return [
            (j < RESTART - 1) & (residual * residual > tolerance * tolerance),
            j + 1,
            _with_row(basis, j + 1, w * select(below > 0, 1 / below, 0)),
            _with_row(_with_row(rotation, j, upper), j + 1, lower),
            _with_row(inverse, j, solved),
            weights + sum_last(upper * unit(0)) * solved,
        ]

    first, square = full((), 0, positions.dtype, device), full((size, size), 0, dtype, device)
    basis = _with_row(full((size, b.size), 0, dtype, device), first, b)
    start = [first.eq(0), first, basis, identity_like(square), square, _row(square, first)]
    _, _, basis, _, _, weights = while_flat(step, start)
    along_previous = weights * unit(RESTART - 1)
    return _combination(weights - along_previous, basis) + sum_last(along_previous) * previous
