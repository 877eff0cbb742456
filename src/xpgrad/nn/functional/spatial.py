"""The arguments that convolution, pooling and resampling have in common."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import TraceError, located
from xpgrad.core.values import Value
from xpgrad.ops import windows
from xpgrad.ops.movement import cast
from xpgrad.xp.operands import array, as_ints

#: One number for all spatial axes, or one for each.
Size: TypeAlias = int | Sequence[int]

_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


def int_tuple(name: str, given: Any) -> tuple[int, ...]:
    """The argument `name`, which is an integer or a sequence of them."""
    try:
        return as_ints(given)
    except TraceError:
        raise
    except TypeError:
        raise TypeError(located(f"{name} must be made of integers, got {given!r}")) from None


def per_axis(name: str, given: Size, rank: int, least: float = 1) -> Shape:
    """The argument `name`, with an entry for each of `rank` axes."""
    sizes = int_tuple(name, given)
    if len(sizes) not in (1, rank):
        problem = f"{name} must be one integer, or one for each of {rank} spatial axes"
        raise ValueError(located(f"{problem}, got {given!r}"))
    if min(sizes) < least:
        raise ValueError(located(f"{name} must be at least {least}, got {given!r}"))
    return sizes if len(sizes) == rank else sizes * rank


def as_floating(input: Any) -> Value:
    """The value of an input that is to be averaged: integers and bools become float64."""
    x = array(input)._read()
    return x if dtypes.is_inexact(x.dtype) else cast(x, dtypes.float64)


def spatial_size(name: str, x: Value, rank: int) -> Shape:
    """The last `rank` sizes of an input, which has channels and may have a batch axis."""
    if x.ndim not in (rank + 1, rank + 2):
        shapes = f"(N, C, {_AXES[rank]}) or (C, {_AXES[rank]})"
        raise ValueError(located(f"{name} needs an input of shape {shapes}, got {x.shape}"))
    if 0 in x.shape[-rank:]:
        raise ValueError(located(f"{name} got an input with an empty spatial axis: {x.shape}"))
    return x.shape[-rank:]


def require_fit(
    name: str, size: Shape, kernel: Shape, padding: windows.Padding, dilation: Shape
) -> None:
    """Raises unless the window fits into the padded input."""
    room, spans = windows.padded_size(size, padding), windows.spans(kernel, dilation)
    if any(map(operator.lt, room, spans)):
        problem = f"{name}'s kernel spans {spans}, more than the padded input's {room}"
        raise ValueError(located(problem, "Use a larger input, more padding or a smaller kernel."))
