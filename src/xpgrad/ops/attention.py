"""Attention and its backward pass, as composites.

`q` is (batch, heads, queries, width), `k` is (batch, heads, keys, width), and `v` is (batch, heads,
keys, any width), all of one dtype. The optional `bias` is added to the scores. It is floating, and
each of its four axes has the size that the scores have there, or one. With `causal`, query i sees
keys 0 to i. A query that sees no key gives zeros, and a logsumexp of minus infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.multiple import Bundle, Derivatives, Spec
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import exp, log, select
from xpgrad.ops.linalg import matmul, transposed
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.movement import broadcast, cast, iota, reshape
from xpgrad.ops.reduction import max_p, spread, sum_p

_KEYS = (3,)


def _wide(x: Value) -> Value:
    return cast(x, dtypes.promote(x.dtype, dtypes.float32))


def _softmax_parts(
    q: Value, k: Value, bias: Value | None, causal: bool
) -> tuple[Value, Value, Value]:
    """The weights times some factor for each query, that factor, and the scores' logsumexp."""
    scores = matmul(q, transposed(k))
    shape, device = scores.shape, scores.device
    if bias is not None:
        scores = scores + broadcast(cast(bias, scores.dtype), shape)
    if causal:
        scores = select(iota(shape, 3, device) <= iota(shape, 2, device), scores, -math.inf)
    if scores.size:  # The shift cancels out, so it needs no derivative.
        top = max_p(scores.detach(), axes=_KEYS)
    else:
        top = full(shape[:3], -math.inf, scores.dtype, device)
    is_blind = top.eq(-math.inf)
    powers = exp(scores - spread(select(is_blind, 0, top), shape, _KEYS))
    total = select(is_blind, 1, sum_p(powers, axes=_KEYS))
    return powers, total, top + log(total)


def weights(q: Value, k: Value, bias: Value | None = None, *, scale: float, causal: bool) -> Value:
    """The share that each query gives to each key, in float32 or wider."""
    powers, total, _ = _softmax_parts(_wide(q) * scale, _wide(k), bias, causal)
    return powers / spread(total, powers.shape, _KEYS)


def _attend(
    q: Value, k: Value, v: Value, bias: Value | None = None, *, scale: float, causal: bool, **_: Any
) -> Sequence[Value]:
    powers, total, logsumexp = _softmax_parts(_wide(q) * scale, _wide(k), bias, causal)
    mixed = matmul(powers, _wide(v))
    return cast(mixed / spread(total, mixed.shape, _KEYS), q.dtype), logsumexp


def _cotangents(
    d_out: Value,
    d_logsumexp: Value | None,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    *,
    scale: float,
    causal: bool,
    **_: Any,
) -> Sequence[Value]:
    """Those of `q`, `k`, `v` and the scores."""
    dtype = q.dtype
    q, k, v, d_out = map(_wide, (q, k, v, d_out))
    # Going forward it was the queries that were scaled. Were the two products the same, jit would
    # merge them, and keep the scores in between.
    k = k * scale
    powers, total, _logsumexp = _softmax_parts(q, k, bias, causal)
    shares = powers / spread(total, powers.shape, _KEYS)
    d_shares = matmul(d_out, transposed(v))
    mean = sum_p(shares * d_shares, axes=_KEYS)
    mean = mean if d_logsumexp is None else mean - d_logsumexp
    d_scores = shares * (d_shares - spread(mean, shares.shape, _KEYS))
    dq, dk = matmul(d_scores, k), matmul(transposed(d_scores), q) * scale
    dv = matmul(transposed(shares), d_out)
    return cast(dq, dtype), cast(dk, dtype), cast(dv, dtype), d_scores


def _attend_backward(
    q: Value,
    k: Value,
    v: Value,
    out: Value,
    logsumexp: Value,
    d_out: Value,
    *bias: Value,
    **params: Any,
) -> Sequence[Value]:
    # `out` and `logsumexp` are there for libraries. Weights taken from the latter would be wrong
    # where all of a query's scores are huge, as under a mask of -1e9, which swallows the logarithm.
    return _cotangents(d_out, None, q, k, v, *bias, **params)[:3]


def _pullback(
    cotangents: Derivatives,
    outs: Sequence[Value],
    wanted: Sequence[bool],
    *primals: Value,
    **params: Any,
) -> Derivatives:
    d_out, d_logsumexp = cotangents[0] or zeros_like(outs[0]), cotangents[1]
    if d_logsumexp is None and not any(wanted[3:]):
        found = attention_backward.results(*primals[:3], *outs, d_out, *primals[3:], **params)
        return [*found, None][: len(primals)]
    *others, d_scores = _cotangents(d_out, d_logsumexp, *primals, **params)
    return [*others, *(_summed_to(bias, d_scores) for bias in primals[3:])]


def _summed_to(bias: Value, d_scores: Value) -> Value:
    axes = tuple(axis for axis, size in enumerate(bias.shape) if size != d_scores.shape[axis])
    return cast(reshape(sum_p(d_scores, axes=axes) if axes else d_scores, bias.shape), bias.dtype)


def _lanes_as_batch(op: Composite, args: Sequence[Value], params: dict[str, Any]) -> Value:
    lanes, batch = args[0].shape[:2]
    whole = [broadcast(x, (lanes, batch, *x.shape[2:])) for x in args]
    outs = op.results(*(reshape(x, (lanes * batch, *x.shape[2:])) for x in whole), **params)
    return Bundle([reshape(x, (lanes, batch, *x.shape[1:])) for x in outs])


def _specs(q: Value, k: Value, v: Value, *bias: Value, **_: Any) -> Sequence[Spec]:
    statistics = Spec(q.shape[:3], dtypes.promote(q.dtype, dtypes.float32))
    return Spec((*q.shape[:3], v.shape[3]), q.dtype), statistics


#: (q, k, v, [bias]; scale, causal) -> (out, logsumexp)
attention: Composite = Composite(
    "attention",
    _specs,
    _attend,
    _pullback,
    lambda *args, **params: _lanes_as_batch(attention, args, params),
)
#: (q, k, v, out, logsumexp, d_out, [bias]; scale, causal) -> (dq, dk, dv)
attention_backward: Composite = Composite(
    "attention_backward",
    lambda *args, **params: [Spec(x.shape, x.dtype) for x in args[:3]],
    _attend_backward,
    batch=lambda *args, **params: _lanes_as_batch(attention_backward, args, params),
)
