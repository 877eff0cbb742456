"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.nn.functional.operands import on_device_of, upcast
from xpgrad.transforms.range_checks import demand


def _position_array(name: str, given: Any, x: Array, has_length: bool) -> Array:
    """Positions or offsets, shaped to broadcast against all axes of `x` but the last."""
    numbers = on_device_of("rotary_embedding", x, name, given)
    if dtypes.kind(numbers.dtype) in "bc":
        raise TypeError(located(f"{name} must be integer or real, got {numbers.dtype}"))
    # Broadcasting from the right would take (batch, length) for (heads, length).
    own = numbers.shape if has_length and numbers.shape else (*numbers.shape, 1)
    shape = (*own[:-1], *(1,) * (x.ndim - 1 - len(own)), own[-1])
    fits = all(size in (1, full) for size, full in zip(shape, x.shape))
    if len(shape) >= x.ndim or not fits or (has_length and shape[-1] != x.shape[-2]):
        wanted = f"({x.shape[-2]},) or (batch, {x.shape[-2]})" if has_length else "() or (batch,)"
        problem = f"For an input of shape {x.shape}, {name} needs the shape {wanted}"
        raise ValueError(located(f"{problem}, got {numbers.shape}"))
    return xp.reshape(xp.astype(numbers, xp.float64), shape)


@entry
def rotary_embedding(
    input: Any,
    positions: Any = None,
    *,
    offset: Any = 0,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Array:
    """Queries or keys of shape (..., length, width), with feature pairs rotated by position.

    Pair i rotates by `(position + offset) * base ** (-2 * i / rotary_dim)`. It is features i and i
    + rotary_dim / 2, or with `interleaved` 2i and 2i + 1. Those past `rotary_dim` stay as they are.
    `positions` is (length,) or (batch, length), and counts from zero by default. `offset` is a
    number or (batch,).
    """
    x, dtype = upcast("rotary_embedding", input)
    if x.ndim < 2:
        raise ValueError(located(f"rotary_embedding needs (..., length, width), got {x.shape}"))
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= x.shape[-1]:
        problem = f"rotary_embedding turns an even number of features, at most {x.shape[-1]} here"
        raise ValueError(located(f"{problem}, got {width}", "Set rotary_dim."))
    demand(base > 0, "base must be positive", base)
    positions = xp.arange(x.shape[-2]) if positions is None else positions
    places = _position_array("positions", positions, x, has_length=True)
    places = places + _position_array("offset", offset, x, has_length=False)
    # In float32, the angles at position 100,000 would be off by a hundredth.
    angles = places[..., None] * base ** (xp.arange(0, width, 2, dtype=xp.float64) / -width)
    cos, sin = (xp.astype(wave(angles), x.dtype) for wave in (xp.cos, xp.sin))
    leading, half, axis = x.shape[:-1], width // 2, -1 if interleaved else -2
    pairs = xp.reshape(x[..., :width], (*leading, half, 2) if interleaved else (*leading, 2, half))
    # Flipping the pairs, unlike taking them apart and joining them, fuses in both passes.
    sines = xp.stack([-sin, sin], axis=axis)
    rotated = pairs * xp.expand_dims(cos, axis=axis) + xp.flip(pairs, axis=axis) * sines
    out = xp.reshape(rotated, (*leading, width))
    if width < x.shape[-1]:
        out = xp.concat([out, x[..., width:]], axis=-1)
    return xp.astype(out, dtype)
