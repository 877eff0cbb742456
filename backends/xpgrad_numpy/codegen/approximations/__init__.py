"""Elementary functions as plain arithmetic, which vectorises where a call to libm would not.

Each is within 4 ulp, and right at zeros, subnormals, infinities, NaN and the ends of the range,
whether or not the processor fuses a multiplication with an addition.
"""

from __future__ import annotations

from collections.abc import Callable

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.core.dtypes import DType, float32, float64
from xpgrad_numpy.codegen.approximations.angles import acos, asin, atan, atan2, hypot
from xpgrad_numpy.codegen.approximations.error_function import erf, erfc
from xpgrad_numpy.codegen.approximations.exponentials import (
    exp,
    exp_in_range,
    expm1,
    sech_squared,
    tanh,
)
from xpgrad_numpy.codegen.approximations.hyperbolic import acosh, asinh, atanh, cosh, sinh
from xpgrad_numpy.codegen.approximations.logarithms import log, log1p, log2
from xpgrad_numpy.codegen.approximations.powers import log10, power
from xpgrad_numpy.codegen.approximations.trigonometry import cos, sin, tan

_IN_BOTH_WIDTHS: tuple[Callable[..., Expr], ...] = (
    *(exp, exp_in_range, expm1, log, log1p, log2, log10, erf, erfc),
    *(sinh, cosh, tanh, sech_squared, asinh, acosh, atanh),
    *(asin, acos, atan, atan2, hypot),
)

EXPANSIONS: dict[tuple[str, DType], Callable[..., Expr]] = {
    **{(f.__name__, dtype): f for f in _IN_BOTH_WIDTHS for dtype in (float32, float64)},
    ("pow", float32): power,
    ("pow", float64): power,
    # Reducing any float64 angle takes over a thousand bits of pi, so that is left to libm.
    ("sin", float32): sin,
    ("cos", float32): cos,
    ("tan", float32): tan,
}
