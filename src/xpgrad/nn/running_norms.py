"""Normalisation that can keep running statistics: by batch and by instance."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from xpgrad import xp
from xpgrad._validation import count, no_flag
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell, State
from xpgrad.nn import init
from xpgrad.nn.normalization import Affine, Features, channels, standardized
from xpgrad.ops.movement import stop_gradient
from xpgrad.transforms.ranges import demand


def _by_running(name: str, features: Features, mean: Any, variance: Any, eps: float) -> Array:
    if mean is None or variance is None:
        raise ValueError(located(f"Outside training, {name} needs running_mean and running_var"))
    demand(no_flag("eps", eps) >= 0, "eps must not be negative", eps)
    x = features.x
    mean = xp.astype(features.along("running_mean", mean), x.dtype)
    variance = xp.astype(features.along("running_var", variance), x.dtype)
    variance = xp.where(variance < math.inf, variance, math.nan)  # It overflowed in training.
    return xp.multiply(x - mean, 1 / xp.sqrt(variance + eps))


def _by_own(
    name: str,
    features: Features,
    axes: tuple[int, ...],
    running: tuple[Any, Any],
    momentum: Any,
    eps: float,
    gain: Array | None = None,
) -> Array:
    """The input standardised over `axes`. The running statistics move towards its own."""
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
            # A constant, as in PyTorch, so that the same loss may go on to evaluate with it.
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
    features, running = channels("batch_norm", input), (running_mean, running_var)
    if training:
        axes, gain = (0, *range(2, features.x.ndim)), features.gain(weight)
        values = _by_own("batch_norm", features, axes, running, momentum, eps, gain)
        weight = weight if gain is None else None
    else:
        values = _by_running("batch_norm", features, *running, eps)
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
    features, running = channels("instance_norm", input, 3), (running_mean, running_var)
    if use_input_stats:
        axes = tuple(range(2, features.x.ndim))
        values = _by_own("instance_norm", features, axes, running, momentum, eps)
    else:
        values = _by_running("instance_norm", features, *running, eps)
    return features.result(values, weight, bias)


def _statistics_dtype(dtype: Any) -> Any:
    """In half precision a running average stalls, and float16 holds no variance above 65,504."""
    return xp.float32 if dtype is not None and dtypes.is_half(dtypes.canonical(dtype)) else dtype


class _Running(Affine):
    #: The numbers of axes that an input may have.
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: Any = xp.float32,
    ) -> None:
        self.num_features = count("num_features", num_features)
        self.eps, self.momentum = eps, momentum
        self.track_running_stats = tracks = track_running_stats
        self._make_parameters(num_features, affine, bias, dtype)
        wide = _statistics_dtype(dtype)
        self.running_mean = State(init.zeros(num_features, dtype=wide)) if tracks else None
        self.running_var = State(init.ones(num_features, dtype=wide)) if tracks else None
        self.num_batches_tracked: Any = State(0) if tracks else None

    def _cast_dtypes(self, dtype: Any) -> dict[Cell, Any]:
        cells = [x for x in (self.running_mean, self.running_var) if isinstance(x, Cell)]
        return dict.fromkeys(cells, _statistics_dtype(dtype))

    def reset_running_stats(self) -> None:
        """Forgets the batches seen so far."""
        if self.running_mean is not None and self.running_var is not None:
            self.running_mean[...], self.running_var[...] = 0, 1
            self.num_batches_tracked.value = 0

    def _require_rank(self, x: Array) -> None:
        if x.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(located(f"{type(self).__name__} needs {ranks} axes, got {x.shape}"))

    def _arguments(self, x: Array, momentum: Any) -> tuple[Any, ...]:
        """Those of `batch_norm` and `instance_norm`."""
        is_detached = self.training and not self.track_running_stats
        running = (None, None) if is_detached else (self.running_mean, self.running_var)
        uses_own = self.training or self.running_mean is None
        return self._cast(x), *running, self.weight, self.bias, uses_own, momentum, self.eps


class _BatchNorm(_Running):
    def forward(self, input: Array) -> Any:
        self._require_rank(input)
        momentum: Any = self.momentum or 0.0
        if self.training and self.track_running_stats and self.running_mean is not None:
            self.num_batches_tracked += 1
            if self.momentum is None:
                dtype = xp.result_type(self.running_mean, xp.float32)
                momentum = 1 / xp.astype(self.num_batches_tracked, dtype)
        return batch_norm(*self._arguments(input, momentum))


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of (N, C) or (N, C, L). With `momentum=None`, all batches count equally."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of (N, C, H, W). With `momentum=None`, all batches count equally."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of (N, C, D, H, W). With `momentum=None`, all batches count equally."""

    _ranks = (5,)


class _InstanceNorm(_Running):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: Any = xp.float32,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, bias=bias, dtype=dtype
        )

    def forward(self, input: Array) -> Any:
        self._require_rank(input)
        is_batch = input.ndim == self._ranks[-1]
        y = instance_norm(
            *self._arguments(input if is_batch else input[None], self.momentum or 0.0)
        )
        return y if is_batch else y[0]


class InstanceNorm1d(_InstanceNorm):
    """`instance_norm` of (N, C, L) or (C, L)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`instance_norm` of (N, C, H, W) or (C, H, W)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`instance_norm` of (N, C, D, H, W) or (C, D, H, W)."""

    _ranks = (4, 5)
