"""The kind of primitive that special functions are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

from xpgrad.core.backend import Backend, Native
from xpgrad.core.dtypes import float64
from xpgrad.core.errors import TraceError, located
from xpgrad.core.values import PRIMITIVES, Value, literal
from xpgrad.ops.elementwise import Elementwise, Partial, select


class Special(Elementwise):
    """A function of float64 operands that the standard lacks.

    `algorithm(xp, *operands)` computes it on native arrays of one shape. Its `xp` has the other
    special functions too, so a backend that supplies one speeds up those that are built on it.
    Compiled code for one element has about `work` instructions.
    """

    def __init__(
        self,
        name: str,
        algorithm: Callable[..., Native],
        *partials: Partial,
        fuses: bool = False,
        work: int = 200,
    ) -> None:
        super().__init__(name, *partials, fuses=fuses)
        self.algorithm, self.work = algorithm, work

    def _impl(self, lib: Backend, *operands: Native) -> Native:
        return self.algorithm(_Namespace(lib), *lib.xp.broadcast_arrays(*operands))


class Iterative(Special):
    """One that takes a series, a continued fraction or Newton's method until it converges."""

    def __init__(self, name: str, algorithm: Callable[..., Native], *partials: Partial) -> None:
        super().__init__(name, algorithm, *partials, work=1200)


class InMathLibrary(Special):
    """One that C's math library has, for float32 as well. So compiled loops compute it."""

    def __init__(self, name: str, algorithm: Callable[..., Native], slope: Partial) -> None:
        super().__init__(name, algorithm, slope, fuses=True, work=10)

    def _impl(self, lib: Backend, *operands: Native) -> Native:
        (x,) = operands
        wide = lib.xp.astype(x, lib.dtype(float64), copy=False)
        return lib.xp.astype(super()._impl(lib, wide), x.dtype, copy=False)


class _Namespace:
    def __init__(self, lib: Backend) -> None:
        self._lib = lib

    def __getattr__(self, name: str) -> Any:
        op = PRIMITIVES.get(name)
        if isinstance(op, Special):
            return lambda *operands: self._lib.run(op, operands, {})
        return getattr(self._lib.xp, name)


def within(domain: Value, x: Value) -> Value:
    """`x` where `domain` holds. Elsewhere it is NaN, and so is its derivative."""
    return x * select(domain, literal(1, x.dtype), math.nan)


def is_shape(a: Value) -> Value:
    """Whether it can be the shape parameter of a distribution."""
    return (a > 0) & (a < math.inf)


def is_probability(p: Value) -> Value:
    return (p >= 0) & (p <= 1)


def unknown(what: str) -> Partial:
    """A partial derivative that has no closed form. Asking for it raises."""

    def refuse(*known: Value) -> NoReturn:
        repair = "To hold it fixed, pass it through xg.stop_gradient."
        raise TraceError(located(f"There is no derivative by {what}", repair))

    return refuse
