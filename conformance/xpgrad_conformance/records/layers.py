"""Dense layers, containers, embeddings and dropout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from xpgrad import nn, xp
from xpgrad_conformance.cases import Function, Record, case, fact, record
from xpgrad_conformance.inputs import HALVES, exact, real, single, whole


def holding(layer: Any, weight: Any, bias: Any = None) -> Any:
    """`layer` with these parameters, which keep their derivatives."""
    layer.weight = nn.Param(weight)
    if bias is not None:
        layer.bias = nn.Param(bias)
    return layer


def _linear(x: Any, weight: Any, bias: Any = 0.0) -> Any:
    return np.einsum("...i,oi->...o", x, weight) + bias


def _network(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return special.expit(_linear(np.tanh(_linear(x, w1, b1)), w2, b2))


def _bilinear(a: Any, b: Any, weight: Any, bias: Any) -> Any:
    return np.einsum("...i,kij,...j->...k", a, weight, b) + bias


def _dense(weight: Any, bias: Any = None) -> Any:
    return holding(nn.Linear(weight.shape[1], weight.shape[0], bias is not None), weight, bias)


def _chained(contain: Function) -> Function:
    """A small network, whose layers `contain` makes into one function or hands back in order."""

    def function(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        for layer in contain([_dense(w1, b1), nn.Tanh(), _dense(w2, b2), nn.Sigmoid()]):
            x = layer(x)
        return x

    return function


def _dropout(spatial: int, shape: tuple[int, ...]) -> Iterator[Record]:
    """What holds of any mask: the share that it drops, its shape, and the scale of the rest."""
    suffix = f"{spatial}d" if spatial else ""

    def facts(drop: Function) -> Function:
        def function(x: Any, p: float) -> Any:
            y = drop(x, p)
            gone = xp.reshape(y == 0, (shape[0] * shape[1], -1))
            is_likely = abs(xp.mean(gone) - p) < 0.15  # Seven standard deviations.
            return xp.where(y == 0, x / (1 - p), y), is_likely, xp.all(gone == gone[:, :1])

        return function

    def oracle(x: Any, p: float) -> Any:
        return x / (1 - p), np.True_, np.True_

    quarter, layer = case("quarter", single(shape, 1, 2), p=0.25), getattr(nn, f"Dropout{suffix}")
    cases = [quarter.lightly() if spatial else quarter]
    cases.append(case("unlikely", real(shape), p=1.5).raises(ValueError, "between 0 and 1"))
    yield record(f"nn.dropout{suffix}", cases, oracle, facts(getattr(nn, f"dropout{suffix}")))
    yield record(
        f"nn.Dropout{suffix}", [quarter.lightly()], oracle, facts(lambda x, p: layer(p)(x))
    )


DENSE = [
    case("small", real((3, 4)), real((2, 4)), real(2)),
    case("medium", single((70, 65)), single((33, 65)), single(33)),
    *(case(d, real((3, 4), dtype=d), real((2, 4), dtype=d), real(2, dtype=d)) for d in HALVES),
    case("no-bias", real((2, 3, 4)), real((2, 4))),
    case("one-sample", single(4), single((2, 4)), single(2)),
    case("no-samples", real((0, 4)), real((2, 4)), real(2)),
    case("misfit", real((3, 5)), real((2, 4))).raises(ValueError, "4 features"),
]
MEDIUM_NETWORK = [(70, 65), (33, 65), (33,), (9, 33), (9,)]
NETWORKS = [
    case("small", real((3, 4)), real((5, 4)), real(5), real((2, 5)), real(2)),
    case("medium", *(single(s, -0.5, 0.5) for s in MEDIUM_NETWORK)),
]
BILINEAR = case("small", real((2, 3)), real((2, 2)), real((4, 3, 2)), real(4))
TABLE = [
    case(
        "padded", exact([[2, 0], [2, 1]]), exact([[1.0, 2], [3, 4], [5, 6]]), padding_idx=-2
    ).has_gradient([[1, 1], [0, 0], [2, 2]]),
    case("medium", whole((9, 40), 0, 50, "int32"), single((50, 33))),
    case("no-indices", whole((0, 2), 0, 3), real((3, 2))),
    case("negative", exact([0, -1]), real((3, 2))).raises(IndexError, "-1 .* size 3"),
    case("too-high", exact([3, 0]), real((3, 2))).raises(IndexError, "3 .* size 3"),
    case("floating", real(2), real((3, 2))).raises(TypeError),
]
BLOCK = [case("block", single((2, 6, 3)))]

#: What brings a row of length 10,000 down to 5, with PyTorch's margin.
SHRUNK = 5 / (1e4 + 1e-7)

RECORDS = [
    record("nn.linear", DENSE, _linear),
    record(
        "nn.Linear",
        [
            *DENSE,
            case("wider-input", real((3, 4)), single((2, 4))).gives_dtype("float32"),
            case("integer-input", whole((3, 4)), single((2, 4))),
        ],
        _linear,
        lambda x, *parameters: _dense(*parameters)(x),
    ),
    record("nn.bilinear", [BILINEAR], _bilinear),
    record(
        "nn.Bilinear",
        [BILINEAR.lightly()],
        _bilinear,
        lambda a, b, *parameters: holding(nn.Bilinear(3, 2, 4), *parameters)(a, b),
    ),
    record("nn.Sequential", NETWORKS, _network, _chained(lambda xs: [nn.Sequential(*xs)])),
    record("nn.ModuleList", [NETWORKS[0].lightly()], _network, _chained(nn.ModuleList)),
    record(
        "nn.ModuleDict",
        [NETWORKS[0].lightly()],
        _network,
        _chained(lambda xs: nn.ModuleDict(zip("dcba", xs)).values()),
    ),
    record("nn.Identity", BLOCK, lambda x: x, nn.Identity()),
    record("nn.Flatten", BLOCK, lambda x: x.reshape(2, 18), nn.Flatten()),
    record("nn.Unflatten", BLOCK, lambda x: x.reshape(2, 3, 2, 3), nn.Unflatten(1, (-1, 2))),
    record("nn.embedding", TABLE[1:], lambda indices, table: table[indices]),
    record(
        "nn.Embedding",
        TABLE[:1],
        lambda indices, table, padding_idx: table[indices],
        lambda x, table, **options: nn.Embedding.from_pretrained(table, False, **options)(x),
    ),
    fact(
        "embedding-options",
        lambda table, **options: nn.embedding(xp.asarray([0, 1, 0]), table, **options),
        case("max_norm", exact([[6e3, 8e3], [0, 1], [6, 8]]), max_norm=5.0)
        .gives(np.array([[6e3, 8e3], [0, 1], [6e3, 8e3]]) * [[SHRUNK], [1], [SHRUNK]])
        .value_only(),
    ),
    record(
        "nn.one_hot",
        [
            case("labels", whole((2, 3), 0, 4, "uint8"), 4),
            case("as-many-as-seen", exact([0, 2]), -1).untraceable(),
            case("too-high", exact([4]), 4).raises(IndexError, "4 classes"),
        ],
        lambda labels, classes: np.eye(max(classes, labels.max(initial=0) + 1), dtype="int64")[
            labels
        ],
    ),
    *(found for n in range(4) for found in _dropout(n, (20, 21, *(2, 1, 2)[:n]))),
]
