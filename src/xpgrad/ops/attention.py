"""Attention and its backward pass, as composites.

`q` is (batch, heads, queries, width), `k` is (batch, heads, keys, width), and `v` is (batch, heads,
keys, any width), all of one dtype. The optional `bias` is added to the scores. It is floating, and
each of its four axes has the size that the scores have there, or one. With `causal`, query i sees
keys 0 to i, and a bias of minus infinity hides a key too. A query that sees no key gives zeros, and
a logsumexp of minus infinity. `tf32=True` permits TF32 in the products.

A hidden key or value may be any finite number. NaN and infinity are for the caller to remove, with
`finite_part`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Unpack

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.context import context
from xpgrad.core.dtypes import DType
from xpgrad.core.tuples import ShapeDtype, TupleValue
from xpgrad.core.values import Concrete, Derivatives, Flags, Value, Values
from xpgrad.ops.barrier import optimization_barrier
from xpgrad.ops.elementwise import absolute, exp, log, select
from xpgrad.ops.linalg import MatmulParams, matmul, transposed
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.movement import broadcast, broadcast_p, cast, iota, reshape
from xpgrad.ops.reduction import max_p, spread, sum_p
from xpgrad.ops.softmax import softmax, softmax_p

_KEYS = (3,)


class _AttentionParams(MatmulParams):
    scale: float
    #: For a block of the queries, it may be a column of their positions.
    causal: bool | Value


def _wide(x: Value) -> Value:
    return cast(x, dtypes.promote(x.dtype, dtypes.float32))


def _scaled(x: Value, scale: float) -> Value:
    if scale == 0 or 1e-30 < abs(scale) < 1e30:
        return x * scale
    root = math.sqrt(abs(scale))  # float32 may hold this where it does not hold the scale.
    return x * root * math.copysign(root, scale)


def _is_finite(x: Value) -> Value:
    return absolute(x.detach()) < math.inf


def is_known_moderate(x: Value) -> bool:
    """Whether `x` is concrete and far from overflow, so that eager code may skip its guards."""
    if context.staging is not None or not isinstance(x := x.detach(), Concrete):
        return False
    return not x.size or float(max_p(absolute(x), axes=(0, 1, 2, 3)).host("attention")) < 2**40


def _all(flags: Value) -> Value:
    """Whether each row is True throughout."""
    return max_p(cast(~flags, dtypes.uint8), axes=_KEYS).eq(0)


def is_hidden(bias: Value, dtype: DType) -> Value:
    """Where `bias` hides a key from operands of `dtype`."""
    return cast(bias.detach(), dtypes.promote(dtype, dtypes.float32)).eq(-math.inf)


def _hidden(scores: Value, bias: Value | None, causal: bool | Value) -> Value | None:
    """A mask that broadcasts to the scores, or None if no key is hidden."""
    if not scores.size:
        return None
    masked = None if bias is None else is_hidden(bias, scores.dtype)
    if not causal:
        return masked
    lead = (1, 1) if bias is None else bias.shape[:2]
    shape, device = (*lead, *scores.shape[2:]), scores.device
    places = broadcast(causal, shape) if isinstance(causal, Value) else iota(shape, 2, device)
    later = places < iota(shape, 3, device)
    return later if masked is None else later | broadcast(masked, shape)


def _scores(
    q: Value, k: Value, bias: Value | None, scale: float, causal: bool | Value, **tf32: bool
) -> tuple[Value, Value | None]:
    """The scores, and which queries see no key, if there can be any. Those have scores of zero."""
    if abs(scale) <= 1:  # So that nothing on the way is larger than it need be.
        scores = matmul(_scaled(_wide(q), scale), transposed(_wide(k)), **tf32)
    else:
        scores = _scaled(matmul(_wide(q), transposed(_wide(k)), **tf32), scale)
    shape, hidden = scores.shape, _hidden(scores, bias, causal)
    if hidden is None:
        return scores, None
    if bias is None:
        return select(broadcast(hidden, shape), -math.inf, scores), None
    # Only the mask can tell. Where all of a query's scores have overflowed, zeros would be wrong.
    is_blind = _all(hidden)
    filling = select(is_blind, 0, full(is_blind.shape, -math.inf, scores.dtype, scores.device))
    filling = broadcast(reshape(filling, (*filling.shape, 1)), shape)
    scores = scores + broadcast(cast(bias, scores.dtype), shape)
    return select(broadcast(hidden, shape), filling, scores), broadcast(is_blind, shape[:3])


def _zero_rows(rows: Value | None, x: Value) -> Value:
    return x if rows is None else select(spread(rows, x.shape, _KEYS), 0, x)


def weights(
    q: Value, k: Value, bias: Value | None = None, **params: Unpack[_AttentionParams]
) -> Value:
    """The attention weights of each query over the keys, in float32 or wider."""
    scores, is_blind = _scores(q, k, bias, **params)
    return _zero_rows(is_blind, softmax(scores, *_KEYS))


def _precision(params: _AttentionParams) -> dict[str, bool]:
    return {"tf32": True} if params.get("tf32") else {}


def _attend(
    q: Value, k: Value, v: Value, bias: Value | None = None, **params: Unpack[_AttentionParams]
) -> Values:
    scores, is_blind = _scores(q, k, bias, **params)
    if not scores.size:
        nothing = full(q.shape[:3], -math.inf, scores.dtype, scores.device)
        return cast(matmul(scores, _wide(v)), q.dtype), nothing
    # The shift keeps its derivative, so that the terms of the greatest score do not have to cancel.
    top = max_p(scores, axes=_KEYS)
    powers = exp(scores - spread(top, scores.shape, _KEYS))
    total, mixed = sum_p(powers, axes=_KEYS), matmul(powers, _wide(v), **_precision(params))
    out = _zero_rows(is_blind, mixed / spread(total, mixed.shape, _KEYS))
    logsumexp = top + log(total)
    if is_blind is not None:
        logsumexp = select(is_blind, -math.inf, logsumexp)
    return cast(out, q.dtype), logsumexp


def _recomputed_weights(
    q: Value, k: Value, bias: Values, d_out: Value, params: _AttentionParams
) -> Value:
    # Without the barrier, `jit` would compute them in the forward pass and keep them.
    return weights(optimization_barrier(q, after=d_out), k, *bias, **params)


def _scores_cotangent(shares: Value, v: Value, d_out: Value, **tf32: bool) -> Value:
    d_shares = matmul(_wide(d_out), transposed(_wide(v)), **tf32)
    assert softmax_p.vjp_rule is not None
    return softmax_p.vjp_rule([d_shares], [shares], axes=_KEYS)[0] or d_shares


def _q_and_k_cotangents(
    d_scores: Value, q: Value, k: Value, scale: float, **tf32: bool
) -> list[Value]:
    products = matmul(d_scores, _wide(k), **tf32), matmul(transposed(d_scores), _wide(q), **tf32)
    return [cast(_scaled(x, scale), q.dtype) for x in products]


def _values_cotangent(shares: Value, d_out: Value, bias: Values, **tf32: bool) -> Value:
    """Where queries have masks of their own, a NaN in one's cotangent stays with what it sees."""
    stays_linear = context.staging is not None and context.staging.is_transposed
    varies = any(x.shape[2] > 1 for x in bias) and shares.size and d_out.size
    if stays_linear or not varies or is_known_moderate(d_out):
        return matmul(transposed(shares), d_out, **tf32)
    finite = _is_finite(d_out)
    reached = ~_all(transposed(shares.eq(0) | spread(_all(finite), shares.shape, _KEYS)))
    dv = matmul(transposed(shares), select(finite, d_out, 0), **tf32)
    return select(spread(reached, dv.shape, _KEYS), math.nan, dv)


