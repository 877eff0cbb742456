"""Short Fourier transforms, unrolled into scalar arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xpgrad.compiler.kernel.scalars import Expr, Math


def roots_of_unity(powers: Any, order: int, sign: int) -> NDArray[np.complex128]:
    """`exp(sign * 2j * pi * powers / order)`. Whole quarter turns are taken off in integers."""
    quarters, rest = np.divmod(4 * (np.asarray(powers) % order) + order // 2, order)
    angle = (rest - order // 2) * (sign * math.pi / 2 / order)
    turns = np.array([1, 1j, -1, -1j])[sign * quarters % 4]
    return np.asarray((np.cos(angle) + 1j * np.sin(angle)) * turns)


def prime_factors(n: int) -> list[int]:
    """In ascending order."""
    found, divisor = [], 2
    while divisor * divisor <= n:
        if n % divisor:
            divisor += 1
        else:
            found.append(divisor)
            n //= divisor
    return [*found, n] if n > 1 else found


def twiddled(m: Math, z: Expr, root: Expr) -> Expr:
    (a, b), (c, d) = z.parts, root.parts
    return m.complex(m.multiply_add(a, c, -(b * d)), m.multiply_add(a, d, b * c))


def scaled_add(m: Math, z: Expr, factor: Expr | float, total: Expr) -> Expr:
    """`z * factor + total`, for a real factor."""
    return m.complex(*(m.multiply_add(x, factor, y) for x, y in zip(z.parts, total.parts)))


def times_i(m: Math, z: Expr) -> Expr:
    return m.complex(-m.imag(z), m.real(z))


def _rotated(m: Math, z: Expr, power: int, order: int, sign: int) -> Expr:
    """`z` times a root of unity. Those on the axes take no multiplication."""
    quarters, rest = divmod(4 * power, order)
    if rest:
        return twiddled(m, z, m.constant(roots_of_unity(power, order, sign), z.dtype))
    turned = times_i(m, z) if quarters % 2 else z
    return -turned if sign * quarters % 4 > 1 else turned


def _of_odd_length(m: Math, xs: Sequence[Expr], sign: int) -> list[Expr]:
    """Opposite frequencies share their products with the cosines and with the sines."""
    n, half = len(xs), range(1, len(xs) // 2 + 1)
    sums, differences = [xs[j] + xs[-j] for j in half], [xs[j] - xs[-j] for j in half]
    found = [sum(sums, xs[0])] * n
    for k in half:
        roots = roots_of_unity([j * k for j in half], n, sign)
        even, odd = xs[0], m.complex(*(x * roots[0].imag for x in differences[0].parts))
        for z, root in zip(sums, roots):
            even = scaled_add(m, z, root.real, even)
        for z, root in zip(differences[1:], roots[1:]):
            odd = scaled_add(m, z, root.imag, odd)
        found[k], found[-k] = even + times_i(m, odd), even - times_i(m, odd)
    return found


def butterfly(m: Math, xs: Sequence[Expr], sign: int) -> list[Expr]:
    """The discrete Fourier transform of `xs`, with `sign` in its exponent. By Cooley and Tukey."""
    n = len(xs)
    if n <= 2:
        return [xs[0] + xs[1], xs[0] - xs[1]] if n == 2 else list(xs)
    radix = 4 if n % 4 == 0 and n > 8 else prime_factors(n)[0]
    if radix == n:
        return _of_odd_length(m, xs, sign)
    shorter = [butterfly(m, xs[j::radix], sign) for j in range(radix)]
    columns = [
        butterfly(m, [_rotated(m, z, j * k, n, sign) for j, z in enumerate(column)], sign)
        for k, column in enumerate(zip(*shorter))
    ]
    return [z for row in zip(*columns) for z in row]
