"""Activations, as functions and as layers."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.nn.module import Module
from xpgrad.ops import elementwise
from xpgrad.ops.softmax import log_softmax as _log_softmax
from xpgrad.xp._operands import one_axis


def _floating(x: Any) -> Array:
    return xp.astype(x, xp.result_type(x, 1.0))


@entry
def relu(input: Any) -> Array:
    """`max(x, 0)`, whose derivative at 0 is 0."""
    x = xp.asarray(input)
    return Array(elementwise.relu(x._read())) if dtypes.kind(x.dtype) == "f" else xp.maximum(x, 0)


@entry
def sigmoid(input: Any) -> Array:
    """`1 / (1 + exp(-x))`."""
    return Array(elementwise.sigmoid(_floating(input)._read()))


@entry
def tanh(input: Any) -> Array:
    """The hyperbolic tangent."""
    return xp.tanh(input)


@entry
def log_softmax(input: Any, dim: int = -1) -> Array:
    """The logarithm of `softmax`, without its overflow."""
    x = _floating(input)
    return Array(_log_softmax(x._read(), one_axis(dim, x.ndim)))


@entry
def softmax(input: Any, dim: int = -1) -> Array:
    """`exp(x)`, scaled to sum to one along `dim`."""
    return xp.exp(log_softmax(input, dim))


class ReLU(Module):
    """`relu` as a layer."""

    def forward(self, x: Array) -> Any:
        return relu(x)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, x: Array) -> Any:
        return sigmoid(x)


class Tanh(Module):
    """`tanh` as a layer."""

    def forward(self, x: Array) -> Any:
        return tanh(x)


__all__ = ["ReLU", "Sigmoid", "Tanh", "log_softmax", "relu", "sigmoid", "softmax", "tanh"]
