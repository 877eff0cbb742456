"""The inverse trigonometric functions, and the length that goes with an angle."""

from __future__ import annotations

import math
from collections.abc import Callable

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.core.dtypes import float32, float64
from xpgrad_numpy.codegen.approximations.arithmetic import FORMATS, economised

#: What pi loses by being rounded.
_REST_OF_PI = {float32: -8.742278000372485e-08, float64: 1.2246467991473532e-16}


def _asin_term(k: int) -> float:
    """The series of (asin(x) - x) / x³, in x²."""
    return math.comb(2 * k + 2, k + 1) / math.pow(4, k + 1) / (2 * k + 3)


def _atan_term(k: int) -> float:
    """The series of (atan(x) - x) / x³, in x²."""
    return math.pow(-1, k + 1) / (2 * k + 3)


def _series(x: Expr, term: Callable[[int], float]) -> Expr:
    """For |x| up to a half."""
    coefficients = economised(term, 0.5, 2.0 ** -FORMATS[x.dtype].fraction, power=2)
    return x.math.multiply_add(x, x * x * polynomial(x * x, coefficients), x)


def _turned(angle: Expr, half_turns: float) -> Expr:
    return math.pi * half_turns + (_REST_OF_PI[angle.dtype] * half_turns + angle)


def _arc(m: Math, x: Expr) -> Expr:
    """asin(x) for |x| up to a half, and beyond that half of acos|x|."""
    return _series(m.where(m.abs(x) > 0.5, m.sqrt((1 - m.abs(x)) * 0.5), x), _asin_term)


def asin(m: Math, x: Expr) -> Expr:
    arc = _arc(m, x)
    return m.copysign(m.where(m.abs(x) > 0.5, _turned(-2 * arc, 0.5), arc), x)


def acos(m: Math, x: Expr) -> Expr:
    arc = _arc(m, x)
    return m.where(x > 0.5, 2 * arc, m.where(x < -0.5, _turned(-2 * arc, 1), _turned(-arc, 0.5)))


def _in_quadrant(m: Math, rise: Expr, run: Expr) -> Expr:
    """The angle of a point whose coordinates are not negative."""
    is_steep = rise > run
    slope = m.where(is_steep, run, rise) / m.where(is_steep, rise, run)
    # Two zeros, or two infinities, have no quotient.
    slope = m.where(rise == run, m.cast(rise != 0, rise.dtype), slope)
    is_far = slope > 0.5
    angle = _series(m.where(is_far, (slope - 1) / (slope + 1), slope), _atan_term)
    angle = m.where(is_steep, -angle, angle)
    return m.where(is_far, _turned(angle, 0.25), m.where(is_steep, _turned(angle, 0.5), angle))


def atan(m: Math, x: Expr) -> Expr:
    return m.copysign(_in_quadrant(m, m.abs(x), m.constant(1, x.dtype)), x)


def atan2(m: Math, y: Expr, x: Expr) -> Expr:
    angle = _in_quadrant(m, m.abs(y), m.abs(x))
    return m.copysign(m.where(m.copysign(1, x) < 0, _turned(-angle, 1), angle), y)


def hypot(m: Math, a: Expr, b: Expr) -> Expr:
    x, y = m.abs(m.cast(a, float64)), m.abs(m.cast(b, float64))
    if a.dtype is float32:
        length = m.cast(m.sqrt(m.multiply_add(x, x, y * y)), float32)
    else:  # Scaled by a power of two, the larger square can neither overflow nor underflow.
        large, small = m.where(x > y, x, y), m.where(x > y, y, x)
        there, back = (
            m.where(
                large > 2.0**400, 1 / far, m.where(large < 2.0**-400, far, m.constant(1, float64))
            )
            for far in (2.0**720, 2.0**-720)
        )
        large, small = large * there, small * there
        length = m.sqrt(m.multiply_add(large, large, small * small)) * back
    return m.where((m.abs(a) == math.inf) | (m.abs(b) == math.inf), math.inf, length)
