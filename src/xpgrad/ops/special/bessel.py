"""Modified Bessel functions of the first kind, of small whole orders.

Only orders zero and one are public. The others are their derivatives, which in terms of those two
alone would divide by x.
"""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import absolute, remainder, select, sign, sqrt
from xpgrad.ops.special.primitive import Special

#: From here on, so many terms of the asymptotic series are exact to rounding.
LARGE, TERMS = 19, 32


def term_ratio(k: int, n: Any, size: Any) -> Any:
    """A term of the asymptotic series over the one before."""
    return ((k - 0.5) ** 2 - n * n) / (2 * k) / size


def _ive(xp: Any, n: Native, x: Native) -> Native:
    size, quarter_square = xp.abs(x), x * x / 4
    series: Any = 1.0
    for k in range(44, 0, -1):
        series = 1 + series * quarter_square / (k * (n + k))
    asymptotic: Any = 1.0
    for k in range(TERMS, 0, -1):
        asymptotic = 1 + asymptotic * term_ratio(k, n, size)
    near = series * xp.exp(-size) * (size / 2) ** n / xp.gamma(n + 1)
    y = xp.where(size < LARGE, near, asymptotic / (math.sqrt(2 * math.pi) * xp.sqrt(size)))
    return xp.where((x < 0) & (xp.floor(n / 2) != n / 2), -y, y)


def _iv(xp: Any, n: Native, x: Native) -> Native:
    root = xp.exp(xp.abs(x) / 2)  # The whole exponential overflows before the result does.
    return xp.where(xp.isinf(x), x**n * math.inf, xp.ive(n, x) * root * root)


def _neighbours(op: Special, n: Value, x: Value) -> Value:
    return op(absolute(n - 1), x) / 2 + op(n + 1, x) / 2


def _ive_slope(n: Value, x: Value, y: Value) -> Value:
    # Far out the neighbours cancel against y. The series, term by term, gives what is left.
    far = absolute(x) >= LARGE
    size = select(far, absolute(x), LARGE)
    series: Value = literal(TERMS + 0.5, x.dtype)
    for k in range(TERMS, 0, -1):
        series = (k - 0.5) + series * term_ratio(k, n, size)
    signs = select(remainder(n, literal(2, n.dtype)).eq(0), -sign(x), -1)
    asymptotic = signs * series / math.sqrt(2 * math.pi) / sqrt(size) / size
    return select(far, asymptotic, _neighbours(ive, n, x) - sign(x) * y)


iv: Special = Special("iv", _iv, None, lambda n, x, y: _neighbours(iv, n, x))
#: Scaled by exp(-|x|).
ive: Special = Special("ive", _ive, None, _ive_slope)
