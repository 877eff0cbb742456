"""The exponential, and the functions that are made of it."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.compiler.scalars import Math, Scalar
from xpgrad_numpy.approximations.arithmetic import (
    FORMATS,
    LN2,
    bits_of,
    clamped,
    economised,
    polynomial,
)

_LN2 = math.log(2)


def _term(k: int) -> float:
    """Of (exp(r) - 1 - r) / r²."""
    return 1 / math.factorial(k + 2)


class Exponential(NamedTuple):
    """exp(x) as 2**n * (1 + r * slope), where |r| is at most half of ln 2."""

    #: Its low bits hold n plus twice the bias.
    exponent: Scalar
    r: Scalar
    slope: Scalar

    def scaled(self, x: Scalar) -> Scalar:
        """x * 2**n. It takes two factors, since 2**n itself may be subnormal or too large."""
        half, fraction = self.exponent >> 1, FORMATS[x.dtype].fraction
        first, second = (
            x.math.bitcast(part << fraction, x.dtype) for part in (half, self.exponent - half)
        )
        return x * first * second

    def minus(self, one: float) -> Scalar:
        """(exp(x) - 1) * one, for a power of two such that 2**n * one is a normal number."""
        m, (_, fraction, bias) = self.r.math, FORMATS[self.r.dtype]
        exponent = self.exponent - (bias - int(math.log2(one)))
        factor = m.bitcast(exponent << fraction, self.r.dtype)
        return m.multiply_add(factor * self.r, self.slope, factor - one)


def exponential(x: Scalar, rest: Scalar | None = None, digits: int | None = None) -> Exponential:
    """That of x + rest, where `rest` has what did not fit in x. By default to all binary digits."""
    m, layout, (high, low) = x.math, FORMATS[x.dtype], LN2[x.dtype]
    rounder = layout.rounder + 2 * layout.bias
    shifted = m.multiply_add(x if rest is None else x + rest, 1 / _LN2, rounder)
    n = shifted - rounder
    r = m.multiply_add(n, -high, x)
    r = m.multiply_add(n, -low, r) if rest is None else r + m.multiply_add(n, -low, rest)
    series = economised(_term, _LN2 / 2, 2.0 ** -(digits or layout.fraction))
    return Exponential(bits_of(shifted), r, m.multiply_add(polynomial(r, series), r, 1))


def exp(m: Math, x: Scalar, digits: int | None = None) -> Scalar:
    # At the lower end both factors are zero. Some processors are slow to underflow, and a masked
    # softmax is half minus infinity.
    bias = FORMATS[x.dtype].bias
    parts = exponential(clamped(x, -2 * bias * _LN2, (bias + 2) * _LN2), digits=digits)
    return parts.scaled(m.multiply_add(parts.r, parts.slope, 1))


def expm1(m: Math, x: Scalar) -> Scalar:
    _, fraction, bias = FORMATS[x.dtype]
    # Halved on the way, since the largest results have an n for which 2**n overflows.
    half = exponential(clamped(x, -fraction, (bias + 1.25) * _LN2)).minus(0.5)
    return m.where(m.abs(x) < 2.0 ** -(fraction + 1), x, half + half)


def tanh(m: Math, x: Scalar) -> Scalar:
    grown = exponential(clamped(2 * m.abs(x), None, FORMATS[x.dtype].fraction)).minus(1)
    return m.copysign(grown / (grown + 2), x)
