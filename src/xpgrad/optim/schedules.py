"""Schedules: functions from the number of steps taken to a learning rate.

Each is a scheduler of `torch.optim.lr_scheduler` in closed form, with the base rate first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from xpgrad import xp
from xpgrad._validation import bounded, count, fraction, one_of, positive, sequence
from xpgrad.core.array import Array
from xpgrad.core.boundary import Call
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.objects import TreeObject
from xpgrad.transforms.custom.callback import callback

Schedule: TypeAlias = Callable[[Any], Any]
LearningRate: TypeAlias = float | Schedule


def learning_rate(lr: Any, name: str = "lr") -> Any:
    """A checked rate or schedule."""
    if isinstance(lr, (TreeObject, dict, list)):
        repair = "Only the optimiser gets the model: optim.Optimizer(model, optim.adam(1e-3))"
        problem = f"{name} must be a number or a schedule, got {type(lr).__name__}"
        raise TypeError(located(problem, repair))
    return lr if callable(lr) else bounded(name, lr)


def rate_at(lr: LearningRate, step: Array) -> Array:
    """The float64 rate at each of the integers in `step`."""
    if isinstance(lr, ClosedForm):
        return lr.at(step)
    if not callable(lr):
        return _as_rate(lr, step)
    with suppress(TraceError, TypeError):
        return _as_rate(lr(xp.asarray(step, copy=True)), step)
    # It is plain Python, with `if`, `math.cos` or `np.interp`, and needs to know the step.
    return xp.asarray(callback(partial(_on_host, lr), _real(step), step))


def _as_rate(rate: Any, step: Array) -> Array:
    if rate is None:
        raise TypeError(located("A schedule must return a rate, got None"))
    array = xp.asarray(rate, dtype=xp.float64, device=step.device)
    if array.shape not in ((), step.shape):
        raise ValueError(located(f"A schedule must return one rate, got the shape {array.shape}"))
    return xp.broadcast_to(array, step.shape)


def _on_host(schedule: Schedule, step: Any) -> Any:
    count = xp.asarray(step)
    with suppress(TypeError):  # Try an array first, which is what it gets without `jit`.
        return np.asarray(_as_rate(schedule(count), count))
    return np.asarray(_as_rate(schedule(int(step)), count))


@dataclass(frozen=True)
class ClosedForm:
    """A built-in schedule. A Python number gives a float, and an array of steps an array."""

    def at(self, step: Array) -> Array:
        raise NotImplementedError

    def __call__(self, step: Any) -> Any:
        with Call((step,)) as call:
            rate = call.result(self.at(xp.asarray(step)))
        return float(rate) if isinstance(step, Real) and not isinstance(rate, Array) else rate


def _real(step: Array) -> Array:
    return xp.astype(step, xp.float64)


def _progress(step: Array, start: float, stop: float) -> Array:
    """The fraction of the steps from `start` to `stop` that is done: 1 if there are none."""
    step = _real(step)
    return xp.clip((step - start) / (stop - start), 0, 1) if stop > start else xp.ones_like(step)


def _linear(first: float, last: float, progress: Array) -> Array:
    return (1 - progress) * first + progress * last


def _cosine(first: float, last: float, progress: Array) -> Array:
    return _linear(first, last, (1 - xp.cos(math.pi * progress)) / 2)


@dataclass(frozen=True)
class StepLR(ClosedForm):
    lr: float
    step_size: int
    gamma: float

    def at(self, step: Array) -> Array:
        return self.lr * self.gamma ** _real(step // self.step_size)


def step_lr(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""
    return StepLR(bounded("lr", lr), count("step_size", step_size, 1), bounded("gamma", gamma))


def exponential_lr(lr: float, gamma: float) -> Schedule:
    """`lr`, multiplied by `gamma` after every step."""
    return step_lr(lr, 1, gamma)


@dataclass(frozen=True)
class MultiStepLR(ClosedForm):
    lr: float
    milestones: tuple[int, ...]
    gamma: float

    def at(self, step: Array) -> Array:
        passed = xp.zeros_like(_real(step))
        for milestone in self.milestones:
            passed = passed + _real(step >= milestone)
        return self.lr * self.gamma**passed


def _milestones(milestones: Sequence[int]) -> tuple[int, ...]:
    return tuple(count("A milestone", step) for step in sequence("milestones", milestones))


def multi_step_lr(lr: float, milestones: Sequence[int], gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` at each of the steps in `milestones`."""
    return MultiStepLR(bounded("lr", lr), _milestones(milestones), bounded("gamma", gamma))


