"""Rules that wrap another, and skip some of its steps.

Each computes the inner step anyway and selects, so there is no branch, and no wait for the device.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xpgrad import xp
from xpgrad._validation import bounded, count, positive
from xpgrad.core.array import Array
from xpgrad.core.tree.structure import Flat
from xpgrad.optim.rule import Named, NamedRule, Rule, as_dtype, named_rule, state_of
from xpgrad.transforms.range_checks import demand

#: Between these, a loss scale and its inverse are both normal float32 numbers.
_LEAST_SCALE, _MOST_SCALE = 2.0**-126, 2.0**126


@dataclass(frozen=True)
class Gate(NamedRule):
    rule: NamedRule

    @property
    def unscales(self) -> bool:
        return self.rule.unscales

    def bound(self, params: Named) -> Self:
        return replace(self, rule=self.rule.bound(params))


def _step_if(go: Array, step: tuple[Named, Any], state: Any) -> tuple[Named, Any]:
    """A rule's step if `go`, or else updates of zero and its state as it was."""
    (updates, after), before = step, Flat(state)
    leaves = [
        old if new is old else xp.where(go, xp.asarray(new), xp.asarray(old))
        for old, new in zip(before.leaves, before.align(after, "the rule's state"))
    ]
    return {name: xp.where(go, x, 0) for name, x in updates.items()}, before.rebuild(leaves)


@dataclass(frozen=True)
class Accumulate(Gate):
    steps: int

    def start(self, params: Named) -> Any:
        sums = {name: xp.zeros_like(param) for name, param in params.items()}
        return {"count": xp.asarray(0), "sums": sums, "inner": self.rule.start(params)}

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        seen = state["count"] + 1
        due = seen >= self.steps
        sums = {name: state_of(name, state["sums"]) + grad for name, grad in grads.items()}
        means = {name: total / self.steps for name, total in sums.items()}
        step = self.rule.advance(means, state["inner"], params)
        updates, inner = _step_if(due, step, state["inner"])
        kept = state["sums"] | {name: xp.where(due, 0, total) for name, total in sums.items()}
        return updates, {"count": xp.where(due, 0, seen), "sums": kept, "inner": inner}


def accumulate(rule: Rule, steps: int) -> Rule:
    """Has `rule` take one step, on the mean gradient, for every `steps` updates."""
    return Accumulate(named_rule(rule), count("steps", steps, 1))


def _all_finite(grads: Named) -> Array:
    flags = (xp.all(xp.isfinite(grad)) for grad in grads.values())
    return functools.reduce(xp.logical_and, flags, xp.asarray(True))


@dataclass(frozen=True)
class ApplyIfFinite(Gate):
    def start(self, params: Named) -> Any:
        return {"skipped": xp.asarray(0), "inner": self.rule.start(params)}

    def accepts(self, grads: Named, updates: Named) -> Array:
        return _all_finite(grads) & _all_finite(updates)

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        step = self.rule.advance(grads, state["inner"], params)
        finite = self.accepts(grads, step[0])
        updates, inner = _step_if(finite, step, state["inner"])
        return updates, {"skipped": state["skipped"] + xp.where(finite, 0, 1), "inner": inner}


def apply_if_finite(rule: Rule) -> Rule:
    """Skips each step whose gradients or updates are not all finite, and counts it in "skipped"."""
    return ApplyIfFinite(named_rule(rule))


class LossScale(NamedTuple):
    value: Any
    #: The finite steps since it last changed.
    streak: Any


@dataclass(frozen=True)
class GradScaler(ApplyIfFinite):
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int

    @property
    def unscales(self) -> bool:
        return True

    def accepts(self, grads: Named, updates: Named) -> Array:
        return _all_finite(grads)  # A smaller scale would not change the updates.

    def start(self, params: Named) -> Any:
        scale = LossScale(xp.asarray(self.init_scale, dtype=xp.float32), xp.asarray(0))
        return {"scale": scale, **super().start(params)}

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        scale, streak = state["scale"]
        inverse = 1 / xp.astype(scale, xp.float64)
        unscaled = {name: as_dtype(inverse, grad.dtype) * grad for name, grad in grads.items()}
        updates, after = super().advance(unscaled, state, params)
        finite = after["skipped"] == state["skipped"]
        grows = finite & (streak + 1 >= self.growth_interval)
        factor = xp.where(finite, xp.where(grows, self.growth_factor, 1.0), self.backoff_factor)
        scale = as_dtype(xp.clip(scale * factor, _LEAST_SCALE, _MOST_SCALE), scale.dtype)
        streak = xp.where(finite & ~grows, streak + 1, 0)
        return updates, {"scale": LossScale(scale, streak), **after}


def grad_scaler(
    rule: Rule,
    init_scale: float = 2.0**16,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
) -> Rule:
    """Dynamic loss scaling for float16, as by `torch.amp.GradScaler`.

    Differentiate `opt.scale(loss)`. This divides the scale out again before `rule` sees the
    gradients. If they overflowed it skips the step and backs off, and after `growth_interval`
    steps in a row that did not, it grows.
    """
    init_scale = positive("init_scale", bounded("init_scale", init_scale, below=_MOST_SCALE))
    growth_factor = bounded("growth_factor", growth_factor)
    demand(growth_factor > 1, "growth_factor must be above 1", growth_factor)
    backoff_factor = positive("backoff_factor", bounded("backoff_factor", backoff_factor, 1.0))
    interval = count("growth_interval", growth_interval, 1)
    return GradScaler(named_rule(rule), init_scale, growth_factor, backoff_factor, interval)
