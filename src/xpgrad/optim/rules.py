"""The update rules. They take the arguments of `torch.optim`, and give its results."""

from __future__ import annotations

from dataclasses import dataclass

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.optim.rule import Formula, LearningRate, Rule, Slots, require


def _descent(grad: Array, param: Array, weight_decay: float, maximize: bool) -> Array:
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


def _counter(param: Array) -> Array:
    """Each parameter counts its own steps, since it may miss some."""
    return xp.asarray(0, device=param.device)


@dataclass(frozen=True)
class SGD(Formula):
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool

    def start(self, param: Array) -> Slots:
        return {"step": _counter(param), "velocity": xp.zeros_like(param)} if self.momentum else {}

    def step(self, grad: Array, slots: Slots, param: Array, lr: Array) -> tuple[Array, Slots]:
        grad = _descent(grad, param, self.weight_decay, self.maximize)
        if self.momentum:
            velocity = self.momentum * slots["velocity"] + (1 - self.dampening) * grad
            if self.dampening:  # The first step is not dampened.
                velocity = xp.where(slots["step"] == 0, grad, velocity)
            grad = grad + self.momentum * velocity if self.nesterov else velocity
            slots = {"step": slots["step"] + 1, "velocity": velocity}
        return xp.astype(-lr, param.dtype) * grad, slots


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
    require("momentum", momentum)
    require("weight_decay", weight_decay)
    if nesterov and (not momentum or dampening):
        raise ValueError(located("Nesterov momentum needs a momentum and no dampening"))
    return SGD(lr, momentum, dampening, weight_decay, nesterov, maximize)


@dataclass(frozen=True)
class Adam(Formula):
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool

    def start(self, param: Array) -> Slots:
        moments = ["mean", "square", "peak"] if self.amsgrad else ["mean", "square"]
        return {"step": _counter(param)} | {name: xp.zeros_like(param) for name in moments}

    def step(self, grad: Array, slots: Slots, param: Array, lr: Array) -> tuple[Array, Slots]:
        grad, (beta1, beta2) = _descent(grad, param, self.weight_decay, self.maximize), self.betas
        step = slots["step"] + 1
        mean = beta1 * slots["mean"] + (1 - beta1) * grad
        square = beta2 * slots["square"] + (1 - beta2) * grad * grad
        new = {"step": step, "mean": mean, "square": square}
        if self.amsgrad:
            square = new["peak"] = xp.maximum(slots["peak"], square)
        size = xp.astype(-lr / (1 - beta1**step), param.dtype)
        unbias = xp.astype(1 / xp.sqrt(1 - beta2**step), param.dtype)
        return size * mean / (xp.sqrt(square) * unbias + self.eps), new


def adam(
    lr: LearningRate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient."""
    beta1, beta2 = betas
    require("betas[0]", beta1, below=1.0)
    require("betas[1]", beta2, below=1.0)
    require("eps", eps)
    require("weight_decay", weight_decay)
    return Adam(lr, (beta1, beta2), eps, weight_decay, amsgrad, maximize)
