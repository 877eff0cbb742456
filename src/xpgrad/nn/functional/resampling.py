"""Resizing signals, images and volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from xpgrad._validation import one_of
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.nn.functional import stencils
from xpgrad.nn.functional.pool import adaptive_avg_pool
from xpgrad.nn.functional.spatial import Size, as_floating, per_axis, spatial_size
from xpgrad.ops.movement import cast, widened
from xpgrad.ops.resampling import Stencil, resample
from xpgrad.xp.operands import array, read

Factor: TypeAlias = float | Sequence[float]

#: The modes that blend neighbours, and the number of spatial axes that each is for.
_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", *_BLENDING, "area")


def _check_mode(mode: str, shape: Shape, align_corners: bool | None, antialias: bool) -> None:
    one_of("mode", mode, _MODES)
    rank = len(shape) - 2
    if not 1 <= rank <= 3 or _BLENDING.get(mode, rank) != rank:
        axes = _BLENDING.get(mode, "1 to 3")
        problem = f"The mode {mode!r} needs an input with N, C and {axes} spatial axes, got {shape}"
        raise ValueError(located(problem))
    if align_corners is not None and mode not in _BLENDING:
        problem = f"align_corners is for the modes {tuple(_BLENDING)}, got {mode!r}"
        raise ValueError(located(problem, "Leave it as None."))
    if antialias and _BLENDING.get(mode) != 2:
        raise ValueError(located(f'antialias is for "bilinear" and "bicubic", got {mode!r}'))


def _scaled(before: Shape, scale_factor: Any) -> tuple[Shape, list[float]]:
    """The new size, and the factor along each axis."""
    is_several = isinstance(scale_factor, (tuple, list)) or getattr(scale_factor, "ndim", 0) == 1
    given = scale_factor if is_several else [scale_factor] * len(before)
    factors = [float(read(x).host("A size that depends on scale_factor")) for x in given]
    if len(factors) != len(before) or not all(0 < x < math.inf for x in factors):
        problem = f"scale_factor must be one positive number, or one for each of {len(before)} axes"
        raise ValueError(located(f"{problem}, got {scale_factor!r}"))
    after = tuple(math.floor(n * factor) for n, factor in zip(before, factors))
    if 0 in after:
        raise ValueError(located(f"The scale_factor {scale_factor} leaves nothing of {before}"))
    return after, factors


def _stencil(
    size: int, count: int, factor: float | None, mode: str, corners: bool, antialias: bool
) -> Stencil:
    if corners:
        step = (size - 1) / (count - 1) if count > 1 else 0.0
    else:
        step = size / count if factor is None else 1 / factor
    if mode not in _BLENDING:
        return stencils.nearest(size, count, step, mode == "nearest-exact")
    if antialias:
        return stencils.antialiased(size, count, step, mode == "bicubic")
    return stencils.interpolating(size, count, step, mode == "bicubic", corners)


@entry
def interpolate(
    input: Any,
    size: Size | None = None,
    scale_factor: Factor | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """Resizes the spatial axes of (N, C, ...) to `size`, or by `scale_factor`.

    The modes are "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" and
    "area". With `align_corners` the centres of the corner elements line up, and else their edges.
    """
    x = as_floating(input) if mode in _BLENDING else array(input)._read()
    _check_mode(mode, x.shape, align_corners, antialias)
    rank = x.ndim - 2
    before = spatial_size("interpolate", x, rank)
    if (size is None) == (scale_factor is None):
        came = f"got size={size!r} and scale_factor={scale_factor!r}"
        raise ValueError(located(f"interpolate needs either size or scale_factor, {came}"))
    if size is None:
        after, factors = _scaled(before, scale_factor)
    elif recompute_scale_factor:
        raise ValueError(located("recompute_scale_factor needs a scale_factor, got a size"))
    else:
        after, factors = per_axis("size", size, rank), []
    if mode == "area":
        return adaptive_avg_pool(rank, input, after)
    y = widened(x) if mode in _BLENDING else x
    for axis in reversed(range(rank)):
        factor = factors[axis] if factors and not recompute_scale_factor else None
        stencil = _stencil(before[axis], after[axis], factor, mode, bool(align_corners), antialias)
        y = resample(y, axis + 2, stencil)
    return Array(cast(y, x.dtype))
