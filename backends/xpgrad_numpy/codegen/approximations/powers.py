"""Powers and `log10`, which need a logarithm with extra precision.

Powers are exp(y log x), which magnifies errors. The common logarithm of a power of ten is exact.
"""

from __future__ import annotations

import math

from xpgrad.compiler.kernel.scalars import Expr, Math, constant_value, polynomial
from xpgrad.core.dtypes import float32, float64
from xpgrad_numpy.codegen.approximations.arithmetic import LN2, clamped, economised, head
from xpgrad_numpy.codegen.approximations.exponentials import exp, exp_of_sum
from xpgrad_numpy.codegen.approximations.logarithms import LARGEST_RATIO, log, reduced, with_edges

#: Enough binary digits for a float32 power to be exact wherever it can be.
_DIGITS = 34
#: The first 26 bits of 2/3, and the rest.
_TWO_THIRDS = (2**27 - 2) / 3 / 2**26, 2 / 3 / 2**26
#: The same for 1 / ln 10.
_LOG10_E = 58290018 / 2**27, 4.798111141615973e-09


def _term(k: int) -> float:
    """The series of (2 atanh(s) - 2s - 2s³/3) / s⁵, in s²."""
    return 2 / (2 * k + 5)


def _long_log(m: Math, x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a positive float64 to about 64 bits: the first 26, and the rest."""
    (n, f), (high, low), (most, least) = reduced(m, x), LN2[float64], _TWO_THIRDS
    # log(1 + f) = 2 atanh(s) + 2 atanh(d), for an s so short that its cube is exact.
    s, f_head = head(f / (f + 2), 17), head(f, 26)
    d = (f - 2 * s - s * f_head - s * (f - f_head)) / (f + 2 - s * f)
    cube, cube_head = s * s * s, head(s * s * s, 26)
    series = polynomial(s * s, economised(_term, LARGEST_RATIO, 2.0**-55, power=2))
    small = n * low + d * (2 + d * d * (2 / 3)) + (cube - cube_head) * most + cube * least
    small = m.multiply_add(cube * s * s, series, small)
    first = head(n * high + 2 * s + cube_head * most + small, 26)
    return first, n * high - first + 2 * s + cube_head * most + small


def _of_size(m: Math, x: Expr, y: Expr) -> Expr:
    """x ** y, for an x that is not negative."""
    y = clamped(y, -(2.0**70), 2.0**70)  # As good as infinite, but its product with log 1 is zero.
    if x.dtype is float32:
        product = m.cast(y, float64) * log(m, m.cast(x, float64), _DIGITS)
        return m.cast(exp(m, product, _DIGITS), float32)
    (first, second), y_head = _long_log(m, x), head(y, 26)
    rough = y * with_edges(m, x, first)
    in_range = m.abs(rough) < 800
    rest = m.where(in_range, (y - y_head) * first + y * second, 0)
    return exp_of_sum(m, m.where(in_range, y_head * first, clamped(rough, -800, 800)), rest)


def power(m: Math, base: Expr, exponent: Expr) -> Expr:
    """x ** y, with the special cases of C's `pow`."""
    known = constant_value(exponent.detail, exponent.dtype) if exponent.op == "constant" else None
    if known in (0.5, -0.5):  # Unlike a square root, a power drops the sign of zero and infinity.
        root = m.where(base == -math.inf, math.inf, m.abs(m.sqrt(base)))
        return root if known > 0 else 1 / root
    result = _of_size(m, m.abs(base), exponent)
    is_whole = m.trunc(exponent) == exponent
    is_odd = is_whole & (m.trunc(exponent * 0.5) != exponent * 0.5)
    result = m.where(is_odd, m.copysign(result, base), result)
    result = m.where((base < 0) & (base > -math.inf) & ~is_whole, math.nan, result)
    return m.where((base == 1) | (exponent == 0), 1, result)


def log10(m: Math, x: Expr) -> Expr:
    if x.dtype is float32:
        return m.cast(log(m, m.cast(x, float64), _DIGITS) * math.log10(math.e), float32)
    (first, second), (most, least) = _long_log(m, x), _LOG10_E
    return with_edges(m, x, m.multiply_add(first, most, (first + second) * least + second * most))
