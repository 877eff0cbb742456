"""Losses on values and on distances. Each takes `reduction`: "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import located
from xpgrad.nn.functional.loss_call import LossCall
from xpgrad.nn.functional.normalization import normalize
from xpgrad.nn.functional.operands import mul_no_nan, on_device_of, upcast
from xpgrad.transforms.range_checks import demand


def _weighted(loss: LossCall, losses: Array, weight: Any) -> Array:
    if weight is None:
        return loss.reduced(losses)
    weights = xp.broadcast_to(loss.matching(weight, "a weight"), losses.shape)
    return loss.reduced(mul_no_nan(losses, weights), xp.sum(weights))


@entry
def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Array:
    """The squared error. With a `weight` for each element, the mean is over their sum."""
    loss = LossCall("mse_loss", input, reduction)
    return _weighted(loss, (loss.x - loss.matching(target)) ** 2, weight)


@entry
def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Array:
    """The absolute error. With a `weight` for each element, the mean is over their sum."""
    loss = LossCall("l1_loss", input, reduction)
    return _weighted(loss, abs(loss.x - loss.matching(target)), weight)


@entry
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Array:
    """Quadratic for errors within `beta`, and of slope 1 beyond."""
    demand(beta >= 0, "beta must not be negative", beta)
    loss = LossCall("smooth_l1_loss", input, reduction)
    error = loss.x - loss.matching(target)
    size = abs(error)
    return loss.reduced(xp.where(size < beta, error / (2 * beta) * error, size - beta / 2))


@entry
def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Array:
    """Half the squared error within `delta`, and of slope `delta` beyond.

    As in PyTorch, its mean is over the elements even if they have a `weight`.
    """
    demand(delta > 0, "delta must be positive", delta)
    loss = LossCall("huber_loss", input, reduction)
    error = loss.x - loss.matching(target)
    size = abs(error)
    losses = xp.where(size < delta, error / 2 * error, delta * (size - delta / 2))
    if weight is not None:
        losses = mul_no_nan(losses, loss.matching(weight, "a weight"))
    return loss.reduced(losses)


def _hinge(x: Array) -> Array:
    """Unlike `relu`, it has a slope of 1 at its kink, as PyTorch's margin losses do."""
    return xp.where(x < 0, 0, x)


@entry
def hinge_embedding_loss(
    input: Any, target: Any, margin: float = 1.0, *, reduction: str = "mean"
) -> Array:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    loss = LossCall("hinge_embedding_loss", input, reduction)
    x, sign = loss.x, loss.matching(target)
    return loss.reduced(xp.where(sign == -1, 0, x) + xp.where(sign == 1, 0, _hinge(margin - x)))


@entry
def margin_ranking_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Array:
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 or -1."""
    loss = LossCall("margin_ranking_loss", input1, reduction)
    lead = loss.x - loss.matching(input2, "a second one")
    return loss.reduced(_hinge(margin - loss.matching(target) * lead))


def _upcast_pair(name: str, x1: Any, x2: Any) -> tuple[Array, Array, DType]:
    """Two operands of one shape in float32 or wider, and the dtype of the result."""
    first, dtype = upcast(name, x1)
    second, other = upcast(name, on_device_of(name, first, "another", x2))
    first, second = xp.broadcast_arrays(first, second)
    return first, second, xp.result_type(dtype, other)


@entry
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Array:
    """The cosine of the angle between vectors along `dim`. Norms are clamped to `eps` or more."""
    *both, dtype = _upcast_pair("cosine_similarity", x1, x2)
    first, second = (normalize(x, dim=dim, eps=eps) for x in both)
    return xp.astype(xp.sum(first * second, axis=dim), dtype)


@entry
def pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Array:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    first, second, dtype = _upcast_pair("pairwise_distance", x1, x2)
    norms = xp.linalg.vector_norm(first - second + eps, axis=-1, keepdims=keepdim, ord=p)
    return xp.astype(norms, dtype)


def _vectors(loss: LossCall, role: str, operand: Any) -> Array:
    """Vectors to compare with those of the prediction. Axes of size 1 broadcast."""
    other = loss.cast(role, operand)
    if not other.ndim or other.ndim != loss.x.ndim or other.shape[-1] != loss.x.shape[-1]:
        problem = f"{loss.name} cannot compare vectors of shape {loss.x.shape} and {other.shape}"
        raise ValueError(located(problem, "Give them as many axes, and the same last one."))
    return other


def _unit_vectors(x: Array) -> tuple[Array, Array]:
    """The vectors divided by their norms, and one minus the squared norm of the result.

    As in PyTorch, 1e-12 is added to each squared length.
    """
    length = xp.hypot(xp.linalg.vector_norm(x, axis=-1), 1e-6)
    return x / length[..., None], (1e-6 / length) ** 2


@entry
def cosine_embedding_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Array:
    """`1 - cos` where the target is 1, and `max(0, cos - margin)` where it is -1."""
    loss = LossCall("cosine_embedding_loss", input1, reduction)
    a, b = loss.x, _vectors(loss, "a second one", input2)
    (first, first_gap), (second, second_gap) = _unit_vectors(a), _unit_vectors(b)
    cosine = xp.sum(first * second, axis=-1)
    # At a small angle `1 - cosine` cancels. It is half the square of the chord.
    chord = xp.sum((first - second) ** 2, axis=-1) + first_gap + second_gap
    together = xp.where(cosine > 0.5, chord / 2, 1 - cosine)
    sign = loss.cast("a target", target)
    if sign.shape != (1,):
        sign = loss.matching(sign, shape=cosine.shape)
    apart = xp.where(sign == -1, _hinge(cosine - margin), 0)
    return loss.reduced(xp.where(sign == 1, together, apart))


@entry
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Array:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`, with the `p`-norm as `d`.

    With `swap`, the distance from `positive` to `negative` counts instead where it is less.
    """
    demand(margin > 0, "margin must be positive", margin)
    loss = LossCall("triplet_margin_loss", anchor, reduction)
    near, far = _vectors(loss, "a positive", positive), _vectors(loss, "a negative", negative)
    away = pairwise_distance(loss.x, far, p, eps)
    if swap:
        away = xp.minimum(away, pairwise_distance(near, far, p, eps))
    return loss.reduced(_hinge(margin + (pairwise_distance(loss.x, near, p, eps) - away)))
