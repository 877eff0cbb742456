"""Initial values for parameters, drawn from the implicit random stream.

Each takes a shape and returns an array, where its namesake in PyTorch fills a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xpgrad import random, xp
from xpgrad._validation import one_of
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.context import context
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import located
from xpgrad.core.public import publish
from xpgrad.jit import jit
from xpgrad.transforms.range_checks import demand
from xpgrad.xp.operands import as_shape

__all__ = [
    "calculate_gain",
    "constant",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_LINEAR = ("linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = {**dict.fromkeys((*_LINEAR, "sigmoid"), 1.0), "tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}
#: From this many elements on, compiling a draw takes less time than it saves.
_WORTH_COMPILING = 2**20


def _shape(shape: Any) -> Shape:
    if getattr(shape, "shape", ()) and dtypes.is_inexact(xp.result_type(shape)):
        repair = "It returns an array: layer.weight.value = nn.init.normal(layer.weight.shape)"
        raise TypeError(located("An initialiser takes a shape, got an array to fill", repair))
    return as_shape(shape)


def _dtype(dtype: Any) -> DType:
    """Layers written for PyTorch pass None for the default."""
    return dtypes.float32 if dtype is None else dtypes.canonical(dtype)


def _drawn(distribution: Callable[..., Array], shape: Any, dtype: DType) -> Array:
    sizes = _shape(shape)

    def draw(key: Array) -> Array:
        return distribution(key, sizes, dtype)

    if math.prod(sizes) < _WORTH_COMPILING or context.level:
        return draw(random.next_key())
    return xp.asarray(jit(draw)(random.next_key()))


@entry
def uniform(shape: Any, a: float = 0.0, b: float = 1.0, *, dtype: Any = xp.float32) -> Array:
    """Uniform between `a` and `b`."""
    demand(a <= b, "a must not exceed b", (a, b))
    return xp.add(_drawn(random.uniform, shape, _dtype(dtype)) * (b - a), a)


@entry
def normal(shape: Any, mean: float = 0.0, std: float = 1.0, *, dtype: Any = xp.float32) -> Array:
    """Normal with the given mean and standard deviation."""
    demand(std >= 0, "std must not be negative", std)
    dtype = _dtype(dtype)
    wide = dtypes.widened(dtype)  # So that it is rounded once.
    return xp.astype(_drawn(random.normal, shape, wide) * std + mean, dtype)


@entry
def trunc_normal(
    shape: Any,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    dtype: Any = xp.float32,
) -> Array:
    """Normal, on condition that it lies between `a` and `b`. These are not in units of `std`."""
    if not (a < b and std > 0):
        problem = f"trunc_normal needs a < b and std > 0, got a={a}, b={b} and std={std}"
        raise ValueError(located(problem))
    # The distribution function is precise only in the lower tail, so the upper is mirrored.
    signed = -std if a > mean else std
    low, high = (math.erfc((mean - end) / signed / 2**0.5) / 2 for end in (a, b))
    standard = xp.special.ndtri(uniform(shape, dtype=xp.float64) * (high - low) + low)
    return xp.astype(xp.clip(standard * signed + mean, a, b), _dtype(dtype))


@entry
def zeros(shape: Any, *, dtype: Any = xp.float32) -> Array:
    """All zeros."""
    return xp.zeros(_shape(shape), dtype=_dtype(dtype))


@entry
def ones(shape: Any, *, dtype: Any = xp.float32) -> Array:
    """All ones."""
    return xp.ones(_shape(shape), dtype=_dtype(dtype))


@entry
def constant(shape: Any, val: float, *, dtype: Any = xp.float32) -> Array:
    """All `val`."""
    return xp.full(_shape(shape), val, dtype=_dtype(dtype))


def _matrix(name: str, shape: Any) -> tuple[int, int, int]:
    """The outputs and inputs of a weight, and the size of its kernel."""
    shape = _shape(shape)
    if len(shape) < 2:
        raise ValueError(located(f"{name} needs a shape of at least two axes, got {shape}"))
    return shape[0], shape[1], math.prod(shape[2:])


@entry
def eye(shape: Any, *, dtype: Any = xp.float32) -> Array:
    """A matrix with ones on its diagonal."""
    if len(shape := _shape(shape)) != 2:
        raise ValueError(located(f"eye needs a shape of two axes, got {shape}"))
    return xp.eye(*shape, dtype=_dtype(dtype))


@entry
def orthogonal(shape: Any, gain: float = 1.0, *, dtype: Any = xp.float32) -> Array:
    """Orthonormal rows, or columns if those are fewer, times `gain`. Later axes count as one."""
    rows, inputs, kernel = _matrix("orthogonal", shape)
    columns = inputs * kernel
    q, r = xp.linalg.qr(normal((max(rows, columns), min(rows, columns)), dtype=xp.float64))
    q = q * xp.sign(xp.linalg.diagonal(r))  # Or the factorisation would favour some directions.
    return xp.astype(xp.reshape(q if rows >= columns else q.mT, shape) * gain, _dtype(dtype))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight that makes up for an activation. `param` is `leaky_relu`'s slope."""
    if one_of("nonlinearity", nonlinearity, (*_GAINS, "leaky_relu")) in _GAINS:
        return _GAINS[nonlinearity]
    return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def _xavier_std(name: str, shape: Any, gain: float) -> float:
    outputs, inputs, kernel = _matrix(name, shape)
    return gain * math.sqrt(2 / max((outputs + inputs) * kernel, 1))


def xavier_uniform(shape: Any, gain: float = 1.0, *, dtype: Any = xp.float32) -> Any:
    """Uniform, with a variance of `gain**2` over the mean of the fan-in and the fan-out."""
    bound = 3**0.5 * _xavier_std("xavier_uniform", shape, gain)
    return uniform(shape, -bound, bound, dtype=dtype)


def xavier_normal(shape: Any, gain: float = 1.0, *, dtype: Any = xp.float32) -> Any:
    """Normal, with the variance of `xavier_uniform`."""
    return normal(shape, std=_xavier_std("xavier_normal", shape, gain), dtype=dtype)


def _kaiming_std(name: str, shape: Any, a: float, mode: str, nonlinearity: str) -> float:
    outputs, inputs, kernel = _matrix(name, shape)
    fans = {"fan_in": inputs * kernel, "fan_out": outputs * kernel}
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[one_of("mode", mode, fans)], 1))


def kaiming_uniform(
    shape: Any,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: Any = xp.float32,
) -> Any:
    """Uniform, with a variance of `calculate_gain(nonlinearity, a)**2` over the fan-in or -out."""
    bound = 3**0.5 * _kaiming_std("kaiming_uniform", shape, a, mode, nonlinearity)
    return uniform(shape, -bound, bound, dtype=dtype)


def kaiming_normal(
    shape: Any,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: Any = xp.float32,
) -> Any:
    """Normal, with the variance of `kaiming_uniform`."""
    std = _kaiming_std("kaiming_normal", shape, a, mode, nonlinearity)
    return normal(shape, std=std, dtype=dtype)


publish(globals())
