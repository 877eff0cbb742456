"""Update rules. Each case takes a step for each row of its gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy import inf, nan

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad_conformance.cases import Case, Function, Record, case, record
from xpgrad_conformance.inputs import Draw, exact, plane, real, single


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
    shrink: float = 0.0,
) -> Any:
    m = v = peak = np.zeros_like(p)
    for step, g in enumerate(gradients):
        g = (-g if maximize else g) + weight_decay * p
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        m_hat, v_hat = m / (1 - betas[0] ** (step + 1)), peak / (1 - betas[1] ** (step + 1))
        p = p - _rate(lr, step) * (m_hat / (np.sqrt(v_hat) + eps) + shrink * p)
    return p


def _adamw(p: Any, gradients: Any, weight_decay: float = 0.01, **options: Any) -> Any:
    return _adam(p, gradients, shrink=weight_decay, **options)


def _rmsprop(
    p: Any,
    gradients: Any,
    lr: float,
    alpha: float = 0.99,
    momentum: float = 0.0,
    centered: bool = False,
) -> Any:
    m = v = velocity = np.zeros_like(p)
    for g in gradients:
        m, v = alpha * m + (1 - alpha) * g, alpha * v + (1 - alpha) * g**2
        velocity = momentum * velocity + g / (np.sqrt(v - centered * m**2) + 1e-8)
        p = p - lr * velocity
    return p


def _adagrad(
    p: Any, gradients: Any, lr: float, lr_decay: float = 0.0, initial_accumulator_value: float = 0.0
) -> Any:
    totals = initial_accumulator_value + np.cumsum(gradients**2, axis=0)
    for step, (g, total) in enumerate(zip(gradients, totals)):
        p = p - lr / (1 + step * lr_decay) * g / (np.sqrt(total) + 1e-10)
    return p


def _adadelta(p: Any, gradients: Any, lr: float, rho: float = 0.9, eps: float = 1e-6) -> Any:
    u = v = np.zeros_like(p)
    for g in gradients:
        v = rho * v + (1 - rho) * g**2
        delta = np.sqrt((u + eps) / (v + eps)) * g
        p, u = p - lr * delta, rho * u + (1 - rho) * delta**2
    return p


def _lion(p: Any, gradients: Any, lr: float, weight_decay: float = 0.0) -> Any:
    m = np.zeros_like(p)
    for g in gradients:
        p, m = p - lr * (np.sign(0.9 * m + 0.1 * g) + weight_decay * p), 0.99 * m + 0.01 * g
    return p


def _muon(p: Any, gradients: Any, lr: float, ns_steps: int = 5, nesterov: bool = True) -> Any:
    """The iteration is a polynomial in the singular values, and is applied to them here."""
    m = np.zeros_like(p)
    for g in gradients:
        m = 0.95 * m + 0.05 * g
        u, s, vh = np.linalg.svd(0.95 * m + 0.05 * g if nesterov else m, full_matrices=False)
        s = s / max(float(np.linalg.norm(s)), 1e-7)
        for _ in range(ns_steps):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        p = p - lr * (np.sqrt(max(1, p.shape[0] / p.shape[1])) * (u * s) @ vh + 0.1 * p)
    return p


def _by_part(oracle: Function, p: Any, gradients: Any, **options: Any) -> Any:
    if not np.iscomplexobj(p):
        return oracle(p, gradients, **options)
    first, second = (oracle(part(p), part(gradients), **options) for part in (np.real, np.imag))
    return first + 1j * second


def _steps(make_rule: Function, p: Any, gradients: Any, **options: Any) -> Any:
    rule = make_rule(**options)
    state = rule.init(p)
    for g in gradients:
        update, state = rule.update(g, state, p)
        p = p + update
    return p


SMALL = real(4), real((3, 4), 0.5, 2)
ONES = exact([1, 1], "float32")


def _rule(name: str, oracle: Function, *cases: Case) -> Record:
    common = [
        case("float32", single((3, 101)), single((2, 3, 101), 0.5, 2), lr=0.1).value_only(),
        case("zero-gradient", ONES, exact([[0, 0.001]], "float32"), lr=0.125).value_only(),
        case("negative-rate", *SMALL, lr=-1.0).raises(ValueError),
    ]
    function = partial(_steps, getattr(optim, name))
    return record(f"optim.{name}", [*cases, *common], partial(_by_part, oracle), function)


def _around(name: str, oracle: Function, *cases: Case) -> Record:
    """The record of a rule that wraps another, here SGD with momentum."""

    def make_rule(**options: Any) -> Any:
        return getattr(optim, name)(optim.sgd(0.1, 0.5), **options)

    def expected(p: Any, gradients: Any, **options: Any) -> Any:
        return _sgd(p, oracle(gradients, **options), 0.1, 0.5)

    return record(f"optim.{name}", cases, expected, partial(_steps, make_rule))


def _means(gradients: Any, steps: int) -> Any:
    return [gradients[end - steps : end].mean(0) for end in range(steps, len(gradients) + 1, steps)]


def _finite(gradients: Any) -> Any:
    return [g for g in gradients if np.isfinite(g).all()]


def _unscaled(gradients: Any, init_scale: float, growth_interval: int) -> Any:
    scale, streak = init_scale, 0
    for g in gradients:
        if np.isfinite(g).all():
            yield g / scale
            streak += 1
            scale *= 1 if streak % growth_interval else 2
        else:
            scale, streak = scale / 2, 0


def _updates(make_rule: Function, *grads: Any, **options: Any) -> Any:
    rule = make_rule(**options)
    return rule.update(grads, rule.init(grads), grads)[0]


def _clipped(*grads: Any, max_norm: float, norm_type: float = 2.0) -> Any:
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in grads]), norm_type)
    return tuple(g * min(1.0, max_norm / (float(norm) + 1e-6)) for g in grads)


def _by_rank(label: Any = None) -> Any:
    rules = {1: optim.sgd(0.5), 2: optim.sgd(2.0)}
    return optim.partition(lambda path, x: label or x.ndim, rules)


def _tied(w: Any, rule: str, clip: bool = False, **options: Any) -> Any:
    """The gradient of `2w + 3w` for a weight that is reached twice, and the weight after a step."""
    weight = nn.Param(w)
    model = {"first": weight, "second": weight}
    clipping = [optim.clip_by_global_norm(1.0)] if clip else []
    optimizer = optim.Optimizer(model, optim.chain(*clipping, getattr(optim, rule)(**options)))
    grads = xg.grad(lambda m: 2 * m["first"] + 3 * m["second"])(model)
    optimizer.update(model, grads)
    return xp.asarray(grads["second"]), xp.asarray(weight)


def _untied(w: Any, rule: str, clip: bool = False, **options: Any) -> Any:
    rules: dict[str, Function] = {"sgd": _sgd, "adam": _adam, "adamw": _adamw}
    return 5.0, rules[rule](w, [5 / (5 + 1e-6) if clip else 5.0], **options)


def _averaged(rows: Any, decay: float) -> Any:
    ema = optim.EMA(rows[0, ...], decay)
    for row in rows[1:, ...]:
        ema.update(row)
    return ema.model


def _weighted(rows: Any, decay: float) -> Any:
    weights = decay ** np.arange(len(rows))[::-1]
    weights[1:] *= 1 - decay
    return weights @ rows


BOTH = [
    case("plain", *SMALL, lr=0.1),
    case("decayed-ascent", *SMALL, lr=0.1, weight_decay=0.1, maximize=True),
    case("scheduled", *SMALL, lr=lambda step: 0.5 / (step + 1)).value_only(),
    case("empty", real(0), real((1, 0)), lr=0.1),
]
TWO = real(3), real((2, 3), 0.5, 2)
COMPLEX = case("complex", plane(3), plane((2, 3)), lr=0.1).value_only()
SPOILT = ONES, exact([[1, 2], [nan, 1], [4, 8], [2, 6], [1, -inf], [8, 4]], "float32")
FADING = Draw(lambda rng: rng.uniform(-1, 1, (3, 200)) * [[30], [10], [1]])
GRADS = real(3), real((2, 2))

RECORDS = [
    _rule(
        "sgd",
        _sgd,
        *BOTH,
        case("dampened", *SMALL, lr=0.1, momentum=0.9, dampening=0.2),
        case("nesterov", *SMALL, lr=0.1, momentum=0.9, nesterov=True),
        case("nesterov-alone", *SMALL, lr=0.1, nesterov=True).raises(ValueError),
        case("branching-rate", *SMALL, lr=lambda step: 0.5 if step < 2 else 0.1).value_only(),
    ),
    _rule(
        "adam",
        _adam,
        *BOTH,
        COMPLEX,
        case("amsgrad", *SMALL, lr=0.1, betas=(0.5, 0.3), eps=0.1, amsgrad=True),
        case("float16", exact([1, 1], "float16"), exact([[0, 0.001]], "float16"), lr=0.125)
        .gives([1, 0.875])
        .value_only(),
        case("bad-beta", *SMALL, lr=0.1, betas=(1.0, 0.9)).raises(ValueError),
    ),
    _rule("adamw", _adamw, case("ascent", *TWO, lr=0.1, weight_decay=0.3, maximize=True)),
    _rule(
        "rmsprop", _rmsprop, case("centered", *TWO, lr=0.1, alpha=0.8, momentum=0.5, centered=True)
    ),
    _rule(
        "adagrad",
        _adagrad,
        case("decaying", *TWO, lr=0.1, lr_decay=0.5, initial_accumulator_value=0.2),
    ),
    _rule("adadelta", _adadelta, case("plain", *TWO, lr=0.5, rho=0.7, eps=0.1)),
    _rule(
        "lion",
        _lion,
        case("decayed", real(3), real((3, 3)), lr=0.1, weight_decay=0.3),
        # Only signs show, so the momentum must be large enough to outweigh many a gradient.
        case("outweighed", real(200), FADING, lr=0.1).value_only(),
    ),
    record(
        "optim.muon",
        [
            case("tall", real((3, 2)), real((1, 3, 2)), lr=0.1, ns_steps=1),
            case("float32", single((17, 40)), single((2, 17, 40)), lr=0.1).value_only(),
            case("zero", real((2, 2)), np.zeros((1, 2, 2)), lr=0.1, ns_steps=1).value_only(),
            case("vector", *SMALL, lr=0.1).raises(ValueError, "optim.partition"),
        ],
        _muon,
        partial(_steps, optim.muon),
    ),
    record(
        "optim.clip_by_global_norm",
        [
            case("above", *GRADS, max_norm=0.1),
            case("below", *GRADS, max_norm=100.0).value_only(),
            case("greatest", *GRADS, real(0), max_norm=0.1, norm_type=inf).value_only(),
            case("complex", plane(3), max_norm=0.1).value_only(),
            case("zero", exact([0.0, 0.0]), max_norm=1.0).has_gradient([1, 1]),
            case("exploded", exact([3e30, -4e30], "float32"), max_norm=1.0).value_only(),
            case("float16", exact([3e4, -4e4], "float16"), max_norm=1.0).value_only(),
            case("no-room", *GRADS, max_norm=0.0).raises(ValueError),
        ],
        _clipped,
        partial(_updates, optim.clip_by_global_norm),
    ),
    record(
        "optim.clip_by_value",
        [
            case("plain", *GRADS, clip_value=1.0),
            case("non-finite", exact([nan, inf, -inf]), clip_value=1.0).value_only(),
            case("complex", exact([2 - 0.5j, -3j]), clip_value=1.0)
            .gives([1 - 0.5j, -1j])
            .value_only(),
        ],
        lambda *grads, clip_value: tuple(np.clip(g, -clip_value, clip_value) for g in grads),
        partial(_updates, optim.clip_by_value),
    ),
    record(
        "optim.chain",
        [case("clip-then-step", *TWO)],
        lambda p, gradients: _sgd(p, np.clip(gradients, -1, 1), 0.1, 0.5),
        partial(_steps, lambda: optim.chain(optim.clip_by_value(1.0), optim.sgd(0.1, 0.5))),
    ),
    record(
        "optim.partition",
        [case("by-rank", *GRADS), case("no-rule", *GRADS, label="other").raises(ValueError)],
        lambda vector, matrix: (-0.5 * vector, -2 * matrix),
        partial(_updates, _by_rank),
    ),
    _around("accumulate", _means, case("pairs", real(2), real((5, 2)), steps=2)),
    _around("apply_if_finite", _finite, case("finite", *TWO), case("spoilt", *SPOILT).value_only()),
    _around(
        "grad_scaler",
        _unscaled,
        case("spoilt", *SPOILT, init_scale=8.0, growth_interval=2).value_only(),
    ),
    record(
        "optim.Optimizer",
        [
            case("tied-sgd", exact(1.0), "sgd", lr=0.1).gives((5.0, 0.5)).value_only(),
            case("tied-decay", exact(1.0), "sgd", lr=0.1, weight_decay=0.5).value_only(),
            case("tied-clipped", exact(1.0), "sgd", lr=0.1, clip=True).value_only(),
            case("tied-bfloat16", exact(1.0, "bfloat16"), "adam", lr=0.125).value_only(),
            case("tied-adam", exact(1.0, "float32"), "adam", lr=0.1).value_only(),
            case("tied-adamw", exact(1.0), "adamw", lr=0.1, weight_decay=0.5).value_only(),
        ],
        _untied,
        _tied,
    ),
    record(
        "optim.EMA",
        [
            case("plain", real((3, 4)), decay=0.9).value_only(),
            case("bfloat16", exact([[1], [2]], "bfloat16"), decay=0.999)
            .gives_dtype("float32")
            .value_only(),
            case("bad-decay", real((3, 4)), decay=1.5).raises(ValueError),
        ],
        _weighted,
        _averaged,
    ),
]
