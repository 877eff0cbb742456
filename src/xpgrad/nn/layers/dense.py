"""The fully connected layers."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core.array import Array
from xpgrad.core.tree.cells import Param
from xpgrad.nn import init
from xpgrad.nn.functional.dense import bilinear, linear
from xpgrad.nn.module import Module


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
