"""Gradient clipping, to be chained before a rule such as `adam`."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

from xpgrad import xp
from xpgrad._validation import positive
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.optim.formula import from_parts, is_complex
from xpgrad.optim.rule import Named, NamedRule, Rule, as_dtype


def _largest(arrays: list[Array]) -> Array:
    return functools.reduce(xp.maximum, (xp.max(xp.abs(x)) for x in arrays))


@dataclass(frozen=True)
class ClipByGlobalNorm(NamedRule):
    max_norm: float
    norm_type: float

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        parts = [grad for grad in grads.values() if grad.size]
        if not parts:
            return grads, state
        # Exploding gradients are what this is for, and their squares overflow float32.
        sizes = [
            xp.abs(as_dtype(x, xp.complex128)) if is_complex(x) else as_dtype(x, xp.float64)
            for x in parts
        ]
        unit: Array | float = 1.0
        if self.norm_type > 4 or any(dtypes.real_of(x.dtype) is xp.float64 for x in parts):
            unit = xp.clip(xp.stop_gradient(_largest(sizes)), 1e-300, sys.float_info.max)
            sizes = [x / unit for x in sizes]
        # The factor can underflow where the clipped gradients do not, so its root is applied twice.
        root = xp.minimum(xp.sqrt(self.max_norm / (self._norm(sizes) + 1e-6 / unit)) / unit**0.5, 1)
        roots = {g.dtype: as_dtype(root, g.dtype) for g in grads.values()}
        return {name: g * roots[g.dtype] * roots[g.dtype] for name, g in grads.items()}, state

    def _norm(self, arrays: list[Array]) -> Array:
        if self.norm_type == math.inf:
            return _largest(arrays)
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
