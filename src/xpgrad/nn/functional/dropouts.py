"""Dropout. Its masks come from the implicit random stream, and are the same on every device."""

from __future__ import annotations

from typing import Any

from xpgrad import random, xp
from xpgrad._validation import is_used, probability
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.nn.functional.inplace import inplace_entry


def _dropout(input: Any, p: Any, training: bool, whole_axes: int = 0) -> Array:
    """Dropout with one mask value for all elements along the last `whole_axes` axes."""
    x = xp.asarray(input)
    probability("The dropout probability", p)
    if not training:
        return x
    # Drawn even if nothing is dropped: under `jit`, `p` may be traced, and the stream must advance
    # as it does eagerly.
    key = random.next_key()
    if not is_used(p):
        return xp.astype(x, xp.result_type(x, 1.0))
    shape = (*x.shape[: x.ndim - whole_axes], *[1] * whole_axes)
    is_kept = random.uniform(key, shape, device=x.device) >= p
    return xp.where(is_kept, x * (1 / (1 - p + (p == 1))), 0)


def _channel_dropout(input: Any, p: Any, training: bool, spatial: int) -> Array:
    x = xp.asarray(input)
    if x.ndim not in (spatial + 1, spatial + 2):
        problem = f"dropout{spatial}d needs {spatial + 1} or {spatial + 2} axes, got {x.shape}"
        raise ValueError(located(problem))
    # PyTorch reads three axes as a batch of sequences, even in dropout2d.
    return _dropout(x, p, training, 1 if x.ndim == 3 else spatial)


@inplace_entry
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """In training, zeroes each element with probability `p` and divides the rest by `1 - p`."""
    return _dropout(input, p, training)


@inplace_entry
def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of (N, C, L) or (C, L)."""
    return _channel_dropout(input, p, training, 1)


@inplace_entry
def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of (N, C, H, W). Three axes are (N, C, L), as in PyTorch."""
    return _channel_dropout(input, p, training, 2)


@inplace_entry
def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """`dropout` of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    return _channel_dropout(input, p, training, 3)
