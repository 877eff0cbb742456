"""Arithmetic on the elements of a matrix, real or complex, in double precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.ops.matrices import double_of

_BIAS, _FRACTION_BITS = 1023, 52


def widened(z: Expr) -> Expr:
    return z.math.cast(z, double_of(z.dtype))


def by_part(function: Callable[[Expr], Expr], z: Expr) -> Expr:
    return z.math.join(z.dtype, *map(function, z.parts))


def conjugate(z: Expr) -> Expr:
    return z.math.conj(z) if z.dtype.kind == "c" else z


def magnitude(z: Expr) -> Expr:
    return z.math.hypot(*z.parts) if z.dtype.kind == "c" else z.math.abs(z)


def squared_magnitude(z: Expr) -> Expr:
    return reduce(z.math.add, (x * x for x in z.parts))


def pivot_size(z: Expr) -> Expr:
    """What LAPACK compares."""
    return reduce(z.math.add, map(z.math.abs, z.parts))


def times(z: Expr, real: Expr) -> Expr:
    return by_part(lambda x: x * real, z)


def quotient(z: Expr, w: Expr) -> Expr:
    if w.dtype.kind != "c":
        return by_part(lambda x: x / w, z)
    # With the divisor brought to about one, its square stays in range.
    size = z.math.maximum(*map(z.math.abs, w.parts))
    near_one = quotient(w, size)
    return quotient(z * conjugate(quotient(near_one, squared_magnitude(near_one))), size)


def nan_where(condition: Expr, z: Expr) -> Expr:
    return by_part(lambda x: z.math.where(condition, math.nan, x), z)


class Exponents:
    """Reads exponents as int32, and scales by them.

    What was given in single precision is far from the limits of double, and takes less code.
    """

    def __init__(self, given: DType) -> None:
        self.is_single = given is not double_of(given)
        #: An exponent below this stems from a zero, even after another has been subtracted.
        self.least = -_BIAS // 2 if self.is_single else -4 * _BIAS

    def of(self, z: Expr) -> Expr:
        """That of the larger part, which is zero for one."""
        return reduce(z.math.maximum, map(self._of_real, z.parts))

    def _of_real(self, x: Expr) -> Expr:
        m = x.math
        if self.is_single:
            field = m.cast(m.bitcast(x, dtypes.uint64) >> _FRACTION_BITS, dtypes.int32)
            return (field & 2 * _BIAS + 1) - _BIAS
        # A subnormal number is lifted among the normal ones.
        is_small = m.abs(x) < 1
        lifted = m.bitcast(m.where(is_small, x * 2.0**64, x), dtypes.uint64)
        field = m.cast(lifted >> _FRACTION_BITS, dtypes.int32) & 2 * _BIAS + 1
        exponent = m.where(is_small, field - 64, field) - _BIAS
        return m.where(field == 0, 2 * self.least, exponent)

    def scaled(self, z: Expr, exponent: Expr) -> Expr:
        """`z * 2**exponent`, for an exponent like those of the given numbers or their quotients."""
        return times(z, _power_of_two(exponent)) if self.is_single else ldexp(z, exponent)


def _power_of_two(exponent: Expr) -> Expr:
    m = exponent.math
    field = m.cast(m.cast(exponent + _BIAS, dtypes.uint32), dtypes.uint64)
    return m.bitcast(field << _FRACTION_BITS, dtypes.float64)


def ldexp(z: Expr, exponent: Expr) -> Expr:
    """`z * 2**exponent`, for any int32. It takes three powers to span the range."""
    m = z.math
    exponent = m.minimum(m.maximum(exponent, -2200), 2200)
    quarter = exponent >> 2
    most = quarter + (quarter >> 1)
    power, rest = _power_of_two(most), _power_of_two(exponent - most - most)
    return by_part(lambda x: x * power * power * rest, z)
