"""The primitives of `ops/solving.py` and `ops/determinants.py` on one matrix in one lane.

Each takes the `Code` to write with, the dtype of its matrix and its operands, and returns its
results. It computes in double precision.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.lowerings.linalg.code import Array, Code
from xpgrad.compiler.lowerings.linalg.elimination import Elimination, substitute
from xpgrad.compiler.lowerings.linalg.numbers import (
    conjugate,
    ldexp,
    magnitude,
    nan_where,
    quotient,
    squared_magnitude,
    times,
    widened,
)
from xpgrad.compiler.procedure.scalarize import arranged
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.ops.equilibration import ALIKE, MODERATE
from xpgrad.ops.matrices import double_of
from xpgrad.ops.solving import HOPELESS, PROBES

#: More right-hand sides than this get a loop, even if the matrix has none.
MOST_UNROLLED_COLUMNS = 6
#: Up to this size, Laplace's expansion takes fewer operations than elimination.
_LARGEST_BY_TERMS = 3


def _scalars(*results: Expr) -> list[Array]:
    return [arranged([x], ()) for x in results]


def _by_column(
    code: Code, b: Array, dtype: DType, solution: Callable[[Callable[[Any], Expr]], Array]
) -> list[Array]:
    """The `solution` of each column, which it is given as a function of the row."""
    count = b.shape[1]
    across = Code(code.builder, count, code.is_unrolled and count <= MOST_UNROLLED_COLUMNS)
    b, out = across.operand(b), across.empty(b.shape, dtype)
    for j in across.over():
        x = solution(lambda i, j=j: widened(b[i, j]))  # type: ignore[misc]
        for i in code.over():
            out[i, j] = code.math.cast(x[i], dtype)
    return [out]


def solve(code: Code, dtype: DType, a: Array, b: Array) -> list[Array]:
    lu = Elimination(code, a, dtype)
    scaled = lu.exponents.scaled

    def solution(column: Callable[[Any], Expr]) -> Array:
        lu.solve(x := code.vector(lambda i: scaled(column(i), -lu.rows[i]), lu.dtype))
        for i in code.over():
            x[i] = scaled(x[i], -lu.columns[i])
        return x

    return _by_column(code, b, dtype, solution)


def solve_triangular(code: Code, dtype: DType, a: Array, b: Array, *, lower: bool) -> list[Array]:
    def solution(column: Callable[[Any], Expr]) -> Array:
        x = code.vector(column, double_of(dtype))
        substitute(code, lambda i, j: widened(a[i, j]), x, lower)
        return x

    return _by_column(code, b, dtype, solution)


def cholesky(code: Code, dtype: DType, a: Array) -> list[Array]:
    m, factor = code.math, code.matrix(lambda i, j: widened(a[i, j]), double_of(dtype))
    for k in code.over():
        square = factor[k, k].parts[0]
        root = m.sqrt(nan_where(square <= 0, square))
        factor[k, k] = m.cast(root, double_of(dtype))
        for i in code.over(k + 1):
            factor[i, k] = multiplier = quotient(factor[i, k], root)
            factor[k, i] = m.constant(0, multiplier.dtype)
            for j in code.over(k + 1, i + 1):
                factor[i, j] -= multiplier * conjugate(factor[j, k])
    return [code.matrix(lambda i, j: m.cast(factor[i, j], dtype), dtype)]


# Verdicts


def _probe(code: Code, number: Any, scales: Array, dtype: DType) -> Array:
    """One column of the probes in `ops/solving.py`."""

    def element(row: Any) -> Expr:
        m, count = code.math, row * PROBES + number + 1
        if isinstance(count, int):
            return m.cast(scales[row] * math.sin(count * count), dtype)
        return m.cast(scales[row] * m.sin(m.cast(count * count, dtypes.float64)), dtype)

    return code.vector(element, dtype)


def singular(code: Code, dtype: DType, a: Array) -> list[Array]:
    """The scales of `solve_and_judge` are taken relative to those of the equilibration."""
    m, lu = code.math, Elimination(code, a, dtype)

    def row_scale(i: Any) -> Expr:
        return lu.exponents.scaled(code.max(lambda j: magnitude(widened(a[i, j]))), -lu.rows[i])

    rows = code.vector(row_scale, dtypes.float64)
    if not lu.exponents.is_single:  # The solutions must stay in range.
        middle = m.sqrt(code.max(lambda i: rows[i])) * m.sqrt(-code.max(lambda i: -rows[i]))
        rows = code.vector(lambda i: rows[i] / middle, dtypes.float64)
    columns = code.vector(
        lambda j: code.max(lambda i: magnitude(lu.entry(i, j)) * (1 / rows[i])), dtypes.float64
    )

    def step(number: Any, is_regular: Expr) -> list[Expr]:
        lu.solve(x := _probe(code, number, rows, lu.dtype))
        return [is_regular & (code.sum(lambda j: magnitude(x[j]) * columns[j]) < HOPELESS)]

    probes = Code(code.builder, PROBES, code.is_unrolled)
    return _scalars(~probes.fold(step, m.constant(True, dtypes.bool_))[0])


def indefinite(code: Code, dtype: DType, a: Array, factor: Array) -> list[Array]:
    m = code.math
    scales = code.vector(lambda i: m.sqrt(widened(a[i, i]).parts[0]), dtypes.float64)

    def step(number: Any, before: Expr, after: Expr) -> list[Expr]:
        x = _probe(code, number, scales, double_of(dtype))
        substitute(code, lambda i, j: widened(factor[i, j]), x, lower=True)
        before += code.sum(lambda i: squared_magnitude(x[i]))
        substitute(code, lambda i, j: conjugate(widened(factor[j, i])), x, lower=False)
        return [before, after + code.sum(lambda i: squared_magnitude(times(x[i], scales[i])))]

    zero = m.constant(0, dtypes.float64)
    before, after = Code(code.builder, PROBES, code.is_unrolled).fold(step, zero, zero)
    return _scalars(~(after / before < HOPELESS))


# Determinants


def _split_det(code: Code, lu: Elimination) -> list[Expr]:
    """A mantissa and an exponent, since the product of the pivots may leave the range."""
    m, exponents = code.math, lu.exponents

    def step(k: Any, product: Expr, total: Expr) -> list[Expr]:
        pivot = lu.factors[k, k]
        exponent = m.where(pivot == 0, 0, exponents.of(pivot))
        return [product * exponents.scaled(pivot, -exponent), total + exponent]

    # The first pivot is the largest of its column, and so about one.
    return code.fold(step, lu.signed(lu.factors[0, 0]), lu.scaling(), start=1)


def _alternating_sum(terms: Sequence[Expr]) -> Expr:
    return reduce(lambda later, term: term - later, reversed(terms))


def _expanded(rows: Sequence[Sequence[Expr]], total: Callable[[Sequence[Expr]], Expr]) -> Expr:
    """Laplace's expansion along the first row. With a plain sum it gives the permanent."""
    first, *rest = rows
    if not rest:
        return first[0]
    minors = ([[*row[:j], *row[j + 1 :]] for row in rest] for j in range(len(first)))
    return total([x * _expanded(minor, total) for x, minor in zip(first, minors)])


