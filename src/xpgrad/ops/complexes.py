"""Functions of complex numbers, composed from their parts. Real numbers pass through too.

Libraries disagree on these, or compute them with needless cancellation.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xpgrad.core.values import Value
from xpgrad.ops import elementwise as op
from xpgrad.ops.complex_parts import complex_p, imag, real


def parts(z: Value) -> tuple[Value, ...]:
    return (real(z), imag(z)) if z.dtype.kind == "c" else (z,)


def by_part(function: Callable[[Value], Value], z: Value) -> Value:
    return complex_p(*map(function, parts(z))) if z.dtype.kind == "c" else function(z)


def magnitude(z: Value) -> Value:
    return op.hypot(*parts(z)) if z.dtype.kind == "c" else op.absolute(z)


def squared_magnitude(z: Value) -> Value:
    """Unlike the square of `magnitude`, it has the right second derivative at zero."""
    x, *rest = parts(z)
    return sum((y * y for y in rest), x * x)


def direction(z: Value) -> Value:
    """`z / abs(z)`, and zero at zero."""
    if z.dtype.kind != "c":
        return op.sign(z)
    (x, y), length = parts(z), magnitude(z)
    is_finite = (op.absolute(x) < math.inf) & (op.absolute(y) < math.inf)

    def share(part: Value, other: Value) -> Value:
        dominates = op.absolute(part).eq(math.inf) & (op.absolute(other) < math.inf)
        return op.where(
            is_finite, op.cosine(part, other), op.where(dominates, op.sign(part), part / length)
        )

    return complex_p(share(x, y), share(y, x))


def expm1(z: Value) -> Value:
    if z.dtype.kind != "c":
        return op.expm1(z)
    (x, y), far = parts(z), op.exp(z) - 1
    half = op.sin(y * 0.5)
    fall = 0 - 2 * half * half  # The cosine less one, and plus zero at zero.
    near = complex_p(op.expm1(x) * op.cos(y) + fall, op.exp(x) * op.sin(y))
    return op.where((op.absolute(x) < 1) & (op.absolute(y) < math.inf), near, far)


def log1p(z: Value) -> Value:
    if z.dtype.kind != "c":
        return op.log1p(z)
    x, y = parts(z)
    near, far = 0.5 * op.log1p(x * (2 + x) + y * y), op.log(op.hypot(1 + x, y))
    return complex_p(op.where(magnitude(z) < 0.5, near, far), op.atan2(y, 1 + x))


def logarithm(on_reals: Callable[[Value], Value], base: float, z: Value) -> Value:
    if z.dtype.kind != "c":
        return on_reals(z)
    return by_part(lambda part: part / math.log(base), op.log(z))


def tanh(z: Value) -> Value:
    if z.dtype.kind != "c":
        return op.tanh(z)
    x, y = parts(z)
    # At infinity the standard gives the zero the sign of `y`, where C has that of `sin(2 * y)`.
    saturated = op.absolute(x).eq(math.inf) & (op.absolute(y) < math.inf)
    return op.where(saturated, complex_p(op.sign(x), y * 0), op.tanh(z))
