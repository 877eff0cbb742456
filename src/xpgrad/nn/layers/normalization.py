"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell, Param, State
from xpgrad.nn import functional as F, init
from xpgrad.nn.functional.normalization import group_size
from xpgrad.nn.module import Module
from xpgrad.xp.operands import as_shape


class _Affine(Module):
    """A normalisation that may have a `weight`, at first ones, and a `bias`, at first zeros."""

    def _make_parameters(self, shape: Any, weight: bool, bias: bool, dtype: Any) -> None:
        self.weight = Param(init.ones(shape, dtype=dtype)) if weight else None
        self.bias = Param(init.zeros(shape, dtype=dtype)) if weight and bias else None

    def _cast(self, x: Array) -> Array:
        return x if self.weight is None else xp.astype(x, self.weight.dtype)


class LayerNorm(_Affine):
    """`layer_norm` with a weight and a bias of `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self._make_parameters(self.normalized_shape, elementwise_affine, bias, dtype)

    def forward(self, input: Array) -> Any:
        return F.layer_norm(
            self._cast(input), self.normalized_shape, self.weight, self.bias, self.eps
        )


class RMSNorm(_Affine):
    """`rms_norm` with a weight of `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self._make_parameters(self.normalized_shape, elementwise_affine, False, dtype)

    def forward(self, x: Array) -> Any:
        return F.rms_norm(self._cast(x), self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    """`group_norm` with a weight and a bias for each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: Any = xp.float32,
    ) -> None:
        group_size(num_groups, count("num_channels", num_channels))
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._make_parameters(num_channels, affine, bias, dtype)

    def forward(self, input: Array) -> Any:
        return F.group_norm(self._cast(input), self.num_groups, self.weight, self.bias, self.eps)


def _statistics_dtype(dtype: Any) -> Any:
    """In half precision a running average stalls, and float16 holds no variance above 65,504."""
    return None if dtype is None else dtypes.widened(dtypes.canonical(dtype))


class _RunningNorm(_Affine):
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
        """The arguments for `batch_norm` or `instance_norm`."""
        is_detached = self.training and not self.track_running_stats
        running = (None, None) if is_detached else (self.running_mean, self.running_var)
        use_input_stats = self.training or self.running_mean is None
        return self._cast(x), *running, self.weight, self.bias, use_input_stats, momentum, self.eps


class _BatchNorm(_RunningNorm):
    def forward(self, input: Array) -> Any:
        self._require_rank(input)
        momentum: Any = self.momentum or 0.0
        if self.training and self.track_running_stats and self.running_mean is not None:
            self.num_batches_tracked += 1
            if self.momentum is None:
                dtype = xp.result_type(self.running_mean, xp.float32)
                momentum = 1 / xp.astype(self.num_batches_tracked, dtype)
        return F.batch_norm(*self._arguments(input, momentum))


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of (N, C) or (N, C, L). With `momentum=None`, all batches count equally."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of (N, C, H, W). With `momentum=None`, all batches count equally."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of (N, C, D, H, W). With `momentum=None`, all batches count equally."""

    _ranks = (5,)


class _InstanceNorm(_RunningNorm):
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
        batch = input if is_batch else input[None]
        y = F.instance_norm(*self._arguments(batch, self.momentum or 0.0))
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
