"""Sums of exponentials, without their overflow."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import one_operation
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import absolute, exp, expm1, log, log1p, scale, select, sign
from xpgrad.ops.linear import full
from xpgrad.ops.movement import cast, reshape
from xpgrad.ops.reduction import kept, max_p, spread, sum_p
from xpgrad.ops.special.primitive import within
from xpgrad.xp._operands import Axis, Operand, common_shape, result, some_axes, stretched
from xpgrad.xp.special._elementwise import real_operands


class _Rows:
    """Operands of one shape, in float32 or wider, with the axes to sum over."""

    def __init__(self, name: str, axis: Axis, *operands: Operand) -> None:
        values = real_operands(name, *operands)
        self.dtype = values[0].dtype
        self.shape = common_shape(name, [x.shape for x in values])
        self.axes = tuple(sorted(some_axes(axis, len(self.shape))))
        wide = dtypes.promote(self.dtype, dtypes.float32)
        self.values = [stretched(name, cast(result(x)._read(), wide), self.shape) for x in values]

    def _of_nothing(self, x: Value, number: float) -> Value:
        return full(sum_p.infer(x, axes=self.axes)[0], number, x.dtype, x.device)

    def sum(self, x: Value) -> Value:
        if not x.size:
            return self._of_nothing(x, 0)
        return sum_p(x, axes=self.axes) if self.axes else x

    def max(self, x: Value) -> Value:
        if not x.size:
            return self._of_nothing(x, -math.inf)
        return max_p(x, axes=self.axes) if self.axes else x

    def spread(self, reduced: Value) -> Value:
        return spread(reduced, self.shape, self.axes)

    def shifted(self, x: Value) -> Value:
        # The shift cancels out, so it needs no derivative.
        return x - self.spread(self.max(x.detach()))

    def log_sum_exp(self, shifted: Value) -> Value:
        """The greatest term is one. Leaving it out keeps the digits of terms far smaller."""
        greatest = shifted.eq(0)
        ties = self.sum(cast(greatest, shifted.dtype)) - 1
        return log1p(self.sum(select(greatest, expm1(shifted), exp(shifted))) + ties)

    def result(self, x: Value) -> Array:
        return result(cast(x, self.dtype))


def _plain(rows: _Rows, a: Value) -> tuple[Value, Value]:
    top = rows.max(a)
    finite = top.detach() + rows.log_sum_exp(rows.shifted(a))
    # Equal infinities share the derivative, as they do in `logaddexp`.
    total = select(absolute(top).eq(math.inf), top, finite)
    return total, select(total.ne(total), math.nan, cast(total > -math.inf, a.dtype))


def _weighted(rows: _Rows, a: Value, b: Value) -> tuple[Value, Value]:
    top = rows.max(select(b.eq(0), -math.inf, a.detach()))
    top = select(absolute(top) < math.inf, top, 0)
    terms = exp(a - rows.spread(top))
    total = rows.sum(select(b.eq(0), scale(b, terms), b * terms))
    return top + log(absolute(total)), sign(total)


@one_operation
def logsumexp(
    a: Operand,
    axis: Axis = None,
    b: Operand = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(a)))` over some axes.

    A negative sum gives NaN, unless `return_sign` asks for the logarithm of its size and its sign.
    """
    rows = _Rows("logsumexp", axis, *([a] if b is None else [a, b]))
    size, signs = _plain(rows, *rows.values) if b is None else _weighted(rows, *rows.values)
    if b is not None and not return_sign:
        size = within(signs >= 0, size)
    shape = kept(rows.shape, rows.axes) if keepdims else size.shape
    total = rows.result(reshape(size, shape))
    return (total, rows.result(reshape(signs, shape))) if return_sign else total


@one_operation
def softmax(x: Operand, axis: Axis = None) -> Array:
    """`exp(x)`, scaled to add up to one over some axes: by default, all."""
    rows = _Rows("softmax", axis, x)
    terms = exp(rows.shifted(*rows.values))
    return rows.result(terms / rows.spread(rows.sum(terms)))


@one_operation
def log_softmax(x: Operand, axis: Axis = None) -> Array:
    """The logarithm of `softmax`."""
    rows = _Rows("log_softmax", axis, x)
    shifted = rows.shifted(*rows.values)
    return rows.result(shifted - rows.spread(rows.log_sum_exp(shifted)))
