"""Modified Bessel functions of a known whole order, by their two series."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.ops.special.bessel import LARGE, TERMS, term_ratio
from xpgrad.ops.special.numerics import piecewise


def _near(size: Expr, order: int) -> Expr:
    series = [1 / (math.factorial(k) * math.factorial(order + k)) for k in range(36)]
    total = polynomial(size * size / 4, series)
    for _ in range(order):
        total = total * (size / 2)
    return total


def _scaled_far(m: Math, size: Expr, order: int) -> Expr:
    series = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, TERMS + 1):
        series.append(series[-1] * term_ratio(k, order, 1))
    return polynomial(1 / size, series) / m.sqrt(size)


def _signed(m: Math, y: Expr, x: Expr, order: int) -> Expr:
    return m.where(x < 0, -y, y) if order % 2 else y


def ive(m: Math, x: Expr, *, order: int) -> Expr:
    size = m.abs(x)
    y = m.where(size < LARGE, _near(size, order) * m.exp(-size), _scaled_far(m, size, order))
    return _signed(m, y, x, order)


def iv(m: Math, x: Expr, *, order: int) -> Expr:
    size = m.abs(x)
    root = m.exp(size / 2)  # The whole exponential overflows before the result does.
    far = _scaled_far(m, size, order) * root * root
    y = piecewise(m, (size < LARGE, _near(size, order)), (size == math.inf, size), otherwise=far)
    return _signed(m, y, x, order)
