"""Primitives that are linear, and so get both modes of derivative from their transpose."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

from xpgrad.core import dtypes
from xpgrad.core.backend import Implementation
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import PRIMITIVES, Derivatives, OwnParams, Value, Values, literal


def full(shape: Shape, number: complex, dtype: DType, device: Device) -> Value:
    """A constant array, which takes no memory until something is computed from it."""
    value: Value = literal(number, dtype)
    if value.device is not device:
        value = PRIMITIVES["transfer"](value, device=device)
    return PRIMITIVES["broadcast"](value, shape=shape) if shape else value


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype, x.device)


def with_batch_dim(x: Value, size: int) -> Value:
    """Broadcasts `x` along a new leading batch dimension."""
    return PRIMITIVES["broadcast"](x, shape=(size, *x.shape))


def after_batch_dim(axes: Sequence[int]) -> tuple[int, ...]:
    """Shifts `axes` past a leading batch dimension."""
    return tuple(axis + 1 for axis in axes)


def add_tangents(tangents: Iterable[Value | None]) -> Value | None:
    """The sum of tangents, where None stands for zero."""
    terms = list(filter(None, tangents))
    return reduce(add, terms) if terms else None


class LinearOp(Primitive):
    """Linear in all its floating operands together.

    `transpose(index, *operands, **params)` gives the pullback to one operand.
    """

    def __init__(
        self,
        name: str,
        abstract_eval: Callable[..., tuple[Shape, DType]],
        impl: Implementation,
        transpose: Callable[..., Pullback],
        batch: Callable[..., Value] | None = None,
    ) -> None:
        super().__init__(name, abstract_eval, impl, batch)
        self.transpose = transpose

    def jvp(
        self, tangents: Derivatives, out: Value, args: Values, params: OwnParams
    ) -> Value | None:
        operands = [
            (tangent or zeros_like(arg)) if dtypes.is_inexact(arg.dtype) else arg
            for arg, tangent in zip(args, tangents)
        ]
        return self(*operands, **params)

    def vjp(self, index: int, out: Value, args: Values, params: OwnParams) -> Pullback:
        return self.transpose(index, *args, **params)


class Movement(LinearOp):
    """It moves elements and computes nothing, so it works on every dtype as it is."""

    computes = False


class BilinearOp(LinearOp):
    """Linear in each operand while the other is held fixed."""

    def jvp(
        self, tangents: Derivatives, out: Value, args: Values, params: OwnParams
    ) -> Value | None:
        return add_tangents(
            t and self(*args[:n], t, *args[n + 1 :], **params) for n, t in enumerate(tangents)
        )
