"""Smooth activations. Each is one primitive, so its backward pass keeps the input alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import Elementwise, absolute, exp, logaddexp, scale, sigmoid, tanh
from xpgrad.ops.special import erf
from xpgrad.ops.special.numerics import polynomial

_ROOT_HALF = math.sqrt(0.5)
#: The normal tail beyond x is t·P(t)·exp(-x²/2), where t = 3 / (3 + x). P is a least-squares fit,
#: within 7e-8 relative as far as float32 reaches.
_TAIL = (
    *(0.132956129, 0.13355589, 0.112534883, 0.11955747, -0.0527943309),
    *(0.218537374, -0.271297472, 0.129794401, -0.0228443301),
)
#: GELU's tanh form is x·sigmoid(ax + bx³).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _compiled_cdf(m: Any, x: Any) -> Any:
    """The normal distribution function. In float32 it has a shorter way than through `erfc`."""
    if x.dtype is not dtypes.float32:
        return m.erfc(x * -_ROOT_HALF) * 0.5
    t = 3 / (3 + m.abs(x))
    tail = t * polynomial(t, _TAIL) * m.exp(x * x * -0.5)
    return m.where(x < 0, tail, 1 - tail)


def _eager_cdf(lib: Any, x: Any) -> Any:
    wide = lib.xp.astype(x, lib.dtype(dtypes.float64), copy=False)
    return lib.xp.astype(lib.run(erf.erfc, [wide * -_ROOT_HALF], {}) * 0.5, x.dtype, copy=False)


def _gated(xp: Any, x: Any, gate: Any) -> Any:
    """`x * gate`, for a gate that closes faster than `x` goes to minus infinity."""
    return xp.where(gate == 0, 0.0, x * gate)


class _OfNormalCdf(Elementwise):
    """`formula(xp, x, cdf)`, where the distribution function comes from the quickest source."""

    def __init__(
        self, name: str, derivative: Callable[..., Value], formula: Callable[..., Any]
    ) -> None:
        super().__init__(
            name, derivative, definition=lambda m, x: formula(m, x, _compiled_cdf(m, x))
        )
        self._formula = formula

    def _standard(self, lib: Any, *operands: Any) -> Any:
        return self._formula(lib.xp, *operands, _eager_cdf(lib, *operands))


def _density(x: Value) -> Value:
    return exp(x * x * -0.5) * math.sqrt(0.5 / math.pi)


normal_cdf = _OfNormalCdf("normal_cdf", lambda x, y: _density(x), lambda xp, x, cdf: cdf)
gelu = _OfNormalCdf("gelu", lambda x, y: normal_cdf(x) + scale(x, _density(x)), _gated)


def _slope_of_gated(logit: Value, x_times_its_slope: Value) -> Value:
    """The derivative of `x * sigmoid(logit)`."""
    gate = sigmoid(logit)
    return gate + scale(x_times_its_slope, gate * (1 - gate))


def _cubic(x: Any, times: float = 1) -> Any:
    return x * (_LINEAR + times * _CUBIC * (x * x))


gelu_tanh = Elementwise(
    "gelu_tanh",
    lambda x, y: _slope_of_gated(_cubic(x), _cubic(x, 3)),
    definition=lambda xp, x: _gated(xp, x, 1 / (1 + xp.exp(-_cubic(x)))),
)
silu = Elementwise(
    "silu",
    lambda x, y: _slope_of_gated(x, x),
    definition=lambda xp, x: _gated(xp, x, 1 / (1 + xp.exp(-x))),
)


def softplus(x: Value) -> Value:
    return logaddexp(x, literal(0, x.dtype))


def _mish_slope(x: Value, y: Value) -> Value:
    gate = tanh(softplus(x))
    return gate + scale(x, (1 - gate * gate) * sigmoid(x))


mish = Elementwise(
    "mish", _mish_slope, definition=lambda xp, x: _gated(xp, x, xp.tanh(xp.log1p(xp.exp(x))))
)
softsign = Elementwise(
    "softsign",
    lambda x, y: (1 / (1 + absolute(x))) ** 2,
    definition=lambda xp, x: xp.where(xp.abs(x) == math.inf, xp.sign(x), x / (1 + xp.abs(x))),
)
