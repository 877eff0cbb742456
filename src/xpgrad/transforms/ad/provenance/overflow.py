"""The slopes of logarithms and roots at an infinity that may be an overflow."""

from __future__ import annotations

import copy
import math
from functools import partial

from xpgrad.core import dtypes
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Trace, Value, Values
from xpgrad.ops import elementwise as ew
from xpgrad.ops.elementwise import Elementwise, Ratio, select
from xpgrad.transforms.ad.base import ARGUMENT, producer_of
from xpgrad.transforms.ad.provenance.roots import is_whole_power


def _after_overflow(op: Elementwise) -> Elementwise:
    """The rule of a function that grows without bound while its slope falls to zero.

    At an infinity that may be an overflow, that zero would win against the large slope of what
    overflowed, and give a finite wrong derivative. This rule gives NaN there.
    """

    def slope(index: int, *known: Value) -> Value | Ratio:
        *args, y = known
        lost = ew.absolute(args[index]).eq(math.inf) & ew.absolute(y).eq(math.inf)
        if op is ew.power:
            lost = lost & (args[1] < 1)
        args[index], usual = select(lost, math.nan, args[index]), op.partials[index]
        assert callable(usual)
        return usual(*args, select(lost, math.nan, y))

    rule = copy.copy(op)
    rule.partials = tuple(partial(slope, index) for index in range(len(op.partials)))
    return rule


SLOW_GROWING: dict[Primitive, Primitive] = {
    op: _after_overflow(op)
    for op in (ew.log, ew.log1p, ew.log2, ew.log10, ew.sqrt, ew.power, ew.hypot, ew.asinh, ew.acosh)
}


def rule_of(op: Primitive, args: Values, trace: Trace) -> Primitive:
    """The primitive whose `jvp` and `vjp` to use for `op` at these operands."""
    if op not in SLOW_GROWING or dtypes.kind(args[0].dtype) != "f" or is_whole_power(op, args):
        return op
    is_computed = any(x.trace is trace and producer_of(x, trace) is not ARGUMENT for x in args)
    return SLOW_GROWING[op] if is_computed else op
