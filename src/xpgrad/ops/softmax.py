"""Softmax, a composite of primitives."""

from __future__ import annotations

from xpgrad.core.values import Value
from xpgrad.ops.elementwise import exp, log
from xpgrad.ops.reduction import max_p, spread, sum_p


def log_softmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    axes = (axis,)
    # The shift cancels out, so it needs no derivative.
    shifted = x - spread(max_p(x.detach(), axes=axes), x.shape, axes)
    return shifted - spread(log(sum_p(exp(shifted), axes=axes)), x.shape, axes)
