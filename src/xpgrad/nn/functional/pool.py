"""Pooling, as functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.nn.functional import stencils
from xpgrad.nn.functional.spatial import Size, as_floating, per_axis, require_fit, spatial_size
from xpgrad.ops import pooling, windows
from xpgrad.ops.indexing import gather
from xpgrad.ops.linear import full
from xpgrad.ops.movement import cast, iota, reshape, widened
from xpgrad.ops.resampling import resample
from xpgrad.xp.operands import array, orderable

#: One size for all spatial axes, or one for each, where None keeps the input's.
OutputSize: TypeAlias = int | Sequence[int | None] | None
#: The maxima, and their positions too if `return_indices` is set.
Maxima: TypeAlias = Any


class Window(NamedTuple):
    """The user's arguments for a sliding window, unchecked."""

    kernel_size: Size
    stride: Size | None
    padding: Size
    ceil_mode: bool
    dilation: Size = 1


def _sliding(name: str, x: Value, rank: int, window: Window) -> pooling.PoolSpec:
    kernel_size, stride, padding, ceil_mode, dilation = window
    size, kernel = spatial_size(name, x, rank), per_axis("kernel_size", kernel_size, rank)
    stride = kernel if stride is None else per_axis("stride", stride, rank)
    padding, dilation = per_axis("padding", padding, rank, 0), per_axis("dilation", dilation, rank)
    if any(2 * width > k for width, k in zip(padding, kernel)):
        problem = f"{name}'s padding can be at most half of the kernel {kernel}, got {padding}"
        raise ValueError(located(problem))
    widths = tuple((n, n + (step - 1 if ceil_mode else 0)) for n, step in zip(padding, stride))
    require_fit(name, size, kernel, widths, dilation)
    fitting = windows.output_size(size, kernel, stride, widths, dilation)
    # No window starts beyond the input.
    starting = [-(-(n + low) // step) for n, low, step in zip(size, padding, stride)]
    positions = tuple(map(min, fitting, starting)) if ceil_mode else fitting
    return pooling.pool_spec(size, positions, kernel, stride, dilation, padding)


def _tiling(size: Shape, positions: Shape) -> pooling.PoolSpec:
    kernel, rank = tuple(n // count for n, count in zip(size, positions)), len(size)
    return pooling.pool_spec(size, positions, kernel, kernel, (1,) * rank, (0,) * rank)


def _wanted_size(name: str, x: Value, rank: int, output_size: OutputSize) -> Shape:
    size = spatial_size(name, x, rank)
    if output_size is None:
        return size
    given: Any = output_size
    if isinstance(given, (tuple, list)) and len(given) == rank:
        given = [n if wanted is None else wanted for n, wanted in zip(size, given)]
    return per_axis("output_size", given, rank, 0)


def _maxima(name: str, x: Value, spec: pooling.PoolSpec, return_indices: bool) -> Maxima:
    if not return_indices:
        return Array(cast(pooling.max_pool(orderable(name, x), spec), x.dtype))
    top, index = pooling.max_pool_with_indices(orderable(name, x), spec)
    return Array(cast(top, x.dtype)), Array(cast(index, dtypes.int64))


def max_pool(rank: int, input: Any, window: Window, return_indices: bool) -> Maxima:
    name, x = f"max_pool{rank}d", array(input)._read()
    return _maxima(name, x, _sliding(name, x, rank, window), return_indices)


def _counts(spec: pooling.PoolSpec, with_padding: bool) -> Any:
    """The number of elements in each window, never counting what `ceil_mode` adds."""
    along_axes = []
    for size, positions, k, step, _, padding in zip(*spec):
        starts, spare = np.arange(positions) * step - padding, padding * with_padding
        along_axes.append(np.minimum(starts + k, size + spare) - np.maximum(starts, -spare))
    counts = reduce(np.multiply.outer, along_axes)
    return counts.max() if counts.min() == counts.max() else counts


def avg_pool(
    rank: int, input: Any, window: Window, count_include_pad: bool, divisor_override: int | None
) -> Array:
    x = as_floating(input)
    spec = _sliding(f"avg_pool{rank}d", x, rank, window)
    if divisor_override is None:
        counts = _counts(spec, bool(count_include_pad))
    elif not (counts := per_axis("divisor_override", divisor_override, 1, -math.inf)[0]):
        raise ValueError(located("divisor_override cannot be 0", "Pass None for the mean."))
    sums = pooling.sum_pool(x, spec)
    divisor = windows.table(counts, sums.dtype, sums) if np.ndim(counts) else float(counts)
    return Array(cast(sums / divisor, x.dtype))


def adaptive_avg_pool(rank: int, input: Any, output_size: OutputSize) -> Array:
    x = as_floating(input)
    wanted = _wanted_size(f"adaptive_avg_pool{rank}d", x, rank, output_size)
    if 0 in wanted:
        return Array(full((*x.shape[:-rank], *wanted), 0, x.dtype, x.device))
    size = x.shape[-rank:]
    spec = _tiling(size, tuple(n if n % count else count for n, count in zip(size, wanted)))
    means = (
        widened(x) if spec.positions == size else pooling.sum_pool(x, spec) / math.prod(spec.kernel)
    )
    for axis, count in enumerate(wanted, x.ndim - rank):
        means = resample(means, axis, stencils.averages(means.shape[axis], count))
    return Array(cast(means, x.dtype))


def adaptive_max_pool(
    rank: int, input: Any, output_size: OutputSize, return_indices: bool
) -> Maxima:
    name, x = f"adaptive_max_pool{rank}d", array(input)._read()
    wanted, size = _wanted_size(name, x, rank, output_size), x.shape[-rank:]
    if 0 in wanted:
        shape = (*x.shape[:-rank], *wanted)
        top, index = (Array(full(shape, 0, dtype, x.device)) for dtype in (x.dtype, dtypes.int64))
        return (top, index) if return_indices else top

    def tiled(x: Value) -> Value:
        for axis, (n, count) in enumerate(zip(size, wanted), x.ndim - rank):
            x = resample(x, axis, stencils.tiled_windows(n, count))
        return x

    tiles = tiled(x)
    found = _maxima(name, tiles, _tiling(tiles.shape[-rank:], wanted), return_indices)
    if not return_indices or tiles is x:
        return found
    origins, index = tiled(reshape(iota((math.prod(size),), 0, x.device), size)), found[1]._read()
    traced_back = gather(reshape(origins, (origins.size,)), reshape(index, (index.size,)))
    return found[0], Array(reshape(traced_back, index.shape))


@entry
def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of (N, C, L). Among ties the first wins."""
    window = Window(kernel_size, stride, padding, ceil_mode, dilation)
    return max_pool(1, input, window, return_indices)


@entry
def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of (N, C, H, W). Among ties the first wins."""
    window = Window(kernel_size, stride, padding, ceil_mode, dilation)
    return max_pool(2, input, window, return_indices)


@entry
def max_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of (N, C, D, H, W). Among ties the first wins."""
    window = Window(kernel_size, stride, padding, ceil_mode, dilation)
    return max_pool(3, input, window, return_indices)


@entry
def avg_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window of (N, C, L)."""
    return avg_pool(
        1, input, Window(kernel_size, stride, padding, ceil_mode), count_include_pad, None
    )


@entry
def avg_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window of (N, C, H, W)."""
    window = Window(kernel_size, stride, padding, ceil_mode)
    return avg_pool(2, input, window, count_include_pad, divisor_override)


@entry
def avg_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window of (N, C, D, H, W)."""
    window = Window(kernel_size, stride, padding, ceil_mode)
    return avg_pool(3, input, window, count_include_pad, divisor_override)


@entry
def adaptive_max_pool1d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """The maxima of windows that bring (N, C, L) to `output_size`."""
    return adaptive_max_pool(1, input, output_size, return_indices)


@entry
def adaptive_max_pool2d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """The maxima of windows that bring (N, C, H, W) to `output_size`."""
    return adaptive_max_pool(2, input, output_size, return_indices)


@entry
def adaptive_max_pool3d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """The maxima of windows that bring (N, C, D, H, W) to `output_size`."""
    return adaptive_max_pool(3, input, output_size, return_indices)


@entry
def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> Array:
    """The means of windows that bring (N, C, L) to `output_size`."""
    return adaptive_avg_pool(1, input, output_size)


@entry
def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> Array:
    """The means of windows that bring (N, C, H, W) to `output_size`."""
    return adaptive_avg_pool(2, input, output_size)


@entry
def adaptive_avg_pool3d(input: Any, output_size: OutputSize) -> Array:
    """The means of windows that bring (N, C, D, H, W) to `output_size`."""
    return adaptive_avg_pool(3, input, output_size)
