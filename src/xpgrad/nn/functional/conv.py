"""Convolutions and transposed convolutions, as functions."""

from __future__ import annotations

import math
from typing import Any

from xpgrad._validation import count
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.nn.functional.spatial import Size, per_axis, require_fit, spatial_size
from xpgrad.ops import convolution, windows
from xpgrad.ops.movement import broadcast, reshape
from xpgrad.ops.precision import at_precision
from xpgrad.ops.reduction import spread, sum_p
from xpgrad.xp.operands import colocated, promoted


def padding_widths(
    padding: Size | str, kernel: Shape, stride: Shape, dilation: Shape
) -> windows.Padding:
    """The (before, after) widths of a convolution's `padding`."""
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_axis("padding", padding, len(kernel), 0))
    if padding == "valid":
        return ((0, 0),) * len(kernel)
    if padding != "same":
        raise ValueError(located(f'padding must be integers, "same" or "valid", got {padding!r}'))
    if max(stride) > 1:
        problem = f'The padding "same" needs a stride of 1, got {stride}'
        raise ValueError(located(problem, "Give the padding as integers."))
    return tuple(((span - 1) // 2, span // 2) for span in windows.spans(kernel, dilation))


def transposed_size(
    size: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Shape:
    """The spatial size of a transposed convolution's result, before `output_padding`."""
    extents = zip(size, stride, padding, windows.spans(kernel, dilation))
    return tuple((n - 1) * step - 2 * cut + span for n, step, cut, span in extents)


class _Operands:
    """The arrays of one call, checked and in one dtype. `x` has a batch axis."""

    def __init__(
        self, name: str, rank: int, given: tuple[Any, Any, Any], groups: int, transposed: bool
    ) -> None:
        values = promoted(name, given[:2] if given[2] is None else given, dtypes.float64)
        x, w, *bias = (each._read() for each in colocated(name, values))
        self.size, self.groups = spatial_size(name, x, rank), count("groups", groups, 1)
        if w.ndim != rank + 2 or 0 in w.shape[2:] or w.shape[0] % self.groups:
            axes = "in_channels, out_channels" if transposed else "out_channels, in_channels"
            wanted = f"({axes} / groups, {rank} kernel sizes) with groups={groups}"
            raise ValueError(located(f"{name} needs a weight of shape {wanted}, got {w.shape}"))
        channels = w.shape[0], w.shape[1] * self.groups
        taken, made = channels if transposed else channels[::-1]
        if x.shape[-rank - 1] != taken:
            problem = f"{name} needs {taken} input channels for a weight of shape {w.shape}"
            came = f"groups={groups}, got {x.shape[-rank - 1]} in an input of shape {x.shape}"
            repair = "Channels come before the spatial axes. If yours are last, use xp.moveaxis."
            raise ValueError(located(f"{problem} and {came}", repair))
        if bias and bias[0].shape != (made,):
            problem = f"{name} needs a bias of shape {(made,)}, got {bias[0].shape}"
            raise ValueError(located(problem))
        self._bias, self._is_batched = bias[0] if bias else None, x.ndim == rank + 2
        self.x, self.w = x if self._is_batched else reshape(x, (1, *x.shape)), w

    def result(self, y: Value) -> Array:
        if self._bias is not None:
            y = y + broadcast(reshape(self._bias, (y.shape[1], *(1,) * len(self.size))), y.shape)
        return Array(y if self._is_batched else reshape(y, y.shape[1:]))


def conv(
    rank: int,
    arrays: tuple[Any, Any, Any],
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
) -> Array:
    """The convolution over `rank` axes. `arrays` are the input, the weight and the bias."""
    name = f"conv{rank}d"
    call = _Operands(name, rank, arrays, groups, transposed=False)
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    widths = padding_widths(padding, call.w.shape[2:], stride, dilation)
    require_fit(name, call.size, call.w.shape[2:], widths, dilation)
    geometry = {"stride": stride, "padding": widths, "dilation": dilation, "groups": call.groups}
    return call.result(at_precision(convolution.conv, call.x, call.w, **geometry))


def conv_transpose(
    rank: int,
    arrays: tuple[Any, Any, Any],
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Array:
    name = f"conv_transpose{rank}d"
    call = _Operands(name, rank, arrays, groups, transposed=True)
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    padding = per_axis("padding", padding, rank, 0)
    extra = per_axis("output_padding", output_padding, rank, 0)
    if any(n >= max(step, d) for n, step, d in zip(extra, stride, dilation)):
        problem = f"output_padding must be less than the stride {stride} or the dilation {dilation}"
        raise ValueError(located(f"{problem}, got {extra}"))
    least = transposed_size(call.size, call.w.shape[2:], stride, padding, dilation)
    size = tuple(n + more for n, more in zip(least, extra))
    if min(size) < 1:
        problem = f"{name} would give the size {size} for an input of size {call.size}"
        raise ValueError(located(problem, "Use less padding: here it cuts the result."))
    # Output padding of a whole stride or more adds window positions that the input lacks.
    y = windows.pad(call.x, tuple((0, more // step) for more, step in zip(extra, stride)))
    widths = tuple(zip(padding, padding))
    geometry = {"stride": stride, "padding": widths, "dilation": dilation, "groups": call.groups}
    out = at_precision(convolution.conv_input, y, call.w, size=size, **geometry)
    return call.result(out + _nan_channels(call.w.detach(), call.groups, out.shape))


def _nan_channels(w: Value, groups: int, shape: Shape) -> Value:
    """Zeros, but NaN in each output channel that has a non-finite weight.

    Adding this makes libraries agree: some multiply the weights by the zeros that a stride inserts,
    and some skip those.
    """
    by_channel = groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:])
    totals = reshape(sum_p(reshape(w * 0, by_channel), axes=(1, 3)), shape[1:2])
    return spread(totals, shape, (0, *range(2, len(shape))))


@entry
def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates (N, C, L) with a weight of shape (out, C / groups, k)."""
    return conv(1, (input, weight, bias), stride, padding, dilation, groups)


@entry
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates (N, C, H, W) with a weight of shape (out, C / groups, kH, kW)."""
    return conv(2, (input, weight, bias), stride, padding, dilation, groups)


@entry
def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates (N, C, D, H, W) with a weight of shape (out, C / groups, kD, kH, kW)."""
    return conv(3, (input, weight, bias), stride, padding, dilation, groups)


@entry
def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """The transpose of `conv1d`, with a weight of shape (C, out / groups, k)."""
    arrays = input, weight, bias
    return conv_transpose(1, arrays, stride, padding, output_padding, groups, dilation)


@entry
def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """The transpose of `conv2d`, with a weight of shape (C, out / groups, kH, kW)."""
    arrays = input, weight, bias
    return conv_transpose(2, arrays, stride, padding, output_padding, groups, dilation)


@entry
def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Array:
    """The transpose of `conv3d`, with a weight of shape (C, out / groups, kD, kH, kW)."""
    arrays = input, weight, bias
    return conv_transpose(3, arrays, stride, padding, output_padding, groups, dilation)
