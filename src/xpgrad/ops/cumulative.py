"""Running sums and products along one axis, which is not empty."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.primitive import Primitive, Pullback
from xpgrad.core.values import Params, Value
from xpgrad.ops.elementwise import scale
from xpgrad.ops.linear import Linear, full
from xpgrad.ops.movement import concat, flip, part_of, with_size
from xpgrad.ops.parts import conj

#: Unsigned integers wrap to the same bits in int64, which more libraries have.
_WIDEST = {"i": dtypes.int64, "u": dtypes.int64, "f": dtypes.float64, "c": dtypes.complex128}


def _running(name: str) -> Callable[..., Native]:
    def run(lib: Backend, x: Native, *, axis: int) -> Native:
        # NumPy goes element by element and CuPy by blocks, so in float32 they would drift apart.
        xp, wide = lib.xp, lib.dtype(_WIDEST[lib.describe(x)[1].kind])
        totals = getattr(xp, name)(xp.astype(x, wide, copy=False), axis=axis)
        return xp.astype(totals, x.dtype, copy=False)

    return run


def _sum_from_the_end(index: int, x: Value, *, axis: int) -> Pullback:
    return lambda g: flip(cumulative_sum_p(flip(g, (axis,)), axis=axis), (axis,))


cumulative_sum_p: Linear = Linear(
    "cumulative_sum",
    lambda x, *, axis: (x.shape, x.dtype),
    _running("cumulative_sum"),
    _sum_from_the_end,
    lambda x, *, axis: cumulative_sum_p(x, axis=axis + 1),
)


def preceded(x: Value, axis: int, number: float, count: int = 1) -> Value:
    """`x` with `count` copies of `number` before each of its lines along an axis."""
    return concat([full(with_size(x.shape, axis, count), number, x.dtype, x.device), x], axis)


def _delayed(x: Value, axis: int, number: float, count: int = 1) -> Value:
    return preceded(part_of(x, axis, range(x.shape[axis] - count)), axis, number, count)


def _recurrence(factors: Value, terms: Value, axis: int) -> Value:
    """The solution of `h[i] = factors[i] * h[i - 1] + terms[i]`, by doubling its reach."""
    reach = 1
    while reach < terms.shape[axis]:
        if reach > 1:
            factors = scale(factors, _delayed(factors, axis, 1, reach // 2))
        terms = terms + scale(_delayed(terms, axis, 0, reach), factors)
        reach *= 2
    return terms


class _CumulativeProduct(Primitive):
    """Its rules never divide by the operand, so they are exact at zeros and at every order."""

    def jvp(
        self, tangents: Sequence[Value | None], out: Value, args: Sequence[Value], params: Params
    ) -> Value:
        (tangent,), axis = tangents, params["axis"]
        assert tangent is not None
        return _recurrence(args[0], scale(tangent, _delayed(out, axis, 1)), axis)

    def vjp(self, index: int, out: Value, args: Sequence[Value], params: Params) -> Pullback:
        (x,), axis = args, params["axis"]

        def pull(g: Value) -> Value:
            following = _delayed(flip(conj(x), (axis,)), axis, 1)
            later = flip(_recurrence(following, flip(g, (axis,)), axis), (axis,))
            return scale(later, _delayed(conj(out), axis, 1))

        return pull


cumulative_prod_p: Primitive = _CumulativeProduct(
    "cumulative_prod",
    lambda x, *, axis: (x.shape, x.dtype),
    _running("cumulative_prod"),
    lambda x, *, axis: cumulative_prod_p(x, axis=axis + 1),
)
