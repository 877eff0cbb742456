"""The regularised incomplete gamma functions and their inverses."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import Ratio, absolute, exp, expm1, log, mul_no_nan, select, sqrt
from xpgrad.ops.special import temme
from xpgrad.ops.special.entropy import divergence, kl_div_p, log_ratio
from xpgrad.ops.special.gamma import gammaln, log_peak
from xpgrad.ops.special.numerics import any_nan, continued_fraction, newton, piecewise, series
from xpgrad.ops.special.primitive import Iterative, is_probability, is_shape, within
from xpgrad.ops.special.quadrature import tail_integral
from xpgrad.ops.special.zeta import LARGE, digamma, digamma_rest


def _log_tails(xp: Any, a: Native, x: Native, log_front: Native) -> tuple[Native, Native]:
    """The logarithms of both tails, given that of x^a e^-x / gamma(a). All must be finite."""
    distance = divergence(xp, a, x)
    central = temme.applies(a, distance)
    left = xp.where(central, x < a, x < a + 1)
    # Each method gets an argument at which it ends at once where another applies.
    small, large = xp.where(left & ~central, x, 0.0), xp.where(left | central, 1e3 * (a + 1), x)
    terms = ((n * (a - n), large - a + (2 * n + 1)) for n in itertools.count(1))
    lower = series(xp, lambda n: small / (a + n)) / a
    upper = 1 / continued_fraction(xp, large - a + 1, terms)
    direct = log_front + xp.log(xp.where(left, lower, upper))
    if xp.any(central):
        direct = xp.where(central, temme.log_tail(xp, a, x, distance), direct)
    other = xp.log1p(-xp.exp(xp.minimum(direct, xp.zeros_like(x))))
    return xp.where(left, direct, other), xp.where(left, other, direct)


def _tail(xp: Any, a: Native, x: Native, *, upper: bool) -> Native:
    inside = (a > 0) & (x > 0) & xp.isfinite(a) & xp.isfinite(x)
    shape, point = xp.where(inside, a, 1.0), xp.where(inside, x, 1.0)
    tails = _log_tails(xp, shape, point, shape * xp.log(point) - point - xp.gammaln(shape))
    return piecewise(
        xp,
        (inside, xp.exp(tails[upper])),
        (any_nan(xp, a, x) | (a < 0) | (x < 0) | (a == x), math.nan),
        otherwise=xp.astype(x < a if upper else x > a, x.dtype),
    )


def _inverse(xp: Any, a: Native, p: Native, *, upper: bool) -> Native:
    inside = (p > 0) & (p < 1)
    shape, chance = xp.where(inside, a, 1.0), xp.where(inside, p, 0.5)
    right = chance < 0.5 if upper else chance > 0.5
    target, log_gamma = xp.log(xp.minimum(chance, 1 - chance)), xp.gammaln(shape)

    def step(log_x: Native) -> Native:
        """In log x, the logarithm of either tail is concave."""
        x = xp.exp(log_x)
        log_front = shape * log_x - x - log_gamma
        log_lower, log_upper = _log_tails(xp, shape, x, log_front)
        log_tail = xp.where(right, log_upper, log_lower)
        change = (log_tail - target) * xp.exp(log_tail - log_front)
        return xp.where(right, -change, change)

    beyond = shape + xp.sqrt(-2 * shape * target) - target  # A bound on the upper tail.
    root = xp.exp(newton(xp, xp.log(xp.where(right, beyond, shape)), step))
    return piecewise(
        xp,
        (inside, root),
        (p == float(upper), 0.0),
        (p == float(not upper), math.inf),
        otherwise=xp.full_like(p, math.nan),
    )


def power_and_log(x: Value, log_x: Value, exponent: Value) -> tuple[Value, Value]:
    """x^exponent as a factor and the logarithm of another.

    Only a logarithm avoids overflow, and only a power has the right derivatives at zero.
    """
    zero = x.eq(0)
    return select(zero, x, 1) ** exponent, exponent * select(zero, 0, log_x)


def log_kernel(a: Value, x: Value) -> Value:
    """The logarithm of x^a e^-x / gamma(a), without terms that grow with `a` and then cancel."""
    return log_peak(a) - kl_div_p(a, x)


def _density(a: Value, x: Value) -> Value:
    log_x = log(x)
    factor, logarithm = power_and_log(x, log_x, a - 1)
    is_large = (a >= LARGE) & (x > 0)
    logarithm = select(is_large, log_kernel(a, x) - log_x, logarithm - x - gammaln(a))
    return select(x.eq(math.inf), 0, mul_no_nan(factor, exp(logarithm)))


def _by_shape(a: Value, x: Value) -> Value:
    """The derivative of `gammainc` by `a`, as an integral over the logarithm of `x / a`."""

    def integrand(u: Value, a: Value, mean: Value, peak: Value) -> Value:
        return mul_no_nan(u - mean, exp(peak - a * (expm1(u) - u)))

    left, near = x < a + 1, 1 / (absolute(a - x) + sqrt(x))
    far = select(left, 1 / a, near)
    mean = select(a < LARGE, digamma(a) - log(a), -digamma_rest(a))
    slope = tail_integral(integrand, log_ratio(x, a), left, near, far, a, mean, log_peak(a))
    flat = x.eq(0) | x.eq(math.inf) | a.eq(math.inf)
    return within((a > 0) & (x >= 0), select(flat, 0, slope))


gammainc = Iterative(
    "gammainc",
    partial(_tail, upper=False),
    lambda a, x, y: _by_shape(a, x),
    lambda a, x, y: _density(a, x),
)
gammaincc = Iterative(
    "gammaincc",
    partial(_tail, upper=True),
    lambda a, x, y: -_by_shape(a, x),
    lambda a, x, y: -_density(a, x),
)


def _root_by_shape(a: Value, p: Value, x: Value) -> Ratio:
    return Ratio(-_by_shape(a, x), _density(a, x))


_gammaincinv = Iterative(
    "gammaincinv",
    partial(_inverse, upper=False),
    _root_by_shape,
    lambda a, p, x: Ratio(1, _density(a, x)),
)
_gammainccinv = Iterative(
    "gammainccinv",
    partial(_inverse, upper=True),
    _root_by_shape,
    lambda a, p, x: Ratio(-1, _density(a, x)),
)


# Libraries disagree outside the domain of the inverses, so they see only NaN there.


def gammaincinv(a: Value, p: Value) -> Value:
    return _gammaincinv(a, within(is_shape(a) & is_probability(p), p))


def gammainccinv(a: Value, p: Value) -> Value:
    return _gammainccinv(a, within(is_shape(a) & is_probability(p), p))
