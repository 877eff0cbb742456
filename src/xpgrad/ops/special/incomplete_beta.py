"""The regularised incomplete beta function, its inverse, and the t and F distributions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import (
    Ratio,
    absolute,
    exp,
    log,
    log1p,
    logaddexp,
    mul_no_nan,
    select,
    sigmoid,
    sign,
    sqrt,
)
from xpgrad.ops.special.beta import betaln
from xpgrad.ops.special.gamma import log_peak
from xpgrad.ops.special.incomplete_gamma import log_kernel, power_and_log
from xpgrad.ops.special.numerics import any_nan, continued_fraction, newton, piecewise
from xpgrad.ops.special.primitive import Iterative, Special, is_probability, is_shape, within
from xpgrad.ops.special.quadrature import tail_integral
from xpgrad.ops.special.zeta import LARGE, digamma_rise

#: Where t² / df is greater, the tail of Student's t is a plain power, and t² may overflow.
FAR_ODDS = 1e100


def _terms(a: Native, b: Native, x: Native) -> Iterator[tuple[Native, float]]:
    both, even = a + b, a
    for m in itertools.count():
        odd = even + 1
        yield -x * (a + m) / even * (both + m) / odd, 1.0
        even = odd + 1
        yield x * (m + 1) / even * (b - (m + 1)) / odd, 1.0


def _log_lower(xp: Any, a: Native, b: Native, x: Native, rest: Native, log_front: Native) -> Native:
    """The logarithm of betainc, given 1 - x and the logarithm of x^a (1 - x)^b / beta(a, b)."""
    left = x * (b + 1) < rest * (a + 1)  # Elsewhere the fraction of the mirror image is faster.
    a, b, x = xp.where(left, a, b), xp.where(left, b, a), xp.where(left, x, rest)
    direct = log_front - xp.log(a * continued_fraction(xp, xp.ones_like(x), _terms(a, b, x)))
    return xp.where(left, direct, xp.log1p(-xp.exp(xp.minimum(direct, xp.zeros_like(x)))))


def _inside(xp: Any, a: Native, b: Native, x: Native) -> tuple[Native, Native, Native, Native]:
    """Where the operands are in the interior of the domain, and harmless ones elsewhere."""
    inside = (a > 0) & (b > 0) & xp.isfinite(a + b) & (x > 0) & (x < 1)
    return inside, xp.where(inside, a, 1.0), xp.where(inside, b, 1.0), xp.where(inside, x, 0.5)


def _betainc(xp: Any, a: Native, b: Native, x: Native) -> Native:
    inside, p, q, point = _inside(xp, a, b, x)
    log_front = p * xp.log(point) + q * xp.log1p(-point) - xp.betaln(p, q)
    outside = any_nan(xp, a, b, x) | (a < 0) | (b < 0) | (x < 0) | (x > 1)
    return piecewise(
        xp,
        (inside, xp.exp(_log_lower(xp, p, q, point, 1 - point, log_front))),
        (outside | ((a == b) & ((a == 0) | xp.isinf(a))), math.nan),
        otherwise=xp.astype(xp.where((a == 0) | xp.isinf(b), x > 0, x == 1), x.dtype),
    )


def _betaincc(xp: Any, a: Native, b: Native, x: Native) -> Native:
    # One way rounds the result away from one, and the other x. The smaller of them suffers more.
    rest = 1 - xp.betainc(a, b, x)
    return xp.where((rest < x) & (1 - x < 1), xp.betainc(b, a, 1 - x), rest)


def _betaincinv(xp: Any, a: Native, b: Native, y: Native) -> Native:
    inside, p, q, chance = _inside(xp, a, b, y)
    mirrored = chance > 0.5
    p, q = xp.where(mirrored, q, p), xp.where(mirrored, p, q)
    target, log_beta = xp.log(xp.minimum(chance, 1 - chance)), xp.betaln(p, q)
    zero = xp.zeros_like(y)

    def step(log_odds: Native) -> Native:
        """In the log odds of x, the logarithm of the tail is concave."""
        log_x, log_rest = -xp.logaddexp(zero, -log_odds), -xp.logaddexp(zero, log_odds)
        log_front = p * log_x + q * log_rest - log_beta
        log_tail = _log_lower(xp, p, q, xp.exp(log_x), xp.exp(log_rest), log_front)
        return (log_tail - target) * xp.exp(log_tail - log_front)

    log_odds = newton(xp, xp.log(p / q), step)
    root = 1 / (1 + xp.exp(xp.where(mirrored, log_odds, -log_odds)))
    at_an_end = (a > 0) & (b > 0) & ((y == 0) | (y == 1))
    return xp.where(inside, root, xp.where(at_an_end, xp.abs(y), math.nan))


def _log_tail_factor(xp: Any, df: Native) -> Native:
    """Far out, both tails of Student's t are (sqrt(df) / t)^df over the exponential of this."""
    return xp.log(df / 2) + xp.betaln(df / 2, xp.full_like(df, 0.5))


