"""The normalisation layers and their functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpgrad import nn
from xpgrad_conformance.cases import Function, Record, case, record
from xpgrad_conformance.inputs import exact, real, single
from xpgrad_conformance.records.layers import holding


def _standardized(x: Any, axes: Any) -> Any:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _by_channel(x: Any, weight: Any, bias: Any) -> Any:
    return np.moveaxis(np.moveaxis(x, 1, -1) * weight + bias, -1, 1)


def _layer_norm(x: Any, size: int, weight: Any = 1.0, bias: Any = 0.0) -> Any:
    return _standardized(x, -1) * weight + bias


def _rms_norm(x: Any, size: int, weight: Any = 1.0, *, eps: float = 2.0**-52) -> Any:
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * weight


def _group_norm(x: Any, groups: int, weight: Any, bias: Any) -> Any:
    grouped = _standardized(x.reshape(len(x), groups, -1), -1)
    return _by_channel(grouped.reshape(x.shape), weight, bias)


def _instance_norm(x: Any, mean: None, variance: None, weight: Any, bias: Any) -> Any:
    return _by_channel(_standardized(x, tuple(range(2, x.ndim))), weight, bias)


def _batch_norm(
    x: Any, mean: Any, variance: Any, weight: Any = 1.0, bias: Any = 0.0, training: bool = False
) -> Any:
    if training:
        return _by_channel(_standardized(x, (0, *range(2, x.ndim))), weight, bias)
    factor = weight / np.sqrt(variance + 1e-5)
    return _by_channel(x, factor, bias - mean * factor)


def _after_training(x: Any, weight: Any, bias: Any, results: int = 3) -> Any:
    rows = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
    y = _batch_norm(x, None, None, weight, bias, training=True)
    return (y, rows.mean(0) / 10, 0.9 + rows.var(0, ddof=1) / 10)[:results]


def _trained(kind: Function) -> Function:
    """The output of one step in training, and the running statistics after it."""

    def function(x: Any, weight: Any, bias: Any, results: int = 3) -> Any:
        layer = holding(kind(x.shape[1]), weight, bias)
        # Made from an input, so that `vmap` batches it.
        zeros = 0 * x.sum((0, *range(2, x.ndim)))
        layer.running_mean, layer.running_var = nn.State(zeros), nn.State(zeros + 1)
        return (layer(x), layer.running_mean.value, layer.running_var.value)[:results]

    return function


def _batch_layer(rank: int, shape: tuple[int, ...]) -> Record:
    name = f"BatchNorm{rank}d"
    cases = [
        case("step", single(shape), *PAIR).value_only(),
        case("output", single(shape), *PAIR, results=1).lightly(),
    ]
    return record(f"nn.{name}", cases, _after_training, _trained(getattr(nn, name)))


def _instance_layer(rank: int, shape: tuple[int, ...]) -> Record:
    kind = getattr(nn, f"InstanceNorm{rank}d")
    return record(
        f"nn.{kind.__name__}",
        [case("affine", single(shape), *PAIR).lightly()],
        lambda x, *pair: _instance_norm(x, None, None, *pair),
        lambda x, *pair: holding(kind(3, affine=True), *pair)(x),
    )


PAIR = single(3), single(3)
SHAPES = {1: (2, 3, 5), 2: (2, 3, 2, 3), 3: (2, 3, 2, 1, 3)}
LAYER = [
    case("small", real((2, 5)), 5, real(5), real(5)),
    case("medium", single((70, 65)), 65, single(65), single(65)),
    case("float16", real((2, 50), -400, 400, "float16"), 50).value_only(),
    case("far-from-zero", single((2, 50), 1e4, 1e4 + 1), 50).value_only(),
    case("no-spread", exact([0.1] * 3, "float32"), 3).gives([0.0] * 3).value_only(),
    case("misfit", real((2, 5)), 2).raises(ValueError, "ends in"),
]
RMS = [
    case("small", real((2, 5)), 5, real(5), eps=0.1),
    case("medium", single((40, 33)), 33, single(33), eps=1e-6),
    case("default-eps", real(5, 1e-8, 2e-8), 5).value_only(),
]
GROUP = [
    case("images", real((2, 4, 2, 3)), 2, real(4), real(4)),
    case("uneven", real((2, 4)), 3, real(4), real(4)).raises(ValueError, "3 groups"),
]

RECORDS = [
    record("nn.layer_norm", LAYER, _layer_norm, runs="standardize"),
    record(
        "nn.LayerNorm",
        LAYER[:1],
        _layer_norm,
        lambda x, size, *pair: holding(nn.LayerNorm(size), *pair)(x),
    ),
    record("nn.rms_norm", RMS, _rms_norm),
    record(
        "nn.RMSNorm",
        [RMS[0].lightly()],
        _rms_norm,
        lambda x, size, weight, eps: holding(nn.RMSNorm(size, eps), weight)(x),
    ),
    record("nn.group_norm", GROUP, _group_norm),
    record(
        "nn.GroupNorm",
        [GROUP[0].lightly()],
        _group_norm,
        lambda x, groups, *pair: holding(nn.GroupNorm(groups, x.shape[1]), *pair)(x),
    ),
    record(
        "nn.batch_norm",
        [
            case("training", real((4, 3)), None, None, real(3), real(3), training=True),
            case("images", single((8, 3, 9, 9)), None, None, *PAIR, training=True),
            case("evaluation", single((1, 3, 2)), single(3), single(3, 0.5, 2), *PAIR),
            case("no-variance", real((2, 3)), real(3), np.zeros(3)).value_only(),
            case("one-value", real((1, 3)), None, None, training=True).raises(ValueError, "one"),
        ],
        _batch_norm,
    ),
    record(
        "nn.instance_norm", [case("affine", single((2, 3, 5)), None, None, *PAIR)], _instance_norm
    ),
    *(make(*item) for make in (_batch_layer, _instance_layer) for item in SHAPES.items()),
    record(
        "nn.normalize",
        [case("rows", single((4, 3))), case("zero", exact([[0.0, 0.0]])).gives([[0.0, 0.0]])],
        lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    ),
]
