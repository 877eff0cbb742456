"""The derivatives of gammaln: digamma, and Hurwitz's zeta function at whole orders."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from numpy.polynomial.polynomial import polyder, polymul

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.compiler.lowerings.special.gamma import NEAR_POLE, sine
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.ops.special.numerics import piecewise
from xpgrad.ops.special.zeta import BERNOULLI, LARGE, digamma_rest, euler_maclaurin

#: The positive zero of digamma, less one, as a sum.
_ZERO = 0.46163214496836236, -1.5522348162858677e-17
#: digamma(x) x / (x - zero) for x from 1 to 2, in x - 3/2. It interpolates at Chebyshev's nodes,
#: by `mpmath.chebyfit`.
_DIGAMMA = (
    *(1.4265838140477494, 0.315614744109642, -0.06281369492028008),
    *(0.017935099659936202, -0.005921836374555441, 0.002105524543932196),
    *(-0.0007808823636548008, 0.0002971387135965835, -0.00011492419795785276),
    *(4.4924967963555466e-05, -1.7687223169837115e-05, 7.00085274570018e-06),
    *(-2.778815077217573e-06, 1.0900440594791301e-06, -4.343344704424389e-07),
    *(2.086174950945902e-07, -8.330017764155427e-08),
)


def _cotangent(m: Math, x: Expr) -> Expr:
    """pi cot(pi x)"""
    z = x - m.round(x)
    return math.pi * sine(0.5 - m.abs(z)) / sine(z)


def _positive_digamma(m: Math, x: Expr) -> Expr:
    whole = m.floor(x)
    t = x - whole
    # The steps from 1 + t to x add reciprocals. They share a denominator, since dividing is slow.
    above, below = (t - _ZERO[0] - _ZERO[1]) * polynomial(t - 0.5, _DIGAMMA), 1 + t
    above, below = m.where(x < 1, above * x - below, above), m.where(x < 1, below * x, below)
    for k in range(1, LARGE - 1):
        above = m.where(whole > k, m.multiply_add(above, t + k, below), above)
        below = m.where(whole > k, below * (t + k), below)
    return m.where(x < LARGE, above / below, m.log(x) - digamma_rest(x))


def digamma(m: Math, x: Expr) -> Expr:
    positive = _positive_digamma(m, m.where(x < 0, 1 - x, x))
    return piecewise(
        m,
        (m.abs(x) < NEAR_POLE, -1 / x),
        (x > 0, positive),
        (x == m.floor(x), math.nan),
        otherwise=positive - _cotangent(m, x),
    )


def power(x: Expr, n: int) -> Expr:
    """x ** n by squaring, for n from one."""
    if n == 1:
        return x
    half = power(x, n // 2)
    return half * half * x if n % 2 else half * half


def drop(x: Expr, n: int, step: Expr) -> Expr:
    """x^-n - (x + step)^-n, as a sum of terms that all have one sign."""
    near, far = 1 / x, 1 / (x + step)
    total = term = step * far * near
    for _ in range(n - 1):
        term = term * far
        total = x.math.multiply_add(total, near, term)
    return total


def _whole_line(m: Math, s: int, q: Expr) -> Expr:
    """The sum of (q + k)^-s over all integers k.

    For s = 1 it is u = pi cot(pi q). Each next one is a derivative of the last, and u' = -pi² - u².
    """
    coefficients = np.array([0.0, 1.0])
    for n in range(1, s):
        coefficients = polymul(polyder(coefficients), [math.pi**2, 0, 1]) / n
    u = _cotangent(m, q)
    even = polynomial(u * u, coefficients[s % 2 :: 2].tolist())
    return even * u if s % 2 else even


def _is_pole(m: Math, q: Expr) -> Expr:
    is_whole: Expr = q == m.floor(q)
    return (q <= 0) & is_whole


def hurwitz(m: Math, q: Expr, *, order: int) -> Expr:
    if order == 1:
        return m.constant(math.inf, q.dtype)
    start = m.where(q < 0, 1 - q, q)
    integral = power(1 / (start + LARGE), order - 1) / (order - 1)
    positive: Expr = euler_maclaurin(order, start, lambda x, n: power(1 / x, n)) + integral
    reflected = _whole_line(m, order, q) - (-1) ** order * positive
    return piecewise(m, (_is_pole(m, q), math.inf), (q < 0, reflected), otherwise=positive)


def zeta_drop(m: Math, q: Expr, step: Expr, *, order: int) -> Expr:
    end = q + LARGE
    integral = m.log1p(step / end) if order == 1 else drop(end, order - 1, step) / (order - 1)
    total: Expr = euler_maclaurin(order, q, partial(drop, step=step))
    return total + integral


def _positive_zeta(b: ProcedureBuilder, s: Expr, q: Expr) -> Expr:
    m, end = b.math, q + LARGE
    rest, rising = 1 / (s - 1) + 0.5 / end, s / end / end
    for n, bernoulli in BERNOULLI.items():
        rest = rest + bernoulli / math.factorial(n) * rising
        rising = rising * ((s + (n - 1)) / end) * ((s + n) / end)

    def add_term(k: Expr, total: Expr) -> list[Expr]:
        return [total + m.pow(q + m.cast(LARGE - 1 - k, q.dtype), -s)]

    return b.count(LARGE, add_term, rest * m.pow(end, 1 - s))[0]


def hurwitz_of_any_order(b: ProcedureBuilder, s: Expr, q: Expr) -> Expr:
    m = b.math
    positive = _positive_zeta(b, s, m.where(q < 0, q - m.floor(q), q))

    def with_negative_terms() -> list[Expr]:
        sign = m.pow(-1, s)
        whole_line = positive + sign * _positive_zeta(b, s, m.ceil(q) - q)
        return [whole_line - sign * _positive_zeta(b, s, 1 - q)]

    (total,) = b.branch(q < 0, with_negative_terms, lambda: [positive])
    return piecewise(m, (s < 1, math.nan), ((s == 1) | _is_pole(m, q), math.inf), otherwise=total)
