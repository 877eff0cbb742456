"""Logarithms and quotients of exponentials, which have slopes where those are out of range."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Trace, Value, Values, is_literal, literal
from xpgrad.ops import elementwise as ew
from xpgrad.ops.elementwise import where
from xpgrad.ops.linalg import matmul
from xpgrad.ops.linear import Movement, zeros_like
from xpgrad.ops.movement import broadcast, cast, cast_p
from xpgrad.ops.prod import product_p
from xpgrad.ops.reduction import Axes, max_p, mean_p, spread, sum_p
from xpgrad.ops.softmax import log_softmax, softmax_p
from xpgrad.transforms.ad.base import ADValue, Producer, producer_of, without_producer

#: For each kind of exponential, the logarithm of its size. A long product leaves the range as fast.
LOGARITHMS: dict[Primitive, Callable[..., Value]] = {
    ew.exp: lambda x: x,
    ew.sigmoid: lambda x: -ew.logaddexp(-x, literal(0, x.dtype)),
    softmax_p: lambda x, *, axes: log_softmax(x, *axes),
    product_p: lambda x: sum_p(ew.log(ew.absolute(x)), axes=(x.ndim - 1,)),
}
_PRODUCTS = (ew.multiply, ew.divide, matmul)


def _producer(x: Value, trace: Trace) -> Producer | None:
    return producer_of(x, trace, "exponential")


def _exponent(x: Value, trace: Trace) -> Value | None:
    producer = _producer(x, trace)
    return producer.args[0] if producer and producer.op is ew.exp else None


def _is_literally(x: Value, number: int) -> bool:
    return is_literal(x) and bool(x.concrete("").data == number)


def continues(op: Primitive, args: Values, trace: Trace) -> bool:
    """Whether the result of `op` overflows or underflows when the exponentials in it do."""
    terms = [x for x in args if dtypes.kind(x.dtype) == "f" and not _is_literally(x, 0)]
    found = [_producer(x, trace) for x in terms]
    if not any(found) or not all(x.size for x in args):
        return False
    if op in _PRODUCTS or (op is ew.add and any(_exponent(x, trace) for x in args)):
        return True
    return all(found) and (op in (ew.add, where, sum_p, mean_p) or isinstance(op, Movement))


class _Scaled(NamedTuple):
    """A value as `factor * exp(exponent)`."""

    factor: Value
    exponent: Value

    @property
    def order(self) -> Value:
        """About the logarithm of its size, with no derivative."""
        return ew.select(self.factor.eq(0), -math.inf, self.exponent.detach())

    def at(self, shift: Value) -> Value:
        """The value over `exp(shift)`."""
        power = ew.exp(self.exponent - shift)
        return power if _is_literally(self.factor, 1) else ew.mul_no_nan(self.factor, power)

    def over(self, axes: Axes) -> _Scaled:
        """The same value with one exponent for each line along `axes`, as in `logsumexp`."""
        order = self.exponent.detach() if _is_literally(self.factor, 1) else self.order
        shift = _shift(max_p(order, axes=axes))
        return _Scaled(self.at(spread(shift, order.shape, axes)), shift)


def _shift(order: Value) -> Value:
    """The shift that keeps terms of this order in range. Moderate ones need none."""
    size = ew.absolute(order)
    return ew.select((size > 4) & (size < math.inf), order, 0)


class _Replay:
    """Computes sums and products of exponentials again, with their exponents kept apart."""

    def __init__(self, trace: Trace, dtype: DType) -> None:
        self._trace, self._dtype = trace, dtype
        self._done: dict[int, _Scaled] = {}

    def __call__(self, x: Value) -> _Scaled:
        if id(x) not in self._done:
            self._done[id(x)] = self._scaled(x)
        return self._done[id(x)]

    def _scaled(self, x: Value) -> _Scaled:
        if (producer := _producer(x, self._trace)) is None:
            factor = cast(without_producer(x, self._trace), self._dtype)
            return _Scaled(factor, zeros_like(factor))
        op, args, params = producer.op, producer.args, producer.params or {}
        assert op is not None
        if op in LOGARITHMS:
            operand = cast(args[0], self._dtype)
            sign = (
                product_p(ew.sign(operand.detach())) if op is product_p else literal(1, self._dtype)
            )
            return _Scaled(sign, LOGARITHMS[op](operand, **params))
        if op is cast_p:
            return self(args[0])
        if op in (sum_p, mean_p):
            terms, shift = self(args[0]).over(params["axes"])
            total = sum_p(terms, **params)
            return _Scaled(total if op is sum_p else total / (terms.size // x.size), shift)
        if op is where or isinstance(op, Movement):
            pairs = [self(a) if dtypes.kind(a.dtype) == "f" else (a, a) for a in args]
            whole = [[broadcast(part, a.shape) for part in pair] for a, pair in zip(args, pairs)]
            return _Scaled(*(op(*parts, **params) for parts in zip(*whole)))
        a, b = map(self, args)
        if op is matmul:
            rows, columns = (x.ndim - 1,), (x.ndim - 2,)
            (left, first), (right, second) = a.over(rows), b.over(columns)
            shift = spread(first, x.shape, rows) + spread(second, x.shape, columns)
            return _Scaled(matmul(left, right, **params), shift)
        if op is ew.add:
            shift = _shift(ew.maximum(a.order, b.order))
            return _Scaled(a.at(shift) + b.at(shift), shift)
        exponent = a.exponent + b.exponent if op is ew.multiply else a.exponent - b.exponent
        return _Scaled(op(a.factor, b.factor), exponent)


def _log_of_two_terms(result: ADValue, a: Value, b: Value) -> Value | None:
    """`log(exp(a) + exp(b))` or `log(exp(a) + c)`, or None if the terms are of another form."""
    trace = result.trace
    power, rest = (a, b) if _exponent(a, trace) else (b, a)
    exponent, other = _exponent(power, trace), _exponent(rest, trace)
    if exponent and other:
        return ew.logaddexp(exponent, other)
    if not exponent or _producer(rest, trace):
        return None
    factored = exponent + ew.log1p(without_producer(rest, trace) * ew.exp(-exponent))
    smooth = where((exponent > 0) & (power > 2 * ew.absolute(rest.detach())), factored, result)
    return where(rest.eq(0) & power.eq(0), exponent, smooth)


def _log(result: ADValue, x: Value) -> Value | None:
    if (producer := _producer(x, result.trace)) is None:
        return None
    op, args, params = producer.op, producer.args, producer.params or {}
    assert op is not None
    if op in LOGARITHMS:
        return LOGARITHMS[op](*args, **params)
    if isinstance(op, Movement) and all(dtypes.kind(arg.dtype) != "f" for arg in args[1:]):
        return op(ew.log(args[0]), *args[1:], **params)
    if op is ew.add and (smooth := _log_of_two_terms(result, *args)):
        return smooth
    factor, exponent = _Replay(result.trace, dtypes.promote(x.dtype, dtypes.float32))(x)
    return cast(ew.log(without_producer(factor, result.trace)) + exponent, x.dtype)


def _log1p(result: ADValue, x: Value) -> Value | None:
    exponent = _exponent(x, result.trace)
    return exponent and ew.logaddexp(exponent, literal(0, x.dtype))


def _log_to_base(base: float, result: ADValue, x: Value) -> Value | None:
    return ew.log(x) * (1 / math.log(base)) if _producer(x, result.trace) else None


def _quotient(result: ADValue, numerator: Value, denominator: Value) -> Value | None:
    """The sigmoid as it is written out: `a / (1 + exp(x))`, or `exp(x) / (1 + exp(x))`."""
    trace = result.trace
    if (producer := _producer(denominator, trace)) is None or producer.op is not ew.add:
        return None
    power, rest = producer.args if _exponent(producer.args[0], trace) else producer.args[::-1]
    if (exponent := _exponent(power, trace)) is None or not _is_literally(rest, 1):
        return None
    if _exponent(numerator, trace) is exponent:
        return ew.sigmoid(exponent)
    share = ew.sigmoid(-exponent)
    return share if _is_literally(numerator, 1) else numerator * share


FORMULAS: dict[Primitive, Callable[..., Value | None]] = {
    ew.divide: _quotient,
    ew.log: _log,
    ew.log1p: _log1p,
    ew.log2: partial(_log_to_base, 2),
    ew.log10: partial(_log_to_base, 10),
}
