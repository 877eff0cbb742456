"""Layers as they are made, and under their rarer options."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import inf
from scipy import special

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance.cases import Case, Function, Record, case, fact, record
from xpgrad_conformance.inputs import exact, real
from xpgrad_conformance.records.sequences import (
    ATTENTION,
    ENCODER,
    HEADS,
    INNER,
    LONG,
    ONE_BLIND,
    WIDTH,
    Weights,
    holding_vector,
)


def _spread(make: Function, name: str, deviation: float) -> Any:
    """Whether a new parameter has a mean of 0 and this deviation, to five standard errors."""
    x = xp.asarray(xg.state_dict(make())[name])
    margin = 5 / math.sqrt(x.size)
    return abs(xp.mean(x)) <= margin * deviation, abs(xp.std(x) - deviation) <= margin * deviation


def _starts(label: str, make: Function, name: str, deviation: float) -> Case:
    return case(label, make, name, deviation).gives((True, True))


def _uniform(bound: float) -> float:
    """The standard deviation of a uniform distribution within the bound."""
    return bound / math.sqrt(3)


def _attention(w: Any, x: Any, key: Any, value: Any, mask: Any) -> Any:
    """Every option that the plain record leaves at its default, with time first."""
    options: dict[str, Any] = {"add_bias_kv": True, "add_zero_attn": True, "batch_first": False}
    layer = nn.MultiheadAttention(WIDTH, HEADS, 0.5, False, kdim=3, vdim=2, **options).eval()
    return holding_vector(w, layer)(x, key, value, attn_mask=mask, is_causal=True)


def _attention_by_hand(vector: Any, x: Any, key: Any, value: Any, mask: Any) -> Any:
    w = Weights(vector)
    q, k, v = (part.swapaxes(0, 1) @ w.take(WIDTH, part.shape[-1]).T for part in (x, key, value))
    added = [np.broadcast_to([w.take(WIDTH), np.zeros(WIDTH)], (2, 2, WIDTH)) for _ in "kv"]
    k, v = np.concatenate([k, added[0]], 1), np.concatenate([v, added[1]], 1)
    bias = np.pad(np.where(np.tri(*mask.shape), mask, -inf), [(0, 0), (0, 2)])
    shares = [
        special.softmax(a @ b.mT / math.sqrt(WIDTH / HEADS) + bias, -1)
        for a, b in zip(np.split(q, HEADS, -1), np.split(k, HEADS, -1))
    ]
    mixed = np.concatenate([s @ part for s, part in zip(shares, np.split(v, HEADS, -1))], -1)
    return (mixed @ w.take(WIDTH, WIDTH).T).swapaxes(0, 1), np.mean(shares, 0)


def _unbatched(w: Any, x: Any) -> Any:
    return holding_vector(w, nn.MultiheadAttention(WIDTH, HEADS))(x, x, x, need_weights=False)[0]


def _norm_first(w: Any, x: Any, padding: Any) -> Any:
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, norm_first=True).eval()
    return holding_vector(w, layer)(x, src_key_padding_mask=padding)


def _norm_first_by_hand(vector: Any, x: Any, padding: Any) -> Any:
    w = Weights(vector)
    attend, widen, narrow = w.attention(), w.linear(WIDTH, INNER), w.linear(INNER, WIDTH)
    normed = w.norm()(x)
    x = x + attend(normed, normed, padding)
    return x + narrow(np.maximum(widen(w.norm()(x)), 0))


def _projected(w: Any, x: Any, h: Any, c: Any) -> Any:
    layer = nn.LSTM(2, 3, 2, False, batch_first=False, bidirectional=True, proj_size=1)
    return holding_vector(w, layer)(x, (h, c))


def _projected_by_hand(vector: Any, xs: Any, hs: Any, cs: Any) -> Any:
    """Two layers in two directions, each of which reads two features and gives one."""
    w, starts, finals = Weights(vector), zip(hs, cs), []
    for _ in range(2):
        both = np.zeros_like(xs)
        for column, way in enumerate((1, -1)):
            w_x, w_h, w_r, (h, c) = w.take(12, 2), w.take(12, 1), w.take(1, 3), next(starts)
            for t in range(len(xs))[::way]:
                admit, keep, new, show = np.split(xs[t] @ w_x.T + h @ w_h.T, 4, -1)
                c = special.expit(keep) * c + special.expit(admit) * np.tanh(new)
                h = special.expit(show) * np.tanh(c) @ w_r.T
                both[t, :, column] = h[:, 0]
            finals.append((h, c))
        xs = both
    return xs, *map(np.stack, zip(*finals))


def _evaluated(batches: Any, momentum: float | None) -> Any:
    """What BatchNorm makes of a third batch, after training on two."""
    layer = nn.BatchNorm1d(3, eps=0.1, momentum=momentum, affine=False)
    # Made from an input, so that `vmap` batches it.
    zeros = 0 * batches[0, 0, :]
    layer.running_mean, layer.running_var = nn.State(zeros), nn.State(zeros + 1)
    for n in range(2):
        layer(batches[n, ...])
    return layer.eval()(batches[2, ...])


def _evaluated_by_hand(batches: Any, momentum: float | None) -> Any:
    shares = np.array([0.5, 0.5] if momentum is None else [momentum * (1 - momentum), momentum])
    mean = shares @ batches[:2].mean(1)
    variance = 1 - shares.sum() + shares @ batches[:2].var(1, ddof=1)
    return (batches[2] - mean) / np.sqrt(variance + 0.1)


def _attention_dropout(x: Any, in_layer: bool) -> Any:
    """All scores are equal. With the identity for values, a result shows the weights themselves."""
    if in_layer:
        weights = nn.MultiheadAttention(2, 1, 0.25)(0 * x, x, x)[1]
    else:
        weights = nn.scaled_dot_product_attention(0 * x, x, xp.eye(len(x)), dropout_p=0.25)
    is_scaled = (weights == 0) | (abs(weights * len(x) * 0.75 - 1) < 1e-6)
    return xp.all(is_scaled), abs(xp.mean(weights == 0) - 0.25) < 0.1


def _initializer(name: str, deviation: float, **options: Any) -> Record:
    def make() -> Any:
        return {"x": getattr(nn.init, name)((48, 16, 3), **options)}

    return fact(f"nn.init.{name}", _spread, _starts("spread", make, "x", deviation))


XAVIER = _uniform(math.sqrt(6 / (96 + 32)))
PAIR = real((3, 2, 3)), real((3, 2, 2))

RECORDS = [
    fact(
        "initial-weights",
        _spread,
        _starts("Linear", lambda: nn.Linear(100, 50), "weight", _uniform(0.1)),
        _starts("Linear-bias", lambda: nn.Linear(4, 2000), "bias", _uniform(0.5)),
        _starts("Bilinear", lambda: nn.Bilinear(25, 16, 10), "weight", _uniform(0.2)),
        _starts("Conv2d", lambda: nn.Conv2d(8, 50, 5, groups=2), "weight", _uniform(0.1)),
        _starts("Conv1d-bias", lambda: nn.Conv1d(1, 2000, 4), "bias", _uniform(0.5)),
        _starts("Embedding", lambda: nn.Embedding(100, 50), "weight", 1.0),
        _starts("padding", lambda: nn.Embedding(1, 50, padding_idx=0), "weight", 0.0),
        _starts("GRU", lambda: nn.GRU(60, 25), "weight_ih_l0", _uniform(0.2)),
        _starts("attention", lambda: nn.MultiheadAttention(32, 2), "in_proj_weight", XAVIER),
        _starts(
            "Transformer",
            lambda: nn.Transformer(32, 2, 1, 1, 96),
            "encoder.layers.0.linear1.weight",
            XAVIER,
        ),
    ),
    _initializer("xavier_uniform", 2 * math.sqrt(2 / (144 + 48)), gain=2.0),
    _initializer("xavier_normal", math.sqrt(2 / (144 + 48))),
    _initializer("kaiming_uniform", math.sqrt(1 / 48), a=1.0),
    _initializer("kaiming_normal", math.sqrt(2 / 144), mode="fan_out"),
    _initializer("orthogonal", 2 / math.sqrt(48), gain=2.0),
    record(
        "attention-options",
        [
            case(
                "all",
                real(WIDTH * (2 * WIDTH + 7), -1, 1),
                real((3, 2, WIDTH)),
                *PAIR,
                real((3, 3)),
            )
        ],
        _attention_by_hand,
        _attention,
    ),
    record(
        "unbatched-attention",
        [case("plain", real(ATTENTION, -1, 1), real((3, WIDTH))).lightly()],
        lambda w, x: Weights(w).attention()(x, x),
        _unbatched,
    ),
    fact(
        "attention-dropout",
        _attention_dropout,
        *(
            case(label, real((40, 2)), label == "layer").gives((True, True))
            for label in ("function", "layer")
        ),
    ),
    record(
        "norm-first",
        [
            case(
                "padded", real(ENCODER, -1, 1), LONG, ONE_BLIND & exact([True, True, False])
            ).lightly()
        ],
        _norm_first_by_hand,
        _norm_first,
    ),
    record(
        "stacked-lstm",
        [
            case(
                "projected", real(4 * 39, -1, 1), PAIR[1], real((4, 2, 1)), real((4, 2, 3))
            ).lightly()
        ],
        _projected_by_hand,
        _projected,
    ),
    record(
        "running-statistics",
        [case(str(m), real((3, 4, 3)), momentum=m).value_only() for m in (0.3, None)],
        _evaluated_by_hand,
        _evaluated,
    ),
]
