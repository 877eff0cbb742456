"""The elementwise update rules. They take the arguments of `torch.optim`, and give its results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad._validation import bounded, fraction, is_used, sequence
from xpgrad.core.array import Array
from xpgrad.optim.formula import Formula, Slots, base_fields
from xpgrad.optim.rule import Rule, as_dtype
from xpgrad.optim.schedules import LearningRate
from xpgrad.transforms.range_checks import demand


def decayed(average: Array, latest: Array, decay: float) -> Array:
    return decay * average + (1 - decay) * latest


def _range_checked(divisor: Array, square: Array, grad: Array, eps: float) -> Array:
    """`divisor`, or NaN where the `square` that it was made from is out of range.

    An infinite square would freeze the parameter for good, and one that has underflowed would cause
    a huge step, unless `eps` outweighs it.
    """
    divisor, limits = divisor + 0 * square, np.finfo(square.dtype)
    outweighed = eps >= math.sqrt(limits.smallest_subnormal)
    if outweighed is True:  # It is an array if `eps` is traced.
        return divisor
    underflows = (square < float(limits.smallest_normal)) & (grad != 0)
    return xp.where(underflows & xp.logical_not(outweighed), math.nan, divisor)


def _zeros(param: Array, *names: str) -> Slots:
    return {name: xp.zeros_like(param) for name in names}


def _counter(param: Array) -> Slots:
    """Each parameter counts its own steps, since it may miss some."""
    return {"step": xp.asarray(0, device=param.device)}


def _betas(betas: Any) -> tuple[float, float]:
    first, second = sequence("betas", betas, 2)
    return bounded("betas[0]", first, below=1.0), bounded("betas[1]", second, below=1.0)


@dataclass(frozen=True)
class SGD(Formula):
    momentum: float
    dampening: float
    nesterov: bool

    def slots(self, param: Array) -> Slots:
        return _counter(param) | _zeros(param, "velocity") if is_used(self.momentum) else {}

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        if slots:
            push = grad
            if is_used(self.dampening):  # The first step is not dampened.
                push = xp.where(slots["step"] == 0, grad, (1 - self.dampening) * grad)
            velocity = self.momentum * slots["velocity"] + push
            grad = grad + self.momentum * velocity if self.nesterov else velocity
            slots = {"step": slots["step"] + 1, "velocity": velocity}
        return as_dtype(-lr, grad.dtype) * grad, slots


def sgd(
    lr: LearningRate = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """Stochastic gradient descent, with plain or Nesterov momentum if asked for."""
    momentum, dampening = bounded("momentum", momentum), fraction("dampening", dampening)
    if nesterov:
        demand(momentum > 0, "Nesterov momentum needs a momentum above 0", momentum)
        demand(dampening == 0, "Nesterov momentum needs a dampening of 0", dampening)
    return SGD(*base_fields(lr, weight_decay, maximize), momentum, dampening, bool(nesterov))


@dataclass(frozen=True)
class Adam(Formula):
    betas: tuple[float, float]
    eps: float
    amsgrad: bool

    def slots(self, param: Array) -> Slots:
        peak = ["peak"] if self.amsgrad else []
        return _counter(param) | _zeros(param, "mean", "square", *peak)

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        step, (beta1, beta2) = slots["step"] + 1, self.betas
        mean = decayed(slots["mean"], grad, beta1)
        square = beta2 * slots["square"] + (1 - beta2) * grad * grad
        new = {"step": step, "mean": mean, "square": square}
        if self.amsgrad:
            square = new["peak"] = xp.maximum(slots["peak"], square)
        size = as_dtype(-lr / (1 - beta1**step), grad.dtype)
        unbias = as_dtype(1 / xp.sqrt(1 - beta2**step), grad.dtype)
        divisor = _range_checked(xp.sqrt(square) * unbias + self.eps, square, grad, self.eps)
        return size * (mean / divisor), new


def adam(
    lr: LearningRate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Rule:
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient, unless decoupled."""
    options = base_fields(lr, weight_decay, maximize, decoupled_weight_decay)
    return Adam(*options, _betas(betas), bounded("eps", eps), bool(amsgrad))


