"""Integer arithmetic with NumPy's results, for libraries that trap or differ at the edges."""

from __future__ import annotations

from typing import Any

from xpgrad.core.backend import Native


def _is_minus_one(b: Native) -> Native:
    return (b < 0) & (b + 1 == 0)  # An unsigned array cannot be compared with -1.


def _safe_divisor(xp: Any, b: Native) -> Native:
    """Processors trap on zero, and on the least integer divided by -1."""
    return xp.where((b == 0) | _is_minus_one(b), xp.ones_like(b), b)


def floor_divide(xp: Any, a: Native, b: Native) -> Native:
    quotient = xp.floor_divide(a, _safe_divisor(xp, b))
    return xp.where((b == 0) | _is_minus_one(b), quotient * b, quotient)


def remainder(xp: Any, a: Native, b: Native) -> Native:
    return xp.remainder(a, _safe_divisor(xp, b))


def power(xp: Any, base: Native, exponent: Native) -> Native:
    """By repeated squaring, which wraps around. No exponent is negative."""
    base, exponent = xp.broadcast_arrays(base, exponent)
    result = xp.ones_like(base)
    while xp.any(exponent > 0):
        result = xp.where(exponent & 1 == 1, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result
