"""Roots of sums of powers, for orders that are finite and neither zero nor one.

With order 2 the sum may have a divisor, as it does in a standard deviation.

Their derivatives do not depend on the size of the operand. By the chain rule a cotangent would be
multiplied by that size and then divided by it, and might leave the range in between.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NotRequired, TypedDict

from xpgrad.core import dtypes
from xpgrad.core.composite import Decomposition
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Derivatives, Value, Values
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import direction, magnitude, parts, squared_magnitude
from xpgrad.ops.elementwise import mul_no_nan, mul_ratio_no_nan, select, sqrt
from xpgrad.ops.linear import add_tangents, after_batch_dim
from xpgrad.ops.movement import cast
from xpgrad.ops.reduction import Axes, max_p, min_p, spread, sum_p
from xpgrad.ops.rescaling import rescaled


def _euclidean(x: Value, axes: Axes, divisor: float) -> tuple[Value, Value]:
    """The norm in some unit, and that unit."""
    x, unit = rescaled(x, axes)
    return sqrt(squared_norm(x, axes=axes, order=2, divisor=divisor)), unit


def _of_order(x: Value, axes: Axes, order: float) -> tuple[Value, Value, Value]:
    """The sizes of the elements and their norm in the unit of the leading one, and that unit.

    They are in double precision, since powers magnify both errors and ranges.
    """
    sizes = magnitude(cast(x, dtypes.promote(x.dtype, dtypes.float64)))
    leading = (max_p if order > 0 else min_p)(sizes.detach(), axes=axes)
    unit = select((leading > 0) & (leading < math.inf), leading, 1)
    sizes /= spread(unit, x.shape, axes)
    return sizes, sum_p(sizes**order, axes=axes) ** (1 / order), unit


def _norm(x: Value, *, axes: Axes, order: float, divisor: float = 1) -> Value:
    norm, unit = _euclidean(x, axes, divisor) if order == 2 else _of_order(x, axes, order)[1:]
    return cast(norm * unit, dtypes.real_of(x.dtype))


def squared_norm(x: Value, *, axes: Axes, order: float, divisor: float = 1) -> Value:
    if order == 2:
        return sum_p(squared_magnitude(x), axes=axes) / divisor
    return sum_p(magnitude(x) ** order, axes=axes) ** (2 / order)


def _times_gradient(
    x: Value, *, axes: Axes, order: float, divisor: float = 1
) -> Callable[[Value, int], Value]:
    """A function that multiplies by the gradient for the real part of `x`, or the imaginary."""
    if order == 2:
        norm, unit = _euclidean(x, axes, divisor)
        norm, is_plain = select(norm.eq(math.inf), math.nan, norm), unit.eq(1)
        # An element over the norm may underflow, so the factor meets both at once.
        first = spread(1 / select(is_plain, 1, norm * divisor), x.shape, axes)
        last = spread(select(is_plain, norm * divisor, unit), x.shape, axes)
        return lambda t, n: mul_ratio_no_nan(mul_no_nan(t, first), parts(x)[n], last)
    sizes, norm, _ = _of_order(x, axes, order)
    slopes = (sizes / spread(norm, x.shape, axes)) ** (order - 1)
    gradient = [mul_no_nan(cast(part, slopes.dtype), slopes) for part in parts(direction(x))]
    return lambda t, n: cast(mul_no_nan(cast(t, slopes.dtype), gradient[n]), t.dtype)


class _NormParams(TypedDict):
    axes: Axes
    order: float
    divisor: NotRequired[float]


class _Norm(Primitive):
    def jvp(
        self, tangents: Derivatives, out: Value, args: Values, params: _NormParams
    ) -> Value | None:
        (tangent,), times = tangents, _times_gradient(*args, **params)
        assert tangent is not None
        terms = add_tangents([times(part, n) for n, part in enumerate(parts(tangent))])
        return terms and sum_p(terms, axes=params["axes"])

    def vjp(self, index: int, out: Value, args: Values, params: _NormParams) -> Pullback:
        (x,) = args

        def pull(g: Value) -> Value:
            g, times = spread(g, x.shape, params["axes"]), _times_gradient(x, **params)
            return complex_p(times(g, 0), times(g, 1)) if x.dtype.kind == "c" else times(g, 0)

        return pull


#: Over some axes, of an operand that is not empty, in single or double precision.
norm_p: Primitive = _Norm(
    "norm",
    lambda x, *, axes, **_: (sum_p.abstract_eval(x, axes=axes)[0], dtypes.real_of(x.dtype)),
    Decomposition(_norm),
    lambda x, *, axes, **rest: norm_p(x, axes=after_batch_dim(axes), **rest),
)
