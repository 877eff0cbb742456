"""The gamma function and its logarithm, and the beta function.

The first two step from a small argument to near two, and take Stirling's formula for a large one.
"""

from __future__ import annotations

import math
from typing import Any

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.ops.special import beta
from xpgrad.ops.special.gamma import stirling_rest
from xpgrad.ops.special.numerics import piecewise
from xpgrad.ops.special.zeta import LARGE

# These interpolate at Chebyshev's nodes for |z| up to one half, by `mpmath.chebyfit`.
#: gammaln(2 + z) / z
_LOG_NEAR_TWO = (
    *(0.42278433509846713, 0.3224670334241132, -0.06735230105319563),
    *(0.02058080842778338, -0.007385551028935545, 0.002890510330865901),
    *(-0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723),
    *(9.945761692157133e-05, -4.4923727564247656e-05, 2.050601970174762e-05),
    *(-9.45628851510172e-06, 4.3828545383846665e-06, -1.9743106888421067e-06),
    *(9.242852225162277e-07, -5.811277768921246e-07, 2.7475390051909663e-07),
)
#: (gamma(2 + z) - 1) / z
_NEAR_TWO = (
    *(0.42278433509846713, 0.41184033042643986, 0.08157691924708618),
    *(0.07424901075347107, -0.00026698206872352684, 0.01115404572113896),
    *(-0.0028526458226616367, 0.0021039332448517375, -0.0009195737908618189),
    *(0.0004903901012192666, -0.00024094226146193062, 0.00012165717113737426),
    *(-6.0784570721450784e-05, 3.0554308764876926e-05, -1.528532349856552e-05),
    *(7.2632956346064904e-06, -3.632840219648875e-06, 2.584210735300929e-06),
    -1.292282617558542e-06,
)

#: The Taylor series of sin(pi z) / (pi z), in z².
_SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]
#: Nearer zero, the pole is all that shows. The reflection formula would underflow there.
NEAR_POLE = 2.0**-60
#: Below this, gamma of a whole number is a float64, and a product gives it exactly.
_FIRST_INEXACT = 24
#: By here gamma has overflowed, and its reflection underflowed.
_OUT_OF_RANGE = 200


def sine(z: Expr) -> Expr:
    """sin(pi z) / pi, for |z| up to one half."""
    return z * polynomial(z * z, _SINC)


def _alternation(m: Math, whole: Expr) -> Expr:
    """(-1) ** whole"""
    return 1 - 2 * (whole - 2 * m.floor(whole / 2))


def _steps_to_two(m: Math, x: Expr, end: int) -> tuple[Expr, Expr, Expr]:
    """For x below `end`: z, the ratio of gamma(x) and gamma(2 + z), and whether x is below."""
    whole = m.round(x)
    z, product = x - whole, m.where(whole == 0, x * (1 + x), m.where(whole == 1, x, 1))
    for k in range(2, end):
        product = product * m.where(whole > k, z + k, 1)
    return z, product, whole < 2


def positive_gammaln(m: Math, x: Expr) -> Expr:
    z, product, is_below = _steps_to_two(m, x, LARGE)
    logarithm = m.log(m.where(x < LARGE, product, x))
    small = z * polynomial(z, _LOG_NEAR_TWO) + m.where(is_below, -logarithm, logarithm)
    large = (x - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_rest(x)
    return m.where(x < LARGE, small, large)


def log_factorial(m: Math, x: Expr) -> Expr:
    """gammaln(1 + x) for x from zero to one, with the digits that the sum would lose."""
    z = x - m.round(x)
    return z * polynomial(z, _LOG_NEAR_TWO) - m.log1p(m.where(z < 0, 0, z))


def log_peak(m: Math, a: Expr) -> Expr:
    """The logarithm of a^a e^-a / gamma(a), in which the large terms cancel."""
    large = (m.log(a) - math.log(2 * math.pi)) / 2 - stirling_rest(a)
    return m.where(a < LARGE, a * (m.log(a) - 1) - positive_gammaln(m, a), large)


def gammaln(m: Math, x: Expr) -> Expr:
    positive = positive_gammaln(m, m.abs(x))
    reflected = -m.log(m.abs(x * sine(x - m.round(x)))) - positive
    return piecewise(m, (x == -math.inf, x), (x < -NEAR_POLE, reflected), otherwise=positive)


def _factors(b: ProcedureBuilder, x: Expr) -> list[Expr]:
    """Two numbers whose product is gamma(x). They are in range where its reflection is."""
    m = b.math

    def small() -> list[Expr]:
        z, product, is_below = _steps_to_two(m, x, _FIRST_INEXACT)
        near_two = m.multiply_add(z, polynomial(z, _NEAR_TWO), 1)
        return [m.where(is_below, near_two / product, near_two * product), m.constant(1, x.dtype)]

    def large() -> list[Expr]:
        size = m.minimum(x, _OUT_OF_RANGE)
        root = m.pow(size, size / 2 - 0.25)
        growth = polynomial(stirling_rest(size), [1 / math.factorial(k) for k in range(7)])
        return [root, root * m.exp(-size) * (math.sqrt(2 * math.pi) * growth)]

    return b.branch(x < _FIRST_INEXACT, small, large)


def gamma(b: ProcedureBuilder, x: Expr) -> Expr:
    m = b.math
    (first, second), whole = _factors(b, m.abs(x)), m.round(x)

    def reflected() -> list[Expr]:
        y = _alternation(m, whole) / (-x * sine(x - whole) * first) / second
        return [m.where(x == whole, math.nan, y)]

    return b.branch(x < -NEAR_POLE, reflected, lambda: [m.copysign(first * second, x)])[0]


def over_gamma(b: ProcedureBuilder, x: Expr) -> Expr:
    return 1 / gamma(b, x)


def gammasgn(m: Math, x: Expr) -> Expr:
    floor = m.floor(x)
    return piecewise(
        m, (x >= 0, m.copysign(1, x)), (x == floor, math.nan), otherwise=_alternation(m, floor)
    )


class _Namespace:
    """What the generic algorithms for the beta function need, on scalars."""

    def __init__(self, builder: ProcedureBuilder) -> None:
        self._builder = builder

    def gammaln(self, x: Expr) -> Expr:
        return gammaln(self._builder.math, x)

    def betaln(self, p: Expr, q: Expr) -> Expr:
        return betaln(self._builder, p, q)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder.math, name)


def betaln(b: ProcedureBuilder, p: Expr, q: Expr) -> Expr:
    found: Expr = beta.betaln.algorithm(_Namespace(b), p, q)
    return found


def log_binom(b: ProcedureBuilder, p: Expr, q: Expr) -> Expr:
    found: Expr = beta.log_binom.algorithm(_Namespace(b), p, q)
    return found
