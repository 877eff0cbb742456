"""Products that are right in any order of their factors, whatever the sizes of those."""

from __future__ import annotations

import math

from xpgrad.core import dtypes
from xpgrad.core.composite import Decomposition
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Value, literal
from xpgrad.ops.complex_parts import real
from xpgrad.ops.complexes import magnitude
from xpgrad.ops.elementwise import multiply, select
from xpgrad.ops.linear import after_batch_dim, zeros_like
from xpgrad.ops.matrices import by_matrix, is_finite, sum_last
from xpgrad.ops.movement import cast, extended, flip, part_of, permute, reshape
from xpgrad.ops.polynomials import polynomial_primitive
from xpgrad.ops.reduction import Axes, count_over, spread, sum_p
from xpgrad.ops.unbounded import MOST_FACTORS, Jet, Unbounded

#: In any order, so only for integers and mantissas. It has no derivative.
prod_p: Primitive = Primitive(
    "prod",
    sum_p.abstract_eval,
    lambda lib, x, *, axes: lib.xp.prod(x, axis=axes, dtype=x.dtype),
    lambda x, *, axes: prod_p(x, axes=after_batch_dim(axes)),
)


def _product(x: Unbounded) -> Unbounded:
    """Of numbers with fresh mantissas, along the last axis."""
    *outer, size = x.mantissa.shape
    last, exponent = len(outer), sum_last(x.exponent)
    if size <= MOST_FACTORS:
        return Unbounded(prod_p(x.mantissa, axes=(last,)), exponent, size)
    count, rest = divmod(size, MOST_FACTORS)
    blocks = reshape(part_of(x.mantissa, last, range(size - rest)), (*outer, count, MOST_FACTORS))
    found = _product(Unbounded.of(prod_p(blocks, axes=(last + 1,))))
    tail = prod_p(part_of(x.mantissa, last, range(size - rest, size)), axes=(last,))
    return found.normalized().times(Unbounded(tail, exponent, rest), multiply)


def _others_by_dividing(x: Value) -> Unbounded:
    """For each element, the product of the others. Zeros, infinities and NaN are counted apart."""
    factors = Unbounded.of(x)
    own = factors.mantissa
    signs = select(real(own) < 0, -1, literal(1, own.dtype))
    divisors = select(is_finite(own) & own.ne(0), own, signs)
    whole = _product(Unbounded(divisors, factors.exponent))
    others = by_matrix(whole.mantissa, x.shape) / divisors
    specials = {0: own.eq(0), math.inf: magnitude(own).eq(math.inf), math.nan: own.ne(own)}
    for number, found in specials.items():
        counts = cast(found, dtypes.int64)
        others = select(by_matrix(sum_last(counts), x.shape) > counts, others * number, others)
    exponents = by_matrix(whole.exponent, x.shape) - factors.exponent
    return Unbounded(others, exponents, whole.drift + 1)


def _others_by_pairing(x: Jet) -> Jet:
    """The same with its derivatives, which would cancel if they were those of a quotient."""
    *outer, size = x.shape
    last, half = len(outer), (size + 1) // 2

    def in_halves(part: Value, fill: float) -> Value:
        return reshape(extended(part, last, fill) if size % 2 else part, (*outer, 2, half))

    def one_half(n: int) -> Jet:
        return halves.moved(lambda p, _: reshape(part_of(p, last, range(n, n + 1)), (*outer, half)))

    halves = x.moved(in_halves)
    others = halves.moved(lambda part, _: flip(part, (last,)))
    if half > 1:
        rest = _others_by_pairing(one_half(0).times(one_half(1)))
        others = others.times(rest.moved(lambda part, _: spread(part, halves.shape, (last,))))
    return others.moved(lambda p, _: part_of(reshape(p, (*outer, 2 * half)), last, range(size)))


def _weighted_others(x: Value, weights: Unbounded, directions: tuple[Value, ...]) -> Value:
    """The derivative of each product of the others along `directions`, times its weight."""
    if len(directions) >= x.shape[-1]:
        return zeros_like(weights.mantissa)
    if directions:
        others = _others_by_pairing(Jet.of(x, directions)).along_all(len(directions))
    else:
        others = _others_by_dividing(x)
    return others.times(weights).rounded(weights.mantissa.dtype)


def _slope(x: Value, *directions: Value) -> Value:
    return cast(sum_last(_weighted_others(x, Unbounded.of(directions[0]), directions[1:])), x.dtype)


def _gradient(x: Value, weights: Value, *directions: Value) -> Value:
    repeated = Unbounded.of(weights).moved(lambda part, _: by_matrix(part, x.shape), 0)
    return cast(_weighted_others(x, repeated, directions), x.dtype)


#: Of floating numbers, along the last axis.
product_p = polynomial_primitive(
    "product",
    lambda x: (x.shape[:-1], x.dtype),
    Decomposition(lambda x: _product(Unbounded.of(x)).rounded(x.dtype)),
    _slope,
    _gradient,
)


def product(x: Value, axes: Axes) -> Value:
    moved = permute(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    return product_p(reshape(moved, (*moved.shape[: x.ndim - len(axes)], count_over(x, axes))))
