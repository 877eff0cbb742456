"""Pooling, as layers."""

from __future__ import annotations

from xpgrad.core.array import Array
from xpgrad.nn.functional import pool
from xpgrad.nn.functional.pool import Maxima, OutputSize, Window
from xpgrad.nn.functional.spatial import Size
from xpgrad.nn.layers.conv import SpatialLayer


class _MaxPool(SpatialLayer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Array) -> Maxima:
        window = Window(self.kernel_size, self.stride, self.padding, self.ceil_mode, self.dilation)
        return self._with_rank(pool.max_pool, input, window, self.return_indices)


class _AvgPool(SpatialLayer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Array) -> Array:
        window = Window(self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return self._with_rank(
            pool.avg_pool, input, window, self.count_include_pad, self.divisor_override
        )


class _AdaptiveMaxPool(SpatialLayer):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Array) -> Maxima:
        return self._with_rank(pool.adaptive_max_pool, input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(SpatialLayer):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Array) -> Array:
        return self._with_rank(pool.adaptive_avg_pool, input, self.output_size)


class MaxPool1d(_MaxPool, rank=1):
    """`max_pool1d` as a layer."""


class MaxPool2d(_MaxPool, rank=2):
    """`max_pool2d` as a layer."""


class MaxPool3d(_MaxPool, rank=3):
    """`max_pool3d` as a layer."""


class AvgPool1d(_AvgPool, rank=1):
    """`avg_pool1d` as a layer."""


class AvgPool2d(_AvgPool, rank=2):
    """`avg_pool2d` as a layer."""


class AvgPool3d(_AvgPool, rank=3):
    """`avg_pool3d` as a layer."""


class AdaptiveMaxPool1d(_AdaptiveMaxPool, rank=1):
    """`adaptive_max_pool1d` as a layer."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, rank=2):
    """`adaptive_max_pool2d` as a layer."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, rank=3):
    """`adaptive_max_pool3d` as a layer."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, rank=1):
    """`adaptive_avg_pool1d` as a layer."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, rank=2):
    """`adaptive_avg_pool2d` as a layer."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, rank=3):
    """`adaptive_avg_pool3d` as a layer."""
