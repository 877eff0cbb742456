"""Modified Bessel functions of the first kind, of small whole orders.

Only orders zero and one are public. The others are their derivatives, which in terms of those two
alone would divide by x.
"""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import absolute, sign
from xpgrad.ops.special.primitive import Special


def _ive(xp: Any, n: Native, x: Native) -> Native:
    size, quarter_square, order_square = xp.abs(x), x * x / 4, n * n
    series: Any = 1.0
    for k in range(44, 0, -1):
        series = 1 + series * quarter_square / (k * (n + k))
    asymptotic: Any = 1.0
    for k in range(20, 0, -1):
        asymptotic = 1 + asymptotic * ((k - 0.5) ** 2 - order_square) / (2 * k * size)
    near = series * xp.exp(-size) * (size / 2) ** n / xp.gamma(n + 1)
    y = xp.where(size < 25, near, asymptotic / (math.sqrt(2 * math.pi) * xp.sqrt(size)))
    return xp.where((x < 0) & (xp.floor(n / 2) != n / 2), -y, y)


def _iv(xp: Any, n: Native, x: Native) -> Native:
    return xp.where(xp.isinf(x), x**n * math.inf, xp.ive(n, x) * xp.exp(xp.abs(x)))


def _neighbours(op: Special, n: Value, x: Value) -> Value:
    return (op(absolute(n - 1), x) + op(n + 1, x)) / 2


iv: Special = Special("iv", _iv, None, lambda n, x, y: _neighbours(iv, n, x))
#: Scaled by exp(-|x|).
ive: Special = Special("ive", _ive, None, lambda n, x, y: _neighbours(ive, n, x) - sign(x) * y)