def _stdtr(xp: Any, df: Native, t: Native) -> Native:
    half, odds = xp.full_like(t, 0.5), t / df * t
    log_power = df * (xp.log(df) / 2 - xp.log(xp.abs(t)))
    both_tails = piecewise(
        xp,
        (~(df > 0), math.nan),
        (xp.isinf(df), xp.erfc(xp.abs(t) * math.sqrt(0.5))),
        (odds > FAR_ODDS, xp.exp(log_power - _log_tail_factor(xp, df))),
        (odds < 1, xp.betaincc(half, df / 2, odds / (1 + odds))),
        otherwise=xp.betainc(df / 2, half, 1 / (1 + odds)),
    )
    return xp.where(t < 0, both_tails / 2, 1 - both_tails / 2)


def _stdtrit(xp: Any, df: Native, p: Native) -> Native:
    half, both_tails = xp.full_like(p, 0.5), 2 * xp.minimum(p, 1 - p)
    finite = xp.where(xp.isinf(df), 1.0, df)
    # These add up to one, and the smaller has more digits unless the tails have too few.
    x = xp.betaincinv(finite / 2, half, both_tails)
    rest = xp.betaincinv(half, finite / 2, 1 - both_tails)
    size = xp.sqrt(df * xp.where(rest < both_tails, rest / (1 - rest), (1 - x) / x))
    log_root = -(xp.log(both_tails) + _log_tail_factor(xp, df)) / df
    size = xp.where(2 * log_root > math.log(FAR_ODDS), xp.exp(log_root + xp.log(df) / 2), size)
    size = xp.where(df == math.inf, math.sqrt(2) * xp.erfcinv(both_tails), size)
    return xp.where(df > 0, xp.where(p < 0.5, -size, size), math.nan)


def _density(a: Value, b: Value, x: Value) -> Value:
    log_x, log_rest, n = log(x), log1p(-x), a + b
    left, log_left = power_and_log(x, log_x, a - 1)
    right, log_right = power_and_log(1 - x, log_rest, b - 1)
    # For large shapes those terms cancel. The other form needs both shapes to show in their sum.
    is_large = (a >= LARGE) & (b >= LARGE) & (n > a) & (n > b) & (x > 0) & (x < 1)
    kernels = log_kernel(a, n * x) + log_kernel(b, n * (1 - x)) - log_peak(n)
    logarithm = select(is_large, kernels - log_x - log_rest, log_left + log_right - betaln(a, b))
    return mul_no_nan(left * right, exp(logarithm))


def _log_t_density(df: Value, t: Value) -> Value:
    log_norm = betaln(df / 2, literal(0.5, df.dtype)) + log(df) / 2
    odds = t / df * t
    log_spread = select(odds > FAR_ODDS, 2 * log(absolute(t)) - log(df), log1p(odds))
    student = (df + 1) / 2 * log_spread + log_norm
    return -select(df.eq(math.inf), (t * t + math.log(2 * math.pi)) / 2, student)


def _t_density(df: Value, t: Value) -> Value:
    return exp(_log_t_density(df, t))


def _over_t_density(numerator: Value, df: Value, t: Value) -> Ratio:
    """By way of its root, whose derivative does not underflow in a heavy tail."""
    half = _log_t_density(df, t) / 2
    return Ratio(mul_no_nan(numerator, exp(-half)), exp(half))


