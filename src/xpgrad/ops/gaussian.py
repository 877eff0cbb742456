"""The Gaussian, and GELU, which is made of it. Their tails are as exact as their middles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpgrad.core.values import Value
from xpgrad.ops.elementwise import mul_no_nan
from xpgrad.ops.intrinsics import WithIntrinsics, horner, size_up_to

#: GELU has its minimum at minus the sum of these. The first is exact in float32.
_DIP = (0.7517915368080139, -1.211444945855772e-08)


class _Fit(NamedTuple):
    """Polynomials in t - 1/2, where t = middle / (middle + x), for x from zero to `end`.

    They interpolate at Chebyshev's nodes: `mpmath.chebyfit` gives their coefficients.
    """

    middle: float
    #: Here the tail has underflowed, and its root has not.
    end: float
    #: The normal tail beyond x, over t·exp(-x²/2).
    tail: tuple[float, ...]
    #: GELU's slope at -x, over (dip - x)·exp(-x²/2). With its zero apart, nothing cancels there.
    slope: tuple[float, ...]


_SINGLE = _Fit(
    middle=3,
    end=15.0,
    tail=(
        *(0.243027885, 0.33955462, 0.306693351, 0.126031154, -0.0559244592),
        *(-0.0740835075, 0.0233748116, 0.0395332385, -0.0246076454),
    ),
    slope=(
        *(0.478297677, 0.23995127, 0.214385423, 0.11257142),
        *(0.00322115324, -0.0345488768, -0.00553590577, 0.0130260281),
    ),
)
_DOUBLE = _Fit(
    middle=4,
    end=40.0,
    tail=(
        *(0.18882128260393788, 0.3039483209859459, 0.38713740074221936, 0.3730437159193868),
        *(0.2415862995627066, 0.06032151172500014, -0.055675077788864956, -0.05218619015937884),
        *(0.008534031986149394, 0.029580137491196295, -0.0004884079119167669),
        *(-0.017993838063747995, 0.0007320891725289883, 0.012122139005243482),
        *(-0.002559961905303464, -0.008356424411192087, 0.004317890242262541),
        *(0.005066577736899599, -0.00500348540907755, -0.0019454217516156642),
        *(0.003663862996913572, 5.323073612150829e-06, -0.0010475928719220567),
    ),
    slope=(
        *(0.4622112440495753, 0.20673179704391373, 0.24185174707140172, 0.22466687962442947),
        *(0.15207920600201277, 0.05722433731431153, -0.009895252052905807, -0.02377929886135785),
        *(-0.004474165764512277, 0.009233879318863124, 0.003623812393677211),
        *(-0.004539691353870236, -0.0020156765397328588, 0.002859642966121353),
        *(0.0008570875902743337, -0.002053857442730031, -4.8196878286051604e-05),
        *(0.001393588717474194, -0.00042604558525181, -0.0006214362966974617),
        *(0.00039395563192695036, 3.037969777983837e-07),
    ),
)


def _decay(xp: Any, exp: Any, size: Any, rate: float) -> Any:
    """`exp(-rate * size**2)`, for a rate that is a power of two."""
    # The exponential would magnify the rounding of the square. That of a short number is exact.
    square, short = size * size, xp.round(size * 256) * (1 / 256)
    rounded_off = xp.multiply_add(size - short, size + short, short * short - square)
    return exp(square * -rate) * xp.multiply_add(rounded_off, -rate, 1)


#: `exp(-x**2)`.
gaussian = WithIntrinsics(
    "gaussian",
    lambda x, y: mul_no_nan(x, y) * -2,
    definition=lambda xp, x: _decay(xp, xp.exp, size_up_to(xp, x, _DOUBLE.end), 1),
)


def _parts(xp: Any, x: Any) -> tuple[_Fit, Any, Any, Any]:
    """The fit, |x|, t, and the root of exp(-x²/2), which itself underflows before GELU does."""
    fit = _DOUBLE if x.dtype == xp.float64 else _SINGLE
    size = size_up_to(xp, x, fit.end)
    return fit, size, fit.middle / (fit.middle + size), _decay(xp, xp.exp_in_range, size, 0.25)


def _gelu(xp: Any, x: Any) -> Any:
    fit, size, t, root = _parts(xp, x)
    return xp.relu(x) - size * (t * horner(xp, t - 0.5, fit.tail)) * root * root


def _gelu_slope(xp: Any, x: Any) -> Any:
    fit, size, t, root = _parts(xp, x)
    left = (_DIP[0] - size + _DIP[1]) * horner(xp, t - 0.5, fit.slope) * root * root
    return xp.where(x < 0, left, 1 - left)


def _gelu_curvature(x: Value, y: Value) -> Value:
    root = gaussian(x * 0.5)
    return mul_no_nan(2 - x * x, root) * math.sqrt(0.5 / math.pi) * root


gelu_slope = WithIntrinsics("gelu_slope", _gelu_curvature, definition=_gelu_slope)
gelu = WithIntrinsics("gelu", lambda x, y: gelu_slope(x), definition=_gelu)
