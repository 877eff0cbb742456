"""Normalisation. Its statistics are computed in float32 or wider."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from xpgrad import xp
from xpgrad._validation import count, not_flag
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell
from xpgrad.nn.functional.operands import on_device_of, upcast
from xpgrad.ops.movement import reshape, stop_gradient
from xpgrad.ops.normalization import standardize
from xpgrad.ops.reduction import kept
from xpgrad.ops.rescaling import shrunk
from xpgrad.transforms.range_checks import demand
from xpgrad.xp.operands import Axis, as_shape, normalize_axes


def _standardized(
    x: Array, axes: tuple[int, ...], eps: Any, centered: bool = True, gain: Array | None = None
) -> list[Array]:
    """`x` with a variance of 1 over `axes`, and the mean and the variance that it had."""
    demand(not_flag("eps", eps) >= 0, "eps must not be negative", eps)
    eps = xp.astype(eps, x.dtype)._read() if isinstance(eps, Array) else float(eps)
    gains = [] if gain is None else [gain._read()]
    return [Array(part) for part in standardize(x._read(), axes, eps, centered, *gains)]


class _NormInput:
    """The input of a normalisation. Its parameters have `shape`, and start at axis `start`."""

    def __init__(self, name: str, input: Any, start: int, shape: Shape) -> None:
        self.x, self._dtype = upcast(name, input)
        self.name, self._shape = name, shape
        self._padded = (*shape, *[1] * (self.x.ndim - start - len(shape)))

    def along(self, role: str, operand: Any) -> Array:
        """A parameter or statistic, ready to broadcast against the input."""
        array = on_device_of(self.name, self.x, f"a {role}", operand)
        if array.shape != self._shape:
            problem = (
                f"For an input of shape {self.x.shape}, {self.name} needs a {role} of shape "
                f"{self._shape}, got {array.shape}"
            )
            raise ValueError(located(problem))
        return xp.reshape(array, self._padded)

    def gain(self, weight: Any) -> Array | None:
        """The weight, if it has the input's dtype so that `_standardized` can apply it."""
        array = None if weight is None else xp.reshape(self.along("weight", weight), self._shape)
        return array if array is not None and array.dtype == self.x.dtype == self._dtype else None

    def result(self, values: Array, weight: Any, bias: Any = None) -> Array:
        """`values * weight + bias`, in the dtype that the input and those promote to."""
        dtype: DType = self._dtype
        if weight is not None:
            weight = self.along("weight", weight)
            values, dtype = values * weight, xp.result_type(dtype, weight)
        if bias is not None:
            bias = self.along("bias", bias)
            values, dtype = values + bias, xp.result_type(dtype, bias)
        return xp.astype(values, dtype)


def _channel_input(name: str, input: Any, least_axes: int = 2) -> _NormInput:
    """An input of shape (N, C, ...)."""
    x = xp.asarray(input)
    if x.ndim < least_axes:
        problem = f"{name} needs (N, C, ...) with at least {least_axes} axes, got {x.shape}"
        raise ValueError(located(problem))
    return _NormInput(name, x, 1, x.shape[1:2])


def _trailing_input(
    name: str, input: Any, normalized_shape: Any
) -> tuple[_NormInput, tuple[int, ...]]:
    x, shape = xp.asarray(input), as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(located(f"{name} needs a shape that ends in {shape}, got {x.shape}"))
    start = x.ndim - len(shape)
    return _NormInput(name, x, start, shape), tuple(range(start, x.ndim))


@entry
def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Array:
    """Standardises over the last axes, which have `normalized_shape`, then scales and shifts."""
    features, axes = _trailing_input("layer_norm", input, normalized_shape)
    return features.result(_standardized(features.x, axes, eps)[0], weight, bias)


@entry
def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Array:
    """Divides by the root mean square over the last axes, then scales.

    `eps` defaults to the precision of the dtype in which that is computed.
    """
    features, axes = _trailing_input("rms_norm", input, normalized_shape)
    x = features.x
    eps = xp.finfo(x.dtype).eps if eps is None else eps
    return features.result(_standardized(x, axes, eps, centered=False)[0], weight)


def group_size(num_groups: int, num_channels: int) -> int:
    size, rest = divmod(num_channels, count("num_groups", num_groups, least=1))
    if rest:
        raise ValueError(located(f"{num_channels} channels do not divide into {num_groups} groups"))
    return size


@entry
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Array:
    """Standardises each group of channels of (N, C, ...), then scales and shifts each channel."""
    features = _channel_input("group_norm", input)
    samples, size, *spatial = shape = features.x.shape
    length = group_size(num_groups, size) * math.prod(spatial)
    groups, *_ = _standardized(xp.reshape(features.x, (samples, num_groups, length)), (2,), eps)
    return features.result(xp.reshape(groups, shape), weight, bias)


@entry
def normalize(input: Any, p: float = 2.0, dim: Axis = 1, eps: float = 1e-12) -> Array:
    """Divides by the `p`-norm along `dim`, or by `eps` if that is greater."""
    x, dtype = upcast("normalize", input)
    least: Array | float = eps
    # The norm can overflow even if no element does.
    if x.size and isinstance(p, numbers.Real) and float(p) > 0:
        axes = tuple(sorted(normalize_axes(dim, x.ndim)))
        smaller, factor = shrunk(x._read(), axes)
        x, least = Array(smaller), eps * Array(reshape(factor, kept(x.shape, axes)))
    norms = xp.linalg.vector_norm(x, axis=dim, keepdims=True, ord=p)
    return xp.astype(x / xp.where(norms < least, least, norms), dtype)


def _by_running_stats(features: _NormInput, mean: Any, variance: Any, eps: float) -> Array:
    name, x = features.name, features.x
    if mean is None or variance is None:
        raise ValueError(located(f"Outside training, {name} needs running_mean and running_var"))
    demand(not_flag("eps", eps) >= 0, "eps must not be negative", eps)
    mean = xp.astype(features.along("running_mean", mean), x.dtype)
    variance = xp.astype(features.along("running_var", variance), x.dtype)
    variance = xp.where(variance < math.inf, variance, math.nan)  # It overflowed in training.
    return xp.multiply(x - mean, 1 / xp.sqrt(variance + eps))


def _by_input_stats(
    features: _NormInput,
    axes: tuple[int, ...],
    running: tuple[Any, Any],
    momentum: Any,
    eps: float,
    gain: Array | None = None,
) -> Array:
    """The input standardised over `axes`. It also updates the running statistics."""
    name, x = features.name, features.x
    size = math.prod(x.shape[axis] for axis in axes)
    if size == 1:
        problem = f"{name} needs more than one value for each channel in training, got {x.shape}"
        repair = "Call model.eval() to predict, or give the loader drop_last=True."
        raise ValueError(located(problem, repair))
    values, mean, variance = _standardized(x, axes, eps, gain=gain)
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
    features, running = _channel_input("batch_norm", input), (running_mean, running_var)
    if training:
        axes, gain = (0, *range(2, features.x.ndim)), features.gain(weight)
        values = _by_input_stats(features, axes, running, momentum, eps, gain)
        weight = weight if gain is None else None
    else:
        values = _by_running_stats(features, *running, eps)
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
    features, running = _channel_input("instance_norm", input, 3), (running_mean, running_var)
    if use_input_stats:
        axes = tuple(range(2, features.x.ndim))
        values = _by_input_stats(features, axes, running, momentum, eps)
    else:
        values = _by_running_stats(features, *running, eps)
    return features.result(values, weight, bias)
