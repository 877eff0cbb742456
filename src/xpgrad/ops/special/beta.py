"""The beta function and the binomial coefficient."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import exp, maximum, mul_no_nan, remainder, round_even, select
from xpgrad.ops.special.gamma import gamma, gammasgn, is_pole, rgamma, sin_pi, stirling_rest
from xpgrad.ops.special.numerics import piecewise
from xpgrad.ops.special.primitive import Special, within
from xpgrad.ops.special.zeta import LARGE, digamma_rise


def _betaln(xp: Any, a: Native, b: Native) -> Native:
    a, b = xp.minimum(a, b), xp.maximum(a, b)
    # Where a pole above the bar meets one below, the limit is the value at a mirror image.
    a = xp.where((a == xp.floor(a)) & (b == xp.floor(b)) & (b > 0) & (a + b <= 0), 1 - a - b, a)
    a, b = xp.minimum(a, b), xp.maximum(a, b)
    pole = ((a <= 0) & (a == xp.floor(a))) | ((b <= 0) & (b == xp.floor(b)))
    # For a large b, the two large terms cancel in Stirling's formula before they are rounded.
    rests = stirling_rest(b) - stirling_rest(a + b)
    large = a - (b - 0.5) * xp.log1p(a / b) - a * xp.log(a + b) + rests
    return xp.gammaln(a) + piecewise(
        xp,
        (pole, math.inf),
        (b == math.inf, -a * b),
        ((b >= LARGE) & (a + b >= LARGE), large),
        otherwise=xp.gammaln(b) - xp.gammaln(a + b),
    )


betaln = Special(
    "betaln",
    _betaln,
    lambda a, b, y: -digamma_rise(a, b),
    lambda a, b, y: -digamma_rise(b, a),
    work=700,
)
#: The logarithm of `binom(a + b, a)`.
log_binom = Special(
    "log_binom",
    lambda xp, a, b: -xp.betaln(a + 1, b + 1) - xp.log1p(a + b),
    lambda a, b, y: digamma_rise(a + 1, b),
    lambda a, b, y: digamma_rise(b + 1, a),
    work=700,
)


def beta(a: Value, b: Value) -> Value:
    # Near the origin the poles are taken out, or they would cancel in the mixed derivative.
    is_near = (a > 0) & (b > 0) & (a + b < 1)
    near = (1 / a + 1 / b) * exp(-log_binom(a, b))
    size = select(is_near, near, exp(betaln(a, b)))
    # Gamma has no sign at a pole. If beta is finite there, the other argument's parity gives it.
    pole = is_pole(a) | is_pole(b)
    odd = remainder(maximum(a, b), literal(2, a.dtype)).eq(1)
    negative = select(
        pole, odd & (size < math.inf), gammasgn(a) * gammasgn(b) * gammasgn(a + b) < 0
    )
    # At a zero, the logarithm has lost the derivative.
    zero = mul_no_nan(gamma(a) * gamma(b), rgamma(a + b))
    return select(is_pole(a + b) & ~pole, zero, select(negative, -size, size))


def binom(n: Value, k: Value) -> Value:
    low = select(k < n - k, k, n - k)
    direct = exp(log_binom(low, n - low))
    y = select(low < -0.5, sin_pi(low + 1) / math.pi * beta(n + 1, -low), direct)
    whole = n.eq(round_even(n))
    counts = whole & k.eq(round_even(k)) & (y < math.inf)
    return within(~whole | (n >= 0), y + select(counts, round_even(y) - y, 0).detach())