def adamw(
    lr: LearningRate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """Adam whose weight decay shrinks the parameters directly (Loshchilov and Hutter, 2019)."""
    return adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
    )


@dataclass(frozen=True)
class RMSprop(Formula):
    alpha: float
    eps: float
    momentum: float
    centered: bool

    def slots(self, param: Array) -> Slots:
        wanted = {"square": True, "mean": self.centered, "velocity": is_used(self.momentum)}
        return _zeros(param, *filter(wanted.get, wanted))

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        variance = self.alpha * slots["square"] + (1 - self.alpha) * grad * grad
        new = {"square": variance}
        if self.centered:
            mean = new["mean"] = decayed(slots["mean"], grad, self.alpha)
            # Under a steady gradient the difference rounds to either side of 0.
            variance = xp.maximum(variance - mean * mean, 0)
        direction = grad / _range_checked(
            xp.sqrt(variance) + self.eps, new["square"], grad, self.eps
        )
        if "velocity" in slots:
            direction = new["velocity"] = self.momentum * slots["velocity"] + direction
        return as_dtype(-lr, grad.dtype) * direction, new


def rmsprop(
    lr: LearningRate = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """RMSprop: divides by the root of a moving mean square, or variance if `centered`."""
    return RMSprop(
        *base_fields(lr, weight_decay, maximize),
        fraction("alpha", alpha),
        bounded("eps", eps),
        bounded("momentum", momentum),
        bool(centered),
    )


@dataclass(frozen=True)
class Adagrad(Formula):
    lr_decay: float
    initial_accumulator_value: float
    eps: float

    def slots(self, param: Array) -> Slots:
        return _counter(param) | {"square": xp.zeros_like(param) + self.initial_accumulator_value}

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        square = slots["square"] + grad * grad
        size = as_dtype(-lr / (1 + slots["step"] * self.lr_decay), grad.dtype)
        new = {"step": slots["step"] + 1, "square": square}
        divisor = _range_checked(xp.sqrt(square) + self.eps, square, grad, self.eps)
        return size * (grad / divisor), new


def adagrad(
    lr: LearningRate = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    maximize: bool = False,
) -> Rule:
    """Adagrad (Duchi and others, 2011): divides by the root of the sum of all squared gradients."""
    return Adagrad(
        *base_fields(lr, weight_decay, maximize),
        bounded("lr_decay", lr_decay),
        bounded("initial_accumulator_value", initial_accumulator_value),
        bounded("eps", eps),
    )


@dataclass(frozen=True)
class Adadelta(Formula):
    rho: float
    eps: float

    def slots(self, param: Array) -> Slots:
        return _zeros(param, "square", "delta_square")

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        square = self.rho * slots["square"] + (1 - self.rho) * grad * grad
        divisor = _range_checked(xp.sqrt(square + self.eps), square, grad, self.eps**0.5)
        delta = xp.sqrt(slots["delta_square"] + self.eps) * (grad / divisor)
        delta_square = decayed(slots["delta_square"], delta * delta, self.rho)
        return as_dtype(-lr, grad.dtype) * delta, {"square": square, "delta_square": delta_square}


def adadelta(
    lr: LearningRate = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Rule:
    """Adadelta (Zeiler, 2012): scales by the size of recent steps over that of recent gradients."""
    return Adadelta(
        *base_fields(lr, weight_decay, maximize), fraction("rho", rho), bounded("eps", eps)
    )


@dataclass(frozen=True)
class Lion(Formula):
    betas: tuple[float, float]

    def slots(self, param: Array) -> Slots:
        return _zeros(param, "mean")

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        # Sharing this keeps both writes in one fused loop. It is halved to avoid overflow.
        half_gap = 0.5 * grad - 0.5 * slots["mean"]
        direction, mean = (slots["mean"] + 2 * (1 - beta) * half_gap for beta in self.betas)
        return as_dtype(-lr, grad.dtype) * xp.sign(direction), {"mean": mean}


def lion(
    lr: LearningRate = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
) -> Rule:
    """Lion (Chen and others, 2023): steps by the sign of a momentum, with decoupled decay."""
    return Lion(*base_fields(lr, weight_decay, maximize, decoupled=True), _betas(betas))
