"""float32 functions as plain arithmetic, which vectorises where a call to libm would not.

Each is within 4 ulp, and right at zeros, infinities, NaN and the ends of the range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xpgrad.compiler.scalars import Math, Scalar
from xpgrad.core.dtypes import DType, float32, int32

#: Adding this rounds a small float32 to an integer, which then stands in its low bits.
_ROUNDER = 1.5 * 2**23
#: ln 2 in two parts. The first has 9 bits, so that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The coefficients start with the constant term."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _power_of_two(m: Math, exponent: Scalar) -> Scalar:
    return m.bitcast((exponent + 127) << 23, float32)


def _reduced(m: Math, x: Scalar) -> tuple[Scalar, Scalar]:
    """An integer n and a small q with exp(x) = 2**n * (1 + q)."""
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    q = r + r * r * _polynomial(r, [1 / math.factorial(k) for k in range(2, 9)])
    return m.bitcast(shifted, int32) - m.bitcast(m.constant(_ROUNDER, float32), int32), q


def _exp(m: Math, x: Scalar) -> Scalar:
    n, q = _reduced(m, m.where(x < -110, -110, m.where(x > 90, 90, x)))
    # In two factors, since 2**n itself may be subnormal or too large.
    return (q + 1) * _power_of_two(m, n >> 1) * _power_of_two(m, n - (n >> 1))


def _tanh(m: Math, x: Scalar) -> Scalar:
    size = m.abs(x)
    n, q = _reduced(m, 2 * m.where(size > 10, 10, size))
    factor = _power_of_two(m, n)
    expm1 = factor * q + (factor - 1)
    return m.copysign(expm1 / (expm1 + 2), x)


def _log(m: Math, x: Scalar) -> Scalar:
    subnormal = x < 2.0**-126
    bits = m.bitcast(m.where(subnormal, x * 2.0**24, x), int32)
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - m.bitcast(m.constant(math.sqrt(0.5), float32), int32)) >> 23
    f = m.bitcast(bits - (exponent << 23), float32) - 1
    n = m.cast(m.where(subnormal, exponent - 24, exponent), float32)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f.
    s = f / (f + 2)
    tail = s * s * _polynomial(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9])
    result = n * _LN2_HIGH + (f - (s * (f - tail) - n * _LN2_LOW))
    special = m.where(x < 0, math.nan, m.where(x == 0, -math.inf, x))
    return m.where((x > 0) & (x < math.inf), result, special)


EXPANSIONS: dict[tuple[str, DType], Callable[..., Scalar]] = {
    ("exp", float32): _exp,
    ("log", float32): _log,
    ("tanh", float32): _tanh,
}
