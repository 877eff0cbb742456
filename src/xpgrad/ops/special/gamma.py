"""The gamma function, its logarithm, its reciprocal and its derivatives."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import log, mul_no_nan, remainder, round_even, select, sin
from xpgrad.ops.special.numerics import piecewise, polynomial
from xpgrad.ops.special.primitive import Special
from xpgrad.ops.special.zeta import BERNOULLI, LARGE, digamma, hurwitz, positive_zeta

_EULER = 0.5772156649015329
#: The Taylor series of gammaln at two.
_AT_TWO = [0.0, 1 - _EULER, *((-1) ** k * positive_zeta(k, 2.0) / k for k in range(2, 28))]


def stirling_rest(x: Any) -> Any:
    """What Stirling's formula lacks of gammaln."""
    return polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in BERNOULLI.items()]) / x


def _small_gammaln(xp: Any, x: Native) -> Native:
    # Stepping to two, and not up to where Stirling's formula holds, keeps the zeros sharp.
    whole = xp.round(x)
    z, steps = x - whole, xp.ones_like(x)
    for k in range(2, LARGE):
        if not xp.any(goes_on := whole > k):
            break
        steps = xp.where(goes_on, steps * (z + k), steps)
    below = -xp.log1p(z) - xp.where(whole == 0, xp.log(x), 0.0)
    return polynomial(z, _AT_TWO) + xp.where(whole < 2, below, xp.log(steps))


def _large_gammaln(xp: Any, x: Native) -> Native:
    return (x - 0.5) * (xp.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_rest(x)


def _gammaln(xp: Any, x: Native) -> Native:
    size = xp.abs(x)
    positive = _small_gammaln(xp, size)
    if xp.any(is_large := size >= LARGE):
        positive = xp.where(is_large, _large_gammaln(xp, size), positive)
    sine = xp.abs(xp.sin(math.pi * (x - xp.round(x))))
    reflected = math.log(math.pi) - xp.log(size) - xp.log(sine) - positive
    reflects = x < -(2.0**-60)  # Nearer zero the sign is lost in rounding, and a sine underflows.
    return piecewise(xp, (xp.isinf(x), x), (reflects, reflected), otherwise=positive)


def _gammasgn(xp: Any, x: Native) -> Native:
    floor = xp.floor(x)
    return piecewise(
        xp,
        (x >= 0, xp.copysign(xp.ones_like(x), x)),
        (x == floor, math.nan),
        otherwise=1 - 2 * (floor - 2 * xp.floor(floor / 2)),
    )


def _gamma(xp: Any, x: Native) -> Native:
    size = xp.exp(xp.gammaln(x))
    return xp.gammasgn(x) * xp.where(x == xp.floor(x), xp.round(size), size)


gammaln = Special("gammaln", _gammaln, lambda x, y: digamma(x))
gammasgn = Special("gammasgn", _gammasgn)
gamma = Special("gamma", _gamma, lambda x, y: y * digamma(x))
#: The derivative of a quotient would pass through the square of gamma, which overflows.
_over_gamma = Special(
    "over_gamma", lambda xp, x: 1 / xp.gamma(x), lambda x, y: -mul_no_nan(y, digamma(x))
)


def log_peak(a: Value) -> Value:
    """The logarithm of a^a e^-a / gamma(a), in which the large terms cancel."""
    large = log(a / (2 * math.pi)) / 2 - stirling_rest(a)
    return select(a < LARGE, a * (log(a) - 1) - gammaln(a), large)


def polygamma(n: Value, x: Value) -> Value:
    sign = 2 * remainder(n, literal(2, n.dtype)) - 1
    whole = sign.eq(1) | sign.eq(-1)
    higher = select(whole, sign, math.nan) * gamma(n + 1) * hurwitz(n + 1, x)
    return select(n.eq(0), digamma(x), higher)


def is_pole(x: Value) -> Value:
    return (x <= 0) & x.eq(round_even(x))


def sin_pi(x: Value) -> Value:
    whole = round_even(x)
    return sin(math.pi * (x - whole)) * (1 - 2 * remainder(whole, literal(2, x.dtype)))


def rgamma(x: Value) -> Value:
    # The reflection formula is smooth where gamma has its poles.
    return select(x < 0.5, mul_no_nan(sin_pi(x) / math.pi, gamma(1 - x)), _over_gamma(x))
