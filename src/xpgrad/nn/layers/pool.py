"""Pooling, as layers."""

from __future__ import annotations

from typing import ClassVar

from xpgrad.core.array import Array
from xpgrad.core.hooks import as_operation
from xpgrad.nn.functional import pool
from xpgrad.nn.functional.pool import Maxima, OutputSize
from xpgrad.nn.functional.spatial import Size
from xpgrad.nn.module import Module


class _Pool(Module):
    _rank: ClassVar[int]


class _MaxPool(_Pool):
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
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        operation = as_operation(pool.max_pool, f"max_pool{self._rank}d")
        return operation(self._rank, input, *window, self.return_indices)


class _AvgPool(_Pool):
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
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        operation = as_operation(pool.avg_pool, f"avg_pool{self._rank}d")
        return operation(self._rank, input, *window, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(_Pool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Array) -> Maxima:
        operation = as_operation(pool.adaptive_max_pool, f"adaptive_max_pool{self._rank}d")
        return operation(self._rank, input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Array) -> Array:
        operation = as_operation(pool.adaptive_avg_pool, f"adaptive_avg_pool{self._rank}d")
        return operation(self._rank, input, self.output_size)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`adaptive_max_pool1d` as a layer."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`adaptive_max_pool2d` as a layer."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`adaptive_max_pool3d` as a layer."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d` as a layer."""

    _rank = 3
