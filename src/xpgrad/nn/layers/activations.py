"""Activations as layers."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core.array import Array
from xpgrad.core.tree.cells import Param
from xpgrad.nn import functional as F
from xpgrad.nn.init import constant
from xpgrad.nn.module import Module


class InPlaceLayer(Module):
    """A layer that takes `inplace`."""

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        if inplace:  # Set only if true, so that the layer's repr leaves it out.
            self.inplace = inplace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `Module.__call__` copies its arguments, so `forward` would overwrite a copy.
        return (self.forward if self.inplace else super().__call__)(*args, **kwargs)


class ReLU(InPlaceLayer):
    """`relu` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.relu(input, self.inplace)


class ReLU6(InPlaceLayer):
    """`relu6` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.relu6(input, self.inplace)


class Hardtanh(InPlaceLayer):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Array) -> Any:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Hardsigmoid(InPlaceLayer):
    """`hardsigmoid` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.hardsigmoid(input, self.inplace)


class Hardswish(InPlaceLayer):
    """`hardswish` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.hardswish(input, self.inplace)


class LeakyReLU(InPlaceLayer):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Array) -> Any:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    """`prelu` with slopes that are trained: one, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = xp.float32
    ) -> None:
        self.num_parameters = count("num_parameters", num_parameters)
        self.weight = Param(constant(num_parameters, init, dtype=dtype))

    def forward(self, input: Array) -> Any:
        return F.prelu(xp.astype(input, self.weight.dtype), self.weight)


class Threshold(InPlaceLayer):
    """`threshold` as a layer."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.threshold, self.value = threshold, value

    def forward(self, input: Array) -> Any:
        return F.threshold(input, self.threshold, self.value, self.inplace)


class Hardshrink(Module):
    """`hardshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: Array) -> Any:
        return F.hardshrink(input, self.lambd)


class Softshrink(Module):
    """`softshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: Array) -> Any:
        return F.softshrink(input, self.lambd)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.sigmoid(input)


class LogSigmoid(Module):
    """`logsigmoid` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.logsigmoid(input)


class Tanh(Module):
    """`tanh` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.tanh(input)


class Tanhshrink(Module):
    """`tanhshrink` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.tanhshrink(input)


class Softsign(Module):
    """`softsign` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.softsign(input)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Array) -> Any:
        return F.softplus(input, self.beta, self.threshold)


class ELU(InPlaceLayer):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Array) -> Any:
        return F.elu(input, self.alpha, self.inplace)


class CELU(InPlaceLayer):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Array) -> Any:
        return F.celu(input, self.alpha, self.inplace)


class SELU(InPlaceLayer):
    """`selu` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.selu(input, self.inplace)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Array) -> Any:
        return F.gelu(input, self.approximate)


class SiLU(InPlaceLayer):
    """`silu` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.silu(input, self.inplace)


class Mish(InPlaceLayer):
    """`mish` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.mish(input, self.inplace)


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim


class GLU(_AlongAxis):
    """`glu` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.glu(input, self.dim)


class Softmax(_AlongAxis):
    """`softmax` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.softmax(input, self.dim)


class Softmin(_AlongAxis):
    """`softmin` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.softmin(input, self.dim)


class LogSoftmax(_AlongAxis):
    """`log_softmax` as a layer."""

    def forward(self, input: Array) -> Any:
        return F.log_softmax(input, self.dim)
