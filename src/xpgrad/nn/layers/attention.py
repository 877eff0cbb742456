"""Multi-head attention."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from xpgrad import xp
from xpgrad._validation import count, probability
from xpgrad.core.array import Array
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Param
from xpgrad.nn import functional as F, init
from xpgrad.nn.functional.attention import as_bias, attend, causal_mask
from xpgrad.nn.functional.operands import on_device_of
from xpgrad.nn.layers.dense import Linear
from xpgrad.nn.module import Module
from xpgrad.xp.operands import read


def _xavier(rows: int, columns: int, dtype: Any) -> Param:
    return Param(init.xavier_uniform((rows, columns), dtype=dtype))


class MultiheadAttention(Module):
    """Attention by several heads: `out, weights = layer(query, key, value)`.

    Inputs are (batch, length, features), or lack the batch. Here a bool mask is True where a query
    may not look. `key_padding_mask` is (batch, keys), and `attn_mask` is (queries, keys) or
    (batch * heads, queries, keys). `is_causal` needs no mask. With `need_weights=False` the weights
    are None, which is faster and saves their memory.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        if count("embed_dim", embed_dim, 1) % count("num_heads", num_heads, 1):
            problem = "embed_dim must be a multiple of num_heads"
            raise ValueError(located(f"{problem}, got {embed_dim} and {num_heads}"))
        probability("dropout", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _xavier(3 * embed_dim, embed_dim, dtype) if is_packed else None
        if not is_packed:
            self.q_proj_weight = _xavier(embed_dim, embed_dim, dtype)
            self.k_proj_weight = _xavier(embed_dim, self.kdim, dtype)
            self.v_proj_weight = _xavier(embed_dim, self.vdim, dtype)
        self.in_proj_bias = Param(init.zeros(3 * embed_dim, dtype=dtype)) if bias else None
        extra = partial(init.normal, (1, 1, embed_dim), 0, embed_dim**-0.5, dtype=dtype)
        self.bias_k = Param(extra()) if add_bias_kv else None
        self.bias_v = Param(extra()) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if bias:
            self.out_proj.bias = Param(init.zeros(embed_dim, dtype=dtype))

    def forward(
        self,
        query: Array,
        key: Array,
        value: Array,
        key_padding_mask: Array | None = None,
        need_weights: bool = True,
        attn_mask: Array | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        inputs = [xp.asarray(x) for x in (query, key, value)]
        self._check_shapes(inputs)
        is_batched, keys = inputs[0].ndim == 3, self._batch_first(inputs[1]).shape[1]
        biases = self._biases(inputs[0], keys, attn_mask, key_padding_mask)
        inputs[1:] = self._zero_unseen(inputs, biases, bool(is_causal))
        q, k, v = map(self._split_heads, self._projected(inputs))
        k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
        if k.shape[2] > keys:  # No mask hides the added keys.
            if is_causal:
                biases.append(causal_mask(q.shape[2], keys, q.dtype)[None, None])
            padding = ((0, 0), (0, 0), (0, 0), (0, k.shape[2] - keys))
            biases, is_causal = [xp.pad(x, padding) for x in biases], False
        operands = [q, k, v, sum(biases[1:], biases[0])] if biases else [q, k, v]
        scale, p = self.head_dim**-0.5, self.dropout if self.training else 0.0
        attended, probs = attend([*map(read, operands)], scale, bool(is_causal), p, need_weights)
        out = self.out_proj(self._merge_heads(Array(attended), is_batched))
        if probs is None:
            return out, None
        weights = xp.mean(Array(probs), axis=1) if average_attn_weights else Array(probs)
        return out, weights if is_batched else weights[0]

    def _check_shapes(self, inputs: list[Array]) -> None:
        q, k, v = (x.shape for x in inputs)
        batch = 0 if self.batch_first else 1
        if not (
            len(q) == len(k) == len(v) in (2, 3)
            and (q[-1], k[-1], v[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and k[:-1] == v[:-1]
            and (len(q) == 2 or q[batch] == k[batch])
        ):
            form = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
            wanted = ", ".join(map(form.format, "LSS", (self.embed_dim, self.kdim, self.vdim)))
            problem = f"MultiheadAttention needs a query, a key and a value of the shapes {wanted}"
            raise ValueError(located(f"{problem}, with or without the batch, got {q}, {k}, {v}"))

    def _projected(self, inputs: list[Array]) -> list[Array]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        thirds = [slice(n * self.embed_dim, (n + 1) * self.embed_dim) for n in range(3)]
        if packed is None:
            weights: list[Any] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif read(inputs[0]) is read(inputs[1]) is read(inputs[2]):
            together = F.linear(xp.astype(inputs[0], packed.dtype), packed, bias)
            return [together[..., third] for third in thirds]
        else:
            weights = [packed[third] for third in thirds]
        return [
            F.linear(xp.astype(x, weight.dtype), weight, None if bias is None else bias[third])
            for x, weight, third in zip(inputs, weights, thirds)
        ]

    def _zero_unseen(
        self, inputs: list[Array], biases: list[Array], causal: bool
    ) -> tuple[Array, Array]:
        """Zeroes keys and values that no query sees: a NaN there would reach weight gradients."""
        query, key, value = inputs
        (batch, queries, _), keys = self._batch_first(query).shape, self._batch_first(key).shape[1]
        if causal and keys > queries:
            biases = [*biases, causal_mask(queries, keys, xp.float32, key.device)[None, None]]
        if not biases:
            return key, value
        seen = xp.any(sum(biases[1:], biases[0]) != -math.inf, axis=(1, 2))
        seen = self._input_layout(xp.broadcast_to(seen[..., None], (batch, keys, 1)), key.ndim == 3)
        return xp.where(seen, key, 0), xp.where(seen, value, 0)

    def _batch_first(self, x: Array) -> Array:
        """From the layout of the inputs to (batch, length, features)."""
        return x[None] if x.ndim == 2 else x if self.batch_first else xp.moveaxis(x, 0, 1)

    def _input_layout(self, x: Array, is_batched: bool) -> Array:
        """Undoes `_batch_first`."""
        return x[0] if not is_batched else x if self.batch_first else xp.moveaxis(x, 0, 1)

    def _split_heads(self, x: Array) -> Array:
        """From the layout of the inputs to (batch, heads, length, width)."""
        x = self._batch_first(x)
        return xp.moveaxis(xp.reshape(x, (*x.shape[:2], self.num_heads, self.head_dim)), 1, 2)

    def _merge_heads(self, x: Array, is_batched: bool) -> Array:
        """Undoes `_split_heads`."""
        x = xp.reshape(xp.moveaxis(x, 1, 2), (x.shape[0], x.shape[2], self.embed_dim))
        return self._input_layout(x, is_batched)

    def _with_extra_keys(self, x: Array, learned: Param | None) -> Array:
        """Keys or values, followed by those of `add_bias_kv` and `add_zero_attn`."""
        shape, parts = (*x.shape[:2], 1, self.head_dim), [x]
        if learned is not None:
            parts.append(xp.broadcast_to(xp.reshape(xp.astype(learned, x.dtype), shape[1:]), shape))
        if self.add_zero_attn:
            parts.append(xp.zeros(shape, dtype=x.dtype))
        return xp.concat(parts, axis=2)

    def _biases(
        self, query: Array, keys: int, attn_mask: Any, key_padding_mask: Any
    ) -> list[Array]:
        """The masks as 4-d biases to add to the scores."""
        (batch, queries, _), heads = self._batch_first(query).shape, self.num_heads
        pairs = {
            (queries, keys): (1, 1, queries, keys),
            (batch * heads, queries, keys): (batch, heads, queries, keys),
        }
        padding = {(batch, keys) if query.ndim == 3 else (keys,): (batch, 1, 1, keys)}
        masks: list[tuple[str, Any, Mapping[Any, Shape]]] = [
            ("attn_mask", attn_mask, pairs),
            ("key_padding_mask", key_padding_mask, padding),
        ]
        biases = []
        for name, given, forms in masks:
            if given is not None:
                mask = on_device_of("MultiheadAttention", query, name, given)
                if mask.shape not in forms:
                    wanted = " or ".join(map(str, forms))
                    raise ValueError(located(f"{name} needs the shape {wanted}, got {mask.shape}"))
                bias = as_bias(name, mask, self.out_proj.weight.dtype, hides=True)
                biases.append(xp.reshape(bias, forms[mask.shape]))
        return biases