@dataclass(frozen=True)
class LinearLR(ClosedForm):
    first: float
    last: float
    total_iters: int

    def at(self, step: Array) -> Array:
        return _linear(self.first, self.last, _progress(step, 0, self.total_iters))


def linear_lr(
    lr: float, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
) -> Schedule:
    """A line from `lr * start_factor` to `lr * end_factor`, where it stays after `total_iters`."""
    lr = bounded("lr", lr)
    return LinearLR(
        lr * bounded("start_factor", start_factor),
        lr * bounded("end_factor", end_factor),
        count("total_iters", total_iters, 1),
    )


@dataclass(frozen=True)
class CosineAnnealingLR(ClosedForm):
    lr: float
    T_max: int
    eta_min: float

    def at(self, step: Array) -> Array:
        return _cosine(self.lr, self.eta_min, _real(step) / self.T_max)


def cosine_annealing_lr(lr: float, T_max: int, eta_min: float = 0.0) -> Schedule:
    """A cosine from `lr` down to `eta_min` at step `T_max`. As in PyTorch, it then rises again."""
    return CosineAnnealingLR(
        bounded("lr", lr), count("T_max", T_max, 1), bounded("eta_min", eta_min)
    )


@dataclass(frozen=True)
class OneCycleLR(ClosedForm):
    #: The step and the rate at which each phase starts, and at which the last one ends.
    steps: tuple[float, ...]
    rates: tuple[float, ...]
    anneal_strategy: str

    def at(self, step: Array) -> Array:
        anneal = _cosine if self.anneal_strategy == "cos" else _linear
        rate = _as_rate(self.rates[0], step)
        for start, stop, first, last in zip(self.steps, self.steps[1:], self.rates, self.rates[1:]):
            phase = anneal(first, last, _progress(step, start, stop))
            rate = xp.where(_real(step) >= start, phase, rate)
        return rate


def one_cycle_lr(
    max_lr: float,
    total_steps: int,
    *,
    pct_start: float = 0.3,
    anneal_strategy: str = "cos",
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
) -> Schedule:
    """Up from `max_lr / div_factor` to `max_lr`, then down to far below the start, where it stays.

    Unlike PyTorch's default, it leaves the momentum alone.
    """
    one_of("anneal_strategy", anneal_strategy, ("cos", "linear"))
    peak, end = bounded("max_lr", max_lr), count("total_steps", total_steps, 1) - 1
    top = fraction("pct_start", pct_start) * total_steps - 1
    first = peak / positive("div_factor", div_factor)
    last = first / positive("final_div_factor", final_div_factor)
    if three_phase:
        return OneCycleLR((0, top, 2 * top, end), (first, peak, first, last), anneal_strategy)
    return OneCycleLR((0, top, end), (first, peak, last), anneal_strategy)


@dataclass(frozen=True)
class SequentialLR(ClosedForm):
    schedules: tuple[LearningRate, ...]
    milestones: tuple[int, ...]

    def at(self, step: Array) -> Array:
        rate = xp.zeros_like(_real(step))
        starts, stops = (0, *self.milestones), (*self.milestones, None)
        for schedule, start, stop in zip(self.schedules, starts, stops):
            # All are computed at every step, so each one's step is clipped to its own range.
            own = xp.clip(step - start, 0, None if stop is None else max(stop - start - 1, 0))
            rate = xp.where(step >= start, rate_at(schedule, own), rate)
        return rate


def sequential_lr(schedules: Sequence[LearningRate], milestones: Sequence[int]) -> Schedule:
    """Joins schedules or rates. At each milestone the next takes over, and counts from 0."""
    parts = tuple(learning_rate(each, "A schedule") for each in sequence("schedules", schedules))
    steps = _milestones(milestones)
    if len(steps) != len(parts) - 1:
        problem = f"Expected one milestone between each two schedules, got {len(steps)}"
        raise ValueError(located(f"{problem} for {len(parts)}"))
    if list(steps) != sorted(steps):
        raise ValueError(located(f"milestones must be in rising order, got {list(steps)}"))
    return SequentialLR(parts, steps)


@dataclass(frozen=True)
class WarmupLR(ClosedForm):
    lr: LearningRate
    steps: int
    start_factor: float

    def at(self, step: Array) -> Array:
        factor = _linear(self.start_factor, 1.0, _progress(step, 0, self.steps))
        return factor * rate_at(self.lr, xp.maximum(step - self.steps, 0))


def warmup_lr(lr: LearningRate, steps: int, start_factor: float = 0.0) -> Schedule:
    """A line up to `lr` in `steps` steps. If `lr` is a schedule, it then starts from its step 0."""
    return WarmupLR(
        learning_rate(lr), count("steps", steps), fraction("start_factor", start_factor)
    )
