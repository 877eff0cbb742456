"""What the approximations share: the layout of a float, and polynomials."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import cheb2poly

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.core.dtypes import DType, float32, float64, uint32, uint64


class Format(NamedTuple):
    """The bits of a floating dtype."""

    unsigned: DType
    #: How many bits the fraction has, and what is added to the exponent above them.
    fraction: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which then stands in the low bits."""
        return 1.5 * 2.0**self.fraction


FORMATS = {float32: Format(uint32, 23, 127), float64: Format(uint64, 52, 1023)}

#: ln 2 in two parts. The first is so short that its product with an exponent is exact.
LN2 = {
    float32: (355 / 512, math.log(2) - 355 / 512),
    float64: (2977044472 / 2**32, -4.2009150726810846e-11),
}


def bits_of(x: Expr) -> Expr:
    return x.math.bitcast(x, FORMATS[x.dtype].unsigned)


def head(x: Expr, digits: int) -> Expr:
    """`x` cut to so many binary digits, so that its product with another short number is exact."""
    dropped = FORMATS[x.dtype].fraction + 1 - digits
    return x.math.bitcast(bits_of(x) >> dropped << dropped, x.dtype)


def clamped(x: Expr, low: float | None, high: float) -> Expr:
    """NaN stays. Unlike `minimum` and `maximum`, each side is one instruction on x86."""
    x = x if low is None else x.math.where(x < low, low, x)
    return x.math.where(x > high, high, x)


@functools.cache
def economised(
    term: Callable[[int], float], radius: float, tolerance: float, power: int = 1
) -> list[float]:
    """A short polynomial in x**power, within `tolerance` of a series for |x| up to `radius`.

    `term(k)` is the series' coefficient. The highest term is cancelled, again and again, with a
    multiple of a Chebyshev polynomial, which errs the least. The result is all but minimax.
    """
    series = np.array([term(k) for k in range(30)])
    while True:
        degree = power * (len(series) - 1)
        chebyshev = (cheb2poly([0] * degree + [1]) / radius ** np.arange(degree + 1))[::power]
        multiple = series[-1] / chebyshev[-1]
        tolerance -= abs(multiple)
        if tolerance < 0:
            return list(series)
        series = (series - multiple * chebyshev)[:-1]
