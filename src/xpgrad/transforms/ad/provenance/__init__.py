"""Differentiating a few compositions as a whole, where one operation at a time goes wrong.

The square of a root is smooth at zero, though the root is not. `log(1 + exp(x))` has a slope where
`exp(x)` has overflowed. So a value remembers the root or the exponential that made it, and the
operation that undoes that takes its derivative from a better formula. Its numbers stay as they are.
"""

from __future__ import annotations

from collections.abc import Sequence

from xpgrad.core import dtypes
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Params, Value
from xpgrad.ops.linear import Movement
from xpgrad.ops.movement import cast_p
from xpgrad.transforms.ad.base import ARGUMENT, ADValue, Origin
from xpgrad.transforms.ad.provenance import exponentials, roots
from xpgrad.transforms.ad.provenance.origins import forgetful, origin_of
from xpgrad.transforms.ad.provenance.overflow import SLOW_GROWING, rule_of

__all__ = ["WATCHED", "followed", "remember", "rule_of"]

#: A value keeps its origin's operands alive, so after this many operations it forgets.
_DEEPEST = 12
_FORMULAS = roots.FORMULAS | exponentials.FORMULAS

#: The primitives that concern this package even if no operand has an origin.
WATCHED = frozenset({*roots.SQUARES, *exponentials.LOGARITHMS, *SLOW_GROWING})


def followed(result: ADValue, op: Primitive, args: tuple[Value, ...], params: Params) -> ADValue:
    """The result of `op`, with a better derivative if there is one, or else with its origin."""
    origins = [origin_of(x, result.trace) for x in args]
    if dtypes.kind(result.dtype) != "f" or (op not in WATCHED and not any(origins)):
        return result
    better = _FORMULAS[op](result, *args) if op in _FORMULAS else None
    if isinstance(better, ADValue) and better.trace is result.trace:
        result = better.over(result.primal)
        result.origin = origin_of(better, result.trace, "exponential")
        return result
    result.origin = _new_origin(result, op, args, params, origins)
    return result


def remember(
    results: Sequence[Value], op: Primitive, args: tuple[Value, ...], params: Params
) -> None:
    """As `followed`, for a primitive with several results."""
    if op in exponentials.LOGARITHMS and isinstance(results[0], ADValue):
        followed(results[0], op, args, params)


def _new_origin(
    result: ADValue,
    op: Primitive,
    args: tuple[Value, ...],
    params: Params,
    origins: Sequence[Origin | None],
) -> Origin | None:
    trace = result.trace
    if op in roots.SQUARES and not roots.is_whole_power(op, args):
        return Origin("root", op, tuple(forgetful(x, trace) for x in args), params)
    if op in exponentials.LOGARITHMS:
        return Origin("exponential", op, (forgetful(args[0], trace),), params)
    depth = 1 + max((x.depth for x in origins if x), default=0)
    if depth > _DEEPEST:
        return None
    kinds = {x.kind for x in origins if x}
    if "root" in kinds and roots.continues(op, args, trace):
        return Origin("root", op, args, params, depth)
    if "exponential" in kinds and exponentials.continues(op, args, trace):
        return Origin("exponential", op, args, params, depth)
    narrows = op is cast_p and result.dtype.itemsize < args[0].dtype.itemsize
    only_arguments = all(x.trace is not trace or o is ARGUMENT for x, o in zip(args, origins))
    keeps_range = (isinstance(op, Movement) and not narrows) or op.name in ("where", "real", "imag")
    return ARGUMENT if keeps_range and only_arguments else None
