"""What the algorithms share. All of it works on native arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from xpgrad.core.backend import Native
from xpgrad.core.errors import located

T = TypeVar("T")

_MOST_TERMS = 20_000


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """With the constant term first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def piecewise(xp: Any, *cases: tuple[Native, Any], otherwise: T) -> T:
    """The value of the first (condition, value) pair that holds."""
    for condition, value in reversed(cases):
        otherwise = xp.where(condition, value, otherwise)
    return otherwise


def any_nan(xp: Any, *operands: Native) -> Native:
    return functools.reduce(operator.or_, map(xp.isnan, operands))


def _too_slow() -> NotImplementedError:
    problem = "An incomplete gamma or beta function has parameters too large for this library"
    return NotImplementedError(located(problem, "NumPy and CuPy take any size."))


def series(xp: Any, ratio: Callable[[int], Native]) -> Native:
    """1 + r(1) + r(1) r(2) + ..., for ratios that fall and are less than one."""
    term = ratio(1)
    total = 1 + term
    for n in range(2, _MOST_TERMS):
        term = term * ratio(n)
        total = total + term
        if n % 4 == 0 and not xp.any(term > 1e-17 * total):
            return total
    raise _too_slow()


def continued_fraction(xp: Any, first: Native, terms: Iterator[tuple[Native, Any]]) -> Native:
    """first + a1 / (b1 + a2 / (b2 + ...)) for `terms` (a, b), by Lentz's method."""
    value, upper, lower = first, first, 0.0
    settled = xp.isnan(first)
    for n, (a, b) in zip(range(1, _MOST_TERMS), terms):
        upper, lower = b + a / upper, 1 / (b + a * lower)
        factor = upper * lower
        value = xp.where(settled, value, value * factor)
        if n % 4 == 1 and n > 1:
            settled = settled | ~(xp.abs(factor - 1) > 5e-16)
            if xp.all(settled):
                return value
    raise _too_slow()


def newton(xp: Any, start: Native, step: Callable[[Native], Native]) -> Native:
    """The root of a concave function, where `step` gives its value over its slope."""
    root = start
    for _ in range(100):
        change = step(root)
        root = root - xp.where(xp.isfinite(change), change, 0.0)
        # The error is of the order of the square of the last change.
        if not xp.any(xp.isfinite(change) & (xp.abs(change) > 1e-9 * (1 + xp.abs(root)))):
            return root
    raise _too_slow()
