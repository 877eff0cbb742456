"""The hyperbolic sine and cosine, and the inverses of those and of the tangent."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad_numpy.codegen.approximations.arithmetic import FORMATS, clamped
from xpgrad_numpy.codegen.approximations.exponentials import Exponential, exponential, scaled
from xpgrad_numpy.codegen.approximations.logarithms import log1p


def _growth(m: Math, x: Expr) -> Exponential:
    """exp|x|. That overflows before the sine and cosine do, so they take a quarter of it."""
    return exponential(clamped(m.abs(x), None, (FORMATS[x.dtype].bias + 2.25) * math.log(2)))


def sinh(m: Math, x: Expr) -> Expr:
    quarter = _growth(m, x).minus(0.25)
    size = 2 * quarter + quarter / (quarter + 0.25) * 0.5
    return m.where(m.abs(x) < 2.0 ** -FORMATS[x.dtype].fraction, x, m.copysign(size, x))


def cosh(m: Math, x: Expr) -> Expr:
    exponent, r, slope = _growth(m, x)
    quarter = scaled(m.multiply_add(r, slope, 1), exponent - 2)
    return 2 * quarter + 0.125 / quarter


def _area(m: Math, x: Expr, grown: Expr) -> Expr:
    """log(1 + grown), which tends to log(2x). There `grown` is not used, and may overflow."""
    is_large = x > 2.0 ** (FORMATS[x.dtype].fraction + 2)
    logarithm = log1p(m, m.where(is_large, x, grown))
    return m.where(is_large, logarithm + math.log(2), logarithm)


def asinh(m: Math, x: Expr) -> Expr:
    size = m.abs(x)
    return m.copysign(_area(m, size, size + x * x / (1 + m.sqrt(1 + x * x))), x)


def acosh(m: Math, x: Expr) -> Expr:
    above = m.where(x < 1, math.nan, x - 1)
    return _area(m, x, above + m.sqrt(m.multiply_add(above, above, 2 * above)))


def atanh(m: Math, x: Expr) -> Expr:
    size = m.abs(x)
    # 2x / (1 - x), with its exact first term apart where that is most of it.
    grown = 2 * (m.where(size < 0.5, size, 0) + m.where(size < 0.5, x * x, size) / (1 - size))
    return m.copysign(log1p(m, grown) * 0.5, x)
