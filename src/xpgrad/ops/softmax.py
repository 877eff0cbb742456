"""Softmax, a composite of primitives."""

from __future__ import annotations

from xpgrad.core.values import Value
from xpgrad.ops.elementwise import exp, log
from xpgrad.ops.reduction import max_p, spread, sum_p


def _shifted(x: Value, axis: int) -> Value:
    # The shift cancels out, so it needs no derivative.
    return x - spread(max_p(x.detach(), axes=(axis,)), x.shape, (axis,))


def softmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    terms = exp(_shifted(x, axis))
    return terms * spread(1 / sum_p(terms, axes=(axis,)), x.shape, (axis,))


def log_softmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    shifted = _shifted(x, axis)
    return shifted - spread(log(sum_p(exp(shifted), axes=(axis,))), x.shape, (axis,))
