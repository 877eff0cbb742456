"""The incomplete beta function, its inverse, and Student's t, for shapes of any size."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad.compiler.lowerings.special.erf import erfcinv
from xpgrad.compiler.lowerings.special.gamma import log_factorial, log_peak
from xpgrad.compiler.lowerings.special.iteration import continued_fraction, halley, series
from xpgrad.compiler.lowerings.special.tails import Tails, divergence, is_positive
from xpgrad.compiler.lowerings.special.zeta import drop
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.core.dtypes import bool_
from xpgrad.ops.special.incomplete_beta import FAR_ODDS
from xpgrad.ops.special.numerics import piecewise
from xpgrad.ops.special.zeta import BERNOULLI, LARGE

#: If both shapes are larger, a saddle-point formula errs by less than the rounding of x does.
_HUGE_SHAPE = 1e8
#: With more degrees of freedom, Student's t is the normal distribution, to rounding.
_NORMAL_FREEDOM = 1e23
#: Beyond these log odds x would be subnormal, and the logarithm of its tail is a straight line.
_MOST_LOG_ODDS = 708


def _log_front(m: Math, p: Expr, q: Expr) -> Expr:
    """-log(p beta(p, q)) for p up to one, from terms that all have p as a factor."""
    # gammaln(q + p) - gammaln(q), by stepping up to where Stirling's formula holds.
    growth, end = p / (q + 1), q + LARGE
    for k in range(2, LARGE):
        growth = m.multiply_add(1 + growth, p / (q + k), growth)
    rests = sum(value / (n * (n - 1)) * drop(end, n - 1, p) for n, value in BERNOULLI.items())
    rise = (end - 0.5) * m.log1p(p / end) + p * (m.log(end + p) - 1) - rests
    return rise - m.log1p(growth) - m.log1p(p / q) - log_factorial(m, p)


def _fraction(b: ProcedureBuilder, p: Expr, q: Expr, x: Expr, y: Expr, excess: Expr) -> Expr:
    """The lower tail over its slope, by the even part of the usual continued fraction.

    As DiDonato and Morris write it, in terms of `excess`, nothing cancels for large shapes.
    """

    def terms(n: Expr) -> tuple[Expr, Expr]:
        odd = p + (2 * n - 1)
        share = n * ((q - n) * x) / odd
        numerator = share * (p + (n - 1)) * ((p + q + (n - 1)) * x / odd)
        return numerator, n + share + (p + n) / (odd + 2) * (excess + 1 + n * (1 + y))

    return continued_fraction(b, p / (p + 1) * (excess + 1), terms)


def _saddle_point(m: Math, p: Expr, q: Expr, excess: Expr, distance: Expr) -> Expr:
    """The lower tail near the mean, by Lugannani and Rice's formula to first order in `excess`."""
    deviation = m.sqrt(p * (q / (p + q)))
    skew = (1 / p - 1 / q) / 3 + excess * (1 / p / p + 1 / p / q + 1 / q / q) / 12
    normal = m.erfc(m.copysign(m.sqrt(distance), excess)) / 2
    return normal + m.exp(-distance) / math.sqrt(2 * math.pi) * deviation * skew


def _tails(b: ProcedureBuilder, p: Expr, q: Expr, x: Expr, y: Expr) -> Tails:
    """For the shapes p and q. y is 1 - x, with digits of its own."""
    m, both = b.math, p + q
    peak = log_peak(m, m.minimum(p, q)) + (log_peak(m, m.maximum(p, q)) - log_peak(m, both))
    excess = p * y - q * x  # How far x is below the mean, times p + q.
    is_lower = excess > x - y  # Elsewhere the mirror image converges faster.
    p, q = m.where(is_lower, p, q), m.where(is_lower, q, p)
    x, y = m.where(is_lower, x, y), m.where(is_lower, y, x)
    excess = m.where(is_lower, excess, -excess)

    def of_small_shape() -> list[Expr]:
        """Every term has the shape as a factor, so the other tail keeps its digits too."""
        front = p * m.log(x) + _log_front(m, p, q)
        rest = p * series(b, lambda n: (n - q) * x / n, lambda n: p + n)
        return [front + m.log1p(rest), front + m.log(p) + q * m.log1p(-x)]

    def otherwise() -> list[Expr]:
        distance = divergence(m, p, both * x, -excess) + divergence(m, q, both * y, excess)
        log_slope = peak - distance
        (log_tail,) = b.branch(
            (m.minimum(p, q) > _HUGE_SHAPE) & (distance < 0.5),
            lambda: [m.log(_saddle_point(m, p, q, excess, distance))],
            lambda: [log_slope + m.log(_fraction(b, p, q, x, y, excess))],
        )
        return [log_tail, log_slope]

    return Tails(is_lower, *b.branch(p < 1, of_small_shape, otherwise))


