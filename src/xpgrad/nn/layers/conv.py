"""Convolutions and transposed convolutions, as layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from xpgrad import xp
from xpgrad._validation import count, one_of
from xpgrad.core.array import Array
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.hooks import as_operation
from xpgrad.nn.functional.conv import conv, conv_transpose, padding_widths, transposed_size
from xpgrad.nn.functional.padding import pad_by_mode
from xpgrad.nn.functional.spatial import Size, int_tuple, per_axis, spatial_size
from xpgrad.nn.layers.dense import uniform_param
from xpgrad.nn.module import Module

R = TypeVar("R")

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class SpatialLayer(Module):
    """A layer over `rank` spatial axes."""

    _rank: ClassVar[int]

    def __init_subclass__(cls, rank: int | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if rank is not None:
            cls._rank = rank

    def _with_rank(self, function: Callable[..., R], *args: Any) -> R:
        """`function(rank, *args)`, as one operation with a name such as "conv2d"."""
        rank = type(self)._rank
        return as_operation(function, f"{function.__name__}{rank}d")(rank, *args)


class _ConvBase(SpatialLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        groups: int,
    ) -> None:
        self.in_channels = count("in_channels", in_channels)
        self.out_channels = count("out_channels", out_channels)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        self.groups = count("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            problem = f"groups must divide {in_channels} input and {out_channels} output channels"
            raise ValueError(located(f"{problem}, got {groups}"))

    def _initialise(self, first: int, second: int, bias: bool, dtype: Any) -> None:
        shape = (first, second // self.groups, *self.kernel_size)
        bound = math.prod(shape[1:]) ** -0.5 if second else 0.0
        self.weight = uniform_param(shape, bound, dtype)
        self.bias = uniform_param(self.out_channels, bound, dtype) if bias else None


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = xp.float32,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        one_of("padding_mode", padding_mode, _PADDING_MODES)
        widths = padding_widths(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else tuple(low for low, _ in widths)
        self.padding_mode = padding_mode
        self._initialise(self.out_channels, self.in_channels, bias, dtype)

    def forward(self, input: Array) -> Array:
        x = xp.astype(input, self.weight.dtype)
        padding: Size | str = self.padding
        if self.padding_mode != "zeros":
            spatial_size(f"conv{self._rank}d", x._read(), self._rank)
            widths = padding_widths(padding, self.kernel_size, self.stride, self.dilation)
            x, padding = Array(pad_by_mode(x._read(), widths, self.padding_mode)), 0
        arrays = x, self.weight, self.bias
        return self._with_rank(conv, arrays, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        *,
        dtype: Any = xp.float32,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode != "zeros":
            problem = f'A transposed convolution pads with "zeros" alone, got {padding_mode!r}'
            raise ValueError(located(problem))
        self.padding = per_axis("padding", padding, self._rank, 0)
        self.output_padding = per_axis("output_padding", output_padding, self._rank, 0)
        self.padding_mode = padding_mode
        self._initialise(self.in_channels, self.out_channels, bias, dtype)

    def _padding_for(self, x: Array, output_size: Sequence[int]) -> Shape:
        size = spatial_size(f"conv_transpose{self._rank}d", x._read(), self._rank)
        least = transposed_size(size, self.kernel_size, self.stride, self.padding, self.dilation)
        most = tuple(n + step - 1 for n, step in zip(least, self.stride))
        wanted = int_tuple("output_size", output_size)
        wanted = wanted[-self._rank :] if len(wanted) == x.ndim else wanted
        in_range = all(a <= n <= b for a, n, b in zip(least, wanted, most))
        if len(wanted) != self._rank or not in_range:
            problem = f"For an input of size {size}, output_size must be from {least} to {most}"
            raise ValueError(located(f"{problem}, got {wanted}"))
        return tuple(n - low for n, low in zip(wanted, least))

    def forward(self, input: Array, output_size: Sequence[int] | None = None) -> Array:
        """`output_size` chooses among the sizes that are possible with this stride."""
        x = xp.astype(input, self.weight.dtype)
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return self._with_rank(conv_transpose, (x, self.weight, self.bias), *geometry)


class Conv1d(_Conv, rank=1):
    """`conv1d` with a weight of shape (out_channels, in_channels / groups, *kernel_size)."""


class Conv2d(_Conv, rank=2):
    """`conv2d` with a weight of shape (out_channels, in_channels / groups, *kernel_size)."""


class Conv3d(_Conv, rank=3):
    """`conv3d` with a weight of shape (out_channels, in_channels / groups, *kernel_size)."""


class ConvTranspose1d(_ConvTranspose, rank=1):
    """`conv_transpose1d` with a weight of shape (in_channels, out_channels / groups, ...)."""


class ConvTranspose2d(_ConvTranspose, rank=2):
    """`conv_transpose2d` with a weight of shape (in_channels, out_channels / groups, ...)."""


class ConvTranspose3d(_ConvTranspose, rank=3):
    """`conv_transpose3d` with a weight of shape (in_channels, out_channels / groups, ...)."""
