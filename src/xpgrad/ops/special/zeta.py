"""Hurwitz's zeta function, and the derivatives of `gammaln`, which are multiples of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import absolute, select
from xpgrad.ops.special.numerics import piecewise, polynomial
from xpgrad.ops.special.primitive import Special, unknown

#: The Bernoulli numbers, by index.
BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
BERNOULLI |= {14: 7 / 6, 16: -3617 / 510}
#: From here on, asymptotic series in those are exact to rounding.
LARGE = 10


def euler_maclaurin(s: Any, q: Any, power: Callable[[Any, Any], Any]) -> Any:
    """The sum of `power(q + k, s)` over all k from zero, less the integral from `q + LARGE` on.

    `power(x, s)` is x^-s, or a difference of such.
    """
    end, rising = q + LARGE, s
    rest = power(end, s) / 2
    for n, bernoulli in BERNOULLI.items():
        rest = rest + bernoulli / math.factorial(n) * rising * power(end, s + (n - 1))
        rising = rising * (s + (n - 1)) * (s + n)
    return sum((power(q + k, s) for k in reversed(range(LARGE))), rest)


def positive_zeta(s: Any, q: Any) -> Any:
    """The sum of (q + k)^-s over all k from zero."""
    return euler_maclaurin(s, q, lambda x, s: x**-s) + (q + LARGE) ** (1 - s) / (s - 1)


def _hurwitz(xp: Any, s: Native, q: Native) -> Native:
    # Libraries would step up from a negative q one term at a time, however far that is.
    total = xp.zeta(s, xp.where(q < 0, q - xp.floor(q), q))
    if xp.any(q < 0):
        sign = (-1.0) ** s
        whole_line = total + sign * xp.zeta(s, xp.ceil(q) - q)
        total = xp.where(q < 0, whole_line - sign * xp.zeta(s, 1 + xp.abs(q)), total)
    pole = (s == 1) | ((q <= 0) & (q == xp.floor(q)))
    return piecewise(xp, (s < 1, math.nan), (pole, math.inf), otherwise=total)


def _zeta_drop(xp: Any, s: Native, q: Native, step: Native) -> Native:
    if not xp.any(step != 0):
        return xp.zeros_like(step)

    def drop(x: Native, s: Native) -> Native:
        return -(x**-s) * xp.expm1(-s * xp.log1p(step / x))

    end = q + LARGE
    integral = xp.where(s == 1, xp.log1p(step / end), drop(end, s - 1) / (s - 1))
    return euler_maclaurin(s, q, drop) + integral


def digamma_rest(x: Any) -> Any:
    """`log(x) - digamma(x)`, for a large x."""
    return 0.5 / x + polynomial(1 / (x * x), [0.0, *(b / n for n, b in BERNOULLI.items())])


def _digamma(xp: Any, x: Native) -> Native:
    z = xp.where(x < 0, 1 - x, x)
    end = z + LARGE
    positive = xp.log(end) - digamma_rest(end) - sum(1 / (z + k) for k in range(1, LARGE)) - 1 / z
    reflected = positive - math.pi / xp.tan(math.pi * (x - xp.round(x)))
    return piecewise(xp, (x >= 0, positive), (x == xp.floor(x), math.nan), otherwise=reflected)


_BY_ORDER = unknown("the order of polygamma")

#: For a positive q alone. A backend supplies it to `hurwitz`, which has the derivative.
zeta = Special("zeta", lambda xp, s, q: positive_zeta(s, q), None, None)
hurwitz: Special = Special("hurwitz", _hurwitz, _BY_ORDER, lambda s, q, y: -s * hurwitz(s + 1, q))
#: `zeta(s, q) - zeta(s, q + step)`, for a positive q and a short step. It is finite at s = 1 too.
zeta_drop: Special = Special(
    "zeta_drop",
    _zeta_drop,
    _BY_ORDER,
    lambda s, q, step, y: -s * zeta_drop(s + 1, q, step),
    lambda s, q, step, y: s * hurwitz(s + 1, q + step),
)
digamma = Special("digamma", _digamma, lambda x, y: hurwitz(literal(2, x.dtype), x))


def digamma_rise(x: Value, step: Value) -> Value:
    """`digamma(x + step) - digamma(x)`, also where the two are nearly equal."""
    # Far out digamma is so flat that even a long step changes few of its digits.
    is_short = (absolute(step) < x / 8) | ((x > 100) & (step > 0) & (step < math.inf))
    short = zeta_drop(literal(1, x.dtype), select(is_short, x, 1), select(is_short, step, 0))
    return select(is_short, short, digamma(x + step) - digamma(x))
