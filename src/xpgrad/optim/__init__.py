"""Optimisers: pure update rules, schedules, and the `Optimizer` that keeps their state."""

from xpgrad.core.public import publish
from xpgrad.optim.averaging import EMA as EMA
from xpgrad.optim.clipping import (
    clip_by_global_norm as clip_by_global_norm,
    clip_by_value as clip_by_value,
)
from xpgrad.optim.combining import chain as chain, partition as partition
from xpgrad.optim.gating import (
    accumulate as accumulate,
    apply_if_finite as apply_if_finite,
    grad_scaler as grad_scaler,
)
from xpgrad.optim.optimizer import Optimizer as Optimizer
from xpgrad.optim.orthogonal import muon as muon
from xpgrad.optim.rule import Rule as Rule
from xpgrad.optim.rules import (
    adadelta as adadelta,
    adagrad as adagrad,
    adam as adam,
    adamw as adamw,
    lion as lion,
    rmsprop as rmsprop,
    sgd as sgd,
)
from xpgrad.optim.schedules import (
    cosine_annealing_lr as cosine_annealing_lr,
    exponential_lr as exponential_lr,
    linear_lr as linear_lr,
    multi_step_lr as multi_step_lr,
    one_cycle_lr as one_cycle_lr,
    sequential_lr as sequential_lr,
    step_lr as step_lr,
    warmup_lr as warmup_lr,
)

publish(globals())
