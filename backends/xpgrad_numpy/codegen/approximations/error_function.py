"""The error function and its complement."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.core.dtypes import float32, float64
from xpgrad_numpy.codegen.approximations.arithmetic import FORMATS, clamped, economised, head
from xpgrad_numpy.codegen.approximations.exponentials import exponential, scaled


class _Tail(NamedTuple):
    """erfc(x) = exp(-x²) (1 + P(u)) / (1 + 2x), where u = x / (x + middle) - 1/2.

    P stays under 0.3, so its rounding hardly counts. It interpolates at Chebyshev's nodes for x
    from zero to `end`, where erfc has underflowed: `mpmath.chebyfit` gives its coefficients.
    """

    end: float
    middle: float
    coefficients: tuple[float, ...]


_TAILS = {
    float32: _Tail(
        end=10.5,
        middle=3,
        coefficients=(
            *(0.25300807, -0.2712423, -0.19024928, 1.0371737),
            *(-1.9083507, 2.185377, -1.5228585, 0.32983762),
            *(0.51245344, -0.4035178, -0.2801623),
        ),
    ),
    float64: _Tail(
        end=27.5,
        middle=4,
        coefficients=(
            *(0.2329951186255525, -0.2792422336811257, 0.06151860841048398),
            *(0.5447764340378775, -1.6166250565818836, 2.9994507198999263),
            *(-4.245143411913886, 4.757441991869832, -4.146619920309874),
            *(2.576368518289785, -0.7759598685572436, -0.4080753176477897),
            *(0.6169481508887702, -0.1999107307079853, -0.1839011712647454),
            *(0.18736806069628545, 0.019714716281121734, -0.10951594607520096),
            *(0.016541107859090635, 0.06071016746814143, -0.008148329336530435),
            *(-0.029088826653152947, -0.00789475040968826),
        ),
    ),
}


def _term(k: int) -> float:
    """The series of erf(x) / x - 1, in x²."""
    if k == 0:
        return 0.1283791670955126  # 2 / sqrt(pi) - 1, with the digits that subtracting would lose.
    return 2 / math.sqrt(math.pi) * math.pow(-1, k) / (math.factorial(k) * (2 * k + 1))


def _tail(m: Math, size: Expr) -> Expr:
    end, middle, coefficients = _TAILS[size.dtype]
    x = clamped(size, None, end)
    # The exponential would magnify the rounding of x². Half of the digits have an exact square.
    short = head(x, (FORMATS[x.dtype].fraction + 1) // 2)
    decay = exponential(-short * short, (short - x) * (short + x))
    p, q = polynomial(x / (x + middle) - 0.5, coefficients), decay.r * decay.slope
    return scaled((1 + (m.multiply_add(p, q, q) + p)) / m.multiply_add(x, 2, 1), decay.exponent)


def erf(m: Math, x: Expr) -> Expr:
    size = m.abs(x)
    series = economised(_term, 1, 2.0 ** -(FORMATS[x.dtype].fraction + 1), power=2)
    central = m.multiply_add(x, polynomial(x * x, series), x)
    # From 6 on the result is one, and the tail need not be slow to underflow.
    tail = _tail(m, clamped(size, None, 6))
    return m.copysign(m.where(size < 1, central, 1 - tail), x)


def erfc(m: Math, x: Expr) -> Expr:
    tail = _tail(m, m.abs(x))
    return m.where(x < 0, 2 - tail, m.where(x == 0, 1, tail))
