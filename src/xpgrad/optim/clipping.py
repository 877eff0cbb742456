"""Rules that limit gradients, to be chained before one that descends."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.optim.formula import from_parts, is_complex
from xpgrad.optim.rule import Named, NamedRule, Rule, as_dtype
from xpgrad.settings import positive


@dataclass(frozen=True)
class ClipByGlobalNorm(NamedRule):
    max_norm: float
    norm_type: float

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        # Exploding gradients are what this is for, and their squares overflow float32.
        sizes = [
            as_dtype(xp.abs(grad) if is_complex(grad) else grad, xp.float64)
            for grad in grads.values()
            if grad.size
        ]
        if not sizes:
            return grads, state
        factor = xp.minimum(self.max_norm / (self._norm(sizes) + 1e-6), 1)
        return {name: as_dtype(factor, g.dtype) * g for name, g in grads.items()}, state

    def _norm(self, arrays: list[Array]) -> Array:
        if self.norm_type == math.inf:
            return functools.reduce(xp.maximum, (xp.max(xp.abs(x)) for x in arrays))
        powers = (x * x if self.norm_type == 2 else xp.abs(x) ** self.norm_type for x in arrays)
        return functools.reduce(xp.add, map(xp.sum, powers)) ** (1 / self.norm_type)


def clip_by_global_norm(max_norm: float, norm_type: float = 2.0) -> Rule:
    """Scales all gradients alike so that their joint norm is at most `max_norm`.

    It gives the results of PyTorch's `clip_grad_norm_`, which adds 1e-6 to the norm.
    """
    order = float(positive("norm_type", norm_type))
    # An int stays static when the rule is an argument of `jit`.
    order = int(order) if order.is_integer() else order
    return ClipByGlobalNorm(positive("max_norm", max_norm), order)


@dataclass(frozen=True)
class ClipByValue(NamedRule):
    clip_value: float

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        return {name: self._clipped(grad) for name, grad in grads.items()}, state

    def _clipped(self, x: Array) -> Array:
        if is_complex(x):
            return from_parts(self._clipped(xp.real(x)), self._clipped(xp.imag(x)))
        return xp.clip(x, -self.clip_value, self.clip_value)


def clip_by_value(clip_value: float) -> Rule:
    """Clips each element of each gradient, or each part of a complex one, to ±`clip_value`."""
    return ClipByValue(positive("clip_value", clip_value))
