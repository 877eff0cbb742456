"""Differentiating a few compositions as a whole, where the chain rule goes wrong.

The square of a root is smooth at zero, though the root is not. `log(1 + exp(x))` has a slope where
`exp(x)` has overflowed. So a value remembers the root or the exponential that produced it, and the
operation that undoes that takes its derivative from a better formula. The primal is unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.core import dtypes
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Params, Value, Values
from xpgrad.ops.linear import Movement
from xpgrad.ops.movement import cast_p
from xpgrad.transforms.ad.base import ARGUMENT, ADValue, Producer, producer_of, without_producer
from xpgrad.transforms.ad.provenance import exponentials, roots
from xpgrad.transforms.ad.provenance.overflow import SLOW_GROWING, rule_of

__all__ = ["TRACKED", "rule_of", "track_results", "tracked"]

#: A value keeps its producer's operands alive, so after this many operations it forgets.
_DEEPEST = 12
_FORMULAS = roots.FORMULAS | exponentials.FORMULAS

#: The primitives that concern this package even if no operand has a producer.
TRACKED = frozenset({*roots.SQUARES, *exponentials.LOGARITHMS, *SLOW_GROWING})


def tracked(result: ADValue, op: Primitive, args: tuple[Value, ...], params: Params) -> ADValue:
    """Gives the result of `op` a better derivative if there is one, or else notes its producer."""
    producers = [producer_of(x, result.trace) for x in args]
    if dtypes.kind(result.dtype) != "f" or (op not in TRACKED and not any(producers)):
        return result
    better = _FORMULAS[op](result, *args) if op in _FORMULAS else None
    if isinstance(better, ADValue) and better.trace is result.trace:
        result = better.over(result.primal)
        result.producer = producer_of(better, result.trace, "exponential")
        return result
    result.producer = _new_producer(result, op, args, params, producers)
    return result


def track_results(results: Values, op: Primitive, args: tuple[Value, ...], params: Params) -> None:
    """As `tracked`, for a primitive with several results."""
    if op in exponentials.LOGARITHMS and isinstance(results[0], ADValue):
        tracked(results[0], op, args, params)


def _new_producer(
    result: ADValue,
    op: Primitive,
    args: tuple[Value, ...],
    params: Params,
    producers: Sequence[Producer | None],
) -> Producer | None:
    trace = result.trace
    if op in roots.SQUARES and not roots.is_whole_power(op, args):
        return Producer("root", op, tuple(without_producer(x, trace) for x in args), params)
    if op in exponentials.LOGARITHMS:
        return Producer("exponential", op, (without_producer(args[0], trace),), params)
    depth = 1 + max((x.depth for x in producers if x), default=0)
    if depth > _DEEPEST:
        return None
    kinds = {x.kind for x in producers if x}
    if "root" in kinds and roots.continues(op, args, trace):
        return Producer("root", op, args, params, depth)
    if "exponential" in kinds and exponentials.continues(op, args, trace):
        return Producer("exponential", op, args, params, depth)
    narrows = op is cast_p and result.dtype.itemsize < args[0].dtype.itemsize
    only_arguments = all(x.trace is not trace or o is ARGUMENT for x, o in zip(args, producers))
    keeps_range = (isinstance(op, Movement) and not narrows) or op.name in ("where", "real", "imag")
    return ARGUMENT if keeps_range and only_arguments else None
