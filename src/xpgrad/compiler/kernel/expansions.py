"""Operations that are expanded into simpler ones here, once for all renderers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xpgrad.compiler.kernel import complexes, parts
from xpgrad.compiler.kernel.scalars import Expansions, Expr, Math, constant_value
from xpgrad.core import dtypes
from xpgrad.ops.threefry import threefry

_BITS = {dtypes.float32: dtypes.uint32, dtypes.float64: dtypes.uint64}
#: A subnormal number times two to this power is a normal one.
_LIFT = 64


def _integer_power(m: Math, base: Expr, exponent: Expr) -> Expr:
    """By squaring. The exponent has been checked not to be negative."""
    result = m.constant(1, base.dtype)
    known = constant_value(exponent.detail, exponent.dtype) if exponent.op == "constant" else None
    for bit in range(8 * base.dtype.itemsize if known is None else known.bit_length()):
        result = m.where((exponent >> bit) & 1 != 0, result * base, result)
        base = base * base
    return result


def _integer_divmod(m: Math, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # Processors trap on a divisor of 0, and of -1 with the least integer. NumPy gives 0 and wraps.
    signed = a.dtype.kind == "i"
    safe = m.where((b == 0) | (b == -1) if signed else b == 0, 1, b)
    quotient, rest = m.quotient(a, safe), m.rest(a, safe)
    if signed:
        rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
        quotient = m.where(b == -1, -a, m.where(rounded_up, quotient - 1, quotient))
        rest = m.where(rounded_up, rest + b, rest)
    return m.where(b == 0, 0, quotient), rest


def _float_divmod(m: Math, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's algorithm, since `floor(a / b)` can be off by one where the division rounds."""
    rest = m.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = m.round(m.where(wraps, (a - rest) / b - 1, (a - rest) / b))
    quotient = m.where(b == 0, a / b, m.where(quotient == 0, m.copysign(0, a / b), quotient))
    return quotient, m.where(rest == 0, m.copysign(0, b), m.where(wraps, rest + b, rest))


def _sign(m: Math, x: Expr) -> Expr:
    if x.dtype.kind == "u":
        return m.cast(x != 0, x.dtype)
    return m.where(x > 0, 1, m.where(x < 0, -1, m.where(x == 0, 0, x)))


def _logaddexp(m: Math, a: Expr, b: Expr) -> Expr:
    return m.where(a == b, a + math.log(2), m.maximum(a, b) + m.log1p(m.exp(-m.abs(a - b))))


def _sigmoid(m: Math, x: Expr) -> Expr:
    small = m.exp(-m.abs(x))  # exp(-x) would overflow before the result has underflowed.
    return m.divide_near_one(m.where(x < 0, small, 1), 1 + small)


def _random_bits(m: Math, key: Expr, counter: Expr) -> Expr:
    """In 32-bit words, which need no masking, and of which twice as many fit in a register."""
    words = (m.cast(x, dtypes.uint32) for x in (key >> 32, key, counter >> 32, counter))
    high, low = (m.cast(x, dtypes.int64) for x in threefry(lambda x: x, *words))
    return (high << 32) | low


def _normal_bits(m: Math, x: Expr) -> tuple[Expr, Expr]:
    """The bits of `x` as a normal number, and whether it had to be lifted to be one."""
    is_subnormal = m.abs(x) < np.finfo(x.dtype).smallest_normal
    return m.bitcast(m.where(is_subnormal, x * 2.0**_LIFT, x), _BITS[x.dtype]), is_subnormal


def _has_exponent(m: Math, x: Expr) -> Expr:
    return (m.abs(x) > 0) & (m.abs(x) <= float(np.finfo(x.dtype).max))


def _exponent(m: Math, x: Expr) -> Expr:
    info, (bits, is_lifted) = np.finfo(x.dtype), _normal_bits(m, x)
    # Processors convert narrow integers the fastest.
    field = m.cast(m.cast(bits >> info.nmant, dtypes.int32) & (2**info.nexp - 1), x.dtype)
    return m.where(_has_exponent(m, x), m.where(is_lifted, field - _LIFT, field) + info.minexp, 0)


def _mantissa(m: Math, x: Expr) -> Expr:
    info, (bits, _) = np.finfo(x.dtype), _normal_bits(m, x)
    sign_and_fraction, of_a_half = 2 ** (info.bits - 1) + 2**info.nmant - 1, -info.minexp
    found = m.bitcast((bits & sign_and_fraction) | (of_a_half << info.nmant), x.dtype)
    return m.where(_has_exponent(m, x), found, x)


def _power_of_two(m: Math, exponent: Expr) -> Expr:
    info = np.finfo(exponent.dtype)
    # The lowest bits of this sum are those of the biased exponent.
    lowest = exponent + (2.0**info.nmant + info.maxexp - 1)
    return m.bitcast(m.bitcast(lowest, _BITS[exponent.dtype]) << info.nmant, exponent.dtype)


def _ldexp(m: Math, x: Expr, exponent: Expr) -> Expr:
    """Multiplies by three powers of two, which are in range whenever the result can be."""
    limit = 2.5 * np.finfo(x.dtype).maxexp
    exponent = m.where(exponent < -limit, -limit, m.where(exponent > limit, limit, exponent))
    third = m.round(exponent * (1 / 3))
    power = _power_of_two(m, third)
    return x * power * power * _power_of_two(m, exponent - 2 * third)


def _nextafter(m: Math, x: Expr, goal: Expr) -> Expr:
    """Neighbouring floats of one sign have neighbouring bits."""
    bits = m.bitcast(m.where(x == 0, m.copysign(0, goal), x), _BITS[x.dtype])
    shrinks = m.where(x < goal, x < 0, x > 0)
    moved = m.bitcast(m.where(shrinks, bits - 1, bits + 1), x.dtype)
    return m.where((x < goal) | (x > goal), moved, m.where(x == goal, goal, math.nan))


_INTEGER: dict[str, Callable[..., Expr]] = {
    "pow": _integer_power,
    "floor_divide": lambda m, a, b: _integer_divmod(m, a, b)[0],
    "remainder": lambda m, a, b: _integer_divmod(m, a, b)[1],
    "sign": _sign,
    "abs": lambda m, x: m.where(x < 0, -x, x),
    "negative": lambda m, x: 0 - x,
    "random_bits": _random_bits,
}
_FLOATING: dict[str, Callable[..., Expr]] = {
    "floor_divide": lambda m, a, b: _float_divmod(m, a, b)[0],
    "remainder": lambda m, a, b: _float_divmod(m, a, b)[1],
    "sign": _sign,
    "logaddexp": _logaddexp,
    "sigmoid": _sigmoid,
    "store_with": lambda m, x, other: x,
    "exp_in_range": lambda m, x: m.exp(x),
    "divide_near_one": lambda m, a, b: a / b,
    "exponent": _exponent,
    "mantissa": _mantissa,
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    **dict.fromkeys(["from_float16", "from_bfloat16"], parts.widened),
    **dict.fromkeys(["to_float16", "to_bfloat16"], parts.narrowed),
}
_BY_KIND = {"f": _FLOATING, "c": complexes.OPERATIONS}
_DEFAULTS = {
    (name, dtype): expansion
    for dtype in dtypes.ALL
    for name, expansion in _BY_KIND.get(dtype.kind, _INTEGER).items()
}


def math_with(expansions: Expansions) -> Math:
    """A `Math` that prefers a backend's own `expansions` to these."""
    return Math({**_DEFAULTS, **expansions})
