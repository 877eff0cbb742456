"""What an update rule is, and how one is made from a formula for a single parameter."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.cells import Cell, Param
from xpgrad.core.structure import Flat
from xpgrad.transforms.differential import is_floating, like
from xpgrad.transforms.ranges import demand

#: A learning rate, or a schedule: a function from the number of steps taken to a rate.
LearningRate: TypeAlias = float | Callable[[Any], Any]
#: What a rule remembers about one parameter.
Slots: TypeAlias = dict[str, Array]


class Rule(Protocol):
    """A pure update rule. Its updates are added to the parameters."""

    def init(self, params: Any) -> Any:
        """The state before the first step: a tree of arrays."""

    def update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """The updates and the next state. A gradient of None gives an update of None."""


class Rate(NamedTuple):
    """The learning rate, which is part of a rule's state so that changing it never retraces."""

    #: The rate of the next step.
    value: Any
    step: Any
    #: False once a rate has been assigned in place of the schedule.
    scheduled: Any


def require(name: str, value: Any, low: float = 0.0, below: float = math.inf) -> None:
    """Refuses a hyperparameter outside its range."""
    limit = f"below {below}" if below < math.inf else "finite"
    demand((value >= low) & (value < below), f"{name} must be at least {low} and {limit}", value)


def _wide(x: Any) -> Array:
    """In half precision, squared gradients and `eps` would underflow."""
    x = xp.asarray(x)
    return xp.astype(x, xp.float32) if dtypes.is_half(x.dtype) else x


@dataclass(frozen=True)
class Formula:
    """A rule that treats each parameter alone. A subclass has its hyperparameters as fields."""

    lr: LearningRate

    def __post_init__(self) -> None:
        if not callable(self.lr):
            require("lr", self.lr)

    def start(self, param: Array) -> Slots:
        raise NotImplementedError

    def step(self, grad: Array, slots: Slots, param: Array, lr: Array) -> tuple[Array, Slots]:
        """The update of one parameter, and its next slots. `lr` is 0-d float64."""
        raise NotImplementedError

    def _rate_at(self, step: Array) -> Array:
        rate = self.lr(step) if callable(self.lr) else self.lr
        return xp.asarray(rate, dtype=xp.float64, device=step.device)

    @entry
    def init(self, params: Any) -> Any:
        flat, step = Flat(params), xp.asarray(0)
        slots = {
            name: self.start(_wide(leaf))
            for name, leaf, owned in zip(flat.names, flat.leaves, flat.owned)
            if can_train(leaf, owned)
        }
        return {
            "lr": Rate(self._rate_at(step), step, xp.asarray(callable(self.lr))),
            "slots": slots,
        }

    @entry
    def update(self, grads: Any, state: Any, params: Any) -> Any:
        flat, rate, slots = Flat(params), state["lr"], dict(state["slots"])
        updates: list[Any] = []
        for name, leaf, grad in zip(flat.names, flat.leaves, flat.align(grads, "the gradient")):
            if grad is None:
                updates.append(None)
                continue
            update, slots[name] = self.step(_wide(grad), slots[name], _wide(leaf), rate.value)
            updates.append(like(leaf, xp.astype(update, xp.result_type(leaf))._read()))
        step, value = rate.step + 1, rate.value
        if callable(self.lr):
            value = xp.where(rate.scheduled, xp.astype(self._rate_at(step), value.dtype), value)
        return flat.rebuild(updates), {"lr": Rate(value, step, rate.scheduled), "slots": slots}


def can_train(leaf: Any, owned: bool) -> bool:
    """Whether a leaf is trained, or would be if it were unfrozen."""
    return (isinstance(leaf, Param) if isinstance(leaf, Cell) else not owned) and is_floating(leaf)
