"""Elementwise primitives whose definitions use intrinsics beyond the array API."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from xpgrad.core.backend import Backend, Native
from xpgrad.ops.elementwise import Elementwise, relu


class WithIntrinsics(Elementwise):
    """Its definition may also call the methods of `_Namespace`, which the compiler has too."""

    def _impl(self, lib: Backend, *operands: Native) -> Native:
        assert self.definition is not None
        return self.definition(_Namespace(lib), *operands)


class _Namespace:
    def __init__(self, lib: Backend) -> None:
        self._lib = lib

    def relu(self, x: Native) -> Native:
        """In NumPy, a `where` on random signs takes ten times as long."""
        return self._lib.run(relu, [x], {})

    def divide_near_one(self, a: Native, b: Native) -> Native:
        """By a number from 1 to 2, for which a GPU has a short way."""
        return a / b

    def exp_in_range(self, x: Native) -> Native:
        """An exponential that is known to be a normal number or NaN, and so needs no checks."""
        return self._lib.xp.exp(x)

    def multiply_add(self, a: Native, b: Native, c: Native) -> Native:
        return a * b + c

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lib.xp, name)


def size_up_to(xp: Any, x: Any, limit: float) -> Any:
    """`min(abs(x), limit)`. NaN stays."""
    size = xp.abs(x)
    return xp.where(size > limit, limit, size)


def horner(xp: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """A polynomial, with the constant term first."""
    return reduce(lambda total, term: xp.multiply_add(total, x, term), reversed(coefficients))
