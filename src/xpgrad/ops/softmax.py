"""Softmax and its logarithm, as composites whose backward passes keep one array.

Where one class has nearly all the probability `p`, the textbook derivatives there, such as `p - 1`
and `p - p * p`, cancel to nothing. A common shift of the scores changes no probability, so the
rules here move every score relative to that of the winner. Then only small terms are summed, in
both modes and at every order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.core.composite import Composite
from xpgrad.core.dtypes import Shape
from xpgrad.core.values import Derivatives, Flags, Value, Values
from xpgrad.ops.elementwise import exp, expm1, log1p, mul_no_nan, select
from xpgrad.ops.linear import after_batch_dim, full
from xpgrad.ops.movement import cast
from xpgrad.ops.reduction import Axes, full_reduced, max_p, spread, sum_p

#: A class with a greater probability is the winner. It is well above one half, so that rounding
#: cannot give a row two. A row may have none, and then nothing cancels.
_WINNING = 0.6


def _less(x: Value, reduced: Value, axes: Axes) -> Value:
    return x - spread(reduced, x.shape, axes)


def _top(x: Value, axes: Axes) -> Value:
    # A shift by it cancels out, so it needs no derivative.
    return max_p(x.detach(), axes=axes)


def _at_winner(x: Value, wins: Value, axes: Axes) -> Value:
    """The winner's element of each row, or zero if there is none."""
    return sum_p(select(wins, x, 0), axes=axes)


def _softmax(x: Value, *, axes: Axes) -> list[Value]:
    terms = exp(_less(x, _top(x, axes), axes))
    return [terms * spread(1 / sum_p(terms, axes=axes), x.shape, axes)]


def _times_jacobian(vectors: Derivatives, outs: Values, *_: object, axes: Axes) -> Derivatives:
    """The Jacobian of softmax is symmetric, so this serves both modes."""
    (v,), (y,) = vectors, outs
    if v is None:
        return [None]
    wins = y > _WINNING
    relative = select(wins, 0, _less(v, _at_winner(v, wins, axes), axes))
    return [mul_no_nan(y, _less(relative, sum_p(mul_no_nan(relative, y), axes=axes), axes))]


softmax_p: Composite = Composite(
    "axis_softmax",
    lambda x, *, axes: [(x.shape, x.dtype)],
    _softmax,
    vjp_rule=_times_jacobian,
    batch=lambda x, *, axes: softmax_p(x, axes=after_batch_dim(axes)),
    jvp_rule=_times_jacobian,
)


def _log_partition(x: Value, *, axes: Axes) -> list[Value]:
    top = _top(x, axes)
    shifted = _less(x, top, axes)
    # The greatest terms are 1. Counting them apart keeps the digits of terms far smaller.
    ones = cast(shifted.eq(0), x.dtype)
    return [top, log1p(sum_p(exp(shifted) - ones, axes=axes) + (sum_p(ones, axes=axes) - 1))]


def _wins(log_probability: Value) -> Value:
    return log_probability > math.log(_WINNING)


def _log_probabilities(x: Value, top: Value, rest: Value, axes: Axes) -> Value:
    return _less(_less(x, top, axes), rest, axes)


def _log_partition_jvp(tangents: Values, outs: Values, x: Value, *, axes: Axes) -> Derivatives:
    (t,), (top, rest) = tangents, outs
    logs = _log_probabilities(x, top, rest, axes)
    wins = _wins(logs)
    d_top = _at_winner(t, wins, axes)
    return [d_top, sum_p(select(wins, 0, mul_no_nan(exp(logs), _less(t, d_top, axes))), axes=axes)]


def _log_partition_vjp(
    cotangents: Derivatives, outs: Values, wanted: Flags, x: Value, *, axes: Axes
) -> Derivatives:
    top, rest = outs
    d_top, d_rest = (g or full(top.shape, 0, x.dtype, x.device) for g in cotangents)
    logs = _log_probabilities(x, top, rest, axes)
    of_winner = spread(d_top + mul_no_nan(d_rest, expm1(-rest)), x.shape, axes)
    return [select(_wins(logs), of_winner, mul_no_nan(spread(d_rest, x.shape, axes), exp(logs)))]


log_partition_p: Composite = Composite(
    "log_partition",
    lambda x, *, axes: [sum_p.abstract_eval(x, axes=axes)] * 2,
    _log_partition,
    vjp_rule=_log_partition_vjp,
    batch=lambda x, *, axes: log_partition_p(x, axes=after_batch_dim(axes)),
    jvp_rule=_log_partition_jvp,
)


class LogPartition(NamedTuple):
    """`log(sum(exp(x)))` in two terms. Adding them would round away the digits of the second."""

    #: The greatest score. It has the derivative of the winner's, and none if there is no winner.
    top: Value
    rest: Value

    @property
    def has_winner(self) -> Value:
        return _wins(-self.rest)

    def spread(self, shape: Shape, axes: Axes) -> LogPartition:
        return LogPartition(*(spread(term, shape, axes) for term in self))

    def shifted(self, scores: Value) -> Value:
        """`scores - top`. The winner's is a constant zero, so no cotangents meet to cancel."""
        difference = scores - self.top
        return select(_wins(difference.detach() - self.rest.detach()), 0, difference)


def log_partition(x: Value, *axes: int) -> LogPartition:
    if not x.size:
        zeros = full_reduced(x, axes, 0)
        return LogPartition(zeros, zeros)
    return LogPartition(*log_partition_p.results(x, axes=axes))


def softmax(x: Value, *axes: int) -> Value:
    return softmax_p.results(x, axes=axes)[0] if x.size else x


def log_softmax(x: Value, *axes: int) -> Value:
    partition = log_partition(x, *axes).spread(x.shape, axes)
    return partition.shifted(x) - partition.rest
