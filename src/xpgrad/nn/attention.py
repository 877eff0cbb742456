"""Attention, as a function and as a layer with several heads."""

from __future__ import annotations

import math
from typing import Any

from xpgrad import random, xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops import attention as ops
from xpgrad.ops.linalg import matmul
from xpgrad.ops.movement import broadcast, cast, reshape
from xpgrad.xp._operands import common_shape, is_weak, promoted, read, side_by_side

_NAME = "scaled_dot_product_attention"


def dropout(x: Array, p: float, training: bool = True) -> Any:
    if not training or not p:
        return x
    return xp.where(random.bernoulli(random.next_key(), p, x.shape), 0, x / (1 - p or 1))


def _as_bias(name: str, mask: Array, dtype: DType, *, hides: bool) -> Array:
    """What a mask adds to scores of `dtype`. `hides` is the bool that hides a key."""
    if dtypes.kind(mask.dtype) == "f":
        return mask
    if mask.dtype != xp.bool:
        repair = "For a mask of ones and zeros, write mask == 1 or mask == 0."
        raise TypeError(located(f"{name} must be bool or floating, got {mask.dtype}", repair))
    zero = xp.zeros((), dtype=dtype, device=mask.device)
    return xp.where(mask, -math.inf, zero) if hides else xp.where(mask, zero, -math.inf)


def _four_axes(x: Value, leading: Shape, *, keep_ones: bool = False) -> Value:
    """`x` broadcast over `leading`, whose last axis gives the heads and whose others the batch."""
    x = reshape(x, (1,) * (len(leading) + 2 - x.ndim) + x.shape)
    *batch, heads = leading
    if keep_ones:
        batch, heads = [] if math.prod(x.shape[:-3]) == 1 else batch, x.shape[-3]
    x = broadcast(x, (*(batch or x.shape[:-3]), heads, *x.shape[-2:]))
    return reshape(x, (math.prod(batch), *x.shape[-3:]))


def _for_each_head(x: Value, query: Value) -> Value:
    """Keys or values, with each head repeated for the queries' heads that share it."""
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        problem = "With enable_gqa, the heads of key and value (axis -3) must divide the query's"
        raise ValueError(located(f"{problem}, got the shapes {x.shape} and {query.shape}"))
    *batch, heads, length, width = x.shape
    if heads == query.shape[-3]:
        return x
    groups = (*batch, heads, query.shape[-3] // heads, length, width)
    repeated = broadcast(reshape(x, (*batch, heads, 1, length, width)), groups)
    return reshape(repeated, (*batch, query.shape[-3], length, width))


def _attend(
    operands: list[Value], scale: float, causal: bool, dropout_p: Any, need_weights: bool = False
) -> tuple[Value, Value | None]:
    """The result for operands as the primitive takes them, and the weights if they were formed."""
    if not need_weights and isinstance(dropout_p, (int, float)) and dropout_p == 0:
        return ops.attention.results(*operands, scale=scale, causal=causal)[0], None
    q, k, v, *bias = operands
    weights = read(dropout(Array(ops.weights(q, k, *bias, scale=scale, causal=causal)), dropout_p))
    weights = cast(weights, v.dtype)
    return matmul(weights, v), weights


@entry
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Array:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, over (..., length, width) arrays.

    A bool mask is True where a query may look. With `is_causal`, query i sees keys 0 to i. A query
    that sees no key gives zeros. `scale` defaults to `width ** -0.5`. With `enable_gqa`, groups of
    query heads share a head of keys and values.
    """
    given = [*promoted(_NAME, [query, key, value], at_least=dtypes.float32)]
    given += [] if attn_mask is None else [read(attn_mask)]
    arrays = side_by_side(_NAME, given)
    q, k, v = map(read, arrays[:3])
    if q.dtype.kind == "c":
        raise TypeError(located(f"{_NAME} needs real arrays, got {q.dtype}"))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        wanted = "a query (..., L, E), a key (..., S, E) and a value (..., S, V)"
        raise ValueError(located(f"{_NAME} needs {wanted}, got {q.shape}, {k.shape}, {v.shape}"))
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5
    elif not is_weak(scale) or isinstance(scale, Array):  # It may be learned, or traced.
        if read(scale).shape:
            raise ValueError(located(f"scale must be one number, got the shape {scale.shape}"))
        q, scale = read(xp.astype(xp.multiply(Array(q), scale), q.dtype)), 1.0
    if enable_gqa:
        k, v = _for_each_head(k, q), _for_each_head(v, q)
    leading = common_shape(_NAME, [x.shape[:-2] for x in (q, k, v)])
    operands = [_four_axes(x, leading or (1,)) for x in (q, k, v)]
    for mask in arrays[3:]:
        scores = (*leading, q.shape[-2], k.shape[-2])
        fits = all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1]))
        if mask.ndim > len(scores) or not fits:
            problem = f"attn_mask has the shape {mask.shape}, which does not broadcast to {scores}"
            raise ValueError(
                located(problem, "For a (batch, keys) mask, pass mask[:, None, None].")
            )
        bias = read(_as_bias("attn_mask", mask, q.dtype, hides=False))
        operands.append(_four_axes(bias, leading or (1,), keep_ones=True))
    out, _ = _attend(operands, float(scale), bool(is_causal), dropout_p)
    return Array(reshape(out, (*leading, *out.shape[2:])))


__all__ = ["scaled_dot_product_attention"]
