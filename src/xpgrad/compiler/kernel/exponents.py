"""The exponent of a float, read and written as bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from xpgrad.core import dtypes

if TYPE_CHECKING:
    from xpgrad.compiler.kernel.scalars import Expr, Math

_BITS = {dtypes.float32: dtypes.uint32, dtypes.float64: dtypes.uint64}
#: A subnormal number times two to this power is a normal one.
_LIFT = 64


def _normal_bits(m: Math, x: Expr) -> tuple[Expr, Expr]:
    """The bits of `x` as a normal number, and whether it had to be lifted to be one."""
    is_subnormal = m.abs(x) < np.finfo(x.dtype).smallest_normal
    return m.bitcast(m.where(is_subnormal, x * 2.0**_LIFT, x), _BITS[x.dtype]), is_subnormal


def _has_exponent(m: Math, x: Expr) -> Expr:
    return (m.abs(x) > 0) & (m.abs(x) <= float(np.finfo(x.dtype).max))


def exponent(m: Math, x: Expr) -> Expr:
    info, (bits, is_lifted) = np.finfo(x.dtype), _normal_bits(m, x)
    # Processors convert narrow integers the fastest.
    field = m.cast(m.cast(bits >> info.nmant, dtypes.int32) & (2**info.nexp - 1), x.dtype)
    return m.where(_has_exponent(m, x), m.where(is_lifted, field - _LIFT, field) + info.minexp, 0)


def mantissa(m: Math, x: Expr) -> Expr:
    info, (bits, _) = np.finfo(x.dtype), _normal_bits(m, x)
    sign_and_fraction, of_a_half = 2 ** (info.bits - 1) + 2**info.nmant - 1, -info.minexp
    found = m.bitcast((bits & sign_and_fraction) | (of_a_half << info.nmant), x.dtype)
    return m.where(_has_exponent(m, x), found, x)


def _power_of_two(m: Math, exponent: Expr) -> Expr:
    info = np.finfo(exponent.dtype)
    # The lowest bits of this sum are those of the biased exponent.
    lowest = exponent + (2.0**info.nmant + info.maxexp - 1)
    return m.bitcast(m.bitcast(lowest, _BITS[exponent.dtype]) << info.nmant, exponent.dtype)


def ldexp(m: Math, x: Expr, exponent: Expr) -> Expr:
    """By three factors, which are in range whenever the result can be."""
    limit = 2.5 * np.finfo(x.dtype).maxexp
    exponent = m.where(exponent < -limit, -limit, m.where(exponent > limit, limit, exponent))
    third = m.round(exponent * (1 / 3))
    power = _power_of_two(m, third)
    return x * power * power * _power_of_two(m, exponent - 2 * third)
