"""What the incomplete gamma and beta functions share."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.compiler.kernel.scalars import Expr, Math, polynomial
from xpgrad.ops.special.entropy import ATANH_REST


class Tails(NamedTuple):
    """A distribution at one point, by the tail that could be computed without cancelling."""

    is_lower: Expr
    log_tail: Expr
    #: The logarithm of the lower tail's slope, in log x for gamma and in the log odds for beta.
    log_slope: Expr

    def chance(self, lower: Expr) -> Expr:
        """The lower tail or else the upper."""
        m = lower.math
        log_tail = m.minimum(self.log_tail, 0)
        return m.where(lower ^ self.is_lower, 0 - m.expm1(log_tail), m.exp(log_tail))

    def log_chance(self, lower: Expr) -> Expr:
        m = lower.math
        return m.where(lower ^ self.is_lower, m.log(-m.expm1(self.log_tail)), self.log_tail)


def is_positive(x: Expr) -> Expr:
    """And finite."""
    return (x > 0) & (x < math.inf)


def divergence(m: Math, shape: Expr, point: Expr, excess: Expr) -> Expr:
    """shape log(shape / point) + excess, where `excess` is `point - shape` with all its digits."""
    # With log(point / shape) = 2 atanh(v), the terms of first order cancel before they are rounded.
    v = excess / 2 / (shape + excess / 2)
    close = excess * v - shape * (2 * v * v * v * polynomial(v * v, ATANH_REST))
    apart = excess - shape * m.log(m.minimum(point / shape, 1e300))
    return m.where(m.abs(v) < 1 / 3, close, apart)
