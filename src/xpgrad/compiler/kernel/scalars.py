"""Scalar expressions, and the operations that are spelled out here once for every renderer."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from xpgrad.compiler.kernel import exponents, parts
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.core.values import PRIMITIVES, QUIET
from xpgrad.ops.threefry import threefry

#: Scalar operations, by name and dtype, that a backend spells in its own way.
Expansions: TypeAlias = Mapping[tuple[str, DType], Callable[..., "Expr"]]

COMPARISONS = ("equal", "not_equal", "less", "less_equal")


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
    """Makes the scalars of one loop, each distinct one once.

    It has the standard's elementwise functions as attributes, so it can stand in for `xp`.
    """

    float64 = dtypes.float64

    def __init__(self, expansions: Expansions) -> None:
        #: In order of computation.
        self.scalars: list[Expr] = []
        self._known: dict[Hashable, Expr] = {}
        self.expansions = expansions

    def make(self, op: str, dtype: DType, *operands: Expr, detail: Any = None) -> Expr:
        key = (op, dtype, tuple(operand.number for operand in operands), detail)
        if key not in self._known:
            self._known[key] = Expr(self, op, dtype, operands, detail)
            self.scalars.append(self._known[key])
        return self._known[key]

    def constant(self, number: Any, dtype: DType) -> Expr:
        part = parts.parts_of(dtype)[0]
        words = np.array([QUIET.copy().run(dtype.type, number)]).view(part)
        # Held as bytes, since NaN differs from itself and zero equals minus zero.
        return self.join(dtype, *(self.make("constant", part, detail=x.tobytes()) for x in words))

    def join(self, dtype: DType, *parts: Expr) -> Expr:
        """The scalar that lies in memory as `parts`."""
        return parts[0] if parts[0].dtype is dtype else self.make("parts", dtype, *parts)

    def cast(self, x: Expr, dtype: DType) -> Expr:
        if x.dtype is dtype:
            return x
        if x.op == "parts" or parts.parts_of(dtype)[0] is not dtype:
            return parts.cast(self, x, dtype)
        if dtype is dtypes.bool_:
            return self.apply("not_equal", x, 0)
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
        expansion: Callable[..., Expr] | None = (
            (parts.COMPLEX.get(name) if dtype.kind == "c" else None)
            or self.expansions.get((name, dtype))
            or _EXPANSIONS.get((name, dtype.kind == "f"))
            or getattr(PRIMITIVES.get(name), "definition", None)
        )
        if expansion is not None:
            return expansion(self, *scalars)
        return self.make(name, dtypes.bool_ if name in COMPARISONS else dtype, *scalars)

    def __getattr__(self, name: str) -> Callable[..., Expr]:
        return partial(self.apply, name)


def constant_value(data: bytes, dtype: DType) -> Any:
    """The Python number that a constant's detail holds."""
    return np.frombuffer(data, dtype)[0].item()


def _integer_power(m: Math, base: Expr, exponent: Expr) -> Expr:
    """By squaring. The exponent has been checked not to be negative."""
    result = m.constant(1, base.dtype)
    known = constant_value(exponent.detail, exponent.dtype) if exponent.op == "constant" else None
    for bit in range(8 * base.dtype.itemsize if known is None else known.bit_length()):
        result = m.where((exponent >> bit) & 1 != 0, result * base, result)
        base = base * base
    return result


def _integer_divmod(m: Math, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # Processors trap on a divisor of 0, and of -1 with the least integer. NumPy gives 0 and wraps.
    signed = a.dtype.kind == "i"
    safe = m.where((b == 0) | (b == -1) if signed else b == 0, 1, b)
    quotient, rest = m.quotient(a, safe), m.rest(a, safe)
    if signed:
        rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
        quotient = m.where(b == -1, -a, m.where(rounded_up, quotient - 1, quotient))
        rest = m.where(rounded_up, rest + b, rest)
    return m.where(b == 0, 0, quotient), rest


def _float_divmod(m: Math, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """As Python has it: `floor(a / b)` can be off by one where the division rounds."""
    rest = m.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = m.round(m.where(wraps, (a - rest) / b - 1, (a - rest) / b))
    quotient = m.where(b == 0, a / b, m.where(quotient == 0, m.copysign(0, a / b), quotient))
    return quotient, m.where(rest == 0, m.copysign(0, b), m.where(wraps, rest + b, rest))


def _sign(m: Math, x: Expr) -> Expr:
    if x.dtype.kind == "u":
        return m.cast(x != 0, x.dtype)
    return m.where(x > 0, 1, m.where(x < 0, -1, m.where(x == 0, 0, x)))


def _logaddexp(m: Math, a: Expr, b: Expr) -> Expr:
    return m.where(a == b, a + math.log(2), m.maximum(a, b) + m.log1p(m.exp(-m.abs(a - b))))


def _sigmoid(m: Math, x: Expr) -> Expr:
    small = m.exp(-m.abs(x))  # exp(-x) would overflow before the result has underflowed.
    return m.where(x < 0, small, 1) / (1 + small)


def _random_bits(m: Math, key: Expr, counter: Expr) -> Expr:
    """In words that wrap round by themselves, of which twice as many fit in a register."""
    words = (m.cast(x, dtypes.uint32) for x in (key >> 32, key, counter >> 32, counter))
    high, low = (m.cast(x, dtypes.int64) for x in threefry(lambda x: x, *words))
    return (high << 32) | low


#: By name, and by whether the operands are floating.
_EXPANSIONS: dict[tuple[str, bool], Callable[..., Expr]] = {
    ("pow", False): _integer_power,
    ("floor_divide", True): lambda m, a, b: _float_divmod(m, a, b)[0],
    ("remainder", True): lambda m, a, b: _float_divmod(m, a, b)[1],
    ("floor_divide", False): lambda m, a, b: _integer_divmod(m, a, b)[0],
    ("remainder", False): lambda m, a, b: _integer_divmod(m, a, b)[1],
    ("sign", True): _sign,
    ("sign", False): _sign,
    ("abs", False): lambda m, x: m.where(x < 0, -x, x),
    ("negative", False): lambda m, x: 0 - x,
    ("logaddexp", True): _logaddexp,
    ("sigmoid", True): _sigmoid,
    ("store_with", True): lambda m, x, other: x,
    ("exp_in_range", True): lambda m, x: m.exp(x),
    ("divide_near_one", True): lambda m, a, b: a / b,
    ("exponent", True): exponents.exponent,
    ("mantissa", True): exponents.mantissa,
    ("ldexp", True): exponents.ldexp,
    ("random_bits", False): _random_bits,
}
