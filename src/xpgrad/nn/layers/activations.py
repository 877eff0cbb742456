"""Activations as layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from xpgrad import xp
from xpgrad._validation import count
from xpgrad.core.array import Array
from xpgrad.core.tree.cells import Param
from xpgrad.nn import functional as F
from xpgrad.nn.init import constant
from xpgrad.nn.module import Module


class _FunctionLayer(Module):
    """Calls `function` on the input, with the attributes that are named as its other parameters."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[list[str]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function, cls._options = function, list(inspect.signature(function).parameters)[1:]

    def forward(self, input: Array) -> Any:
        cls, arguments = type(self), [input]
        for name in cls._options:  # A comprehension would cost a call.
            arguments.append(getattr(self, name))
        return cls._function(*arguments)


class InPlaceLayer(_FunctionLayer):
    """A layer that takes `inplace`."""

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        if inplace:  # Set only if true, so that the layer's repr leaves it out.
            self.inplace = inplace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `Module.__call__` copies its arguments, so `forward` would overwrite a copy.
        return (self.forward if self.inplace else super().__call__)(*args, **kwargs)


class ReLU(InPlaceLayer, function=F.relu):
    """`relu` as a layer."""


class ReLU6(InPlaceLayer, function=F.relu6):
    """`relu6` as a layer."""


class Hardtanh(InPlaceLayer, function=F.hardtanh):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val


class Hardsigmoid(InPlaceLayer, function=F.hardsigmoid):
    """`hardsigmoid` as a layer."""


class Hardswish(InPlaceLayer, function=F.hardswish):
    """`hardswish` as a layer."""


class LeakyReLU(InPlaceLayer, function=F.leaky_relu):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope


class PReLU(Module):
    """`prelu` with slopes that are trained: one, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = xp.float32
    ) -> None:
        self.num_parameters = count("num_parameters", num_parameters)
        self.weight = Param(constant(num_parameters, init, dtype=dtype))

    def forward(self, input: Array) -> Any:
        return F.prelu(xp.astype(input, self.weight.dtype), self.weight)


class Threshold(InPlaceLayer, function=F.threshold):
    """`threshold` as a layer."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.threshold, self.value = threshold, value


class Hardshrink(_FunctionLayer, function=F.hardshrink):
    """`hardshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd


class Softshrink(_FunctionLayer, function=F.softshrink):
    """`softshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd


class Sigmoid(_FunctionLayer, function=F.sigmoid):
    """`sigmoid` as a layer."""


class LogSigmoid(_FunctionLayer, function=F.logsigmoid):
    """`logsigmoid` as a layer."""


class Tanh(_FunctionLayer, function=F.tanh):
    """`tanh` as a layer."""


class Tanhshrink(_FunctionLayer, function=F.tanhshrink):
    """`tanhshrink` as a layer."""


class Softsign(_FunctionLayer, function=F.softsign):
    """`softsign` as a layer."""


class Softplus(_FunctionLayer, function=F.softplus):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold


class ELU(InPlaceLayer, function=F.elu):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha


class CELU(InPlaceLayer, function=F.celu):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha


class SELU(InPlaceLayer, function=F.selu):
    """`selu` as a layer."""


class GELU(_FunctionLayer, function=F.gelu):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate


class SiLU(InPlaceLayer, function=F.silu):
    """`silu` as a layer."""


class Mish(InPlaceLayer, function=F.mish):
    """`mish` as a layer."""


class _AlongAxis(_FunctionLayer):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim


class GLU(_AlongAxis, function=F.glu):
    """`glu` as a layer."""


class Softmax(_AlongAxis, function=F.softmax):
    """`softmax` as a layer."""


class Softmin(_AlongAxis, function=F.softmin):
    """`softmin` as a layer."""


class LogSoftmax(_AlongAxis, function=F.log_softmax):
    """`log_softmax` as a layer."""