def _by_first(a: Value, b: Value, log_odds: Value) -> Value:
    """The derivative of `betainc` by `a`, as an integral over the log odds of `x`."""

    def integrand(u: Value, a: Value, b: Value, mean: Value, log_beta: Value) -> Value:
        zero = literal(0, u.dtype)
        log_x, log_rest = -logaddexp(zero, -u), -logaddexp(zero, u)
        return mul_no_nan(log_x - mean, exp(a * log_x + b * log_rest - log_beta))

    x, rest = sigmoid(log_odds), sigmoid(-log_odds)
    left = x * (b + 1) < rest * (a + 1)
    near = 1 / (absolute(a * rest - b * x) + sqrt((a + b + 1) * x * rest))
    far, mean = 1 / select(left, a, b), -digamma_rise(a, b)
    slope = tail_integral(integrand, log_odds, left, near, far, a, b, mean, betaln(a, b))
    return within(is_shape(a) & is_shape(b), select(absolute(log_odds).eq(math.inf), 0, slope))


def _by_a(a: Value, b: Value, x: Value) -> Value:
    return _by_first(a, b, log(x) - log1p(-x))


def _by_b(a: Value, b: Value, x: Value) -> Value:
    return -_by_first(b, a, log1p(-x) - log(x))


def _by_freedom(df: Value, t: Value) -> Value:
    """The derivative of `stdtr` by `df`."""
    a, b = df / 2, literal(0.5, df.dtype)
    through_shape = sign(t) * _by_first(a, b, log(df) - 2 * log(absolute(t)))
    outer = -through_shape / 4 - mul_no_nan(t, _t_density(df, t)) / (2 * df)
    # That has a kink at zero. Near it, two Gauss points integrate the derivative of the density.
    square = t * t / 3
    score = digamma_rise(a, b) - log1p(square / df) + (square - 1) / (df + square)
    inner = t * _t_density(df, t / math.sqrt(3)) * score / 2
    slope = select(square * (1 + 1 / df) < 1e-7, inner, outer)
    return within(df > 0, select(df.eq(math.inf) & t.eq(t), 0, slope))


betainc = Iterative(
    "betainc",
    _betainc,
    lambda a, b, x, y: _by_a(a, b, x),
    lambda a, b, x, y: _by_b(a, b, x),
    lambda a, b, x, y: _density(a, b, x),
)
betaincc = Iterative(
    "betaincc",
    _betaincc,
    lambda a, b, x, y: -_by_a(a, b, x),
    lambda a, b, x, y: -_by_b(a, b, x),
    lambda a, b, x, y: -_density(a, b, x),
)
betaincinv_p = Iterative(
    "betaincinv",
    _betaincinv,
    lambda a, b, y, x: Ratio(-_by_a(a, b, x), _density(a, b, x)),
    lambda a, b, y, x: Ratio(-_by_b(a, b, x), _density(a, b, x)),
    lambda a, b, y, x: Ratio(1, _density(a, b, x)),
)
stdtr = Iterative(
    "stdtr", _stdtr, lambda df, t, p: _by_freedom(df, t), lambda df, t, p: _t_density(df, t)
)
stdtrit = Iterative(
    "stdtrit",
    _stdtrit,
    lambda df, p, t: _over_t_density(-_by_freedom(df, t), df, t),
    lambda df, p, t: _over_t_density(literal(1, t.dtype), df, t),
)


def betaincinv(a: Value, b: Value, y: Value) -> Value:
    # Libraries disagree outside the domain, so they see only NaN there.
    return betaincinv_p(a, b, within(is_shape(a) & is_shape(b) & is_probability(y), y))


def _f_tail(near: Special, far: Special, dfn: Value, dfd: Value, x: Value) -> Value:
    odds = within(is_shape(dfn) & is_shape(dfd) & (x >= 0), dfn * x / dfd)
    # Of the two shares that add up to one, the smaller has more digits.
    small = near(dfn / 2, dfd / 2, odds / (1 + odds))
    return select(odds < 1, small, far(dfd / 2, dfn / 2, 1 / (1 + odds)))


def fdtr(dfn: Value, dfd: Value, x: Value) -> Value:
    return _f_tail(betainc, betaincc, dfn, dfd, x)


def fdtrc(dfn: Value, dfd: Value, x: Value) -> Value:
    return _f_tail(betaincc, betainc, dfn, dfd, x)
