"""Activations as functions.

At a kink each has PyTorch's derivative. At an infinity it has its limit, and so do its derivatives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpgrad import xp
from xpgrad._validation import not_flag, one_of
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.nn.functional.inplace import inplace_entry
from xpgrad.nn.functional.operands import mul_no_nan, on_device_of, upcast
from xpgrad.ops import activations, elementwise, gaussian, softmax as composites
from xpgrad.transforms.range_checks import demand
from xpgrad.xp.operands import normalize_axis

_GELUS = {"none": gaussian.gelu, "tanh": activations.gelu_tanh}
#: With these SELU keeps a mean of 0 and a variance of 1 (Klambauer and others, 2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _formula(name: str, input: Any, formula: Callable[[Array], Array]) -> Array:
    x, dtype = upcast(name, input)
    return xp.astype(formula(x), dtype)


def _primitive(name: str, input: Any, op: Callable[[Value], Value]) -> Array:
    return _formula(name, input, lambda x: Array(op(x._read())))


# Piecewise linear. The comparisons are written so that NaN passes through.


@inplace_entry
def relu(input: Any, inplace: bool = False) -> Array:
    """`max(x, 0)`, whose derivative at 0 is 0."""
    x = xp.asarray(input)
    return Array(elementwise.relu(x._read())) if dtypes.kind(x.dtype) == "f" else xp.maximum(x, 0)


def _clamped(x: Array, low: float, high: float) -> Array:
    """As `clip`, but its derivative on a bound is 0."""
    return xp.where(x <= low, low, xp.where(x >= high, high, x))


@inplace_entry
def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Array:
    """`x` kept between two bounds, on which the derivative is 0."""
    not_flag("min_val", min_val)
    demand(min_val <= max_val, "min_val must not exceed max_val", (min_val, max_val))
    return _formula("hardtanh", input, lambda x: _clamped(x, min_val, max_val))


@inplace_entry
def relu6(input: Any, inplace: bool = False) -> Array:
    """`hardtanh` between 0 and 6."""
    return _formula("relu6", input, lambda x: _clamped(x, 0, 6))


def _ramp(x: Array) -> Array:
    return (_clamped(x, -3, 3) + 3) / 6


@inplace_entry
def hardsigmoid(input: Any, inplace: bool = False) -> Array:
    """Linear from 0 at -3 to 1 at 3, and constant beyond."""
    return _formula("hardsigmoid", input, _ramp)


@inplace_entry
def hardswish(input: Any, inplace: bool = False) -> Array:
    """`x * hardsigmoid(x)`."""
    return _formula("hardswish", input, lambda x: mul_no_nan(x, _ramp(x)))


def _leaky(x: Array, slope: Any) -> Array:
    return xp.where(x <= 0, mul_no_nan(x, slope), x)


@inplace_entry
def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    not_flag("negative_slope", negative_slope)
    return _formula("leaky_relu", input, lambda x: _leaky(x, negative_slope))


@entry
def prelu(input: Any, weight: Any) -> Array:
    """`leaky_relu` with an array for its slope: one number, or one for each channel on axis 1."""
    x, dtype = upcast("prelu", input)
    slopes = on_device_of("prelu", x, "a weight", weight)
    channels = x.shape[1] if x.ndim > 1 else 1
    if slopes.shape not in ((), (1,), (channels,)):
        problem = f"prelu needs 1 or {channels} slopes for the shape {x.shape}, got {slopes.shape}"
        raise ValueError(located(problem))
    shape = () if slopes.size == 1 else (channels, *[1] * (x.ndim - 2))
    return xp.astype(_leaky(x, xp.reshape(slopes, shape)), xp.result_type(dtype, slopes))


@inplace_entry
def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Array:
    """`x` where it exceeds `threshold`, and `value` elsewhere."""
    return _formula("threshold", input, lambda x: xp.where(x <= threshold, value, x))


@entry
def hardshrink(input: Any, lambd: float = 0.5) -> Array:
    """0 within `lambd` of zero, and `x` beyond."""
    return _formula("hardshrink", input, lambda x: xp.where(abs(x) <= lambd, 0, x))


@entry
def softshrink(input: Any, lambd: float = 0.5) -> Array:
    """`x` moved towards zero by `lambd`, and no further than that."""
    demand(lambd >= 0, "lambd must not be negative", lambd)
    return _formula("softshrink", input, lambda x: x - xp.clip(x, -lambd, lambd))


# Smooth


@entry
def sigmoid(input: Any) -> Array:
    """`1 / (1 + exp(-x))`."""
    x = xp.asarray(input)
    return Array(elementwise.sigmoid(xp.astype(x, xp.result_type(x, 1.0))._read()))


@entry
def logsigmoid(input: Any) -> Array:
    """The logarithm of `sigmoid`, without its underflow."""
    return _primitive("logsigmoid", input, lambda x: -activations.softplus(-x))


@entry
def tanh(input: Any) -> Array:
    """The hyperbolic tangent."""
    return xp.tanh(input)


@entry
def tanhshrink(input: Any) -> Array:
    """`x - tanh(x)`."""
    return _primitive("tanhshrink", input, activations.tanhshrink)


@entry
def softsign(input: Any) -> Array:
    """`x / (1 + abs(x))`."""
    return _primitive("softsign", input, activations.softsign)


@entry
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and just `x` where `beta * x` exceeds `threshold`."""
    x, dtype = upcast("softplus", input)
    scaled = x * beta
    smooth = Array(activations.softplus(scaled._read())) / beta
    return xp.astype(xp.where(scaled > threshold, x, smooth), dtype)