def _attend_backward(
    q: Value,
    k: Value,
    v: Value,
    out: Value,
    logsumexp: Value,
    d_out: Value,
    *bias: Value,
    **params: Unpack[_AttentionParams],
) -> Values:
    # `out` and `logsumexp` are there for libraries. Weights taken from the latter would be wrong
    # where all of a query's scores are huge, as under a mask of -1e9, which swallows the logarithm.
    shares = _recomputed_weights(q, k, bias, d_out, params)
    tf32 = _precision(params)
    dv = cast(_values_cotangent(shares, _wide(d_out), bias, **tf32), v.dtype)
    d_scores = _scores_cotangent(shares, v, d_out, **tf32)
    return [*_q_and_k_cotangents(d_scores, q, k, params["scale"], **tf32), dv]


def _attention_vjp(
    cotangents: Derivatives,
    outs: Values,
    wanted: Flags,
    q: Value,
    k: Value,
    v: Value,
    *bias: Value,
    **params: Unpack[_AttentionParams],
) -> Derivatives:
    d_out, d_logsumexp = cotangents[0] or zeros_like(outs[0]), cotangents[1]
    dq, dk, dv = attention_backward.results(q, k, v, *outs, d_out, *bias, **params)
    if d_logsumexp is None and not any(wanted[3:]):
        return [dq, dk, dv, *(None for _ in bias)]
    # What a library's backward pass leaves out.
    shares = _recomputed_weights(q, k, bias, d_out, params)
    d_scores = _scores_cotangent(shares, v, d_out)
    if d_logsumexp is not None:
        more = shares * spread(d_logsumexp, shares.shape, _KEYS)
        more_dq, more_dk = _q_and_k_cotangents(more, q, k, params["scale"])
        dq, dk, d_scores = dq + more_dq, dk + more_dk, d_scores + more
    d_bias = [broadcast_p.transpose(0, x, shape=d_scores.shape)(d_scores) for x in bias]
    return [dq, dk, dv, *(cast(g, x.dtype) for g, x in zip(d_bias, bias))]


