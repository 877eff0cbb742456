"""Attention, and the layers that are built on it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import inf

from xpgrad_conformance.cases import case, record
from xpgrad_conformance.inputs import HALVES, exact, real, single, whole

# The oracles


def _attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = np.einsum("...le,...se->...ls", q, k) * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -inf)
    total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    return np.exp(scores - np.where(total == -inf, 0, total)) @ v


Q, K, V = real((2, 2, 3)), real((2, 3, 3)), real((2, 3, 2))
ONE_BLIND = exact([[True, False, True], [False, False, False]])

RECORDS = [
    record(
        "nn.scaled_dot_product_attention",
        [
            case("causal", Q, K, V, is_causal=True, scale=0.7),
            case("long", *[single((2, 3, 70, 16), -1, 1)] * 3, is_causal=True),
            *(case(d, *[real((2, 2, 24, 16), -1, 1, d)] * 3, is_causal=True) for d in HALVES),
            case("bias", Q, K, V, real((2, 1, 3))),
            case("fully-masked-row", Q, K, V, ONE_BLIND),
            case("grouped", single((2, 4, 2, 3)), *[single((2, 3, 3))] * 2, enable_gqa=True),
            case("no-keys", Q, real((2, 0, 3)), real((2, 0, 2))),
            case("misfit", Q, K, real((2, 4, 2))).raises(ValueError, r"\(2, 4, 2\)"),
            case("mask-misfit", Q, K, V, real((3, 3))).raises(ValueError, "attn_mask"),
            case("integer-mask", Q, K, V, whole((2, 3), 0, 2)).raises(TypeError, "bool"),
        ],
        _attention,
        runs="attention attention_backward",
    ),
]