def _inside(m: Math, p: Expr, q: Expr, x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """Whether the operands are in the interior of the domain, and harmless ones if not."""
    inside = (p > 0) & (q > 0) & (p + q < math.inf) & (x > 0) & (x < 1)
    return inside, m.where(inside, p, 1), m.where(inside, q, 1), m.where(inside, x, 0.5)


def tail(b: ProcedureBuilder, p: Expr, q: Expr, x: Expr, *, upper: bool) -> Expr:
    m = b.math
    inside, *shapes, point = _inside(m, p, q, x)
    chance = _tails(b, shapes[0], shapes[1], point, 1 - point).chance(m.constant(not upper, bool_))
    is_limit = (p >= 0) & (q >= 0) & (x >= 0) & (x <= 1) & ((p != q) | is_positive(p))
    is_above_all = m.where((p == 0) | (q == math.inf), x > 0, x == 1)
    return piecewise(
        m,
        (inside, chance),
        (is_limit, m.cast(~is_above_all if upper else is_above_all, x.dtype)),
        otherwise=m.constant(math.nan, x.dtype),
    )


def _log_odds(b: ProcedureBuilder, p: Expr, q: Expr, chance: Expr, start: Expr) -> Expr:
    """Those of the x at which the lower tail is `chance`. `start` is a guess at them."""
    m, lower = b.math, chance <= 0.5
    target = m.log(m.minimum(chance, 1 - chance))

    def bounded(u: Expr) -> Expr:
        return m.maximum(m.minimum(u, _MOST_LOG_ODDS), -_MOST_LOG_ODDS)

    def local_shape(u: Expr) -> tuple[Expr, Expr, Expr]:
        """In the log odds, the logarithm of either tail is concave."""
        x, y = m.sigmoid(bounded(u)), m.sigmoid(-bounded(u))
        tails = _tails(b, p, q, x, y)
        found = tails.log_chance(lower)
        slope = m.exp(tails.log_slope - found)
        slope = m.where(lower, slope, -slope)
        return found - target, slope, p * y - q * x - slope

    return halley(b, bounded(start), local_shape, lambda u, change: bounded(u) + change)


def _rough_log_odds(m: Math, p: Expr, q: Expr, chance: Expr) -> Expr:
    # -log x has about this mean and variance, and an exponential tail with the rate p.
    depth = -m.log(chance)
    return -m.log(m.expm1(m.log1p(q / p) + m.sqrt(2 * depth * (q / (p + q)) / p) + depth / p))


def betaincinv(b: ProcedureBuilder, p: Expr, q: Expr, y: Expr) -> Expr:
    m = b.math
    at_an_end = (p > 0) & (q > 0) & ((y == 0) | (y == 1))
    inside, p, q, chance = _inside(m, p, q, y)
    below, above = _rough_log_odds(m, p, q, chance), -_rough_log_odds(m, q, p, 1 - chance)
    root = m.sigmoid(_log_odds(b, p, q, chance, m.where(chance <= 0.5, below, above)))
    return m.where(inside, root, m.where(at_an_end, m.abs(y), math.nan))


def stdtr(b: ProcedureBuilder, df: Expr, t: Expr) -> Expr:
    m, size = b.math, b.math.abs(t)
    odds = m.minimum(t / df * t, FAR_ODDS)
    inside = (df > 0) & (df < _NORMAL_FREEDOM) & (odds > 0)
    shape, half = m.where(inside, df / 2, 1), m.constant(0.5, t.dtype)
    odds = m.where(inside, odds, 1)
    tails = _tails(b, shape, half, 1 / (1 + odds), odds / (1 + odds))
    # Further out, the tails fall as a plain power. Its base is a root, so as not to underflow.
    base = m.sqrt(m.sqrt(FAR_ODDS * df)) / m.sqrt(size)
    fall = m.where(odds < FAR_ODDS, 1, m.pow(base, 2 * df))
    both_tails = piecewise(
        m,
        (inside, tails.chance(m.constant(True, bool_)) * fall),
        (df > 0, m.erfc(size * math.sqrt(0.5))),
        otherwise=m.constant(math.nan, t.dtype),
    )
    return m.where(t < 0, both_tails / 2, 1 - both_tails / 2)


def stdtrit(b: ProcedureBuilder, df: Expr, p: Expr) -> Expr:
    m = b.math
    both_tails = 2 * m.minimum(p, 1 - p)
    normal = math.sqrt(2) * m.abs(erfcinv(m, both_tails))
    inside, shape, half, chance = _inside(m, df / 2, m.constant(0.5, p.dtype), both_tails)
    # (df - 1/2) log(1 + t² / df) is close to the square of a normal variable.
    start = -m.log(m.expm1(normal * normal / m.maximum(df - 0.5, df / 2)))
    log_odds = _log_odds(b, shape, half, chance, start)
    # With very few degrees of freedom, even the quartiles are out where the tail is a plain power.
    far = (m.log(chance) - _log_front(m, shape, half)) / shape
    log_odds = m.where((shape < 1) & (far < -_MOST_LOG_ODDS / 2), far, log_odds)
    size = piecewise(
        m,
        (inside & (df < _NORMAL_FREEDOM), m.exp((m.log(df) - log_odds) / 2)),
        (df > 0, normal),
        otherwise=m.constant(math.nan, p.dtype),
    )
    return m.where(p < 0.5, -size, size)
