"""The incomplete gamma functions and their inverses, in a bounded number of steps for any shape."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, polynomial
from xpgrad.compiler.lowerings.special.erf import positive_erfcx
from xpgrad.compiler.lowerings.special.gamma import log_factorial, log_peak, positive_gammaln
from xpgrad.compiler.lowerings.special.iteration import continued_fraction, halley, series
from xpgrad.compiler.lowerings.special.tails import Tails, divergence, is_positive
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.core.dtypes import bool_
from xpgrad.ops.special import temme
from xpgrad.ops.special.numerics import piecewise


def _tails(b: ProcedureBuilder, a: Expr, x: Expr) -> Tails:
    m = b.math
    distance = divergence(m, a, x, x - a)
    log_slope = log_peak(m, a) - distance
    is_central = temme.applies(a, distance)
    is_lower = m.where(is_central, x < a, (x - a < 1) | (x < 2))

    def uniform() -> list[Expr]:
        eta = m.copysign(m.sqrt(2 * distance / a), x - a)
        rest = m.constant(0, a.dtype)
        for row in reversed(temme.coefficients()):
            rest = m.multiply_add(rest, 1 / a, polynomial(eta, row))
        rest = m.where(is_lower, -rest, rest) / (math.sqrt(2 * math.pi) * m.sqrt(a))
        return [m.log(positive_erfcx(m.sqrt(distance)) / 2 + rest) - distance]

    def lower_of_small_shape() -> list[Expr]:
        """Every term has the shape as a factor, so the upper tail keeps its digits too."""
        rest = a * series(b, lambda n: -x / n, lambda n: a + n)
        return [a * m.log(x) - log_factorial(m, a) + m.log1p(rest)]

    def lower() -> list[Expr]:
        return [log_slope + m.log((1 + series(b, lambda n: x / (a + n))) / a)]

    def upper() -> list[Expr]:
        first = x - a + 1
        fraction = continued_fraction(b, first, lambda n: (n * (a - n), first + 2 * n))
        return [log_slope + m.log(fraction)]

    def outer() -> list[Expr]:
        return b.branch(is_lower, lambda: b.branch(a < 1, lower_of_small_shape, lower), upper)

    return Tails(is_lower, b.branch(is_central, uniform, outer)[0], log_slope)


def tail(b: ProcedureBuilder, a: Expr, x: Expr, *, upper: bool) -> Expr:
    m = b.math
    inside = is_positive(a) & is_positive(x)
    tails = _tails(b, m.where(inside, a, 1), m.where(inside, x, 1))
    return piecewise(
        m,
        (inside, tails.chance(m.constant(not upper, bool_))),
        ((a >= 0) & (x >= 0) & (a != x), m.cast(x < a if upper else x > a, x.dtype)),
        otherwise=m.constant(math.nan, x.dtype),
    )


def inverse(b: ProcedureBuilder, a: Expr, p: Expr, *, upper: bool) -> Expr:
    m = b.math
    inside = (p > 0) & (p < 1)
    a, chance = m.where(inside, a, 1), m.where(inside, p, 0.5)
    lower = chance >= 0.5 if upper else chance <= 0.5
    target = m.log(m.minimum(chance, 1 - chance))

    def local_shape(x: Expr) -> tuple[Expr, Expr, Expr]:
        """In log x, the logarithm of either tail is concave."""
        tails = _tails(b, a, x)
        found = tails.log_chance(lower)
        slope = m.exp(tails.log_slope - found)
        slope = m.where(lower, slope, -slope)
        return found - target, slope, a - x - slope

    # Bounds on the tails put the start beyond the root, from where the steps come in steadily.
    spread = m.sqrt(a) * m.sqrt(-2 * target)
    by_power = m.exp((target + m.where(a < 1, log_factorial(m, a), positive_gammaln(m, 1 + a))) / a)
    start = m.where(lower, m.maximum(m.minimum(by_power, a), a - spread), a + spread - target)
    root = halley(b, start, local_shape, lambda x, change: x * m.exp(change))
    return piecewise(
        m,
        (inside, root),
        (p == float(upper), 0),
        (p == float(not upper), math.inf),
        otherwise=m.constant(math.nan, p.dtype),
    )
