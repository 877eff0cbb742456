"""The primitives of the classification losses."""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.composite import Composite
from xpgrad.core.values import Derivatives, Flags, Value, Values
from xpgrad.ops.elementwise import (
    Elementwise,
    Ratio,
    absolute,
    mul_no_nan,
    round_even,
    select,
    sigmoid,
    tanh,
)
from xpgrad.ops.indexing import gather
from xpgrad.ops.movement import iota, ravel, reshape
from xpgrad.ops.reduction import spread
from xpgrad.ops.special.entropy import log_expit, logit


def is_label(labels: Value, x: Value, axis: int) -> Value:
    """Where along `axis` of `x` each of the labels is."""
    return iota(x.shape, axis, x.device).eq(spread(labels, x.shape, (axis,)))


def _pick(x: Value, labels: Value, *, axis: int) -> list[Value]:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows, columns = (iota((outer, inner), n, x.device) for n in (0, 1))
    flat = (rows * x.shape[axis] + reshape(labels, (outer, inner))) * inner + columns
    return [reshape(gather(ravel(x), ravel(flat)), labels.shape)]


def _pick_vjp(
    cotangents: Derivatives, outs: Values, wanted: Flags, x: Value, labels: Value, *, axis: int
) -> Derivatives:
    # A comparison fuses with the rest of the gradient, where a scatter would need its own array.
    (g,) = cotangents
    return [g and select(is_label(labels, x, axis), spread(g, x.shape, (axis,)), 0), None]


pick_p = Composite("pick", lambda x, labels, *, axis: [(labels.shape, x.dtype)], _pick, _pick_vjp)


def pick(x: Value, labels: Value, axis: int) -> Value:
    """The elements of `x` at checked `labels`, which have its shape without `axis`."""
    return (pick_p.results if x.size else _pick)(x, labels, axis=axis)[0]


#: PyTorch's floors on a logarithm and on p(1 - p). They keep a certain mistake finite in its loss
#: and its slope, and leave it a slope to learn from.
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12


def _binary_cross_entropy(xp: Any, p: Any, target: Any) -> Any:
    yes, no = (xp.where(x < _LEAST_LOG, _LEAST_LOG, x) for x in (xp.log(p), xp.log1p(-p)))
    return (target - 1) * no - target * yes


def _by_probability(p: Value, target: Value, _: Value) -> Ratio:
    error, variance = p - target, p * (1 - p)
    is_right = (variance > 0) & target.eq(round_even(p))
    is_floored = (variance < _LEAST_VARIANCE) & ~is_right
    # Near the target the two fractions would cancel. Elsewhere the derivative of their sum would.
    is_near = is_floored | (2 * absolute(error) < variance)
    apart = (1 - target) / (1 - p) - target / p
    divisor = select(is_floored, _LEAST_VARIANCE, select(is_near, variance, 1))
    return Ratio(select(is_near, error, apart), divisor)


def _by_target(p: Value, target: Value, _: Value) -> Value:
    odds = logit(p)
    return -select(odds < _LEAST_LOG, _LEAST_LOG, select(p.eq(1), -_LEAST_LOG, odds))


binary_cross_entropy = Elementwise(
    "binary_cross_entropy", _by_probability, _by_target, definition=_binary_cross_entropy
)


def _logistic_loss(xp: Any, x: Any, target: Any, weight: Any) -> Any:
    no, yes = 1 - target, xp.where(target == 0, 0.0, weight * target)
    against = xp.where(x > 0, no, yes)
    # An infinite logit costs nothing if the target agrees with it.
    linear = xp.where(against == 0, 0.0, against * xp.abs(x))
    return linear + (no + yes) * xp.log1p(xp.exp(-xp.abs(x)))


def _by_logit(x: Value, target: Value, weight: Value, _: Value) -> Value:
    # Unlike `sigmoid(x) - target`, it cancels neither in the tails nor about zero.
    no, yes, is_yes = 1 - target, mul_no_nan(weight, target), x > 0
    return (no - yes) * sigmoid(select(is_yes, -x, x)) + select(is_yes, no, yes) * tanh(x / 2)


def _logistic_by_target(x: Value, target: Value, weight: Value, _: Value) -> Value:
    near = mul_no_nan(1 - weight, log_expit(x)) - x
    return select(absolute(x) < 1, near, log_expit(-x) - mul_no_nan(weight, log_expit(x)))


#: The binary cross-entropy of a logit and a target, with a weight on its part for "yes".
logistic_loss = Elementwise(
    "logistic_loss",
    _by_logit,
    _logistic_by_target,
    lambda x, target, weight, _: -mul_no_nan(target, log_expit(x)),
    definition=_logistic_loss,
)
