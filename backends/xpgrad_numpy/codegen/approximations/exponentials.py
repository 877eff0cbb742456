"""The exponential, and the functions that are made of it."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad_numpy.codegen.approximations.arithmetic import (
    FORMATS,
    LN2,
    bits_of,
    clamped,
    economised,
)

_LN2 = math.log(2)


def _term(k: int) -> float:
    """The series of (exp(r) - 1 - r) / r²."""
    return 1 / math.factorial(k + 2)


class Exponential(NamedTuple):
    """exp(x) as 2**n * (1 + r * slope), where |r| is at most half of ln 2."""

    #: Its low bits hold n plus twice the bias.
    exponent: Expr
    r: Expr
    slope: Expr

    def minus(self, one: float) -> Expr:
        """(exp(x) - 1) * one, for a power of two such that 2**n * one is a normal number."""
        m, (_, fraction, bias) = self.r.math, FORMATS[self.r.dtype]
        exponent = self.exponent - (bias - int(math.log2(one)))
        factor = m.bitcast(exponent << fraction, self.r.dtype)
        return m.multiply_add(factor * self.r, self.slope, factor - one)


def scaled(x: Expr, exponent: Expr) -> Expr:
    """x * 2**n. It takes two factors, since 2**n itself may be subnormal or too large."""
    half, fraction = exponent >> 1, FORMATS[x.dtype].fraction
    first, second = (x.math.bitcast(part << fraction, x.dtype) for part in (half, exponent - half))
    return x * first * second


def _reduced(x: Expr, rest: Expr | None) -> tuple[Expr, Expr, Expr]:
    """The exponent, n, and x less n times the first part of ln 2, which is exact."""
    m, layout = x.math, FORMATS[x.dtype]
    rounder = layout.rounder + 2 * layout.bias
    shifted = m.multiply_add(x if rest is None else x + rest, 1 / _LN2, rounder)
    n = shifted - rounder
    return bits_of(shifted), n, m.multiply_add(n, -LN2[x.dtype][0], x)


def _curve(r: Expr, digits: int) -> Expr:
    return polynomial(r, economised(_term, _LN2 / 2, 2.0**-digits))


def exponential(x: Expr, rest: Expr | None = None, digits: int | None = None) -> Exponential:
    """Reduces x + rest, where `rest` is what did not fit in x. By default to full precision."""
    m, low, (exponent, n, r) = x.math, LN2[x.dtype][1], _reduced(x, rest)
    r = m.multiply_add(n, -low, r) if rest is None else r + m.multiply_add(n, -low, rest)
    slope = m.multiply_add(_curve(r, digits or FORMATS[x.dtype].fraction), r, 1)
    return Exponential(exponent, r, slope)


def exp_of_sum(m: Math, x: Expr, rest: Expr) -> Expr:
    """exp(x + rest), so close before its last rounding that a result which can be exact is."""
    exponent, n, large = _reduced(x, rest)
    small = m.multiply_add(n, -LN2[x.dtype][1], rest)
    r, total = large + small, 1 + large
    rounded_off = large - (total - 1)
    curve = _curve(r, FORMATS[x.dtype].fraction + 3)
    return scaled(total + m.multiply_add(r * r, curve, rounded_off + small), exponent)


def exp(m: Math, x: Expr, digits: int | None = None) -> Expr:
    # At the lower end both factors are zero. Some processors are slow to underflow, and a masked
    # softmax is half minus infinity.
    bias = FORMATS[x.dtype].bias
    parts = exponential(clamped(x, -2 * bias * _LN2, (bias + 2) * _LN2), digits=digits)
    return scaled(m.multiply_add(parts.r, parts.slope, 1), parts.exponent)


def exp_in_range(m: Math, x: Expr) -> Expr:
    """exp(x), where that is known to be a normal number or NaN."""
    (exponent, r, slope), (_, fraction, bias) = exponential(x), FORMATS[x.dtype]
    return m.multiply_add(r, slope, 1) * m.bitcast((exponent - bias) << fraction, x.dtype)


def expm1(m: Math, x: Expr) -> Expr:
    _, fraction, bias = FORMATS[x.dtype]
    # Halved on the way, since the largest results have an n for which 2**n overflows.
    half = exponential(clamped(x, -fraction, (bias + 1.25) * _LN2)).minus(0.5)
    return m.where(m.abs(x) < 2.0 ** -(fraction + 1), x, half + half)


def _tanh_parts(m: Math, x: Expr) -> tuple[Expr, Expr]:
    """tanh|x| and 16·exp(-2|x|). The factor keeps that normal while the derivatives are."""
    _, fraction, bias = FORMATS[x.dtype]
    exponent, r, slope = exponential(-2 * clamped(m.abs(x), None, (bias + 4) * _LN2 / 2))
    factor = m.bitcast((exponent - (bias - 4)) << fraction, x.dtype)
    fall = m.multiply_add(factor * r, slope, factor - 16)
    return fall / (-32 - fall), m.multiply_add(factor * r, slope, factor)


def tanh(m: Math, x: Expr) -> Expr:
    return m.copysign(_tanh_parts(m, x)[0], x)


def sech_squared(m: Math, x: Expr) -> Expr:
    """In a loop that also computes tanh, this costs four more instructions."""
    size, decay = _tanh_parts(m, x)
    quarter = m.multiply_add(size, 0.25, 0.25)
    return quarter * quarter * decay
