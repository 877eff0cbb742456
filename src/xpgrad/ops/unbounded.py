"""Arithmetic in which nothing overflows or underflows, and its derivatives along directions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.core.values import Value, Values
from xpgrad.ops.elementwise import maximum, mul_no_nan, multiply, select
from xpgrad.ops.exponents import OF_ZERO, frexp, ldexp
from xpgrad.ops.linear import zeros_like
from xpgrad.ops.matrices import double_of
from xpgrad.ops.movement import cast, widened

#: The product of this many normalised mantissas is far from both ends of float64's range.
MOST_FACTORS = 512

#: Rearranges an array. Where it makes room, it fills that with the number that it is given.
Move: TypeAlias = Callable[[Value, float], Value]
#: `multiply`, or `mul_no_nan` if zero is to win against NaN.
Times: TypeAlias = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Unbounded:
    """`mantissa * 2**exponent`, in double precision. Zero, infinity and NaN are mantissas."""

    mantissa: Value
    exponent: Value
    #: By how many factors of two the mantissa may have strayed from one.
    drift: int = 1

    @staticmethod
    def of(x: Value) -> Unbounded:
        # Scaling both parts alike could lose the smaller one of a narrow complex number.
        parts = frexp(cast(x, dtypes.complex128) if x.dtype.kind == "c" else widened(x))
        mantissa, exponent = (cast(part, double_of(part.dtype)) for part in parts)
        return Unbounded(mantissa, exponent)

    def normalized(self) -> Unbounded:
        fresh = Unbounded.of(self.mantissa)
        return Unbounded(fresh.mantissa, fresh.exponent + self.exponent)

    def rounded(self, dtype: DType) -> Value:
        return cast(ldexp(self.mantissa, self.exponent), dtype)

    def moved(self, move: Move, fill: float) -> Unbounded:
        return Unbounded(move(self.mantissa, fill), move(self.exponent, 0), self.drift)

    def times(self, other: Unbounded, times: Times = mul_no_nan) -> Unbounded:
        mantissa, drift = times(self.mantissa, other.mantissa), self.drift + other.drift
        product = Unbounded(mantissa, self.exponent + other.exponent, drift)
        return product.normalized() if 2 * drift > MOST_FACTORS else product

    def __add__(self, other: Unbounded) -> Unbounded:
        top = maximum(*(select(x.mantissa.eq(0), OF_ZERO, x.exponent) for x in (self, other)))
        first, second = (ldexp(x.mantissa, x.exponent - top) for x in (self, other))
        return Unbounded(first + second, top, max(self.drift, other.drift) + 1)


@dataclass(frozen=True)
class Jet:
    """An array with its mixed derivatives along some directions, by the set of those directions.

    A derivative that is not listed is zero.
    """

    terms: dict[frozenset[int], Unbounded]

    @staticmethod
    def of(x: Value, directions: Values = ()) -> Jet:
        slopes = {frozenset([n]): Unbounded.of(t) for n, t in enumerate(directions)}
        return Jet({frozenset(): Unbounded.of(x), **slopes})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms[frozenset()].mantissa.shape

    def along_all(self, count: int) -> Unbounded:
        """The derivative along each of the `count` directions once."""
        return self.terms[frozenset(range(count))]

    def moved(self, move: Move, fill: float = 1) -> Jet:
        return Jet({key: x.moved(move, 0 if key else fill) for key, x in self.terms.items()})

    def joined(self, other: Jet, join: Callable[[Value, Value], Value]) -> Jet:
        """`join` makes one array of two that have one shape."""
        zero = self.terms[frozenset()].moved(lambda part, _: zeros_like(part), 0)

        def term(key: frozenset[int]) -> Unbounded:
            x, y = self.terms.get(key, zero), other.terms.get(key, zero)
            mantissa, exponent = join(x.mantissa, y.mantissa), join(x.exponent, y.exponent)
            return Unbounded(mantissa, exponent, max(x.drift, y.drift))

        return Jet({key: term(key) for key in self.terms | other.terms})

    def times(self, other: Jet, times: Times = multiply) -> Jet:
        """By the product rule. In the derivatives zero wins, whatever `times` is."""
        products: dict[frozenset[int], list[Unbounded]] = {}
        for ours, x in self.terms.items():
            for theirs, y in other.terms.items():
                if ours.isdisjoint(theirs):
                    key = ours | theirs
                    products.setdefault(key, []).append(x.times(y, mul_no_nan if key else times))
        return Jet({key: reduce(operator.add, each) for key, each in products.items()})

    def __add__(self, other: Jet) -> Jet:
        both = {key: x + other.terms[key] for key, x in self.terms.items() if key in other.terms}
        return Jet(self.terms | other.terms | both)
