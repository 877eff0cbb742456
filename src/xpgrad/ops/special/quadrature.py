"""Derivatives of a distribution function by its shapes, which have no closed form.

Each is the integral, over one tail, of that derivative of the density. The quadrature is written
in primitives, so it is the same on every device and can itself be differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xpgrad.core.values import Value
from xpgrad.ops.elementwise import exp, log, maximum, mul_no_nan, select
from xpgrad.ops.movement import broadcast, cast, iota, transfer
from xpgrad.ops.reduction import sum_p

_NODES = 128
#: Nodes lie `exp(t - exp(-t))` widths from the start. For this `t`, that is below rounding.
_FIRST = -3.7
#: Over this many widths, an exponential falls below rounding.
_REACH = 60


def tail_integral(
    integrand: Callable[..., Value],
    start: Value,
    left: Value,
    near: Value,
    far: Value,
    *args: Value,
) -> Value:
    """The integral of `integrand(u, *args)` from minus infinity to `start`, given that it is zero
    over the whole line. It is taken over the tail on the `left`, or else that on the right.

    The integrand must fall off there by about `1 / e` within the distance `near` at first, and
    within `far` in the end. Those only place the nodes, so they need no derivative.
    """
    shape, device = left.shape, left.device
    near, far = near.detach(), far.detach()
    step = (log(_REACH * maximum(near, far) / near) - _FIRST) / (_NODES - 1)
    width = select(left, -near, near)

    # A large array takes its nodes a few at a time, to bound the memory.
    count = _NODES if math.prod(shape) <= 4096 else 8
    each = (count, *shape)
    start, step, width, *others = (
        broadcast(transfer(x, device), each) for x in (start, step, width, *args)
    )

    def part(first: int) -> Value:
        t = (cast(iota(each, 0, device), step.dtype) + first) * step + _FIRST
        offset = width * exp(t - exp(-t))
        weight = offset * (1 + exp(-t)) * step
        return sum_p(mul_no_nan(weight, integrand(start + offset, *others)), axes=(0,))

    return -sum(map(part, range(count, _NODES, count)), part(0))
