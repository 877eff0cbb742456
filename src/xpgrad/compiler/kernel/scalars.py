"""Scalar expressions, from which the body of a loop is made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from xpgrad.compiler.kernel.buffers import parts_of
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.core.values import PRIMITIVES, QUIET

#: Functions that build an operation from simpler ones, by its name and its operands' dtype.
Expansions: TypeAlias = Mapping[tuple[str, DType], Callable[..., "Expr"]]

COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_number = attrgetter("number")


def _operator(name: str, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    if swap:
        return lambda self, other: self.math.apply(name, other, self)
    return lambda self, other: self.math.apply(name, self, other)


class Expr:
    """One value in the body of a loop. Python numbers mix with it and take its dtype."""

    def __init__(
        self, math: Math, op: str, dtype: DType, operands: tuple[Expr, ...], detail: Any
    ) -> None:
        self.math, self.op, self.dtype = math, op, dtype
        self.operands, self.detail = operands, detail
        self.number = len(math.scalars)

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.operands if self.op == "parts" else (self,)

    def __neg__(self) -> Expr:
        return self.math.apply("negative", self)

    def __invert__(self) -> Expr:
        return self.math.apply("bitwise_invert", self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")


class Math:
    """Makes the expressions of one loop, and merges equal ones.

    It has the standard's elementwise functions as attributes, so it can stand in for `xp`.
    """

    float64 = dtypes.float64

    def __init__(self, expansions: Expansions) -> None:
        #: In order of computation.
        self.scalars: list[Expr] = []
        self._known: dict[Hashable, Expr] = {}
        self.expansions = expansions

    def make(self, op: str, dtype: DType, *operands: Expr, detail: Any = None) -> Expr:
        key = (op, dtype, detail, *map(_number, operands))
        if (found := self._known.get(key)) is None:
            found = self._known[key] = Expr(self, op, dtype, operands, detail)
            self.scalars.append(found)
        return found

    def constant(self, number: Any, dtype: DType) -> Expr:
        part = parts_of(dtype)[0]
        value = QUIET.copy().run(dtype.type, number)
        # Held as bytes, since NaN differs from itself and zero equals minus zero.
        if part is dtype:
            return self.make("constant", dtype, detail=value.tobytes())
        words = np.array([value]).view(part)
        return self.join(dtype, *(self.make("constant", part, detail=x.tobytes()) for x in words))

    def join(self, dtype: DType, *parts: Expr) -> Expr:
        """The scalar that consists of `parts`."""
        return parts[0] if parts[0].dtype is dtype else self.make("parts", dtype, *parts)

    def cast(self, x: Expr, dtype: DType) -> Expr:
        if x.dtype is dtype:
            return x
        if dtypes.is_half(x.dtype):  # Half precision goes by way of float32.
            return self.cast(self.expansions[f"from_{x.dtype}", dtypes.float32](self, x), dtype)
        if dtypes.is_half(dtype):
            wide = self.cast(x, dtypes.float32)
            return self.expansions[f"to_{dtype}", dtypes.float32](self, wide, dtype)
        if dtype is dtypes.bool_:
            return self.not_equal(x, 0)
        if "c" in (x.dtype.kind, dtype.kind):
            parts = x.parts if x.dtype.kind == "c" else (x, self.constant(0, x.dtype))
            return self.join(dtype, *(self.cast(part, dtypes.real_of(dtype)) for part in parts))
        return self.make("cast", dtype, x)

    def bitcast(self, x: Expr, dtype: DType) -> Expr:
        return self.make("bitcast", dtype, x)

    def _lifted(self, operands: tuple[Any, ...]) -> list[Expr]:
        dtype = next(x.dtype for x in operands if isinstance(x, Expr))
        return [x if isinstance(x, Expr) else self.constant(x, dtype) for x in operands]

    def where(self, condition: Expr, chosen: Any, otherwise: Any) -> Expr:
        chosen, otherwise = self._lifted((chosen, otherwise))
        pairs = zip(chosen.parts, otherwise.parts)
        return self.join(
            chosen.dtype, *(self.make("select", a.dtype, condition, a, b) for a, b in pairs)
        )

    def apply(self, name: str, *operands: Any) -> Expr:
        if name == "where":
            return self.where(*operands)
        scalars = self._lifted(operands)
        dtype = scalars[0].dtype
        if name == "complex":
            return self.join(dtypes.complex_of(dtype), *scalars)
        expansion: Callable[..., Expr] | None = self.expansions.get((name, dtype))
        expansion = expansion or getattr(PRIMITIVES.get(name), "definition", None)
        if expansion is not None:
            return expansion(self, *scalars)
        return self.make(name, dtypes.bool_ if name in COMPARISONS else dtype, *scalars)

    def __getattr__(self, name: str) -> Callable[..., Expr]:
        return partial(self.apply, name)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start with the constant term."""
    m = x.math
    if len(coefficients) > 8:  # Two chains half as long, which the processor runs side by side.
        even, odd = (polynomial(x * x, coefficients[first::2]) for first in (0, 1))
        return m.multiply_add(odd, x, even)
    total = m.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = m.multiply_add(total, x, coefficient)
    return total


def constant_value(data: bytes, dtype: DType) -> Any:
    """The Python number that a constant's detail holds."""
    return np.frombuffer(data, dtype)[0].item()
