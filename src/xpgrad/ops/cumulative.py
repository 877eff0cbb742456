"""Running sums and products along one axis, which is not empty."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.primitive import Pullback
from xpgrad.core.values import Value
from xpgrad.ops.elementwise import mul_no_nan
from xpgrad.ops.exponents import native_ldexp
from xpgrad.ops.linear import LinearOp, full, zeros_like
from xpgrad.ops.movement import concat, extended, flip, inverse, part_of, permute, reshape
from xpgrad.ops.polynomials import polynomial_primitive
from xpgrad.ops.unbounded import Jet

#: Unsigned integers wrap to the same bits in int64, which more libraries have.
WIDEST = {"i": dtypes.int64, "u": dtypes.int64, "f": dtypes.float64, "c": dtypes.complex128}


def _widest(lib: Backend, x: Native) -> Native:
    # NumPy goes element by element and CuPy by blocks, so in float32 they would drift apart.
    return lib.xp.astype(x, lib.dtype(WIDEST[lib.describe(x)[1].kind]), copy=False)


def _cumulative_sum(lib: Backend, x: Native, *, axis: int) -> Native:
    return lib.xp.astype(lib.xp.cumulative_sum(_widest(lib, x), axis=axis), x.dtype, copy=False)


def _sum_from_the_end(index: int, x: Value, *, axis: int) -> Pullback:
    return lambda g: flip(cumulative_sum_p(flip(g, (axis,)), axis=axis), (axis,))


cumulative_sum_p: LinearOp = LinearOp(
    "cumulative_sum",
    lambda x, *, axis: (x.shape, x.dtype),
    _cumulative_sum,
    _sum_from_the_end,
    lambda x, *, axis: cumulative_sum_p(x, axis=axis + 1),
)


def _cumulative_prod(lib: Backend, x: Native) -> Native:
    xp, wide = lib.xp, _widest(lib, x)
    if xp.isdtype(wide.dtype, "integral"):
        return xp.astype(xp.cumulative_prod(wide, axis=-1), x.dtype, copy=False)
    # Powers of two bring the product of every run of factors near to one, so any order will do.
    logarithms = xp.log2(xp.abs(wide))
    logarithms = xp.where(xp.isfinite(logarithms), logarithms, 0.0)
    exponents = xp.round(xp.cumulative_sum(logarithms, axis=-1))
    before = xp.concat([xp.zeros_like(exponents[..., :1]), exponents[..., :-1]], axis=-1)
    mantissas = xp.cumulative_prod(native_ldexp(lib, wide, before - exponents), axis=-1)
    return xp.astype(native_ldexp(lib, mantissas, exponents), x.dtype, copy=False)


def _pairs(x: Jet, fill: float) -> tuple[Jet, Jet]:
    """The first and the second of each two neighbours. An odd one out is paired with `fill`."""
    last, size = len(x.shape) - 1, x.shape[-1]
    even = x.moved(lambda part, fill: extended(part, last, fill), fill) if size % 2 else x

    def every_other(start: int) -> Jet:
        return even.moved(lambda part, _: part_of(part, last, range(start, size + size % 2, 2)))

    return every_other(0), every_other(1)


def _unpaired(first: Jet, second: Jet, size: int) -> Jet:
    *outer, count = first.shape
    last = len(outer)

    def interleave(*halves: Value) -> Value:
        both = concat([reshape(half, (*outer, count, 1)) for half in halves], last + 1)
        return part_of(reshape(both, (*outer, 2 * count)), last, range(size))

    return first.joined(second, interleave)


def _constant(like: Jet, number: float) -> Jet:
    return like.moved(lambda part, fill: full(part.shape, fill, part.dtype, part.device), number)


def _earlier(x: Jet) -> Jet:
    """For each element, the product of those before it."""
    if x.shape[-1] == 1:
        return _constant(x, 1)
    first, second = _pairs(x, 1)
    before = _earlier(first.times(second))
    return _unpaired(before, before.times(first), x.shape[-1])


def _later(x: Jet, terms: Jet) -> Jet:
    """For each element, the sum of the `terms` after it, each times the elements in between."""
    if x.shape[-1] == 1:
        return _constant(terms, 0)
    (first, second), (first_term, second_term) = _pairs(x, 1), _pairs(terms, 0)
    after = _later(
        first.times(second, mul_no_nan), first_term + first.times(second_term, mul_no_nan)
    )
    return _unpaired(second_term + second.times(after, mul_no_nan), after, x.shape[-1])


def _slope(x: Value, *directions: Value) -> Value:
    if len(directions) > x.shape[-1]:
        return zeros_like(x)
    factors = Jet.of(x, directions)
    return _earlier(factors).times(factors).along_all(len(directions)).rounded(x.dtype)


def _gradient(x: Value, weights: Value, *directions: Value) -> Value:
    """It never divides by the operand, so it is exact at zeros."""
    if len(directions) >= x.shape[-1]:
        return zeros_like(x)
    factors, own = Jet.of(x, directions), Jet.of(weights)
    onwards = own + _later(factors, factors.times(own, mul_no_nan))
    return _earlier(factors).times(onwards, mul_no_nan).along_all(len(directions)).rounded(x.dtype)


#: Along the last axis.
cumulative_prod_p = polynomial_primitive(
    "cumulative_prod", lambda x: (x.shape, x.dtype), _cumulative_prod, _slope, _gradient
)


def running_product(x: Value, *, axis: int) -> Value:
    order = [*range(axis), *range(axis + 1, x.ndim), axis]
    return permute(cumulative_prod_p(permute(x, order)), inverse(order))
