"""Softmax and its logarithm, as composites whose backward passes keep one array and sum once."""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.core.composite import Composite
from xpgrad.core.multiple import Derivatives
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import exp, log, scale
from xpgrad.ops.linear import full
from xpgrad.ops.reduction import max_p, spread, sum_p


def less(x: Value, axis: int, *reduced: Value) -> Value:
    """`x` less each of some arrays in turn, which lack its `axis`."""
    for term in reduced:
        x = x - spread(term, x.shape, (axis,))
    return x


def _top(x: Value, axis: int) -> Value:
    # A shift by it cancels out, so it needs no derivative.
    return max_p(x.detach(), axes=(axis,))


def _softmax(x: Value, *, axis: int) -> list[Value]:
    terms = exp(less(x, axis, _top(x, axis)))
    return [terms * spread(1 / sum_p(terms, axes=(axis,)), x.shape, (axis,))]


def _softmax_back(
    cotangents: Derivatives, outs: Sequence[Value], wanted: Sequence[bool], x: Value, *, axis: int
) -> Derivatives:
    (g,), (y,) = cotangents, outs
    return [g and scale(y, less(g, axis, sum_p(scale(g, y), axes=(axis,))))]


softmax_p = Composite(
    "axis_softmax", lambda x, *, axis: [(x.shape, x.dtype)], _softmax, _softmax_back
)


def _log_partition(x: Value, shift: Value, *, axis: int) -> list[Value]:
    return [log(sum_p(exp(less(x, axis, shift)), axes=(axis,)))]


def _log_partition_back(
    cotangents: Derivatives,
    outs: Sequence[Value],
    wanted: Sequence[bool],
    x: Value,
    shift: Value,
    *,
    axis: int,
) -> Derivatives:
    (g,) = cotangents
    if g is None:
        return [None, None]
    shares = exp(less(x, axis, shift, *outs))
    return [scale(spread(g, x.shape, (axis,)), shares), -g if wanted[1] else None]


log_partition_p = Composite(
    "log_partition",
    lambda x, shift, *, axis: [(shift.shape, x.dtype)],
    _log_partition,
    _log_partition_back,
)


def log_partition(x: Value, axis: int) -> Sequence[Value]:
    """`log(sum(exp(x)))` in two terms: the greatest `x`, and the rest, with all the derivative.

    Adding them would round away the digits of the rest.
    """
    if not x.size:
        return [full(sum_p.infer(x, axes=(axis,))[0], 0, x.dtype, x.device)] * 2
    top = _top(x, axis)
    return top, *log_partition_p.results(x, top, axis=axis)


def softmax(x: Value, axis: int) -> Value:
    return softmax_p.results(x, axis=axis)[0] if x.size else x


def log_softmax(x: Value, axis: int) -> Value:
    return less(x, axis, *log_partition(x, axis))
