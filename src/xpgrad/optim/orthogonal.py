"""Muon, the one rule that treats a parameter as a matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from xpgrad import xp
from xpgrad._validation import bounded, count, fraction, number, one_of, sequence
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.optim.formula import Formula, Slots, base_fields, is_complex
from xpgrad.optim.rule import Named, Rule, as_dtype
from xpgrad.optim.rules import decayed
from xpgrad.optim.schedules import LearningRate


@dataclass(frozen=True)
class Muon(Formula):
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None

    def start(self, params: Named) -> Any:
        for name, param in params.items():
            if param.ndim != 2 or is_complex(param):
                problem = f"muon takes real matrices, but {name!r} is {param.dtype}"
                repair = "Give the other parameters to another rule, with optim.partition."
                raise ValueError(located(f"{problem} of shape {param.shape}", repair))
        return super().start(params)

    def slots(self, param: Array) -> Slots:
        return {"mean": xp.zeros_like(param)}

    def descend(self, grad: Array, slots: Slots, lr: Array) -> tuple[Array, Slots]:
        mean = decayed(slots["mean"], grad, self.momentum)
        direction = decayed(mean, grad, self.momentum) if self.nesterov else mean
        rows, columns = grad.shape
        if self.adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / max(columns, 1)))
        return as_dtype(-gain * lr, grad.dtype) * self._orthogonal(direction), {"mean": mean}

    def _orthogonal(self, x: Array) -> Array:
        """`x` with its singular values brought near 1 by Newton-Schulz iterations."""
        if x.shape[0] > x.shape[1]:  # The Gram matrix of the short side is the smaller.
            return self._orthogonal(x.mT).mT
        a, b, c = self.ns_coefficients
        if x.size:  # The norm can overflow even if no element does.
            x = x / xp.maximum(xp.max(xp.abs(x)), self.eps)
        x = x / xp.maximum(xp.sqrt(xp.sum(x * x)), 1)
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x


def muon(
    lr: LearningRate = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    maximize: bool = False,
) -> Rule:
    """Muon (Jordan and others, 2024): steps along the orthogonalised momentum of each matrix.

    It iterates in the parameter's dtype, float32 at least, where PyTorch uses bfloat16.
    """
    return Muon(
        *base_fields(lr, weight_decay, maximize, decoupled=True),
        fraction("momentum", momentum),
        bool(nesterov),
        tuple(number("A coefficient", c) for c in sequence("ns_coefficients", ns_coefficients, 3)),
        bounded("eps", eps),
        count("ns_steps", ns_steps),
        one_of("adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw")),
    )
