"""Writing an algorithm on matrices once, for code that is unrolled or that has loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.procedure.builder import Integer, ProcedureBuilder, Ref
from xpgrad.compiler.procedure.from_graph import Held
from xpgrad.core.dtypes import DType, Shape

#: Elements in registers, which only a Python integer can index, or else a `Ref`.
Array: TypeAlias = Any


class Code:
    """Its loops run at most `size` times. If it `is_unrolled`, its arrays are in registers."""

    def __init__(self, builder: ProcedureBuilder, size: int, is_unrolled: bool) -> None:
        self.builder, self.math = builder, builder.math
        self.size, self.is_unrolled = size, is_unrolled

    def over(self, start: Integer = 0, stop: Integer | None = None) -> Iterable[Any]:
        """A loop, by default up to `size`."""
        stop = self.size if stop is None else stop
        if isinstance(start, int) and isinstance(stop, int) and self.is_unrolled:
            return range(start, stop)
        return self.builder.indices(start, stop, self.size)

    def backwards(self) -> Iterable[Any]:
        return (self.size - 1 - i for i in self.over())

    def fold(self, step: Callable[..., list[Expr]], *first: Expr, start: Any = 0) -> list[Expr]:
        """Sets `values = step(i, *values)` for each `i` from `start` up to `size`."""
        if self.is_unrolled:
            return reduce(lambda xs, i: step(i, *xs), range(start, self.size), list(first))
        return self.builder.count(
            self.size - start, lambda i, *xs: step(i + start, *xs), *first, trips=self.size
        )

    def sum(self, term: Callable[[Any], Expr]) -> Expr:
        return self._reduce(self.math.add, term)

    def max(self, term: Callable[[Any], Expr]) -> Expr:
        return self._reduce(self.greater, term)

    def _reduce(self, combine: Callable[[Expr, Expr], Expr], term: Callable[[Any], Expr]) -> Expr:
        if self.is_unrolled:
            return reduce(combine, map(term, range(self.size)))
        return self.fold(lambda i, total: [combine(total, term(i))], term(0), start=1)[0]

    def greater(self, a: Expr, b: Expr) -> Expr:
        """Unlike `maximum`, it may drop a NaN, and so is one instruction."""
        return self.math.where(a > b, a, b) if a.dtype.kind == "f" else self.math.maximum(a, b)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, object) if self.is_unrolled else self.builder.local(shape, dtype)

    def vector(self, element: Callable[[Any], Expr], dtype: DType) -> Array:
        x = self.empty((self.size,), dtype)
        for i in self.over():
            x[i] = element(i)
        return x

    def matrix(self, element: Callable[[Any, Any], Expr], dtype: DType) -> Array:
        a = self.empty((self.size, self.size), dtype)
        for i in self.over():
            for j in self.over():
                a[i, j] = element(i, j)
        return a

    def operand(self, x: Held) -> Array:
        """`x` in a form that these loops can index."""
        if self.is_unrolled or isinstance(x, Ref):
            return x
        copy = self.builder.local(x.shape, x.flat[0].dtype)
        for point, element in zip(np.ndindex(x.shape), x.flat):
            copy[point] = element
        return copy

    def swap(self, x: Array, row: Any, later: Expr, *column: Any) -> None:
        """Exchanges the element in `row` with that in the same or a `later` row."""
        this, where = (row, *column), self.math.where
        old = x[this]
        if not self.is_unrolled:
            x[this], x[(later, *column)] = x[(later, *column)], old
            return
        for i in self.over(row + 1):
            other = (i, *column)
            x[this] = where(later == i, x[other], x[this])
            x[other] = where(later == i, old, x[other])
