"""Attention and its backward pass, as composites.

`q` is (batch, heads, queries, width), `k` is (batch, heads, keys, width), and `v` is (batch, heads,
keys, any width), all of one dtype. The optional `bias` is added to the scores. It is floating, and
each of its four axes has the size that the scores have there, or one. With `causal`, query i sees
keys 0 to i. A query that sees no key gives zeros, and a logsumexp of minus infinity.
`tf32=True` permits TF32 in the products.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.multiple import Bundle, Derivatives, Spec
from xpgrad.core.values import Params, Value
from xpgrad.ops.delay import after
from xpgrad.ops.elementwise import exp, log, select
from xpgrad.ops.linalg import matmul, transposed
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.movement import broadcast, cast, iota, reshape
from xpgrad.ops.reduction import max_p, spread, sum_p

_KEYS = (3,)


def _wide(x: Value) -> Value:
    return cast(x, dtypes.promote(x.dtype, dtypes.float32))


def _softmax_parts(
    q: Value, k: Value, bias: Value | None, causal: bool | Value, **tf32: bool
) -> tuple[Value, Value, Value]:
    """The weights times some factor for each query, that factor, and the scores' logsumexp.

    For a block of the queries, `causal` may be a column of their positions.
    """
    scores = matmul(q, transposed(k), **tf32)
    shape, device = scores.shape, scores.device
    if bias is not None:
        scores = scores + broadcast(cast(bias, scores.dtype), shape)
    if causal:
        places = broadcast(causal, shape) if isinstance(causal, Value) else iota(shape, 2, device)
        scores = select(iota(shape, 3, device) <= places, scores, -math.inf)
    if scores.size:  # The shift cancels out, so it needs no derivative.
        top = max_p(scores.detach(), axes=_KEYS)
    else:
        top = full(shape[:3], -math.inf, scores.dtype, device)
    is_blind = top.eq(-math.inf)
    powers = exp(scores - spread(select(is_blind, 0, top), shape, _KEYS))
    total = select(is_blind, 1, sum_p(powers, axes=_KEYS))
    return powers, total, top + log(total)


def weights(
    q: Value, k: Value, bias: Value | None = None, *, scale: float, causal: bool, **tf32: bool
) -> Value:
    """The share that each query gives to each key, in float32 or wider."""
    powers, total, _logsumexp = _softmax_parts(_wide(q) * scale, _wide(k), bias, causal, **tf32)
    return powers / spread(total, powers.shape, _KEYS)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    *,
    scale: float,
    causal: bool,
    **tf32: bool,
) -> Sequence[Value]:
    powers, total, logsumexp = _softmax_parts(_wide(q) * scale, _wide(k), bias, causal, **tf32)
    mixed = matmul(powers, _wide(v), **tf32)
    return cast(mixed / spread(total, mixed.shape, _KEYS), q.dtype), logsumexp


def _weights_again(
    q: Value, k: Value, bias: Sequence[Value], d_out: Value, params: Params
) -> Value:
    # Unless they wait for the cotangent, jit computes them going forward, and keeps them.
    (q,) = after(d_out, [q])
    return weights(q, k, *bias, **params)


def _back_to_scores(shares: Value, v: Value, d_out: Value, **tf32: bool) -> Value:
    d_shares = matmul(_wide(d_out), transposed(_wide(v)), **tf32)
    return shares * (d_shares - spread(sum_p(shares * d_shares, axes=_KEYS), shares.shape, _KEYS))


def _back_from_scores(
    d_scores: Value, q: Value, k: Value, scale: float, **tf32: bool
) -> list[Value]:
    products = matmul(d_scores, _wide(k), **tf32), matmul(transposed(d_scores), _wide(q), **tf32)
    return [cast(x * scale, q.dtype) for x in products]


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
    shares = _weights_again(q, k, bias, d_out, params)
    tf32 = {"tf32": True} if params.get("tf32") else {}
    dv = cast(matmul(transposed(shares), _wide(d_out), **tf32), v.dtype)
    d_scores = _back_to_scores(shares, v, d_out, **tf32)
    return [*_back_from_scores(d_scores, q, k, params["scale"], **tf32), dv]


def _pullback(
    cotangents: Derivatives,
    outs: Sequence[Value],
    wanted: Sequence[bool],
    q: Value,
    k: Value,
    v: Value,
    *bias: Value,
    **params: Any,
) -> Derivatives:
    d_out, d_logsumexp = cotangents[0] or zeros_like(outs[0]), cotangents[1]
    dq, dk, dv = attention_backward.results(q, k, v, *outs, d_out, *bias, **params)
    if d_logsumexp is None and not any(wanted[3:]):
        return [dq, dk, dv, *(None for _ in bias)]
    # What a library's backward pass leaves out.
    shares = _weights_again(q, k, bias, d_out, params)
    d_scores = _back_to_scores(shares, v, d_out)
    if d_logsumexp is not None:
        more = shares * spread(d_logsumexp, shares.shape, _KEYS)
        more_dq, more_dk = _back_from_scores(more, q, k, params["scale"])
        dq, dk, d_scores = dq + more_dq, dk + more_dk, d_scores + more
    return [dq, dk, dv, *(_summed_to(x, d_scores) for x in bias)]


def _summed_to(bias: Value, d_scores: Value) -> Value:
    axes = tuple(axis for axis, size in enumerate(bias.shape) if size != d_scores.shape[axis])
    return cast(reshape(sum_p(d_scores, axes=axes) if axes else d_scores, bias.shape), bias.dtype)


def _lanes_as_batch(op: Composite, args: Sequence[Value], params: Params) -> Value:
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
