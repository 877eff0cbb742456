"""Optimisers: pure update rules, schedules, and the `Optimizer` that keeps their state."""

from xpgrad.core.public import publish
from xpgrad.optim.averaging import EMA
from xpgrad.optim.clipping import clip_by_global_norm, clip_by_value
from xpgrad.optim.combining import chain, partition
from xpgrad.optim.gating import accumulate, apply_if_finite, grad_scaler
from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.orthogonal import muon
from xpgrad.optim.rule import Rule
from xpgrad.optim.rules import adadelta, adagrad, adam, adamw, lion, rmsprop, sgd
from xpgrad.optim.schedules import (
    cosine_annealing_lr,
    exponential_lr,
    linear_lr,
    multi_step_lr,
    one_cycle_lr,
    sequential_lr,
    step_lr,
    warmup_lr,
)

__all__ = [
    "EMA",
    "Optimizer",
    "Rule",
    "accumulate",
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "apply_if_finite",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_annealing_lr",
    "exponential_lr",
    "grad_scaler",
    "linear_lr",
    "lion",
    "multi_step_lr",
    "muon",
    "one_cycle_lr",
    "partition",
    "rmsprop",
    "sequential_lr",
    "sgd",
    "step_lr",
    "warmup_lr",
]

publish(globals())
