"""`frexp` and `ldexp`: scaling by powers of two, which rounds nothing.

Exponents are whole numbers in the dtype of the number. None of these primitives has a derivative.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpgrad.core.backend import Backend, Native
from xpgrad.core.values import Value, literal
from xpgrad.ops.complex_parts import complex_p
from xpgrad.ops.complexes import by_part, parts
from xpgrad.ops.elementwise import Elementwise, absolute, maximum, minimum

#: The exponent of zero, where one is needed: less than that of any product of other numbers.
OF_ZERO = -(2.0**44)


def _exponent(xp: Any, x: Native) -> Native:
    return xp.where(xp.isfinite(x) & (x != 0), xp.floor(xp.log2(xp.abs(x))) + 1, 0.0)


def _ldexp(xp: Any, x: Native, exponent: Native) -> Native:
    # The power itself may be out of range. Beyond this limit, so is its product with any number.
    limit = 2.5 * math.log2(xp.finfo(x.dtype).max)
    exponent = xp.clip(exponent, -limit, limit)
    third = xp.round(exponent / 3)
    power = 2.0**third
    return x * power * power * 2.0 ** (exponent - 2 * third)


def _mantissa(xp: Any, x: Native) -> Native:
    return _ldexp(xp, x, -_exponent(xp, x))


#: That of C's `frexp`, or one beside it. It is zero for zero, infinity and NaN.
exponent_p = Elementwise("exponent", None, definition=_exponent)
#: What that exponent leaves of the number.
mantissa_p = Elementwise("mantissa", None, definition=_mantissa)
#: `x * 2**exponent`, for any exponent.
ldexp_p = Elementwise("ldexp", None, None, definition=_ldexp)


def frexp(z: Value) -> tuple[Value, Value]:
    """The mantissa and the exponent. A complex number has the exponent of its larger part."""
    if z.dtype.kind != "c":
        return mantissa_p(z), exponent_p(z)
    exponent = exponent_p(maximum(*map(absolute, parts(z))))
    return ldexp(z, -exponent), exponent


def ldexp(z: Value, exponent: Value) -> Value:
    return by_part(lambda part: ldexp_p(part, exponent), z)


def inverse_unit(x: Value) -> Value:
    """The power of two that brings the real `x` as near to one as a normal number can."""
    exponent, limit = exponent_p(x), literal(-np.finfo(x.dtype).minexp, x.dtype)
    return ldexp_p(literal(1, x.dtype), minimum(maximum(-exponent, -limit), limit))


def native_exponent(lib: Backend, z: Native) -> Native:
    xp = lib.xp
    if xp.isdtype(z.dtype, "complex floating"):
        z = xp.maximum(xp.abs(xp.real(z)), xp.abs(xp.imag(z)))
    return lib.run(exponent_p, [z], {})


def native_ldexp(lib: Backend, z: Native, exponent: Native) -> Native:
    xp = lib.xp
    if not xp.isdtype(z.dtype, "complex floating"):
        return lib.run(ldexp_p, [z, exponent], {})
    scaled = [native_ldexp(lib, x, exponent) for x in (xp.real(z), xp.imag(z))]
    return lib.run(complex_p, scaled, {})
