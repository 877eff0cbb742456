"""Operations on complex scalars, in terms of their parts.

Special values and the sides of branch cuts are NumPy's, which follow Annex G of C99. Both choices
of a `where` are computed, so the one that is not taken may overflow.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np

from xpgrad.compiler.kernel.scalars import Expr, Math, constant_value

Unary: TypeAlias = Callable[[Math, Expr], Expr]

_LOG_2 = math.log(2)
#: NumPy takes a whole power below this by multiplying, which is exact where it can be.
_MULTIPLIED_BELOW = 100


def _is_infinite(m: Math, *parts: Expr) -> Expr:
    return reduce(operator.or_, (m.equal(m.abs(x), math.inf) for x in parts))


def _is_finite(m: Math, x: Expr) -> Expr:
    return m.abs(x) < math.inf


def _sorted_sizes(m: Math, z: Expr) -> tuple[Expr, Expr]:
    """The sizes of the parts, the larger first. A NaN stays in one of them."""
    x, y = map(m.abs, z.parts)
    return m.where(x < y, y, x), m.where(x < y, x, y)


def _is_far(m: Math, z: Expr) -> Expr:
    """Whether adding one to `z` changes nothing."""
    x, y = (m.abs(part) > 4 / float(np.finfo(z.dtype).eps) for part in z.parts)
    return x | y


# Arithmetic


def _by_part(name: str) -> Callable[..., Expr]:
    return lambda m, *zs: m.complex(*(m.apply(name, *xs) for xs in zip(*(z.parts for z in zs))))


def _multiply(m: Math, z: Expr, w: Expr) -> Expr:
    (a, b), (c, d) = z.parts, w.parts
    return m.complex(a * c - b * d, a * d + b * c)


def _multiply_add(m: Math, z: Expr, w: Expr, total: Expr) -> Expr:
    (a, b), (c, d), (x, y), fused = z.parts, w.parts, total.parts, m.multiply_add
    return m.complex(fused(-b, d, fused(a, c, x)), fused(b, c, fused(a, d, y)))


def _divide(m: Math, z: Expr, w: Expr) -> Expr:
    """Smith's algorithm, which squares nothing."""
    (a, b), (c, d) = z.parts, w.parts
    is_wide = m.abs(c) >= m.abs(d)
    large, small = m.where(is_wide, c, d), m.where(is_wide, d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    x = m.where(is_wide, a + b * ratio, a * ratio + b)
    y = m.where(is_wide, b - a * ratio, b * ratio - a)
    return m.where(w == 0, m.complex(a * math.inf, b * math.inf), m.complex(x * scale, y * scale))


def _div_no_nan(m: Math, z: Expr, w: Expr) -> Expr:
    return m.where((z == 0) | _is_infinite(m, *w.parts), 0, z / w)


# Roots, logarithms and powers


def _sqrt(m: Math, z: Expr) -> Expr:
    (x, y), large = z.parts, _sorted_sizes(m, z)[0]
    # Scaled towards one, the length neither overflows nor is subnormal.
    there, back = (
        m.where(large > 4, down, m.constant(up, x.dtype))
        for down, up in [(0.25, 2.0**64), (2.0, 2.0**-32)]
    )
    root = m.sqrt((m.abs(x * there) + m.hypot(x * there, y * there)) * 0.5) * back
    other = m.where(root == 0, 0, m.abs(y) / (root + root))
    found = m.complex(m.where(x < 0, other, root), m.copysign(m.where(x < 0, root, other), y))
    return m.where(_is_infinite(m, y), m.complex(m.abs(y), y), found)


def _log_of_size(m: Math, z: Expr) -> Expr:
    large, small = _sorted_sizes(m, z)
    is_near_one, ratio = (large > 0.5) & (large < 2), m.where(small == 0, 0, small / large)
    excess = m.where(is_near_one, (large - 1) * (large + 1) + small * small, ratio * ratio)
    found = m.where(is_near_one, 0, m.log(large)) + 0.5 * m.log1p(excess)
    return m.where(_is_infinite(m, *z.parts), math.inf, found)


def _log(m: Math, z: Expr) -> Expr:
    return m.complex(_log_of_size(m, z), m.atan2(m.imag(z), m.real(z)))


def _times_exp(m: Math, x: Expr, *factors: Expr) -> list[Expr]:
    """Each factor times exp(x), which may overflow though the product does not."""
    is_large = x > math.floor(math.log(np.finfo(x.dtype).max))
    first = m.exp(m.where(is_large, x * 0.25, x))
    rest = m.where(is_large, first, 1)
    return [factor * first * rest * rest * rest for factor in factors]


def _exp(m: Math, z: Expr) -> Expr:
    x, y = z.parts
    real, imag = _times_exp(m, x, m.cos(y), m.sin(y))
    real = m.where((x == math.inf) & ~_is_finite(m, y), x, real)
    found = m.complex(real, m.where(y == 0, y, imag))
    return m.where((x == -math.inf) & ~_is_finite(m, y), 0, found)


def _known_power(m: Math, z: Expr, exponent: int) -> Expr:
    if exponent in (1, 2, 3):  # Multiplying by one would make NaN of an infinity.
        return reduce(operator.mul, [z] * exponent)
    found = m.constant(1, z.dtype)
    for bit in reversed(f"{abs(exponent):b}"):
        found, z = found * z if bit == "1" else found, z * z
    return 1 / found if exponent < 0 else found


def _whole_power(m: Math, z: Expr, exponent: Expr) -> Expr:
    """The same, for an exponent that is only known at run time."""
    found, square, left = m.constant(1, z.dtype), z, m.abs(exponent)
    for _ in range(_MULTIPLIED_BELOW.bit_length()):
        half = m.floor(left * 0.5)
        found = m.where(half + half == left, found, found * square)
        square, left = square * square, half
    for small in 1, 2, 3:
        found = m.where(exponent == small, _known_power(m, z, small), found)
    return m.where(exponent < 0, 1 / found, found)


def _infinite_product(m: Math, z: Expr, w: Expr) -> Expr:
    """`z * w`, but an infinite factor gives an infinity where both parts would be NaN."""

    def direction(v: Expr) -> Expr:
        units = (m.copysign(m.cast(_is_infinite(m, x), x.dtype), x) for x in v.parts)
        numbers = (m.where(x == x, x, 0) for x in v.parts)
        return m.where(_is_infinite(m, *v.parts), m.complex(*units), m.complex(*numbers))

    x, y = (product := z * w).parts
    is_lost = (x != x) & (y != y) & (_is_infinite(m, *z.parts) | _is_infinite(m, *w.parts))
    recovered = m.complex(*(part * math.inf for part in (direction(z) * direction(w)).parts))
    return m.where(is_lost, recovered, product)


def _power(m: Math, z: Expr, w: Expr) -> Expr:
    (c, d), found = w.parts, m.exp(_infinite_product(m, w, m.log(z)))
    if c.op == d.op == "constant":
        real, imag = (constant_value(x.detail, x.dtype) for x in w.parts)
        if not imag and abs(real) < _MULTIPLIED_BELOW and real.is_integer():
            found = _known_power(m, z, int(real))
    else:
        is_whole = (d == 0) & (m.abs(c) < _MULTIPLIED_BELOW) & (m.floor(c) == c)
        found = m.where(is_whole, _whole_power(m, z, c), found)
    of_zero = m.where(c > 0, 0, m.constant(complex(math.nan, math.nan), z.dtype))
    return m.where(w == 0, 1, m.where(z == 0, of_zero, found))


# Hyperbolic functions, from which the trigonometric ones follow

#: Beyond this, exp(-x) is lost beside exp(x).
_ONE_SIDED = 20


def _hyperbolic(m: Math, x: Expr, of_cosh: Expr, of_sinh: Expr) -> tuple[Expr, Expr]:
    """cosh(x) and sinh(x), each times its factor."""
    even, odd = _times_exp(m, m.abs(x), of_cosh, of_sinh * m.copysign(1, x))
    # Halving first would lose a subnormal factor, and halving last would overflow too soon.
    halved = _times_exp(m, m.abs(x), 0.5 * of_cosh, of_sinh * m.copysign(0.5, x))
    even, odd = (m.where(_is_finite(m, a), 0.5 * a, b) for a, b in zip((even, odd), halved))
    is_far = m.abs(x) > _ONE_SIDED
    return m.where(is_far, even, m.cosh(x) * of_cosh), m.where(is_far, odd, m.sinh(x) * of_sinh)


def _sinh(m: Math, z: Expr) -> Expr:
    x, y = z.parts
    imag, real = _hyperbolic(m, x, m.sin(y), m.cos(y))
    keeps_x = ((x == 0) | _is_infinite(m, x)) & ~_is_finite(m, y)
    return m.complex(m.where(keeps_x, x, real), m.where(y == 0, y, imag))


def _cosh(m: Math, z: Expr) -> Expr:
    x, y = z.parts
    real, imag = _hyperbolic(m, x, m.cos(y), m.sin(y))
    real = m.where(_is_infinite(m, x) & ~_is_finite(m, y), math.inf, real)
    imag = m.where((x == 0) & ~_is_finite(m, y), 0, imag)
    return m.complex(real, m.where(y == 0, y * m.copysign(1, x), imag))


def _tanh(m: Math, z: Expr) -> Expr:
    x, y = z.parts
    sine, cosine, sinh, decay = m.sin(y), m.cos(y), m.sinh(x), m.exp(-m.abs(x))
    size = sinh * sinh + cosine * cosine
    near = m.complex(sinh * m.cosh(x) / size, sine * cosine / size)
    far = m.complex(m.copysign(1, x), 4 * sine * cosine * decay * decay)
    real, imag = m.where((m.abs(x) > _ONE_SIDED) & _is_finite(m, y), far, near).parts
    found = m.complex(m.where(x == 0, x, real), m.where(y == 0, y, imag))
    limit = m.complex(m.copysign(1, x), m.copysign(0, y))
    return m.where(_is_infinite(m, x) & ~_is_finite(m, y), limit, found)


def _times_i(m: Math, z: Expr) -> Expr:
    return m.complex(-m.imag(z), m.real(z))


def _rotated(f: Unary) -> Unary:
    """From f to -i f(iz), as from sinh to sin."""
    return lambda m, z: -_times_i(m, f(m, _times_i(m, z)))


# Inverse functions, by the formulas of Kahan's "Branch cuts for complex elementary functions"


def _arc(m: Math, z: Expr) -> tuple[Expr, Expr, Expr]:
    """The roots of 1 - z and of 1 + z, and the imaginary part of asin(z)."""
    x, y = z.parts
    below, above = m.sqrt(m.complex(1 - x, -y)), m.sqrt(m.complex(1 + x, y))
    near = m.asinh(m.imag(m.conj(below) * above))
    return below, above, m.copysign(m.where(_is_far(m, z), _log_of_size(m, z) + _LOG_2, near), y)


def _asin(m: Math, z: Expr) -> Expr:
    (x, y), (below, above, height) = z.parts, _arc(m, z)
    angle = m.atan2(x, m.where(_is_far(m, z), m.abs(y), m.real(below * above)))
    return m.complex(m.where(x == 0, x, angle), height)


def _acos(m: Math, z: Expr) -> Expr:
    (x, y), (below, above, height), is_far = z.parts, _arc(m, z), _is_far(m, z)
    angle = m.atan2(m.where(is_far, m.abs(y), m.real(below)), m.where(is_far, x, m.real(above)))
    return m.complex(m.where(x == 0, math.pi / 2, m.where(is_far, angle, 2 * angle)), -height)


def _acosh(m: Math, z: Expr) -> Expr:
    angle, height = _acos(m, z).parts
    return m.complex(m.abs(height), m.copysign(angle, m.imag(z)))


def _atanh(m: Math, z: Expr) -> Expr:
    (x, y), is_far = map(m.abs, z.parts), _is_far(m, z)
    real = 0.25 * m.log1p(4 * x / ((1 - x) * (1 - x) + y * y))
    is_by_pole = (x == 1) & (y < float(np.finfo(y.dtype).eps))  # The square may underflow.
    real = m.where(is_by_pole, 0.5 * (_LOG_2 - m.log(y)), real)
    half = m.hypot(0.5 * x, 0.5 * y)
    real = m.where(is_far, 0.25 * x / half / half, real)
    real = m.where((x == 0) | _is_infinite(m, x, y), 0, real)
    is_level = (is_far & (x == x) & (y == y)) | (y == math.inf)
    imag = m.where(is_level, math.pi / 2, 0.5 * m.atan2(2 * y, (1 - x) * (1 + x) - y * y))
    return m.complex(*map(m.copysign, (real, imag), z.parts))


OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{name: _by_part(name) for name in ("add", "subtract", "negative")},
    "multiply": _multiply,
    "multiply_add": _multiply_add,
    "divide": _divide,
    "div_no_nan": _div_no_nan,
    "equal": lambda m, z, w: (m.real(z) == m.real(w)) & (m.imag(z) == m.imag(w)),
    "not_equal": lambda m, z, w: ~(z == w),
    "real": lambda m, z: z.parts[0],
    "imag": lambda m, z: z.parts[1],
    "conj": lambda m, z: m.complex(m.real(z), -m.imag(z)),
    "abs": lambda m, z: m.hypot(*z.parts),
    "sqrt": _sqrt,
    "log": _log,
    "exp": _exp,
    "pow": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda m, z: _cosh(m, _times_i(m, z)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
