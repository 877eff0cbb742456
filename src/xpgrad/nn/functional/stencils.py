"""Which elements each result of resampling or adaptive pooling reads, and with what weights."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from xpgrad.ops.resampling import Stencil

_cached = lru_cache(maxsize=64)


def _adaptive_windows(size: int, count: int) -> tuple[Any, Any]:
    """The positions of each window as a column, and its end. Short windows run past their end."""
    results = np.arange(count)
    starts, ends = results * size // count, -(-(results + 1) * size // count)
    return starts + np.arange((ends - starts).max())[:, None], ends


@_cached
def averages(size: int, count: int) -> Stencil:
    """The mean of each adaptive window."""
    sources, ends = _adaptive_windows(size, count)
    return Stencil(size, np.minimum(sources, ends - 1), (sources < ends) / (ends - sources[0]))


@_cached
def tiled_windows(size: int, count: int) -> Stencil:
    """The adaptive windows one after another, made equally long by repeating their last element."""
    sources, ends = _adaptive_windows(size, count)
    return Stencil(size, np.minimum(sources, ends - 1).T.ravel())


@_cached
def nearest(size: int, count: int, step: float, exact: bool) -> Stencil:
    """`step` is the distance between two results, in elements of the input."""
    # Pretrained models rely on PyTorch's choices. It rounds in float32, and treats a factor that
    # gives the same size or twice it as exactly 1 or 2.
    if not exact and count in (size, 2 * size):
        step = size / count
    places = (np.arange(count, dtype=np.float32) + (0.5 if exact else 0)) * np.float32(step)
    return Stencil(size, np.minimum(places.astype(np.int64), size - 1))


def _linear(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Any, a: float) -> Any:
    """The cubic kernel of Keys, whose slope at a distance of 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@_cached
def interpolating(size: int, count: int, step: float, cubic: bool, corners: bool) -> Stencil:
    """Linear or cubic interpolation. Beyond its edges, the input repeats its edge values."""
    if count == size and (step == 1 or not cubic):
        return Stencil(size, np.arange(size))
    places = np.arange(count) * step if corners else (np.arange(count) + 0.5) * step - 0.5
    sources = np.floor(places).astype(np.int64) + np.arange(-cubic, 2 + cubic)[:, None]
    distance = abs(sources - places)
    weights = _cubic(distance, -0.75) if cubic else _linear(distance)
    return Stencil(size, np.clip(sources, 0, size - 1), weights)


@_cached
def antialiased(size: int, count: int, step: float, cubic: bool) -> Stencil:
    """Interpolation as Pillow does it: the kernel widens to shrink, and stops at the edges."""
    if count == size:
        return Stencil(size, np.arange(size))
    centres, stretch = (np.arange(count) + 0.5) * step, max(step, 1)
    reach = stretch * (2 if cubic else 1)
    firsts = np.floor(centres - reach + 0.5).astype(np.int64)
    sources = firsts + np.arange(int(2 * reach) + 1)[:, None]
    distance = abs(sources + 0.5 - centres) / stretch
    inside = (sources >= 0) & (sources < size)
    weights = (_cubic(distance, -0.5) if cubic else _linear(distance)) * inside
    return Stencil(size, np.clip(sources, 0, size - 1), weights / weights.sum(axis=0))
