"""Squares of roots, which are smooth at zero though the roots are not."""

from __future__ import annotations

from collections.abc import Callable

from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Trace, Value, Values, is_literal, literal
from xpgrad.ops import elementwise as ew
from xpgrad.ops.elementwise import where
from xpgrad.ops.linear import Movement, full
from xpgrad.ops.norms import norm_p, squared_norm
from xpgrad.transforms.ad.base import ADValue, Producer, producer_of, without_producer

#: For each kind of root, its square.
SQUARES: dict[Primitive, Callable[..., Value]] = {
    ew.sqrt: lambda x: x,
    ew.absolute: lambda x: x * x,
    ew.hypot: lambda a, b: a * a + b * b,
    ew.power: lambda a, b: a ** (b + b),
    norm_p: squared_norm,
}
_SCALINGS = (ew.multiply, ew.divide, ew.negative)
_CHOICES = (where, ew.minimum, ew.maximum)


def is_whole_power(op: Primitive, args: Values) -> bool:
    """Whether it is plainly a power that is no root."""
    return op is ew.power and is_literal(args[1]) and not 0 < args[1].concrete("").data < 1


def continues(op: Primitive, args: Values, trace: Trace) -> bool:
    """Whether the result of `op` is still a root, scaled, moved or chosen."""
    is_linear = isinstance(op, Movement) or op in _CHOICES or op in _SCALINGS
    return is_linear and bool(_roots_among(op, args, trace))


def _roots_among(op: Primitive | None, args: Values, trace: Trace) -> list[int]:
    """The positions of operands that come from roots, and in which together `op` is linear."""
    found = [n for n, x in enumerate(args) if producer_of(x, trace, "root")]
    if op is ew.divide:
        return [n for n in found if n == 0]
    return found[:1] if op is ew.multiply else found


def _replayed(x: Value, trace: Trace, squared: bool) -> Value:
    """Recomputes `x` with its root replaced: by the root's square if `squared`, or else by one."""
    producer = producer_of(x, trace, "root")
    assert producer is not None and producer.op is not None
    if not producer.depth and squared:
        return SQUARES[producer.op](*producer.args, **producer.params or {})
    if not producer.depth:
        return full(x.shape, 1, x.dtype, x.device)
    args = list(producer.args)
    for n in _roots_among(producer.op, args, trace):
        args[n] = _replayed(args[n], trace, squared)
    if producer.op in (ew.minimum, ew.maximum):
        a, b = producer.args
        # A tie goes to the root, for which `maximum(norm, 0)` is all but the norm itself.
        is_first = x.eq(a) if producer_of(a, trace, "root") else x.ne(b)
        return where(is_first, *args)
    return producer.op(*args, **producer.params or {})


def _unscaled(x: Value, trace: Trace) -> Producer | None:
    """The producer of the root of which `x` is an elementwise multiple."""
    producer = producer_of(x, trace, "root")
    while producer is not None and producer.op in _SCALINGS:
        (index,) = _roots_among(producer.op, producer.args, trace)
        producer = producer_of(producer.args[index], trace)
    return producer


def _smooth_product(a: Value, b: Value, trace: Trace) -> Value | None:
    """`a * b` without the root, if they are multiples of the same one."""
    first, second = _unscaled(a, trace), _unscaled(b, trace)
    if first is None or first != second:
        return None
    return _replayed(a, trace, squared=True) * _replayed(b, trace, squared=False)


# Away from zero the usual rules are right, and the root has kept the numbers in range.


def _product(result: ADValue, a: Value, b: Value) -> Value | None:
    smooth = _smooth_product(a, b, result.trace)
    return smooth and where(a.eq(0) & b.eq(0), smooth, result)


def _power(result: ADValue, base: Value, exponent: Value) -> Value | None:
    if not producer_of(base, result.trace, "root"):
        return None
    is_even = (exponent > 0) & ew.remainder(exponent.detach(), literal(2, exponent.dtype)).eq(0)
    if is_literal(is_even) and not is_even.host(""):
        return None
    square = _smooth_product(base, base, result.trace)
    assert square is not None
    smooth = without_producer(square, result.trace) ** (exponent * 0.5)
    return where(base.eq(0) & is_even, smooth, result)


FORMULAS: dict[Primitive, Callable[..., Value | None]] = {ew.multiply: _product, ew.power: _power}
