"""Norms. At the origin, their derivative is zero."""

from __future__ import annotations

import math
import numbers

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.movement import cast, reshape
from xpgrad.ops.norms import norm_p
from xpgrad.ops.reduction import Axes, count_over, full_reduced, kept, max_p, min_p, sum_p
from xpgrad.xp.linalg._factorisations import singular_values
from xpgrad.xp.linalg._operands import Floating, Matrices
from xpgrad.xp.operands import Axis, Operand, normalize_axes


def _norm(x: Value, axes: Axes, order: float) -> Value:
    if not axes:
        return _norm(reshape(x, (*x.shape, 1)), (x.ndim,), order)
    if not x.size:
        if order == -math.inf and not count_over(x, axes):
            raise ValueError(located(f"There is no least value over an empty axis of {x.shape}"))
        return full_reduced(magnitude(x), axes, math.inf if order < 0 else 0)
    if math.isinf(order):
        return (max_p if order > 0 else min_p)(magnitude(x), axes=axes)
    if order == 1:
        return sum_p(magnitude(x), axes=axes)
    if order == 0:
        return sum_p(cast(x.ne(0), dtypes.real_of(x.dtype)), axes=axes)
    return norm_p(x, axes=axes, order=order)


def vector_norm(
    x: Operand, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2
) -> Array:
    """The norm of order `ord` over some axes. Order 0 counts the elements that are not zero."""
    if not isinstance(ord, numbers.Real) or math.isnan(ord):
        raise ValueError(located(f"vector_norm needs a number as its order, got {ord!r}"))
    operand = Floating(x)
    shape = operand.value.shape
    axes = tuple(sorted(normalize_axes(axis, len(shape))))
    norm = _norm(operand.value, axes, float(ord))
    return operand.result(reshape(norm, kept(shape, axes)) if keepdims else norm)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The norm "fro" or "nuc", or that of order 1, 2 or inf. Their negatives take the minimum."""
    m = Matrices("matrix_norm", x)
    first = len(m.batch)
    if ord == "fro":
        norm = _norm(m.value, (first, first + 1), 2)
    elif ord == "nuc":
        norm = _norm(singular_values(m), (first,), 1)
    elif not isinstance(ord, str) and ord in (1, -1, 2, -2, math.inf, -math.inf):
        summed = first if abs(ord) == 1 else first + 1
        candidates = singular_values(m) if abs(ord) == 2 else _norm(m.value, (summed,), 1)
        norm = _norm(candidates, (first,), math.copysign(math.inf, ord))
    else:
        problem = f"matrix_norm takes the order 'fro', 'nuc', ±1, ±2 or ±inf, got {ord!r}"
        raise ValueError(located(problem))
    return m.result(reshape(norm, (*m.batch, 1, 1)) if keepdims else norm)
