"""Logarithms."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad_numpy.codegen.approximations.arithmetic import FORMATS, LN2, bits_of, economised

#: log(1 + f) = 2 atanh(s), where s = f / (f + 2) is at most this large.
LARGEST_RATIO = 3 - 8**0.5


def _term(k: int) -> float:
    """The series of (2 atanh(s) - 2s) / s³, in s²."""
    return 2 / (2 * k + 3)


def reduced(m: Math, x: Expr) -> tuple[Expr, Expr]:
    """n and f, where a positive x is 2**n * (1 + f) and 1 + f is nearest to one."""
    _, fraction, bias = layout = FORMATS[x.dtype]
    one, least, rounder = (bits_of(m.constant(c, x.dtype)) for c in (1, 0.5**0.5, layout.rounder))
    subnormal = x < 2.0 ** (1 - bias)
    bits = bits_of(m.where(subnormal, x * 2.0**fraction, x)) + (one - least)
    f = m.bitcast((bits & (2**fraction - 1)) + least, x.dtype) - 1
    # Not a cast, which few processors have for vectors of 64-bit integers.
    n = m.bitcast((bits >> fraction) | rounder, x.dtype) - (layout.rounder + bias)
    return m.where(subnormal, n - fraction, n), f


def _parts(m: Math, x: Expr, digits: int | None = None) -> tuple[Expr, Expr]:
    """n and log(1 + f)."""
    (n, f), digits = reduced(m, x), digits or FORMATS[x.dtype].fraction
    # 2s = f - s f, whose first term is exact. The series counts for s²/2, which is under 2**-6.
    s = f / (f + 2)
    series = economised(_term, LARGEST_RATIO, 2.0 ** (4 - digits), power=2)
    return n, m.multiply_add(s, m.multiply_add(s * s, polynomial(s * s, series), -f), f)


def _natural(m: Math, n: Expr, logarithm: Expr) -> Expr:
    high, low = LN2[n.dtype]
    return m.multiply_add(n, high, m.multiply_add(n, low, logarithm))


def with_edges(m: Math, x: Expr, logarithm: Expr) -> Expr:
    edge = m.where(x < 0, math.nan, m.where(x == 0, -math.inf, x))
    return m.where((x > 0) & (x < math.inf), logarithm, edge)


def log(m: Math, x: Expr, digits: int | None = None) -> Expr:
    return with_edges(m, x, _natural(m, *_parts(m, x, digits)))


def log2(m: Math, x: Expr) -> Expr:
    n, logarithm = _parts(m, x)
    return with_edges(m, x, m.multiply_add(logarithm, math.log2(math.e), n))


def log1p(m: Math, x: Expr) -> Expr:
    total = 1 + x
    n, logarithm = _parts(m, total)
    rounded_off = x - (total - 1)
    result = with_edges(m, total, _natural(m, n, logarithm + rounded_off / total))
    return m.where(x == 0, x, result)
