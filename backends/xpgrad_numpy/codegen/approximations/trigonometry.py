"""The sine, cosine and tangent of a float32 of any size."""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.core.dtypes import float32, float64
from xpgrad_numpy.codegen.approximations.arithmetic import clamped, economised

#: 2**196 / (2 pi), rounded down.
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107
#: 1 / (2 pi) as a sum. A piece has 28 bits, so its product with a float32 is exact in float64.
_PIECES = [math.ldexp((_TURNS >> low) % 2**28, low - 196) for low in range(168, 28, -28)]
_REST = math.ldexp(_TURNS % 2**56, -196)


def _term(k: int) -> float:
    """The series of (sin(r) - r) / r³, in r²."""
    return math.pow(-1, k + 1) / math.factorial(2 * k + 3)


def _turns(m: Math, angle: Expr) -> tuple[Expr, Expr]:
    """The angle in turns, less the whole ones, as a sum of a large and a small part."""
    x = m.cast(angle, float64)
    large, small = x * _PIECES[0], x * _REST
    for piece in _PIECES[1:]:
        before = large - m.round(large)
        large = m.multiply_add(x, piece, before)
        small = small + m.multiply_add(x, piece, before - large)  # What that sum rounded off.
    return large - m.round(large), small


def _wave(m: Math, angle: Expr, zero: float) -> Expr:
    """The sine wave that rises through zero at `zero` turns."""
    large, small = _turns(m, angle)
    halves = m.round(m.multiply_add(large, 2, -2 * zero))
    r = m.cast((large - m.multiply_add(halves, 0.5, zero) + small) * math.tau, float32)
    series = economised(_term, math.pi / 2 + 0.002, 2.0**-26, power=2)
    sine = m.multiply_add(r * r * r, polynomial(r * r, series), r)
    # Rounding may pass the crest, and then the arcsine of the result would be NaN.
    return clamped(m.where(m.abs(m.cast(halves, float32)) == 1, -sine, sine), -1, 1)


def sin(m: Math, x: Expr) -> Expr:
    return m.where(x == 0, x, _wave(m, x, 0))


def cos(m: Math, x: Expr) -> Expr:
    # Even by construction, and exactly one where the next term of its series is too small to tell.
    return m.where(m.abs(x) < 2.0**-12, 1, _wave(m, m.abs(x), -0.25))


def tan(m: Math, x: Expr) -> Expr:
    large, small = _turns(m, x)
    quarters = m.round(large * 4)
    r = (m.multiply_add(quarters, -0.25, large) + small) * math.tau
    # Lambert's continued fraction, cut off well past the last digit of a float32.
    above = r * polynomial(r * r, [135135, -17325, 378, -1])
    below = polynomial(r * r, [135135, -62370, 3150, -28])
    is_odd = m.abs(quarters) == 1
    ratio = m.where(is_odd, -below, above) / m.where(is_odd, above, below)
    return m.where(x == 0, x, m.cast(ratio, float32))
