"""Distributions. Each draws on the default device, or on `device`."""

from __future__ import annotations

import math
import operator
from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.ops.movement import iota, reshape, transfer
from xpgrad.ops.threefry import random_bits
from xpgrad.random.keys import bits_of, split
from xpgrad.transforms.range_checks import demand
from xpgrad.xp.operands import as_shape, chosen_device, is_weak


def _bits(key: Array, shape: Any, device: Any, count: int = 63) -> Array:
    """Non-negative integers of `count` random bits."""
    shape, device = as_shape(shape), chosen_device(device)
    words = random_bits(transfer(bits_of(key), device), iota((math.prod(shape),), 0, device))
    return xp.bitwise_and(Array(reshape(words, shape)) >> (64 - count), 2**count - 1)


@entry
def uniform(key: Array, shape: Any = (), dtype: Any = xp.float32, *, device: Any = None) -> Array:
    """Uniform on [0, 1)."""
    dtype = dtypes.canonical(dtype)
    if dtypes.kind(dtype) != "f":
        raise TypeError(located(f"Expected a floating dtype, got {dtype}"))
    digits = xp.finfo(dtype).nmant + 1
    return xp.multiply(xp.astype(_bits(key, shape, device, digits), dtype), 2.0**-digits)


@entry
def normal(key: Array, shape: Any = (), dtype: Any = xp.float32, *, device: Any = None) -> Array:
    """Standard normal, by the Box-Muller transform."""
    # Half precision has too few uniform values to give a tail or a rare event.
    wide = dtypes.widened(dtypes.canonical(dtype))
    radius, angle = (uniform(half, shape, wide, device=device) for half in split(key))
    return xp.astype(xp.sqrt(-2 * xp.log(1 - radius)) * xp.cos(2 * xp.pi * angle), dtype)


@entry
def bernoulli(key: Array, p: Any = 0.5, shape: Any = None, *, device: Any = None) -> Array:
    """Bools that are true with probability `p`. The shape defaults to that of `p`."""
    p = p if is_weak(p) else xp.asarray(p, device=device)
    demand((p >= 0) & (p <= 1), "A probability must lie between 0 and 1", p)
    p = xp.asarray(p, device=device)
    shape = p.shape if shape is None else shape
    dtype = dtypes.widened(p.dtype) if dtypes.kind(p.dtype) == "f" else xp.float64
    return xp.less(uniform(key, shape, dtype, device=p.device), xp.broadcast_to(p, shape))


@entry
def integers(key: Array, shape: Any, low: int, high: int, *, device: Any = None) -> Array:
    """Uniform int64 from `low` up to but not including `high`."""
    low, high = operator.index(low), operator.index(high)
    span = high - low
    if not (0 < span < 2**63 and low >= -(2**63) and high <= 2**63):
        raise ValueError(located(f"Cannot draw integers from {low} up to {high}"))
    if span <= 2**32:  # The remainder then favours no value by more than one part in 2**31.
        return _bits(key, shape, device) % span + low
    # Otherwise take the remainder of a longer number, bit by bit to avoid overflow.
    head, tail = (_bits(half, shape, device) for half in split(key))
    rest = head % span
    for bit in range(32):
        rest = rest - (span - rest) + ((tail >> bit) & 1)
        rest = xp.where(rest < 0, rest + span, rest)
    return rest + low


@entry
def categorical(
    key: Array, logits: Any, axis: int = -1, shape: Any = None, *, device: Any = None
) -> Array:
    """Positions along `axis`, drawn with probabilities `softmax(logits)`."""
    logits = xp.moveaxis(xp.asarray(logits, device=device), axis, -1)
    logits = xp.astype(logits, xp.float64)
    top = xp.max(logits, axis=-1, keepdims=True)
    demand(top > -math.inf, "The largest logit must be above minus infinity, and none NaN", top)
    # Without the shift, noise would round away beside a huge logit, and ties go to the first.
    logits = xp.where(logits == top, 0.0, logits - top)
    shape = (*(logits.shape[:-1] if shape is None else as_shape(shape)), logits.shape[-1])
    # Never zero, or the noise could be minus infinity and tie with an impossible class.
    noise = xp.maximum(uniform(key, shape, xp.float64, device=logits.device), 2.0**-54)
    return xp.argmax(xp.broadcast_to(logits, shape) - xp.log(-xp.log(noise)), axis=-1)


@entry
def permutation(key: Array, x: Any, axis: int = 0, *, device: Any = None) -> Array:
    """`x` shuffled along `axis`, or for an int `x` the numbers below it in random order."""
    x = list(x) if isinstance(x, range) else x
    if not getattr(x, "shape", ()) and not isinstance(x, (list, tuple)):
        return xp.argsort(_bits(key, x, device))
    x = xp.asarray(x, device=device)
    order = xp.argsort(_bits(key, xp.moveaxis(x, axis, 0).shape[0], x.device))
    return xp.take(x, order, axis=axis)
