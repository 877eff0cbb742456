"""Layers that reshape or resize their input, and `Identity`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.nn import functional as F
from xpgrad.nn.functional.resampling import Factor
from xpgrad.nn.functional.spatial import Size
from xpgrad.nn.module import Module
from xpgrad.xp.operands import as_ints, normalize_axis


class Identity(Module):
    """Returns its input. It ignores its constructor's arguments, so it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Array) -> Any:
        shape = input.shape or (1,)
        start, end = (normalize_axis(dim, len(shape)) for dim in (self.start_dim, self.end_dim))
        if start > end:
            problem = f"For the shape {input.shape}, start_dim {start} comes after end_dim {end}"
            raise ValueError(located(problem))
        return xp.reshape(
            input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
        )


class Unflatten(Module):
    """Splits the axis `dim` into several. One of their sizes may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, as_ints(unflattened_size)

    def forward(self, input: Array) -> Any:
        axis, sizes = normalize_axis(self.dim, input.ndim), self.unflattened_size
        if sizes.count(-1) == 1 and 0 not in sizes:  # Ambiguous to `reshape` if it is empty.
            sizes = tuple(input.shape[axis] // -math.prod(sizes) if n == -1 else n for n in sizes)
        if math.prod(sizes) != input.shape[axis] or min(sizes, default=0) < 0:
            problem = f"Axis {axis} of {input.shape} does not split into {self.unflattened_size}"
            raise ValueError(located(problem))
        return xp.reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: Factor | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Array) -> Any:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *options)