def _batched(op: Composite, *args: Value, **params: Unpack[_AttentionParams]) -> Value:
    size, batch = args[0].shape[:2]
    whole = [broadcast(x, (size, batch, *x.shape[2:])) for x in args]
    outs = op.results(*(reshape(x, (size * batch, *x.shape[2:])) for x in whole), **params)
    return TupleValue([reshape(x, (size, batch, *x.shape[1:])) for x in outs])


def _abstract_results(
    q: Value, k: Value, v: Value, *bias: Value, **_: object
) -> Sequence[ShapeDtype]:
    statistics = ShapeDtype(q.shape[:3], dtypes.promote(q.dtype, dtypes.float32))
    return ShapeDtype((*q.shape[:3], v.shape[3]), q.dtype), statistics


#: (q, k, v, [bias]; scale, causal) -> (out, logsumexp)
attention: Composite = Composite(
    "attention",
    _abstract_results,
    _attend,
    _attention_vjp,
    lambda *args, **params: _batched(attention, *args, **params),
)
#: (q, k, v, out, logsumexp, d_out, [bias]; scale, causal) -> (dq, dk, dv)
attention_backward: Composite = Composite(
    "attention_backward",
    lambda *args, **params: [ShapeDtype(x.shape, x.dtype) for x in args[:3]],
    _attend_backward,
    batch=lambda *args, **params: _batched(attention_backward, *args, **params),
)
#: Zeros in place of NaN and infinity. A tangent there is dropped too. A cotangent passes as it is:
#: it is zero where the number was hidden, and NaN where it was seen.
finite_part: Composite = Composite(
    "finite_part",
    lambda x: [ShapeDtype(x.shape, x.dtype)],
    lambda x: [select(_is_finite(x), x, 0)],
    lambda cotangents, *_: cotangents,
    lambda x: finite_part(x),
)
