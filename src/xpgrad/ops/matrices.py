"""What the solvers and factorisations share. A matrix is the last two axes of a value."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Pullback
from xpgrad.core.values import Derivatives, Params, Value, Values, literal
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.elementwise import Elementwise, mul_no_nan, select
from xpgrad.ops.movement import broadcast, cast, iota, part_of, reshape
from xpgrad.ops.reduction import max_p, spread, sum_p

#: How many units of rounding two numbers may differ by and still count as the same.
SLACK = 16


def resolution(dtype: DType) -> float:
    """The relative difference below which results in `dtype` cannot be told apart."""
    return SLACK * float(np.finfo(dtype).eps)


def not_a_number(dtype: DType) -> Any:
    return complex(math.nan, math.nan) if dtype.kind == "c" else math.nan


def double_of(dtype: DType) -> DType:
    return dtypes.promote(dtype, dtypes.float64)


def phase(z: Value) -> Value:
    """`z` over its magnitude, and one where it is zero."""
    z = select(z.eq(0), 1, z)
    return z / cast(magnitude(z), z.dtype)


# Rows, columns and diagonals


def height(a: Value) -> Value:
    """How far each element is above the diagonal."""
    return iota(a.shape, a.ndim - 1, a.device) - iota(a.shape, a.ndim - 2, a.device)


def identity_like(a: Value) -> Value:
    return cast(height(a).eq(0), a.dtype)


def diagonal(a: Value, offset: int = 0) -> Value:
    *batch, m, n = a.shape
    count = max(0, min(m + min(offset, 0), n - max(offset, 0)))
    first = 0 if not count else offset if offset >= 0 else -offset * n
    flat = reshape(a, (*batch, m * n))
    part = range(first, first + count * (n + 1), n + 1)
    return part_of(flat, len(batch), part)


def rows(a: Value, part: range) -> Value:
    return part_of(a, a.ndim - 2, part)


def columns(a: Value, part: range) -> Value:
    return part_of(a, a.ndim - 1, part)


def by_row(x: Value, shape: Shape) -> Value:
    """Matrices of `shape` whose rows each repeat one element of the vectors `x`."""
    return spread(x, shape, (len(shape) - 1,))


def by_column(x: Value, shape: Shape) -> Value:
    return spread(x, shape, (len(shape) - 2,))


def by_matrix(x: Value, shape: Shape) -> Value:
    """One element of `x` for each matrix, repeated over the axes that `shape` has beyond it."""
    return spread(x, shape, tuple(range(x.ndim, len(shape))))


def scale_columns(a: Value, x: Value) -> Value:
    return a * by_column(cast(x, a.dtype), a.shape)


def sum_last(x: Value, count: int = 1) -> Value:
    return sum_p(x, axes=tuple(range(x.ndim - count, x.ndim)))


def max_last(x: Value, count: int = 1) -> Value:
    return max_p(x, axes=tuple(range(x.ndim - count, x.ndim)))


def any_last(mask: Value, count: int = 1) -> Value:
    return max_last(cast(mask, dtypes.int32), count) > 0


def column_sums(a: Value) -> Value:
    return sum_p(a, axes=(a.ndim - 2,))


def column_maxima(a: Value) -> Value:
    return max_p(a, axes=(a.ndim - 2,))


# Matrices that have no answer


class _StandIn(Elementwise):
    """`where`, with a derivative of NaN for what it replaces.

    That holds even for a tangent or cotangent of zero, which a product would let pass.
    """

    computes = False

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        return tangents[2] and undefined(args[0], tangents[2])

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        return partial(undefined, args[0])


class _StandInIfUsed(_StandIn):
    """The same, except that a cotangent of zero passes."""

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        spoiler = select(args[0], not_a_number(out.dtype), literal(1, out.dtype))
        return lambda g: mul_no_nan(g, spoiler)


def _where(xp: Any, mask: Native, a: Native, b: Native) -> Native:
    return xp.where(mask, a, b)


#: The mask and the last operand have one shape, and the other operand is constant.
stand_in = _StandIn("stand_in", None, None, 1, definition=_where)
stand_in_if_used = _StandInIfUsed("stand_in_if_used", None, None, 1, definition=_where)


def undefined(mask: Value, x: Value) -> Value:
    """`x` and its derivatives, with NaN for the matrices or elements of `mask`."""
    return stand_in(by_matrix(mask, x.shape), literal(not_a_number(x.dtype), x.dtype), x)


def undefined_if_used(mask: Value, x: Value) -> Value:
    """As `undefined`, for a mask of the same shape. A cotangent of zero stays zero."""
    return stand_in_if_used(mask, literal(not_a_number(x.dtype), x.dtype), x)


def is_finite(x: Value) -> Value:
    return (x.detach() - x.detach()).eq(0)


def screened(a: Value) -> tuple[Value, Value]:
    """`a` with the identity in place of each matrix that is not finite, and a mask of those.

    Libraries raise, hang or return anything for them. Here all their results are `undefined`.
    """
    bad = any_last(~is_finite(a), 2)
    return identity_where(bad, a), bad


def identity_where(mask: Value, a: Value) -> Value:
    return stand_in(by_matrix(mask, a.shape), identity_like(a), a)


def repeated(a: Value, batch: Shape) -> Value:
    return broadcast(a, (*batch, *a.shape[-2:]))


# Native arrays


def in_double(routine: Callable[..., Any]) -> Callable[..., Any]:
    """`routine(lib, *operands)` in double precision, with results in that of the first operand.

    NumPy's solvers work this way. If others did not, they would fail on other matrices.
    """

    def run(lib: Backend, *operands: Native, **params: Any) -> Any:
        def to(precision: DType, x: Native) -> Native:
            is_complex = lib.xp.isdtype(x.dtype, "complex floating")
            dtype = dtypes.complex_of(precision) if is_complex else precision
            return lib.xp.astype(lib.xp.asarray(x), lib.dtype(dtype), copy=False)

        own = dtypes.real_of(lib.describe(operands[0])[1])
        out = routine(lib, *(to(dtypes.float64, x) for x in operands), **params)
        return tuple(to(own, x) for x in out) if isinstance(out, tuple) else to(own, out)

    return run


def or_nan(xp: Any, routine: Callable[..., Native], *operands: Native) -> Native:
    """`routine`, with NaN in the shape of the last operand for each matrix that it refuses."""
    try:
        return routine(*operands)
    except Exception as error:
        if "LinAlgError" not in type(error).__name__:  # Each library has a class of its own.
            raise
    last = operands[-1]
    if last.ndim == 2:
        return xp.full_like(last, math.nan)
    return xp.stack([or_nan(xp, routine, *each) for each in zip(*map(xp.unstack, operands))])


def native_adjoint(xp: Any, a: Native) -> Native:
    return xp.matrix_transpose(xp.conj(a))
