"""Normalisation that can keep running statistics: by batch and by instance."""

from __future__ import annotations

import math
from typing import Any

from xpgrad import xp
from xpgrad._validation import not_flag
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell
from xpgrad.nn.functional.normalization import NormInput, channel_input, standardized
from xpgrad.ops.movement import stop_gradient
from xpgrad.transforms.range_checks import demand


def _by_running_stats(
    name: str, features: NormInput, mean: Any, variance: Any, eps: float
) -> Array:
    if mean is None or variance is None:
        raise ValueError(located(f"Outside training, {name} needs running_mean and running_var"))
    demand(not_flag("eps", eps) >= 0, "eps must not be negative", eps)
    x = features.x
    mean = xp.astype(features.along("running_mean", mean), x.dtype)
    variance = xp.astype(features.along("running_var", variance), x.dtype)
    variance = xp.where(variance < math.inf, variance, math.nan)  # It overflowed in training.
    return xp.multiply(x - mean, 1 / xp.sqrt(variance + eps))


def _by_input_stats(
    name: str,
    features: NormInput,
    axes: tuple[int, ...],
    running: tuple[Any, Any],
    momentum: Any,
    eps: float,
    gain: Array | None = None,
) -> Array:
    """The input standardised over `axes`. It also updates the running statistics."""
    x = features.x
    size = math.prod(x.shape[axis] for axis in axes)
    if size == 1:
        problem = f"{name} needs more than one value for each channel in training, got {x.shape}"
        repair = "Call model.eval() to predict, or give the loader drop_last=True."
        raise ValueError(located(problem, repair))
    values, mean, variance = standardized(x, axes, eps, gain=gain)
    unbiased = variance * (size / (size - 1))
    for role, cell, own in zip(("running_mean", "running_var"), running, (mean, unbiased)):
        if cell is None:
            continue
        if not isinstance(cell, Cell):
            problem = f"In training, {name} updates {role}, which an array would not keep"
            raise TypeError(located(problem, "Pass an nn.State, or None."))
        old = xp.astype(xp.reshape(features.along(role, cell), cell.shape), xp.result_type(cell, x))
        if x.size:
            target = own if 0 in axes else xp.mean(own, axis=0)
            # A constant, as in PyTorch, so that the same loss can then use it in eval mode.
            target = Array(stop_gradient(target._read()))
            cell.value = xp.astype(old * (1 - momentum) + target * momentum, cell.dtype)
    return values


@entry
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Standardises each channel of (N, C, ...), then scales and shifts it.

    In training it uses the statistics of the batch, and moves the running ones, which are each an
    `nn.State` or None, towards them by `momentum`. Otherwise it uses the running ones.
    """
    features, running = channel_input("batch_norm", input), (running_mean, running_var)
    if training:
        axes, gain = (0, *range(2, features.x.ndim)), features.gain(weight)
        values = _by_input_stats("batch_norm", features, axes, running, momentum, eps, gain)
        weight = weight if gain is None else None
    else:
        values = _by_running_stats("batch_norm", features, *running, eps)
    return features.result(values, weight, bias)


@entry
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """As `batch_norm`, but each sample of (N, C, ...) has statistics of its own."""
    features, running = channel_input("instance_norm", input, 3), (running_mean, running_var)
    if use_input_stats:
        axes = tuple(range(2, features.x.ndim))
        values = _by_input_stats("instance_norm", features, axes, running, momentum, eps)
    else:
        values = _by_running_stats("instance_norm", features, *running, eps)
    return features.result(values, weight, bias)
