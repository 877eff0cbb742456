"""Running a body on a whole batch, of which only some elements are active."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.devices import NOWHERE
from xpgrad.core.values import Flags, Value, Values
from xpgrad.ops.elementwise import select
from xpgrad.ops.indexing import gather, select_rows
from xpgrad.ops.movement import broadcast, cast, iota, reshape, transfer
from xpgrad.ops.reduction import max_p


def any_of(active: Value) -> Value:
    return max_p(cast(active, dtypes.int32), axes=(0,)) > 0


def with_stand_ins(active: Value, operands: Values, mapped: Flags) -> list[Value]:
    """The operands, with a constant copy of an active element in place of each inactive one.

    What is computed from a copy can neither raise, nor loop for ever, nor overflow, unless the
    active element does too. So it is safe to compute, and to drop. Some element must be active.
    """
    last = max_p(select(active, iota(active.shape, 0, active.device), 0), axes=(0,))

    def filled(x: Value) -> Value:
        stand_in = gather(x.detach(), beside(reshape(last, (1,)), x))
        return select_rows(beside(active, x), x, broadcast(stand_in, x.shape))

    return [filled(x) if has and x.size else x for x, has in zip(operands, mapped)]


def where_active(active: Value, new: Value, old: Value) -> Value:
    return select_rows(beside(active, new), new, old)


def beside(x: Value, other: Value) -> Value:
    """`x` on the device of `other`. Eagerly, a body may use several."""
    return x if other.device is NOWHERE else transfer(x, other.device)
