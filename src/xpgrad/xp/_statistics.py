"""Reductions."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Value
from xpgrad.ops.complexes import by_part, squared_magnitude
from xpgrad.ops.elementwise import select, sqrt
from xpgrad.ops.movement import iota, reshape, widened
from xpgrad.ops.norms import norm_p
from xpgrad.ops.prod import prod_p, product
from xpgrad.ops.reduction import count_over, full_reduced, kept, max_p, mean_p, min_p, spread, sum_p
from xpgrad.ops.rescaling import shrunk
from xpgrad.xp.operands import Axis, Operand, array, cast, normalize_axes, normalize_axis, orderable


class _Reduction:
    """An operand with the axes that it is reduced over."""

    def __init__(self, x: Operand, axis: Axis, keepdims: bool) -> None:
        self.value = array(x)._read()
        self.axes = tuple(sorted(normalize_axes(axis, self.value.ndim)))
        self.count = count_over(self.value, self.axes)
        self._keepdims = keepdims

    def reduce(self, op: Primitive, value: Value, identity: int | None = None) -> Value:
        if not self.axes:
            return value
        if value.size:
            return op(value, axes=self.axes)
        if identity is None and not self.count:
            raise ValueError(located(f"{op.name} has no value over an empty axis of {value.shape}"))
        return full_reduced(value, self.axes, identity or 0)

    def mean(self, value: Value) -> Value:
        return by_part(lambda part: part / self.count, self.reduce(sum_p, value, 0))

    def spread(self, reduced: Value) -> Value:
        return spread(reduced, self.value.shape, self.axes)

    def floating(self) -> Value:
        """The operand in the dtype that its statistics are computed in."""
        return widened(cast(self.value, dtypes.with_weak(self.value.dtype, dtypes.float64)))

    def statistic(self, reduced: Value) -> Array:
        half = dtypes.is_half(self.value.dtype)
        return self.result(cast(reduced, self.value.dtype) if half else reduced)

    def result(self, reduced: Value) -> Array:
        return Array(
            reshape(reduced, kept(self.value.shape, self.axes)) if self._keepdims else reduced
        )


def accumulated(value: Value, dtype: Any) -> Value:
    """`value` in the dtype of its sum or product."""
    if dtype is None:
        widest = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}
        return cast(value, widest.get(value.dtype.kind, value.dtype))
    if dtypes.canonical(dtype) is dtypes.bool_:
        raise TypeError(located("Cannot accumulate in bool", "Use xp.any or xp.all."))
    return cast(value, dtype)


def sum(x: Operand, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum over some axes. Integers and bools add up in 64 bits."""
    over = _Reduction(x, axis, keepdims)
    return over.result(over.reduce(sum_p, accumulated(over.value, dtype), 0))


def prod(x: Operand, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product over some axes. No partial product overflows or underflows on the way."""
    over = _Reduction(x, axis, keepdims)
    value = accumulated(over.value, dtype)
    if over.axes and value.size and dtypes.is_inexact(value.dtype):
        return over.result(product(value, over.axes))
    return over.result(over.reduce(prod_p, value, 1))


def _extreme(op: Primitive, over: _Reduction, value: Value, identity: int | None = None) -> Value:
    return cast(over.reduce(op, orderable(op.name, value), identity), value.dtype)


def max(x: Operand, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The greatest element over some axes. Ties share the derivative equally."""
    over = _Reduction(x, axis, keepdims)
    return over.result(_extreme(max_p, over, over.value))


def min(x: Operand, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The least element over some axes. Ties share the derivative equally."""
    over = _Reduction(x, axis, keepdims)
    return over.result(_extreme(min_p, over, over.value))


def any(x: Operand, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Whether any element is nonzero."""
    over = _Reduction(x, axis, keepdims)
    return over.result(_extreme(max_p, over, cast(over.value, dtypes.bool_), 0))


def all(x: Operand, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    over = _Reduction(x, axis, keepdims)
    return over.result(_extreme(min_p, over, cast(over.value, dtypes.bool_), 1))


def count_nonzero(x: Operand, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """How many elements are nonzero."""
    return sum(Array(cast(array(x)._read(), dtypes.bool_)), axis=axis, keepdims=keepdims)


def mean(x: Operand, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The mean over some axes."""
    over = _Reduction(x, axis, keepdims)
    value = over.floating()
    if dtypes.real_of(value.dtype) is not dtypes.float32 or not (over.axes and value.size):
        return over.statistic(over.mean(value))
    return over.statistic(by_part(lambda part: mean_p(part, axes=over.axes), value))


def _deviations(over: _Reduction) -> tuple[Value, Value | float]:
    """Deviations from the mean, scaled down to avoid overflow, and the scale factor."""
    value = over.floating()
    value, factor = shrunk(value, over.axes) if value.size else (value, 1.0)
    # The first mean is off by rounding, and the second takes that out: with no spread, the
    # deviations are exactly zero, and so is the gradient of `std`.
    shifted = value - over.spread(over.mean(value.detach()))
    return shifted - over.spread(over.mean(shifted)), factor


def _variance(over: _Reduction, deviations: Value, correction: float) -> Value:
    divisor = over.count - correction if over.count > correction else math.nan
    return over.reduce(sum_p, squared_magnitude(deviations), 0) / divisor


def var(
    x: Operand, /, *, axis: Axis = None, correction: float = 0, keepdims: bool = False
) -> Array:
    """The variance, with the count less `correction` as its divisor."""
    over = _Reduction(x, axis, keepdims)
    deviations, factor = _deviations(over)
    return over.statistic(_variance(over, deviations, correction) / (factor * factor))


def std(
    x: Operand, /, *, axis: Axis = None, correction: float = 0, keepdims: bool = False
) -> Array:
    """The standard deviation: the square root of `var`."""
    over = _Reduction(x, axis, keepdims)
    deviations, factor = _deviations(over)
    if (freedom := over.count - correction) <= 0 or not (over.axes and deviations.size):
        return over.statistic(sqrt(_variance(over, deviations, correction)))
    return over.statistic(norm_p(deviations, axes=over.axes, order=2, divisor=freedom) / factor)


def _first_extreme(op: Primitive, x: Operand, axis: int | None, keepdims: bool) -> Array:
    x = array(x)
    over = _Reduction(x, None if axis is None else normalize_axis(axis, x.ndim), keepdims)
    value = over.value.detach()
    found = value.eq(over.spread(_extreme(op, over, value))) | value.ne(value)
    if axis is None:
        positions = reshape(iota((value.size,), 0, value.device), value.shape)
    else:
        positions = iota(value.shape, over.axes[0], value.device)
    return over.result(over.reduce(min_p, select(found, positions, over.count)))


def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first greatest element, or of the first NaN."""
    return _first_extreme(max_p, x, axis, keepdims)


def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first least element, or of the first NaN."""
    return _first_extreme(min_p, x, axis, keepdims)
