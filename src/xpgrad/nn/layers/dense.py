"""The fully connected layers."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core.array import Array
from xpgrad.core.dtypes import Shape
from xpgrad.core.tree.cells import Param
from xpgrad.nn import functional as F, init
from xpgrad.nn.module import Module


def uniform_param(shape: int | Shape, bound: float, dtype: Any) -> Param:
    return Param(init.uniform(shape, -bound, bound, dtype=dtype))


class Linear(Module):
    """`x @ weight.mT + bias`, with a weight of shape (out_features, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = xp.float32
    ) -> None:
        self.in_features = count("in_features", in_features)
        self.out_features = count("out_features", out_features)
        bound = in_features**-0.5 if in_features > 0 else 0.0
        self.weight = uniform_param((out_features, in_features), bound, dtype)
        self.bias = uniform_param(out_features, bound, dtype) if bias else None

    def forward(self, input: Array) -> Any:
        return F.linear(xp.astype(input, self.weight.dtype), self.weight, self.bias)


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
        self.weight = uniform_param(shape, bound, dtype)
        self.bias = uniform_param(out_features, bound, dtype) if bias else None

    def forward(self, input1: Array, input2: Array) -> Any:
        a, b = (xp.astype(x, self.weight.dtype) for x in (input1, input2))
        return F.bilinear(a, b, self.weight, self.bias)
