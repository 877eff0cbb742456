"""The fully connected layers."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Param
from xpgrad.nn import init
from xpgrad.nn._operands import beside
from xpgrad.nn.module import Module


@entry
def linear(input: Any, weight: Any, bias: Any = None) -> Array:
    """`input @ weight.mT + bias`."""
    x = xp.asarray(input)
    w = beside("linear", x, "a weight", weight)
    if not w.ndim:
        raise ValueError(located("linear needs a weight of shape (out, in) or (in,), got ()"))
    if x.shape[-1:] != w.shape[-1:]:
        problem = f"linear needs {w.shape[-1]} features in the last axis, got {x.shape}"
        raise ValueError(located(problem))
    product = x @ (w if w.ndim == 1 else w.mT)
    return xp.asarray(product if bias is None else product + bias)


class Linear(Module):
    """`x @ weight.mT + bias`, with a weight of shape (out_features, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = xp.float32
    ) -> None:
        self.in_features = count("in_features", in_features)
        self.out_features = count("out_features", out_features)
        bound = in_features**-0.5 if in_features > 0 else 0.0
        self.weight = Param(init.uniform((out_features, in_features), -bound, bound, dtype=dtype))
        self.bias = Param(init.uniform(out_features, -bound, bound, dtype=dtype)) if bias else None

    def forward(self, input: Array) -> Any:
        return linear(xp.astype(input, self.weight.dtype), self.weight, self.bias)


@entry
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Array:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    a = xp.asarray(input1)
    b, w = beside("bilinear", a, "another", input2), beside("bilinear", a, "a weight", weight)
    if w.ndim != 3 or a.shape[:-1] != b.shape[:-1] or a.shape[-1:] + b.shape[-1:] != w.shape[1:]:
        problem = (
            "bilinear needs the shapes (..., m), (..., n) and a weight of (k, m, n), "
            f"got {a.shape}, {b.shape} and {w.shape}"
        )
        raise ValueError(located(problem))
    outputs, first, second = w.shape
    halfway = linear(b, xp.reshape(w, (outputs * first, second)))
    forms = xp.reshape(halfway, (*a.shape[:-1], outputs, first)) * a[..., None, :]
    return xp.sum(forms, axis=-1) if bias is None else xp.sum(forms, axis=-1) + bias


class Bilinear(Module):
    """`bilinear`, with a weight of shape (out_features, in1_features, in2_features)."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: Any = xp.float32,
    ) -> None:
        self.in1_features = count("in1_features", in1_features, least=1)
        self.in2_features = count("in2_features", in2_features)
        self.out_features = count("out_features", out_features)
        shape, bound = (out_features, in1_features, in2_features), in1_features**-0.5
        self.weight = Param(init.uniform(shape, -bound, bound, dtype=dtype))
        self.bias = Param(init.uniform(out_features, -bound, bound, dtype=dtype)) if bias else None

    def forward(self, input1: Array, input2: Array) -> Any:
        a, b = (xp.astype(x, self.weight.dtype) for x in (input1, input2))
        return bilinear(a, b, self.weight, self.bias)
