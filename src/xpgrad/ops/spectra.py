"""Which eigenvalues or singular values are repeated, and what that means for derivatives."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.values import Derivatives, Flags, Value, Values, literal
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.complexes import magnitude, squared_magnitude
from xpgrad.ops.elementwise import maximum, select, sqrt
from xpgrad.ops.linalg import matmul, transposed
from xpgrad.ops.matrices import (
    any_last,
    by_column,
    by_matrix,
    by_row,
    column_sums,
    height,
    max_last,
    resolution,
    scale_columns,
    stand_in,
    stand_in_if_used,
    sum_last,
    undefined,
    undefined_if_used,
)
from xpgrad.ops.movement import cast

#: Values this many units of their own rounding apart are the same number to the caller.
_ROUNDINGS = 4


def _solver_error(a: Value, values: Value, left: Value, right: Value, dual: Value) -> Value:
    """How far each value may be from the true one, as its own vectors show.

    The usual bound, a share of the largest value, would swallow the small values of a diagonal or
    graded matrix, which solvers find to full accuracy.
    """
    image = matmul(a, right)
    mismatch = magnitude(column_sums(conj(dual) * image) - cast(values, a.dtype))
    # That Rayleigh quotient is off by its own rounding, and by the square of the residual.
    sizes = magnitude(a) * (resolution(a.dtype) / 2)
    rounding = column_sums(magnitude(dual) * matmul(sizes, magnitude(right)))
    residual = column_sums(magnitude(image - scale_columns(left, values)))
    largest = by_matrix(max_last(magnitude(a), 2), values.shape)
    return 2 * mismatch + rounding + residual / select(largest > 0, largest, 1) * residual


def _spread(a: Value, right: Value, dual: Value) -> Value:
    """How far each value moves if each element of `a` has a random relative error of one."""
    moved = matmul(squared_magnitude(a), squared_magnitude(right))
    return sqrt(column_sums(squared_magnitude(dual) * moved))


class Spectrum:
    """The `values` in `a @ right == left * values`, which were found in double precision.

    If the columns of `left` are not orthonormal, `dual` is the adjoint of its inverse.

    Two values are tied if the solver could not tell them apart, or the dtype of `a` cannot. They
    are close if the rounding of `a` could be all that parts them. Close values have derivatives,
    but a quotient by their gap is lost in the rounding of whatever the caller does with it.
    """

    def __init__(
        self, a: Value, values: Value, left: Value, right: Value, dual: Value | None = None
    ) -> None:
        self._values, self._shape = values, (*values.shape, values.shape[-1])
        self._gaps = by_column(values, self._shape) - by_row(values, self._shape)
        given = a.dtype
        a, values, left, right, dual = (
            x.detach() for x in (cast(a, right.dtype), values, left, right, dual or left)
        )
        sizes, error = magnitude(values), _solver_error(a, values, left, right, dual)
        #: Which values the solver could not tell from zero.
        self.vanishing = sizes <= error
        self._ties = self._within(error + sizes * (_ROUNDINGS / 2 * float(np.finfo(given).eps)))
        #: Which values are tied with another, and which are close to another.
        self.tied = self.close = any_last(self._ties)
        if dtypes.real_of(given) is not dtypes.float64:  # Else the solver's error covers it.
            blur = (sizes + _spread(a, right, dual) / 2) * (resolution(given) / 2)
            self.close = any_last(self._within(error + blur))

    def _within(self, margins: Value) -> Value:
        """The pairs of values that are no further apart than their `margins` together."""
        limit = by_column(margins, self._shape) + by_row(margins, self._shape)
        return (magnitude(self._gaps.detach()) <= limit) & height(limit).ne(0)

    def shared(self, changes: Value) -> Value:
        """Tied values share their `changes` equally, which no choice of basis affects.

        That holds to first order only.
        """
        ties = cast(self._ties, dtypes.float64)
        counts = sum_last(ties) + 1
        # Symmetric weights keep the total, even where a chain of tied values has far ends.
        weights = ties / maximum(by_row(counts, self._shape), by_column(counts, self._shape))
        differences = by_column(changes, self._shape) - by_row(changes, self._shape)
        changes += sum_last(differences * cast(weights, changes.dtype))
        # These ones have a derivative of NaN. At a tie that counts even against a factor of zero,
        # as in the Hessian of `sum((values - 1) ** 2)` at the identity.
        one = literal(1, changes.dtype)
        ones = select(self.close, stand_in_if_used(self.close, one, self._values), 1)
        return changes * stand_in(self.tied, one, ones)

    def over_gaps(self, coupling: Value) -> Value:
        """How far each vector turns towards each other one. Within a tie this means nothing."""
        is_own = height(coupling).eq(0)
        gaps = cast(select(self._ties | is_own, 1, self._gaps), coupling.dtype)
        return select(is_own, 0, coupling) / gaps


def without_derivative(mask: Value, changes: Value) -> Value:
    """The tangents of vectors, with NaN in the columns of `mask`. Unused ones do no harm."""
    return undefined_if_used(by_column(mask, changes.shape), changes)


def _paired_vjp(
    cotangents: Derivatives, outs: Values, wanted: Flags, *primals: Value
) -> Derivatives:
    """Looks for `(v * f(w)) @ v.T` at a repeated root of `f`, such as the logarithm at one.

    There the cotangents of the repeated vectors are zero although they are used. It shows when the
    equal values have unequal cotangents, or when nothing simple has a cotangent instead.
    """
    (of_values, *of_vectors), values = cotangents, primals[0].detach()
    if of_values is None or not any(of_vectors):
        return cotangents
    shape = (*values.shape, values.shape[-1])

    def equal(x: Value) -> Value:
        return by_row(x, shape).eq(by_column(x, shape))

    ties = equal(values) & height(by_row(values, shape)).ne(0)
    is_uneven = any_last(ties & ~equal(of_values.detach()), 2)
    uses = [of_values.ne(0), *(any_last(transposed(g.ne(0))) for g in of_vectors if g)]
    is_idle = ~any_last(reduce(operator.or_, uses) & ~any_last(ties))
    is_suspect = is_uneven | (is_idle & any_last(ties, 2))
    return [of_values, *(g and undefined(is_suspect, g) for g in of_vectors)]


#: Values and matrices of their vectors, as they are. Its pullback sees all their cotangents.
paired_p: Composite = Composite(
    "paired",
    lambda *factors: [(x.shape, x.dtype) for x in factors],
    lambda *factors: factors,
    _paired_vjp,
    lambda *factors: paired_p(*factors),
)
