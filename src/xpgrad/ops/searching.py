"""Finding where values belong in a sorted array."""

from __future__ import annotations

from typing import Literal, TypeAlias, TypedDict

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Flags, Value, Values
from xpgrad.ops.elementwise import select
from xpgrad.ops.indexing import gather
from xpgrad.ops.linear import full, with_batch_dim
from xpgrad.ops.movement import iota, ravel, reshape

Side: TypeAlias = Literal["left", "right"]


class _SearchParams(TypedDict):
    side: Side


def _before(a: Value, b: Value) -> Value:
    """The order of `sort`, in which NaN is greatest."""
    return (a < b) | (a.eq(a) & b.ne(b))


def bisect(tables: Value, values: Value, side: Side) -> Value:
    """Each row of `values` in its own row of `tables`, one bit of the position at a time."""
    length, device = tables.shape[1], search_p.place([tables, values], {})
    flat, starts = ravel(tables), iota(values.shape, 0, device) * length
    found = full(values.shape, 0, dtypes.int64, device)
    for bit in reversed(range(length.bit_length())):
        trial = select(found + 2**bit < length, found + 2**bit, length)
        last = reshape(gather(flat, ravel(starts + trial - 1)), values.shape)
        passes = _before(last, values) if side == "left" else ~_before(values, last)
        found = select(passes, trial, found)
    return found


class _Search(Primitive):
    def batched(self, size: int, args: Values, mapped: Flags, params: _SearchParams) -> Value:
        table, values = args
        if not mapped[0]:
            return reshape(self(table, ravel(values), **params), values.shape)
        return bisect(table, values if mapped[1] else with_batch_dim(values, size), params["side"])


def _search(lib: Backend, table: Native, values: Native, *, side: Side) -> Native:
    found = lib.xp.searchsorted(table, values, side=side)
    return lib.xp.astype(found, lib.dtype(dtypes.int64), copy=False)


#: Both operands are 1-d, and neither is empty.
search_p = _Search(
    "searchsorted", lambda table, values, *, side: (values.shape, dtypes.int64), _search
)
