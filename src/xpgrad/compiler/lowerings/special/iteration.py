"""Loops that run until each lane has converged. NaN ends them at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.core.dtypes import bool_, float64

#: The longest continued fraction takes about a quarter of this. No series comes near.
_MOST_TERMS = 20_000
_MOST_STEPS = 100
_NEGLIGIBLE = 2.0**-56


def _iterate(
    b: ProcedureBuilder, most: int, step: Callable[..., Sequence[Expr]], *initial: Expr
) -> list[Expr]:
    """`step(n, *values)`, for n from one, gives whether to go on and the next values."""

    def body(_: Expr, n: Expr, *values: Expr) -> list[Expr]:
        goes_on, *following = step(n, *values)
        return [goes_on & (n < most), n + 1, *following]

    start = b.math.constant(True, bool_), b.math.constant(1, float64)
    return b.repeat(body, *start, *initial, trips=most)[2:]


def series(
    b: ProcedureBuilder,
    ratio: Callable[[Expr], Expr],
    divisor: Callable[[Expr], Expr] | None = None,
) -> Expr:
    """r(1) / d(1) + r(1) r(2) / d(2) + ..., as precisely as a sum with one needs it."""
    m = b.math

    def add_term(n: Expr, term: Expr, total: Expr) -> list[Expr]:
        term = term * ratio(n)
        return [m.abs(term) > _NEGLIGIBLE, term, total + (term / divisor(n) if divisor else term)]

    return _iterate(b, _MOST_TERMS, add_term, m.constant(1, float64), m.constant(0, float64))[1]


def continued_fraction(
    b: ProcedureBuilder, first: Expr, terms: Callable[[Expr], tuple[Expr, Expr]]
) -> Expr:
    """1 / (first + a1 / (b1 + a2 / (b2 + ...))) for `terms` (a, b), by Steed's method."""
    m = b.math

    def add_term(n: Expr, quotient: Expr, change: Expr, total: Expr) -> list[Expr]:
        numerator, denominator = terms(n)
        shift = numerator * quotient
        quotient = 1 / (denominator + shift)
        change = change * (-shift * quotient)
        return [m.abs(change) > _NEGLIGIBLE * total, quotient, change, total + change]

    return _iterate(b, _MOST_TERMS, add_term, *[1 / first] * 3)[2]


def halley(
    b: ProcedureBuilder,
    start: Expr,
    local_shape: Callable[[Expr], tuple[Expr, Expr, Expr]],
    moved: Callable[[Expr, Expr], Expr],
) -> Expr:
    """The root of a concave function. Far from it, the steps are Newton's, which are safe.

    `local_shape(x)` gives its value, its slope, and its second derivative over its slope. Those
    are by some function of x, in which `moved(x, change)` takes a step.
    """
    m = b.math

    def improve(_: Expr, root: Expr) -> list[Expr]:
        gap, slope, bend = local_shape(root)
        change = m.where(m.abs(gap / slope) < math.inf, -gap / slope, 0)
        is_near = (m.abs(change) < 1) & (m.abs(change * bend) < 1)
        change = m.where(is_near, change / (1 + change * bend / 2), change)
        following = moved(root, change)
        # The error is of the order of the cube of the last change.
        is_far = (m.abs(gap) > 4e-6) | (m.abs(change) > 4e-6)
        moves = (m.abs(change) > 2.0**-52) & (m.abs(following - root) > 2.0**-51 * m.abs(root))
        return [is_far & moves, following]

    return _iterate(b, _MOST_STEPS, improve, start)[0]
