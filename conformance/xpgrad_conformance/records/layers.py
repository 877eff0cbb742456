"""Layers, activations and losses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import inf

from xpgrad import nn
from xpgrad_conformance.cases import Function, case, record
from xpgrad_conformance.inputs import HALVES, exact, real, single, whole
from xpgrad_conformance.records.elementwise import unary_cases

# The oracles


def _relu(x: Any) -> Any:
    return np.maximum(x, 0)


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0.0, -x))


def _log_softmax(x: Any, dim: int = -1) -> Any:
    x = x - np.max(x, axis=dim, keepdims=True, initial=-inf)
    return x - np.logaddexp.reduce(x, axis=dim, keepdims=True)


def _linear(x: Any, weight: Any, bias: Any = 0.0) -> Any:
    return np.einsum("...i,oi->...o", x, weight) + bias


def _network(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return _sigmoid(_linear(np.tanh(_linear(x, w1, b1)), w2, b2))


def _reduced(losses: Any, reduction: str) -> Any:
    return losses if reduction == "none" else getattr(np, reduction)(losses)


def _cross_entropy(
    logits: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = -1,
) -> Any:
    surprise = -np.moveaxis(_log_softmax(logits, dim), dim, -1)
    classes = surprise.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    if target.dtype.kind == "f":
        shares, counted = np.moveaxis(target, dim, -1), np.ones(surprise.shape[:-1])
        total = counted.size
    else:
        counted = target.astype(np.int64) != ignore_index
        shares = np.eye(classes)[np.where(counted, target, 0)]
        total = np.sum(counted * (shares @ weight))
    shares = shares * (1 - label_smoothing) + label_smoothing / classes
    losses = counted * ((shares * surprise) @ weight)
    return losses.sum() / total if reduction == "mean" else _reduced(losses, reduction)


# Layers as functions of their parameters


def _dense(weight: Any, bias: Any = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, dtype=weight.dtype)
    layer.weight = nn.Param(weight)
    if bias is not None:
        layer.bias = nn.Param(bias)
    return layer


def _sequential(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return nn.Sequential(_dense(w1, b1), nn.Tanh(), _dense(w2, b2), nn.Sigmoid())(x)


def _layer(kind: type[nn.Module]) -> Function:
    return lambda x: kind()(x)


ONE_CASE = [case("float32", single((3, 4)))]
SOFTMAX = [
    case("rows", real((3, 4))),
    case("middle", single((2, 3, 4)), dim=1),
    case("many-rows", single((300, 17))),
    case("long-rows", single((2, 5000))),
    case("columns", single((300, 5)), dim=0),
    *(case(dtype, real((3, 50), dtype=dtype)) for dtype in HALVES),
    case("far-apart", exact([[800, 0, -800], [-1e30, -1e30, -1e30]], "float32")),
    case("masked", exact([[0, 0, -inf], [-inf, 1, -inf]])),
    case("empty", real((0, 3))),
    case("bad-axis", real(3), dim=1).raises(ValueError),
]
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
REGRESSION = [
    case("mean", real((3, 4)), real((3, 4))),
    case("sum", real(5), real(5), reduction="sum"),
    case("none", single((3, 2)), single((3, 2)), reduction="none"),
    case("large", single((1000, 5)), single((1000, 5))),
    *(case(d, real(5, 1, 2, d), real(5, -2, 0, d)) for d in HALVES),
    case("wider-target", single(5), real(5)).gives_dtype("float32"),
    case("integer-target", single(5), whole(5)),
    case("exact-hit", exact([1.0, 2.0]), exact([1.0, 2.0])).has_gradient([0, 0], [0, 0]),
    case("column-against-row", real((4, 1)), real(4)).raises(ValueError, r"\(4, 1\)"),
    case("bad-reduction", real(2), real(2), reduction="max").raises(ValueError),
]
LOGITS, LABELS, WEIGHTS = real((5, 3)), whole(5, 0, 3), real(3, 0.5, 2)
SOME_IGNORED = exact([0, -100, 2, 1, -100])

RECORDS = [
    record("nn.relu", unary_cases(dtypes=["int8"]), _relu),
    record("nn.sigmoid", unary_cases(), _sigmoid),
    record("nn.tanh", ONE_CASE),
    record("nn.ReLU", ONE_CASE, _relu, _layer(nn.ReLU)),
    record("nn.Sigmoid", ONE_CASE, _sigmoid, _layer(nn.Sigmoid)),
    record("nn.Tanh", ONE_CASE, np.tanh, _layer(nn.Tanh)),
    record("nn.log_softmax", SOFTMAX, _log_softmax),
    record("nn.softmax", SOFTMAX, lambda x, dim=-1: np.exp(_log_softmax(x, dim))),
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
    record(
        "nn.Sequential",
        [
            case("small", real((3, 4)), real((5, 4)), real(5), real((2, 5)), real(2)),
            case("medium", *(single(s, -0.5, 0.5) for s in MEDIUM_NETWORK)),
        ],
        _network,
        _sequential,
    ),
    record(
        "nn.mse_loss", REGRESSION, lambda a, b, reduction="mean": _reduced((a - b) ** 2, reduction)
    ),
    record(
        "nn.l1_loss", REGRESSION, lambda a, b, reduction="mean": _reduced(abs(a - b), reduction)
    ),
    record(
        "nn.cross_entropy",
        [
            case("labels", LOGITS, LABELS),
            case("large", single((300, 17)), whole(300, 0, 17, "uint8")),
            case("many-classes", single((3, 5000)), whole(3, 0, 5000), reduction="sum"),
            *(case(dtype, real((5, 3), dtype=dtype), LABELS) for dtype in HALVES),
            case("one-sample", real(4), exact(2)),
            case("sequence", real((2, 3, 4)), whole((2, 4), 0, 3), dim=1, reduction="none"),
            case("ignored", LOGITS, SOME_IGNORED),
            case("ignored-class", LOGITS, exact([0, 1, 2, 1, 0]), ignore_index=1),
            case("weighted", LOGITS, SOME_IGNORED, WEIGHTS),
            case("smoothed", LOGITS, SOME_IGNORED, WEIGHTS, label_smoothing=0.1),
            case("probabilities", LOGITS, real((5, 3), 0.1, 0.6), WEIGHTS, label_smoothing=0.1),
            case("far-apart", exact([[800, 0, -800]], "float32"), exact([2])),
            case("too-high", LOGITS, exact([0, 1, 3, 0, 0])).raises(IndexError, "3 .* size 3"),
            case("negative", LOGITS, exact([0, 1, -1, 0, 0])).raises(IndexError, "-1"),
            case("no-class-axis", real((2, 3, 4)), whole((2, 4), 0, 3)).raises(ValueError, "dim="),
            case("floating-labels", LOGITS, real(5)).raises(TypeError),
            case("misfit", LOGITS, whole(4, 0, 3)).raises(ValueError),
        ],
        _cross_entropy,
    ),
]
