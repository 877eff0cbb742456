"""Losses. Each takes `reduction`: "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located, mismatch
from xpgrad.nn.activations import log_softmax
from xpgrad.ops.elementwise import scale
from xpgrad.ops.indexing import Bounds, check
from xpgrad.transforms.ranges import demand
from xpgrad.xp._operands import one_axis


def _pair(name: str, input: Any, target: Any) -> tuple[Array, Array]:
    """The prediction, floating, and the target, once they are known to share a device."""
    prediction = xp.astype(input, xp.result_type(xp.asarray(input), 1.0))
    given = xp.asarray(target, device=None if hasattr(target, "ndim") else prediction.device)
    if given.device != prediction.device:
        problem = f"{name} got a prediction on {prediction.device} and a target on {given.device}"
        raise mismatch(problem)
    return prediction, given


def _residual(name: str, input: Any, target: Any) -> Array:
    prediction, wanted = _pair(name, input, target)
    if wanted.shape not in (prediction.shape, ()):
        problem = (
            f"{name} got a prediction of shape {prediction.shape} and a target of {wanted.shape}"
        )
        repair = "Broadcasting would compare the wrong pairs. Reshape one to match the other."
        raise ValueError(located(problem, repair))
    return xp.subtract(prediction, xp.astype(wanted, prediction.dtype))


def _reduced(losses: Array, reduction: str, count: Array | None = None) -> Array:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return xp.sum(losses)
    if reduction == "mean":
        return xp.mean(losses) if count is None else xp.sum(losses) / xp.where(count == 0, 1, count)
    raise ValueError(located(f'reduction must be "mean", "sum" or "none", got {reduction!r}'))


@entry
def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """The squared error."""
    return _reduced(_residual("mse_loss", input, target) ** 2, reduction)


@entry
def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """The absolute error."""
    return _reduced(xp.abs(_residual("l1_loss", input, target)), reduction)


def _weighed(weights: Array, log_probabilities: Array) -> Array:
    """The product, in which an impossible class that has no weight costs nothing."""
    weights = xp.broadcast_to(weights, log_probabilities.shape)
    return Array(scale(weights._read(), log_probabilities._read()))


@entry
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
) -> Array:
    """The cross-entropy of logits against class labels, or against probabilities of their shape.

    Beyond two dimensions, `dim` must name the class axis. `weight` has one entry for each class.
    A label out of range raises `IndexError`, unless it is `ignore_index`. If all labels are
    ignored, the mean is 0.
    """
    logits, wanted = _pair("cross_entropy", input, target)
    if dim is None and logits.ndim > 2:
        repair = "Pass dim=-1 if the classes come last, or dim=1 as PyTorch has them."
        raise ValueError(located(f"Which axis of {logits.shape} has the classes?", repair))
    axis = one_axis(-1 if dim is None else dim, logits.ndim)
    classes, dtype = logits.shape[axis], logits.dtype
    weights = xp.ones(classes, device=logits.device) if weight is None else xp.asarray(weight)
    if weights.shape != (classes,):
        raise ValueError(located(f"There are {classes} classes, but weight has {weights.shape}"))
    is_share = (label_smoothing >= 0) & (label_smoothing <= 1)
    demand(is_share, "label_smoothing must lie between 0 and 1", label_smoothing)
    weights = xp.astype(weights, dtype)
    log_probabilities = xp.moveaxis(log_softmax(logits, axis), axis, -1)

    count = None
    if dtypes.kind(wanted.dtype) == "f" and wanted.shape == logits.shape:
        shares, counted = xp.astype(xp.moveaxis(wanted, axis, -1), dtype), True
    elif wanted.dtype.kind in "iu" and wanted.shape == log_probabilities.shape[:-1]:
        labels = xp.astype(wanted, dtypes.int64)[..., None]
        counted = labels != ignore_index
        message = f"Class label {{}} is out of range for axis {axis} with size {classes}"
        labels = Array(
            check(xp.where(counted, labels, 0)._read(), Bounds(0, classes - 1, IndexError, message))
        )
        shares = xp.astype((labels == xp.arange(classes, device=logits.device)) & counted, dtype)
        count = xp.sum(xp.astype(counted, dtype) if weight is None else shares * weights)
    else:
        problem = (
            f"For logits of shape {logits.shape}, cross_entropy needs integer labels of shape "
            f"{log_probabilities.shape[:-1]} or probabilities of shape {logits.shape}, "
            f"got {wanted.dtype} of shape {wanted.shape}"
        )
        fits = wanted.shape in (logits.shape, log_probabilities.shape[:-1])
        raise (TypeError if fits else ValueError)(located(problem))

    if not isinstance(label_smoothing, (int, float)) or label_smoothing:
        shares = xp.where(counted, shares * (1 - label_smoothing) + label_smoothing / classes, 0)
    if weight is not None:
        shares = shares * weights
    return _reduced(0 - xp.sum(_weighed(shares, log_probabilities), axis=-1), reduction, count)


__all__ = ["cross_entropy", "l1_loss", "mse_loss"]
