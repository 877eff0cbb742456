"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xpgrad import random, xp
from xpgrad._validation import is_used
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, Scalar
from xpgrad.core.boundary import entry
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located
from xpgrad.core.values import Params, Value
from xpgrad.nn.functional.dropouts import dropout
from xpgrad.nn.functional.masking import NonFiniteFilter
from xpgrad.ops import attention as ops
from xpgrad.ops.elementwise import select
from xpgrad.ops.linalg import matmul
from xpgrad.ops.movement import broadcast, cast, reshape
from xpgrad.ops.precision import at_precision, from_rounded
from xpgrad.xp.operands import broadcasts_to, colocated, common_shape, promoted, read

_NAME = "scaled_dot_product_attention"


def as_bias(name: str, mask: Array, dtype: DType, *, hides: bool) -> Array:
    """The mask as a bias to add to scores of `dtype`. `hides` is the bool that masks a key."""
    if dtypes.kind(mask.dtype) == "f":
        return mask
    if mask.dtype != xp.bool:
        repair = "For a mask of ones and zeros, write mask == 1 or mask == 0."
        raise TypeError(located(f"{name} must be bool or floating, got {mask.dtype}", repair))
    zero = xp.zeros((), dtype=dtype, device=mask.device)
    return xp.where(mask, -math.inf, zero) if hides else xp.where(mask, zero, -math.inf)


def causal_mask(queries: int, keys: int, dtype: Any, device: Any = None) -> Array:
    """Minus infinity where the key comes after the query, and zero elsewhere."""
    return xp.triu(xp.full((queries, keys), -math.inf, dtype=dtype, device=device), k=1)


def _to_4d(x: Value, leading: Shape, *, keep_ones: bool = False) -> Value:
    """`x` broadcast to `leading`, as (batch, heads, ...). The heads are its last axis."""
    x = reshape(x, (1,) * (len(leading) + 2 - x.ndim) + x.shape)
    *batch, heads = leading
    if keep_ones:
        batch, heads = [] if math.prod(x.shape[:-3]) == 1 else batch, x.shape[-3]
    x = broadcast(x, (*(batch or x.shape[:-3]), heads, *x.shape[-2:]))
    return reshape(x, (math.prod(batch), *x.shape[-3:]))


def _repeat_kv(x: Value, query: Value) -> Value:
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


def _dropout_weights(weights: Value, p: Any) -> Value:
    before = read(random.get_state())
    weights = read(dropout(Array(weights), p))
    if isinstance(p, Scalar) and read(p).device is NOWHERE:
        # A static `p` of zero draws no key, so a traced zero must not advance the stream either.
        random.set_state(Key(select(read(p).eq(0), before, read(random.get_state()))))
    return weights


def attend(
    operands: list[Value], scale: float, causal: bool, dropout_p: Any, need_weights: bool = False
) -> tuple[Value, Value | None]:
    """Attention over 4-d operands. It also returns the weights if `need_weights`."""
    drops = is_used(dropout_p)
    q, k, v, *bias = operands
    mask = NonFiniteFilter(q, k, bias[0] if bias else None, causal)

    def attended(*qkv: Value, **tf32: bool) -> Value:
        params = {"scale": scale, "causal": causal, **tf32}
        if not bias and _skips_filter(qkv, params):
            return ops.attention.results(*qkv, **params)[0]
        q, k, v = mask.queries(qkv[0]), mask.keys(qkv[1]), mask.values(qkv[2])
        return mask.with_nans(ops.attention.results(q, k, v, *bias, **params)[0])

    def softmax(q: Value, k: Value, **tf32: Any) -> Value:
        return ops.weights(mask.queries(q), mask.keys(k), *bias, scale=scale, causal=causal, **tf32)

    def weighted_sum(weights: Value, v: Value, **tf32: bool) -> Value:
        return mask.with_nans(matmul(weights, mask.values(v), **tf32))

    if not (need_weights or drops):
        return at_precision(attended, q, k, v), None
    weights = from_rounded(softmax, q, k)
    weights = cast(_dropout_weights(weights, dropout_p) if drops else weights, v.dtype)
    shown = mask.with_nans(weights) if need_weights else None
    return at_precision(weighted_sum, weights, v), shown


def _skips_filter(qkv: Sequence[Value], params: Params) -> bool:
    """Whether a library call does this so fast that filtering NaNs would slow a model."""
    q, k, _ = qkv
    backend, scores = q.device.backend, math.prod(q.shape[:3]) * k.shape[2]
    return scores > backend.most_guarded_scores and backend.replaces(ops.attention, qkv, params)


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
    that sees no key gives zeros. A hidden key or value has no effect, even if it is NaN. `scale`
    defaults to `width ** -0.5`. With `enable_gqa`, groups of query heads share a head of keys and
    values.
    """
    given = [*promoted(_NAME, [query, key, value], at_least=dtypes.float64)]
    given += [] if attn_mask is None else [read(attn_mask)]
    arrays = colocated(_NAME, given)
    q, k, v = map(read, arrays[:3])
    if q.dtype.kind == "c":
        raise TypeError(located(f"{_NAME} needs real arrays, got {q.dtype}"))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        wanted = "a query (..., L, E), a key (..., S, E) and a value (..., S, V)"
        raise ValueError(located(f"{_NAME} needs {wanted}, got {q.shape}, {k.shape}, {v.shape}"))
    dtype = q.dtype
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5
    elif dtypes.scalar_dtype(scale) is None:  # It may be learned, or traced.
        if shape := read(scale).shape:
            raise ValueError(located(f"scale must be one number, got the shape {shape}"))
        # Half precision would round the scaled queries, or overflow, as a plain scale does not.
        q, k, v = (cast(x, dtypes.promote(dtype, dtypes.float32)) for x in (q, k, v))
        q, scale = read(xp.astype(xp.multiply(Array(q), scale), q.dtype)), 1.0
    if enable_gqa:
        k, v = _repeat_kv(k, q), _repeat_kv(v, q)
    leading = common_shape(_NAME, [x.shape[:-2] for x in (q, k, v)])
    operands = [_to_4d(x, leading or (1,)) for x in (q, k, v)]
    for mask in arrays[3:]:
        scores = (*leading, q.shape[-2], k.shape[-2])
        if not broadcasts_to(mask.shape, scores):
            problem = f"attn_mask has the shape {mask.shape}, which does not broadcast to {scores}"
            repair = "For a (batch, keys) mask, pass mask[:, None, None]."
            raise ValueError(located(problem, repair))
        bias = read(as_bias("attn_mask", mask, q.dtype, hides=False))
        operands.append(_to_4d(bias, leading or (1,), keep_ones=True))
    out, _ = attend(operands, float(scale), bool(is_causal), dropout_p)
    return Array(reshape(cast(out, dtype), (*leading, *out.shape[2:])))
