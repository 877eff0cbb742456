"""Smooth activations. Each is one primitive, so its backward pass keeps the input alone.

Where a gate has all but closed, it underflows before its product with the input does. So the input
is multiplied twice by the root of the gate.
"""

from __future__ import annotations

import math
from typing import Any

from xpgrad.core.values import Value, literal
from xpgrad.ops.elementwise import (
    Elementwise,
    absolute,
    logaddexp,
    mul_no_nan,
    sech,
    select,
    sigmoid,
    tanh,
)
from xpgrad.ops.intrinsics import WithIntrinsics, size_up_to
from xpgrad.ops.special.numerics import polynomial

# An input times a sigmoid


def _gate(xp: Any, x: Any, logit: Any) -> Any:
    root = xp.exp(xp.relu(-logit) * -0.5)
    return x * root * root / (1 + xp.exp(-xp.abs(logit)))


def _times_sigmoid_slope(x: Value, logit: Value) -> Value:
    root = sech(logit * 0.5) * 0.5
    return mul_no_nan(x, root) * root


#: `x * sigmoid(logit)`.
gate = WithIntrinsics(
    "gate",
    lambda x, logit, y: sigmoid(logit),
    lambda x, logit, y: _times_sigmoid_slope(x, logit),
    definition=_gate,
)


def _self_gated(
    name: str, linear: float, cubic: float, ends: tuple[float, float]
) -> WithIntrinsics:
    """`x * sigmoid(linear * x + cubic * x**3)`, which is `x` more than its value at `-x`.

    At the `ends`, for float32 and for float64, its tail has underflowed and the root has not.
    """

    def odd(xp: Any, x: Any, first: float, third: float) -> Any:
        return x * (xp.multiply_add(x * x, third, first) if third else first)

    def size_and_root(xp: Any, x: Any) -> tuple[Any, Any]:
        size = size_up_to(xp, x, ends[x.dtype == xp.float64])
        return size, xp.exp_in_range(odd(xp, size, -linear / 2, -cubic / 2))

    def value(xp: Any, x: Any) -> Any:
        size, root = size_and_root(xp, x)
        tail = xp.divide_near_one(size * root * root, xp.multiply_add(root, root, 1))
        return xp.relu(x) - tail

    def slope(xp: Any, x: Any) -> Any:
        size, root = size_and_root(xp, x)
        share = xp.divide_near_one(root, xp.multiply_add(root, root, 1))
        left = xp.multiply_add(root, root, 1 - odd(xp, size, linear, 3 * cubic)) * share * share
        return xp.where(x < 0, left, 1 - left)

    def curvature(x: Value, y: Value) -> Value:
        square = cubic * (x * x) if cubic else 0
        logit, rate = x * (linear + square), linear + 3 * square
        bracket = 2 * rate + 6 * square - x * rate * rate * tanh(logit * 0.5)
        return _times_sigmoid_slope(bracket, logit)

    derivative = WithIntrinsics(f"{name}_slope", curvature, definition=slope)
    return WithIntrinsics(name, lambda x, y: derivative(x), definition=value)


_TANH_SLOPE = math.sqrt(8 / math.pi)
silu = _self_gated("silu", 1, 0, ends=(150.0, 1000.0))
gelu_tanh = _self_gated("gelu_tanh", _TANH_SLOPE, 0.044715 * _TANH_SLOPE, ends=(12.0, 25.0))

# Softplus and mish


def softplus(x: Value) -> Value:
    return logaddexp(x, literal(0, x.dtype))


#: Below the first, mish is zero in every dtype. Above the second it is `x` to the last digit, and
#: up to there float32 holds exp(4x).
_SHUT, _OPEN = -2000.0, 21.0


def _mish(xp: Any, x: Any) -> Any:
    """Its gate is a rational function of exp(x)."""
    x = xp.where(x < _SHUT, _SHUT, x)
    root = xp.exp(x * 0.5)
    e = root * root
    return xp.where(x > _OPEN, x, x * ((e + 2) / (e * (e + 2) + 2)) * root * root)


def _mish_slope(xp: Any, x: Any) -> Any:
    inner = xp.where(x < _SHUT, _SHUT, x)
    root = xp.exp(inner * 0.5)
    e = root * root
    above, below = 4 * (inner + 1) * (1 + e) + e * (2 + e * (4 + e)), e * (e + 2) + 2
    return xp.where(x > _OPEN, 1.0, above / (below * below) * root * root)


def _mish_curvature(x: Value, y: Value) -> Value:
    inner = softplus(x)
    bracket, root = 2 + x * (sigmoid(-x) - 2 * tanh(inner) * sigmoid(x)), sech(inner)
    return select(absolute(x) > -_SHUT, 0, gate(bracket * root * root, x))


mish_slope = Elementwise("mish_slope", _mish_curvature, definition=_mish_slope)
mish = Elementwise("mish", lambda x, y: mish_slope(x), definition=_mish)

# Others

#: The series of (x cosh x - sinh x) / x³ in x², as far as it counts for |x| up to 1.5.
_SHRUNK = [2 * k / math.factorial(2 * k + 1) for k in range(1, 12)]


def _tanhshrink(xp: Any, x: Any) -> Any:
    near_zero = x * (x * x * polynomial(x * x, _SHRUNK)) / xp.cosh(x)
    return xp.where(xp.abs(x) < 1.5, near_zero, x - xp.tanh(x))


tanhshrink = Elementwise("tanhshrink", lambda x, y: (t := tanh(x)) * t, definition=_tanhshrink)
softsign = Elementwise(
    "softsign",
    lambda x, y: (1 / (1 + absolute(x))) ** 2,
    definition=lambda xp, x: xp.where(xp.abs(x) == math.inf, xp.sign(x), x / (1 + xp.abs(x))),
)
