"""Making a rule from a formula for one parameter and a learning rate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from xpgrad import xp
from xpgrad._validation import bounded, is_used
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.ops.complex_parts import complex_p
from xpgrad.optim.rule import Named, NamedRule, as_dtype, state_of
from xpgrad.optim.schedules import LearningRate, learning_rate, rate_at
from xpgrad.reads import unobserved

#: A rule's state for one parameter. Saved files hold these names, so they never change.
Slots: TypeAlias = dict[str, Array]


class Rate(NamedTuple):
    """The learning rate, which is part of a rule's state so that changing it never retraces."""

    #: The rate of the next step.
    value: Any
    step: Any
    #: False once a rate has been assigned in place of the schedule.
    scheduled: Any


def is_complex(x: Array) -> bool:
    return dtypes.kind(x.dtype) == "c"


def from_parts(real: Array, imag: Array) -> Array:
    return Array(complex_p(real._read(), imag._read()))


@dataclass(frozen=True)
class Formula(NamedRule):
    """A rule that treats each parameter alone. A subclass has its hyperparameters as fields.

    Its formula is for real numbers. As in PyTorch, a complex number is a pair of those.
    """

    lr: LearningRate
    weight_decay: float
    #: Whether weight decay joins the update, and not the gradient.
    decoupled: bool
    maximize: bool

    def slots(self, param: Array) -> Slots:
        """The state of a parameter before its first step."""
        raise NotImplementedError

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        """The update of one parameter, and its next slots. `lr` is 0-d float64."""
        raise NotImplementedError

    def step(self, grad: Array, slots: Slots, param: Array, lr: Array) -> tuple[Array, Slots]:
        grad = -grad if self.maximize else grad
        if not is_used(self.weight_decay):
            return self.descend(grad, slots, lr)
        if not self.decoupled:
            return self.descend(grad + self.weight_decay * param, slots, lr)
        update, slots = self.descend(grad, slots, lr)
        return update - as_dtype(lr * self.weight_decay, param.dtype) * param, slots

    def start(self, params: Named) -> Any:
        step = xp.asarray(0)
        rate = Rate(rate_at(self.lr, step), step, xp.asarray(callable(self.lr)))
        if callable(self.lr):
            bounded("The schedule's rate at step 0", rate.value)
        return {"lr": rate, "slots": {name: self._slots(param) for name, param in params.items()}}

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        rate = state["lr"]
        # This is half of what a training step traces, so `jit` skips looking for guards in it.
        updates, slots = unobserved(lambda: self._steps(grads, state["slots"], params, rate.value))
        count, value = rate.step + 1, rate.value
        if callable(self.lr):
            value = xp.where(rate.scheduled, as_dtype(rate_at(self.lr, count), value.dtype), value)
        return updates, {"lr": Rate(value, count, rate.scheduled), "slots": slots}

    def _steps(
        self, grads: Named, slots: dict[str, Slots], params: Named, lr: Array
    ) -> tuple[Named, dict[str, Slots]]:
        updates, slots = {}, dict(slots)
        for name, grad in grads.items():
            before = state_of(name, slots)
            if any(slot.ndim and slot.shape != grad.shape for slot in before.values()):
                raise ValueError(located(f"The rule's state for {name!r} has another shape"))
            step = self._complex_step if is_complex(grad) else self.step
            updates[name], slots[name] = step(grad, before, params[name], lr)
        return updates, slots

    def _slots(self, param: Array) -> Slots:
        if not is_complex(param):
            return self.slots(param)
        return _joined(self.slots(xp.real(param)), self.slots(xp.imag(param)))

    def _complex_step(
        self, grad: Array, slots: Slots, param: Array, lr: Array
    ) -> tuple[Array, Slots]:
        def step(part: Callable[[Array], Array]) -> tuple[Array, Slots]:
            own = {name: part(x) if is_complex(x) else x for name, x in slots.items()}
            return self.step(part(grad), own, part(param), lr)

        (real, real_slots), (imag, imag_slots) = step(xp.real), step(xp.imag)
        return from_parts(real, imag), _joined(real_slots, imag_slots)


def base_fields(
    lr: LearningRate, weight_decay: float, maximize: bool, decoupled: bool = False
) -> tuple[LearningRate, float, bool, bool]:
    """The fields of `Formula`, checked."""
    return learning_rate(lr), bounded("weight_decay", weight_decay), bool(decoupled), bool(maximize)


def _joined(real: Slots, imag: Slots) -> Slots:
    return {
        name: from_parts(x, imag[name]) if dtypes.is_inexact(x.dtype) else x
        for name, x in real.items()
    }
