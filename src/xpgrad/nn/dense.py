"""The fully connected layer."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.cells import Param
from xpgrad.core.errors import located, mismatch
from xpgrad.nn import init
from xpgrad.nn.module import Module


@entry
def linear(input: Any, weight: Any, bias: Any = None) -> Array:
    """`input @ weight.mT + bias`."""
    x = xp.asarray(input)
    if x.device != weight.device:
        raise mismatch(f"linear got an input on {x.device} and a weight on {weight.device}", weight)
    if x.shape[-1:] != weight.shape[-1:]:
        problem = f"linear needs {weight.shape[-1]} features in the last axis, got {x.shape}"
        raise ValueError(located(problem))
    product = x @ weight.mT
    return xp.asarray(product if bias is None else product + bias)


class Linear(Module):
    """`x @ weight.mT + bias`, with a weight of shape (out_features, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = xp.float32
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        bound = in_features**-0.5 if in_features > 0 else 0.0
        self.weight = Param(init.uniform((out_features, in_features), -bound, bound, dtype=dtype))
        self.bias = Param(init.uniform(out_features, -bound, bound, dtype=dtype)) if bias else None

    def forward(self, x: Array) -> Any:
        return linear(xp.astype(x, self.weight.dtype), self.weight, self.bias)


__all__ = ["Linear", "linear"]