def det(code: Code, dtype: DType, a: Array) -> list[Array]:
    """The result stays in double precision. If it is zero, it has no sign."""
    m = code.math

    def by_elimination() -> list[Expr]:
        nothing = code.sum(lambda i: code.sum(lambda j: a[i, j] - a[i, j]))
        found = ldexp(*_split_det(code, Elimination(code, a, dtype)))
        return [nan_where(nothing != 0, found + 0)]

    if code.size > _LARGEST_BY_TERMS or dtype.kind == "c":
        return _scalars(*by_elimination())
    # The plain formula will do if little cancels, and no product that matters leaves the range.
    rows = [[widened(a[i, j]) for j in code.over()] for i in code.over()]
    sizes = [list(map(m.abs, row)) for row in rows]
    plain, bound = _expanded(rows, _alternating_sum), _expanded(sizes, partial(reduce, m.add))
    is_moderate = (bound < MODERATE) & (bound * MODERATE > 1 + reduce(m.add, sizes[0]))
    is_accurate = is_moderate & (bound < m.abs(plain) * ALIKE)
    return _scalars(*code.builder.branch(is_accurate, lambda: [plain], by_elimination))


def slogdet(code: Code, dtype: DType, a: Array) -> list[Array]:
    m, (mantissa, exponent) = code.math, _split_det(code, Elimination(code, a, dtype))
    size = magnitude(mantissa)
    sign = m.where(size == 0, 0, quotient(mantissa, size))
    logarithm = m.log(size) + m.cast(exponent, dtypes.float64) * math.log(2)
    return _scalars(m.cast(sign, dtype), m.cast(logarithm, dtypes.real_of(dtype)))


def cofactors(code: Code, dtype: DType, a: Array) -> list[Array]:
    """Back substitution without its divisions multiplies by the adjugate, at any rank.

    The results stay in double precision.
    """
    m, lu = code.math, Elimination(code, a, dtype)
    out, upper, scaling = code.empty(a.shape, lu.dtype), lu.factors, lu.scaling()
    one, zero = lu.signed(m.constant(1, lu.dtype)), m.constant(0, lu.dtype)

    def unit(i: Any, j: Any) -> Expr:
        return (one if i == j else zero) if code.is_unrolled else m.where(i == j, one, zero)

    for row in code.over():
        lu.eliminate(x := code.vector(lambda i, row=row: unit(i, row), lu.dtype))  # type: ignore[misc]
        for k in code.backwards():
            known = x[k]
            for i in code.over(0, k):
                x[i] = x[i] * upper[k, k] - upper[i, k] * known
            for i in code.over(k + 1):
                x[i] *= upper[k, k]
        for j in code.over():
            out[row, j] = ldexp(x[j], scaling - lu.rows[row] - lu.columns[j])
    return [out]


def cofactor_derivatives(code: Code, dtype: DType, a: Array, *directions: Array) -> list[Array]:
    """By Laplace's expansion, in which each direction takes the place of `a` in one row."""
    m, size = code.math, code.size
    if len(directions) >= size:
        return [code.matrix(lambda i, j: m.constant(0, dtype), dtype)]

    def placements() -> Iterator[list[Array]]:
        for places in itertools.permutations(range(size - 1), len(directions)):
            placed = dict(zip(places, directions))
            yield [placed.get(n, a) for n in range(size - 1)]

    def cofactor(i: int, j: int) -> Expr:
        rows, columns = ([k for k in range(size) if k != left_out] for left_out in (i, j))
        minors = (
            [[widened(x[row, column]) for column in columns] for x, row in zip(sources, rows)]
            for sources in placements()
        )
        total = reduce(m.add, (_expanded(minor, _alternating_sum) for minor in minors))
        return m.cast(-total if (i + j) % 2 else total, dtype)

    return [code.matrix(cofactor, dtype)]
