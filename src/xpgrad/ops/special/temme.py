"""Temme's uniform expansion of the incomplete gamma functions, for a large shape a.

With mu = x / a - 1, the `distance` of x from a is a eta² / 2 = a (mu - log(1 + mu)). The upper
tail is erfc(eta sqrt(a / 2)) / 2, plus exp(-distance) / sqrt(2 pi a) times a series in 1 / a.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

from xpgrad.core.backend import Native
from xpgrad.ops.special.numerics import polynomial

#: From this shape on, and for |eta| up to one, so many powers of 1 / a and of eta are enough.
LARGE_SHAPE, _ROWS, _COLUMNS = 40, 9, 30


def applies(a: Any, distance: Any) -> Any:
    """Elsewhere a series or a continued fraction needs at most a hundred terms."""
    return (a >= LARGE_SHAPE) & (distance < a / 2)


@functools.cache
def coefficients() -> list[list[float]]:
    """The Taylor series in eta of each term. That of mu follows from mu mu' = eta (1 + mu).

    The first term is 1 / mu - 1 / eta. Each next is the last one's slope over eta, less the
    multiple of 1 / mu that cancels its pole.
    """
    mu, reciprocal = [Fraction(0), Fraction(1)], [Fraction(1)]  # The second is eta / mu.
    for n in range(2, _COLUMNS + 2):
        square = sum((mu[k] * mu[n + 1 - k] for k in range(2, n)), Fraction())
        mu.append(mu[n - 1] / (n + 1) - square / 2)
        reciprocal.append(-sum((mu[k + 1] * reciprocal[-k] for k in range(1, n)), Fraction()))
    rows = [reciprocal[1:]]
    while len(rows) < _ROWS:
        last = rows[-1]
        rows.append([n * last[n] - last[1] * rows[0][n - 2] for n in range(2, len(last))])
    return [list(map(float, row)) for row in rows]


def log_tail(xp: Any, a: Native, x: Native, distance: Native) -> Native:
    """The logarithm of the tail that lies beyond x, as seen from a."""
    eta = xp.copysign(xp.sqrt(2 * distance / a), x - a)
    rest = polynomial(1 / a, [polynomial(eta, row) for row in coefficients()])
    rest = xp.where(x < a, -rest, rest) / (math.sqrt(2 * math.pi) * xp.sqrt(a))
    return xp.log(xp.erfcx(xp.sqrt(distance)) / 2 + rest) - distance
