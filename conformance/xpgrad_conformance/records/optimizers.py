"""Update rules. Each case takes a step for each row of its gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad_conformance.cases import Function, case, record
from xpgrad_conformance.inputs import exact, real, single


def _rate(lr: Any, step: int) -> Any:
    return lr(step) if callable(lr) else lr


def _sgd(
    p: Any,
    gradients: Any,
    lr: Any,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> Any:
    velocity = 0.0
    for step, g in enumerate(gradients):
        g = (-g if maximize else g) + weight_decay * p
        velocity = momentum * velocity + (1 - dampening) * g if step else g
        p = p - _rate(lr, step) * (g + momentum * velocity if nesterov else velocity)
    return p


def _adam(
    p: Any,
    gradients: Any,
    lr: Any,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Any:
    m = v = peak = np.zeros_like(p)
    for step, g in enumerate(gradients):
        g = (-g if maximize else g) + weight_decay * p
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        m_hat, v_hat = m / (1 - betas[0] ** (step + 1)), peak / (1 - betas[1] ** (step + 1))
        p = p - _rate(lr, step) * m_hat / (np.sqrt(v_hat) + eps)
    return p


def _stepping(make_rule: Function) -> Function:
    def steps(p: Any, gradients: Any, **options: Any) -> Any:
        rule = make_rule(**options)
        state = rule.init(p)
        for g in gradients:
            update, state = rule.update(g, state, p)
            p = p + update
        return p

    return steps


def _tied(w: Any, rule: str, **options: Any) -> Any:
    """The gradient of `2w + 3w` for a weight that is reached twice, and the weight after a step."""
    weight = nn.Param(w)
    model = {"first": weight, "second": weight}
    optimizer = optim.Optimizer(model, getattr(optim, rule)(**options))
    grads = xg.grad(lambda m: 2 * m["first"] + 3 * m["second"])(model)
    optimizer.update(model, grads)
    return xp.asarray(grads["second"]), xp.asarray(weight)


def _untied(w: Any, rule: str, **options: Any) -> Any:
    rules: dict[str, Function] = {"sgd": _sgd, "adam": _adam}
    return 5.0, rules[rule](w, [5.0], **options)


SMALL = real(4), real((3, 4), 0.5, 2)
EITHER = [
    case("plain", *SMALL, lr=0.1),
    case("float32", single((3, 101)), single((2, 3, 101), 0.5, 2), lr=0.1).value_only(),
    case("decayed-ascent", *SMALL, lr=0.1, weight_decay=0.1, maximize=True),
    case("scheduled", *SMALL, lr=lambda step: 0.5 / (step + 1)).value_only(),
    case("zero-gradient", exact([1, 1], "float32"), exact([[0, 0.001]], "float32"), lr=0.125),
    case("empty", real(0), real((1, 0)), lr=0.1),
    case("negative-rate", *SMALL, lr=-1.0).raises(ValueError),
]

RECORDS = [
    record(
        "optim.sgd",
        [
            *EITHER,
            case("dampened", *SMALL, lr=0.1, momentum=0.9, dampening=0.2),
            case("nesterov", *SMALL, lr=0.1, momentum=0.9, nesterov=True),
            case("nesterov-alone", *SMALL, lr=0.1, nesterov=True).raises(ValueError),
        ],
        _sgd,
        _stepping(optim.sgd),
    ),
    record(
        "optim.adam",
        [
            *EITHER,
            case("amsgrad", *SMALL, lr=0.1, betas=(0.5, 0.3), eps=0.1, amsgrad=True),
            case("float16", exact([1, 1], "float16"), exact([[0, 0.001]], "float16"), lr=0.125)
            .gives([1, 0.875])
            .value_only(),
            case("bad-beta", *SMALL, lr=0.1, betas=(1.0, 0.9)).raises(ValueError),
        ],
        _adam,
        _stepping(optim.adam),
    ),
    record(
        "optim.Optimizer",
        [
            case("tied-sgd", exact(1.0), "sgd", lr=0.1).gives((5.0, 0.5)).value_only(),
            case("tied-decay", exact(1.0), "sgd", lr=0.1, weight_decay=0.5).value_only(),
            case("tied-bfloat16", exact(1.0, "bfloat16"), "adam", lr=0.125).value_only(),
            case("tied-adam", exact(1.0, "float32"), "adam", lr=0.1).value_only(),
        ],
        _untied,
        _tied,
    ),
]