def _exponential(x: Array, alpha: float, exponent: Array) -> Array:
    return xp.where(x <= 0, alpha * xp.expm1(exponent), x)


@inplace_entry
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    not_flag("alpha", alpha)
    return _formula("elu", input, lambda x: _exponential(x, alpha, x))


@inplace_entry
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    demand(not_flag("alpha", alpha) != 0, "alpha must not be zero", alpha)
    return _formula("celu", input, lambda x: _exponential(x, alpha, x / alpha))


@inplace_entry
def selu(input: Any, inplace: bool = False) -> Array:
    """`elu`, scaled to keep a mean of 0 and a variance of 1."""
    return _formula("selu", input, lambda x: _SELU_SCALE * _exponential(x, _SELU_ALPHA, x))


@entry
def gelu(input: Any, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    return _primitive("gelu", input, _GELUS[one_of("approximate", approximate, _GELUS)])


@inplace_entry
def silu(input: Any, inplace: bool = False) -> Array:
    """`x * sigmoid(x)`, also known as swish."""
    return _primitive("silu", input, activations.silu)


@inplace_entry
def mish(input: Any, inplace: bool = False) -> Array:
    """`x * tanh(softplus(x))`."""
    return _primitive("mish", input, activations.mish)


# Along an axis


def _along(name: str, input: Any, dim: int, op: Callable[[Value, int], Value]) -> Array:
    return _primitive(name, input, lambda x: op(x, normalize_axis(dim, x.ndim)))


@entry
def glu(input: Any, dim: int = -1) -> Array:
    """The first half of `x` along `dim`, times the sigmoid of the second."""
    x, dtype = upcast("glu", input)
    axis = normalize_axis(dim, x.ndim)
    half, is_odd = divmod(x.shape[axis], 2)
    if is_odd:
        raise ValueError(located(f"glu needs an even size along axis {axis}, got {x.shape}"))
    before = (slice(None),) * axis
    halves = (x[(*before, part)]._read() for part in (slice(half), slice(half, None)))
    return xp.astype(Array(activations.gate(*halves)), dtype)


@entry
def softmax(input: Any, dim: int = -1) -> Array:
    """`exp(x)`, scaled to sum to one along `dim`."""
    return _along("softmax", input, dim, composites.softmax)


@entry
def softmin(input: Any, dim: int = -1) -> Array:
    """`softmax(-x)`."""
    return _along("softmin", input, dim, lambda x, axis: composites.softmax(-x, axis))


@entry
def log_softmax(input: Any, dim: int = -1) -> Array:
    """The logarithm of `softmax`, without its overflow."""
    return _along("log_softmax", input, dim, composites.log_softmax)
