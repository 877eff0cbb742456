"""The gamma function and its relatives: its logarithm, its derivatives and the beta function."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import exp, maximum, remainder, round_even, scale, select, sin
from xpgrad.ops.special.numerics import piecewise, polynomial
from xpgrad.ops.special.primitive import Special, unknown, within

#: The Bernoulli numbers, by index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_BERNOULLI |= {14: 7 / 6, 16: -3617 / 510}
#: From here on, asymptotic series in those are exact to rounding.
_LARGE = 10
_EULER = 0.5772156649015329


def _positive_zeta(s: Any, q: Any) -> Any:
    """The sum of (q + k)^-s over all k from zero, by the Euler-Maclaurin formula."""
    end = q + _LARGE
    rest, factor = 0.5, s / end
    for n, bernoulli in _BERNOULLI.items():
        rest = rest + bernoulli / math.factorial(n) * factor
        factor = factor * (s + (n - 1)) * (s + n) / (end * end)
    return sum((q + k) ** -s for k in range(_LARGE)) + end ** (1 - s) / (s - 1) + rest * end**-s


#: The Taylor series of gammaln at two.
_AT_TWO = [0.0, 1 - _EULER, *((-1) ** k * _positive_zeta(k, 2.0) / k for k in range(2, 28))]


def _stirling_rest(x: Native) -> Native:
    """What Stirling's formula lacks of gammaln."""
    return polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / x


def _small_gammaln(xp: Any, x: Native) -> Native:
    # Stepping to two, and not up to where Stirling's formula holds, keeps the zeros sharp.
    whole = xp.round(x)
    z, steps = x - whole, xp.ones_like(x)
    for k in range(2, _LARGE):
        if not xp.any(goes_on := whole > k):
            break
        steps = xp.where(goes_on, steps * (z + k), steps)
    below = -xp.log1p(z) - xp.where(whole == 0, xp.log(x), 0.0)
    return polynomial(z, _AT_TWO) + xp.where(whole < 2, below, xp.log(steps))


def _large_gammaln(xp: Any, x: Native) -> Native:
    return (x - 0.5) * (xp.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_rest(x)


def _gammaln(xp: Any, x: Native) -> Native:
    size = xp.abs(x)
    positive = _small_gammaln(xp, size)
    if xp.any(is_large := size >= _LARGE):
        positive = xp.where(is_large, _large_gammaln(xp, size), positive)
    sine = xp.abs(xp.sin(math.pi * (x - xp.round(x))))
    reflected = math.log(math.pi) - xp.log(size) - xp.log(sine) - positive
    return piecewise(xp, (xp.isinf(x), x), (x < 0, reflected), otherwise=positive)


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


def _digamma(xp: Any, x: Native) -> Native:
    z = xp.where(x < 0, 1 - x, x)
    end = z + _LARGE
    rest = polynomial(1 / (end * end), [0.0, *(b / n for n, b in _BERNOULLI.items())])
    positive = xp.log(end) - 0.5 / end - rest - sum(1 / (z + k) for k in range(1, _LARGE)) - 1 / z
    reflected = positive - math.pi / xp.tan(math.pi * (x - xp.round(x)))
    return piecewise(xp, (x >= 0, positive), (x == xp.floor(x), math.nan), otherwise=reflected)


def _zeta(xp: Any, s: Native, q: Native) -> Native:
    total = _positive_zeta(s, xp.where(q < 0, q - xp.floor(q), q))
    if xp.any(q < 0):
        sign = (-1.0) ** s
        whole_line = total + sign * _positive_zeta(s, xp.ceil(q) - q)
        total = xp.where(q < 0, whole_line - sign * _positive_zeta(s, 1 - q), total)
    pole = (s == 1) | ((q <= 0) & (q == xp.floor(q)))
    return piecewise(xp, (s < 1, math.nan), (pole, math.inf), otherwise=total)


def _betaln(xp: Any, a: Native, b: Native) -> Native:
    a, b = xp.minimum(a, b), xp.maximum(a, b)
    # Where a pole above the bar meets one below, the limit is the value at a mirror image.
    a = xp.where((a == xp.floor(a)) & (b == xp.floor(b)) & (b > 0) & (a + b <= 0), 1 - a - b, a)
    a, b = xp.minimum(a, b), xp.maximum(a, b)
    pole = ((a <= 0) & (a == xp.floor(a))) | ((b <= 0) & (b == xp.floor(b)))
    # For a large b, the two large terms cancel in Stirling's formula before they are rounded.
    rests = _stirling_rest(b) - _stirling_rest(a + b)
    large = a - (b - 0.5) * xp.log1p(a / b) - a * xp.log(a + b) + rests
    return xp.gammaln(a) + piecewise(
        xp,
        (pole, math.inf),
        (b == math.inf, -a * b),
        ((b >= _LARGE) & (a + b >= _LARGE), large),
        otherwise=xp.gammaln(b) - xp.gammaln(a + b),
    )


#: Hurwitz's. The polygamma functions are multiples of it.
zeta: Special = Special(
    "zeta", _zeta, unknown("the order of polygamma"), lambda s, q, y: -s * zeta(s + 1, q)
)
digamma = Special("digamma", _digamma, lambda x, y: zeta(literal(2, x.dtype), x))
gammaln = Special("gammaln", _gammaln, lambda x, y: digamma(x))
gammasgn = Special("gammasgn", _gammasgn)
gamma = Special("gamma", _gamma, lambda x, y: y * digamma(x))
betaln = Special(
    "betaln",
    _betaln,
    lambda a, b, y: digamma(a) - digamma(a + b),
    lambda a, b, y: digamma(b) - digamma(a + b),
)


def polygamma(n: Value, x: Value) -> Value:
    sign = 2 * remainder(n, literal(2, n.dtype)) - 1
    whole = sign.eq(1) | sign.eq(-1)
    higher = select(whole, sign, math.nan) * gamma(n + 1) * zeta(n + 1, x)
    return select(n.eq(0), digamma(x), higher)


def _is_pole(x: Value) -> Value:
    return (x <= 0) & x.eq(round_even(x))


def _sin_pi(x: Value) -> Value:
    whole = round_even(x)
    return sin(math.pi * (x - whole)) * (1 - 2 * remainder(whole, literal(2, x.dtype)))


def rgamma(x: Value) -> Value:
    # The reflection formula is smooth where gamma has its poles.
    return select(x < 0.5, scale(_sin_pi(x) / math.pi, gamma(1 - x)), 1 / gamma(x))


def beta(a: Value, b: Value) -> Value:
    size = exp(betaln(a, b))
    # Gamma has no sign at a pole. If beta is finite there, the other argument's parity gives it.
    pole = _is_pole(a) | _is_pole(b)
    odd = remainder(maximum(a, b), literal(2, a.dtype)).eq(1)
    negative = select(
        pole, odd & (size < math.inf), gammasgn(a) * gammasgn(b) * gammasgn(a + b) < 0
    )
    # At a zero, the logarithm has lost the derivative.
    zero = scale(gamma(a) * gamma(b), rgamma(a + b))
    return select(_is_pole(a + b) & ~pole, zero, select(negative, -size, size))


def binom(n: Value, k: Value) -> Value:
    low = select(k < n - k, k, n - k)
    direct = exp(-betaln(low + 1, n - low + 1)) / (n + 1)
    y = select(low < -0.5, _sin_pi(low + 1) / math.pi * beta(n + 1, -low), direct)
    whole = n.eq(round_even(n))
    counts = whole & k.eq(round_even(k)) & (y < math.inf)
    return within(~whole | (n >= 0), y + select(counts, round_even(y) - y, 0).detach())
