"""Polynomials such as `prod`, whose derivatives of every order are two more primitives.

Each of those sees all the factors of its result at once, tangents and cotangents included, so it is
in range whenever its result is.
"""

from __future__ import annotations

from collections.abc import Callable

from xpgrad.core.backend import Implementation
from xpgrad.core.composite import Decomposition
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Derivatives, Params, Value, Values
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.linear import add_tangents


def without(args: Values, index: int, first: int) -> list[Value]:
    """The operands, less the one at `index` if it is among those from `first` on."""
    return [x for n, x in enumerate(args) if n < first or n != index]


class _Slope(Primitive):
    """A function at the first operand, differentiated along each of the others."""

    slope: Primitive
    gradient: Primitive

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        return add_tangents(
            t and self.slope(*without(args, n, 1), t) for n, t in enumerate(tangents)
        )

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        x, *directions = without(args, index, 1)
        return lambda g: conj(self.gradient(x, conj(g), *directions))


class _Gradient(Primitive):
    """The gradient at `x` of `sum(weights * slope(x, *directions))`, with nothing conjugated."""

    slope: Primitive

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value | None:
        def along(index: int, t: Value) -> Value:
            return self(args[0], t, *args[2:]) if index == 1 else self(*without(args, index, 2), t)

        return add_tangents([along(n, t) for n, t in enumerate(tangents) if t])

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        if index == 1:
            x, _, *directions = args
            return lambda g: conj(self.slope(x, *directions, conj(g)))
        return lambda g: conj(self(*without(args, index, 2), conj(g)))


def polynomial_primitive(
    name: str,
    abstract_eval: Callable[..., tuple[Shape, DType]],
    impl: Implementation,
    slope: Callable[..., Value],
    gradient: Callable[..., Value],
) -> Primitive:
    """A polynomial in the elements along the last axis.

    `slope(x, *directions)` and `gradient(x, weights, *directions)` compute its derivatives, by
    primitives that are never differentiated.
    """
    value = _Slope(name, abstract_eval, impl)
    forward = _Slope(f"{name}_slope", lambda x, *rest: abstract_eval(x), Decomposition(slope))
    back = _Gradient(
        f"{name}_gradient", lambda x, *rest: (x.shape, x.dtype), Decomposition(gradient)
    )
    value.slope = forward.slope = back.slope = forward
    value.gradient = forward.gradient = back
    return value
