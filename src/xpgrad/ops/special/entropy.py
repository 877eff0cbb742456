"""Logistic functions, and products with logarithms.

Each product is one primitive. By the chain rule, the 1 in the slope of `x * log(x)` would be
`x / x`, with a cotangent in between that may take it out of range.
"""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import Elementwise, Ratio, atanh, log, log1p, logaddexp, select
from xpgrad.ops.special.numerics import polynomial

#: The series of (atanh(v) - v) / v³ in v², exact to rounding up to a third.
ATANH_REST = [1 / (2 * k + 3) for k in range(17)]


def log_expit(x: Value) -> Value:
    return -logaddexp(literal(0, x.dtype), -x)


def logit(p: Value) -> Value:
    return select(p < 0.25, log(p) - log1p(-p), 2 * atanh(2 * p - 1))


def _weighted(xp: Any, x: Any, y: Any, logarithm: Any) -> Any:
    return xp.where((x == 0) & (y == y), 0.0, x * logarithm)


xlogy = Elementwise(
    "xlogy",
    lambda x, y, _: log(y),
    lambda x, y, _: Ratio(x, y),
    definition=lambda xp, x, y: _weighted(xp, x, y, xp.log(y)),
)
xlog1py = Elementwise(
    "xlog1py",
    lambda x, y, _: log1p(y),
    lambda x, y, _: Ratio(x, 1 + y),
    definition=lambda xp, x, y: _weighted(xp, x, y, xp.log1p(y)),
)
#: `rel_entr(p, q)`, given the logarithm of `q`.
rel_entr_of_log = Elementwise(
    "rel_entr_of_log",
    lambda p, log_q, _: log(p) - log_q + 1,
    lambda p, log_q, _: -p,
    definition=lambda xp, p, log_q: xp.where(p == 0, 0.0, p * (xp.log(p) - log_q)),
)


def entr(x: Value) -> Value:
    return select(x < 0, -math.inf, -rel_entr_of_log(x, literal(0, x.dtype)))


def _are_close(x: Any, y: Any) -> Any:
    """Whether they are within a factor of two, where their difference is exact."""
    return (x < 2 * y) & (y < 2 * x)


def _log_ratio(xp: Any, x: Any, y: Any) -> Any:
    ratio = x / y
    apart = xp.where((ratio > 1e-30) & (ratio < 1e30), xp.log(ratio), xp.log(x) - xp.log(y))
    return xp.where(_are_close(x, y), xp.log1p((x - y) / y), apart)


def _rel_entr(xp: Any, x: Any, y: Any) -> Any:
    return _weighted(xp, x, y, _log_ratio(xp, x, y))


def divergence(xp: Any, x: Any, y: Any) -> Any:
    # With log(x / y) = 2 atanh(v), the terms of first order cancel before they are rounded.
    excess = (x - y) / y
    v = excess / (2 + excess)
    close = (x - y) * v + x * (2 * v * v * v * polynomial(v * v, ATANH_REST))
    return xp.where(_are_close(x, y), close, _rel_entr(xp, x, y) + (y - x))


log_ratio = Elementwise(
    "log_ratio", lambda x, y, _: Ratio(1, x), lambda x, y, _: Ratio(-1, y), definition=_log_ratio
)
rel_entr_p = Elementwise(
    "rel_entr",
    lambda x, y, _: log_ratio(x, y) + 1,
    lambda x, y, _: Ratio(-x, y),
    definition=_rel_entr,
)


def _kl_div_by_y(x: Value, y: Value, _: Value) -> Value | Ratio:
    # Where x is small, the second derivative of (y - x) / y would cancel.
    is_small = 2 * x < y
    return Ratio(select(is_small, 1 - x / y, y - x), select(is_small, 1, y))


kl_div_p = Elementwise(
    "i_divergence", lambda x, y, _: log_ratio(x, y), _kl_div_by_y, definition=divergence
)


def _with_edges(x: Value, y: Value, inside: Value, at_origin: Value | float) -> Value:
    outside = x.eq(x) & y.eq(y) & ((x < 0) | (y < 0) | (y.eq(0) & (x > 0)))
    return select(outside, math.inf, select(x.eq(0) & y.eq(0), at_origin, inside))


def rel_entr(x: Value, y: Value) -> Value:
    return _with_edges(x, y, rel_entr_p(x, y), 0)


def kl_div(x: Value, y: Value) -> Value:
    return _with_edges(x, y, kl_div_p(x, y), y - x)
