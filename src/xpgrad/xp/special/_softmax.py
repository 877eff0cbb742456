"""Sums of exponentials, without their overflow."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.dtypes import Shape
from xpgrad.core.values import Value
from xpgrad.ops import softmax as composites
from xpgrad.ops.elementwise import absolute, exp, log, log1p, mul_no_nan, select, sign
from xpgrad.ops.movement import cast, reshape
from xpgrad.ops.reduction import full_reduced, kept, max_p, spread, sum_p
from xpgrad.ops.special.primitive import within
from xpgrad.xp.operands import (
    Axis,
    Operand,
    checked_broadcast,
    common_shape,
    normalize_axes,
    result,
)
from xpgrad.xp.special._elementwise import real_operands


class _Rows:
    """Operands of one shape, in float32 or wider, with at least one axis to sum over."""

    def __init__(self, name: str, axis: Axis, *operands: Operand) -> None:
        values = real_operands(name, *operands)
        self._dtype = values[0].dtype
        self.shape = common_shape(name, [x.shape for x in values])
        self.axes = tuple(sorted(normalize_axes(axis, len(self.shape))))
        self.kept_shape = kept(self.shape, self.axes)
        wide = dtypes.promote(self._dtype, dtypes.float32)
        self.values = [
            checked_broadcast(name, cast(result(x)._read(), wide), self.shape) for x in values
        ]
        if not self.axes:
            self.axes = (len(self.shape),)
            self.values = [reshape(x, (*self.shape, 1)) for x in self.values]

    def sum(self, x: Value) -> Value:
        return sum_p(x, axes=self.axes) if x.size else full_reduced(x, self.axes, 0)

    def max(self, x: Value) -> Value:
        return max_p(x, axes=self.axes) if x.size else full_reduced(x, self.axes, -math.inf)

    def spread(self, reduced: Value) -> Value:
        return spread(reduced, self.values[0].shape, self.axes)

    def result(self, x: Value, shape: Shape) -> Array:
        return result(cast(reshape(x, shape), self._dtype))


def _plain(rows: _Rows, a: Value) -> tuple[Value, Value]:
    partition = composites.log_partition(a, *rows.axes)
    # The largest element's cotangent is a sum of two terms, and this one comes first. So in the
    # gradient of `logsumexp(a) - a[label]` the two ones cancel before the small rest is added.
    top = rows.max(a)
    finite = select(partition.has_winner, top, top.detach()) + partition.rest
    # Equal infinities share the derivative, as they do in `logaddexp`.
    total = select(absolute(top).eq(math.inf), top, finite)
    return total, select(total.ne(total), math.nan, cast(total > -math.inf, a.dtype))


def _weighted(rows: _Rows, a: Value, b: Value) -> tuple[Value, Value]:
    top = rows.max(select(b.eq(0), -math.inf, a.detach()))
    top = select(absolute(top) < math.inf, top, 0)
    shifted = a - rows.spread(top)
    # An extreme weight may offset an exponential that is out of range, so shift by most of its
    # logarithm too. Shifting by all of it would overflow for the smallest weights.
    extra = 0.8 * rows.max(shifted.detach() + log(absolute(b.detach())))
    extra = select((absolute(extra) > 16) & (absolute(extra) < math.inf), extra, 0)
    roots = exp((shifted - rows.spread(extra)) * 0.5)  # Roots, as the square may be subnormal.
    terms = select(b.eq(0), mul_no_nan(mul_no_nan(b, roots), roots), b * roots * roots)
    total = rows.sum(terms)
    # Where one term outweighs all the others, its logarithm is taken apart from theirs.
    sizes = absolute(terms.detach())
    wins = sizes > rows.spread(0.75 * rows.sum(sizes))
    own_a, own_b, own_term = (rows.sum(select(wins, x, 0)) for x in (a, b, terms))
    has_winner = own_b.ne(0)
    others = rows.sum(select(wins, 0, terms)) / select(has_winner, own_term, 1)
    lead = select(has_winner, own_a, top + extra) + log(absolute(select(has_winner, own_b, total)))
    return lead + log1p(select(has_winner, others, 0)), sign(total)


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
    shape = rows.kept_shape if keepdims else size.shape
    total = rows.result(size, shape)
    return (total, rows.result(signs, shape)) if return_sign else total


def softmax(x: Operand, axis: Axis = None) -> Array:
    """`exp(x)`, scaled to add up to one over some axes: by default, all."""
    rows = _Rows("softmax", axis, x)
    return rows.result(composites.softmax(rows.values[0], *rows.axes), rows.shape)


def log_softmax(x: Operand, axis: Axis = None) -> Array:
    """The logarithm of `softmax`."""
    rows = _Rows("log_softmax", axis, x)
    return rows.result(composites.log_softmax(rows.values[0], *rows.axes), rows.shape)
