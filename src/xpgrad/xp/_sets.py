"""Searching in sorted arrays, membership, and distinct elements."""

from __future__ import annotations

from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.complexes import parts
from xpgrad.ops.cumulative import cumulative_sum_p
from xpgrad.ops.elementwise import select
from xpgrad.ops.indexing import gather, scatter_add
from xpgrad.ops.linear import full, zeros_like
from xpgrad.ops.movement import cast, part_of, preceded, ravel, reshape
from xpgrad.ops.searching import search_p
from xpgrad.xp._cumulative import diff
from xpgrad.xp._indexing import argsort, sort, take
from xpgrad.xp._selection import true_positions
from xpgrad.xp._statistics import any as any_of
from xpgrad.xp.operands import Operand, array, colocated, orderable, promoted


def _together(name: str, x1: Operand, x2: Operand) -> tuple[Value, Value]:
    """Two operands as constants of one dtype, both on a device."""
    a, b = colocated(name, promoted(name, (x1, x2)))
    return a._read().detach(), b._read().detach()


def searchsorted(
    x1: Operand, x2: Operand, /, *, side: str = "left", sorter: Operand = None
) -> Array:
    """Where each element of `x2` would go in the sorted, 1-d `x1`. NaN is greatest."""
    table, values = (orderable("searchsorted", x) for x in _together("searchsorted", x1, x2))
    if table.ndim != 1:
        raise ValueError(located(f"searchsorted needs a 1-d array to search, got {table.shape}"))
    if side not in ("left", "right"):
        raise ValueError(located(f"The side must be 'left' or 'right', got {side!r}"))
    if sorter is not None:
        shape, table = table.shape, take(Array(table), sorter)._read()
        if table.shape != shape:
            raise ValueError(located(f"A sorter of shape {table.shape} cannot sort {shape}"))
    if not table.size or not values.size:
        return Array(full(values.shape, 0, dtypes.int64, values.device))
    return Array(reshape(search_p(table, ravel(values), side=side), values.shape))


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` equals some element of `x2`."""
    values, members = _together("isin", x1, x2)
    wanted, members = ravel(values), ravel(members)
    if members.dtype.kind == "c" or not members.size:  # There is no order to search by.
        found = any_of(Array(wanted)[:, None] == Array(members), axis=1)._read()
    else:
        table = sort(Array(members))
        places = searchsorted(table, Array(wanted))._read()
        found = gather(table._read(), select(places < table.size, places, 0)).eq(wanted)
    return Array(reshape(~found if invert else found, values.shape))


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


class _Runs:
    """The runs of equal elements in an array, once it is sorted."""

    def __init__(self, x: Operand) -> None:
        value = array(x)._read()
        self._shape, self._elements = value.shape, ravel(value)
        constant = self._elements.detach()
        least, *others = reversed(parts(constant))
        self._order = argsort(Array(least))._read()
        for key in others:
            self._order = gather(self._order, argsort(Array(gather(key, self._order)))._read())
        line, size = gather(constant, self._order), value.size
        changes = part_of(line, 0, range(1, size)).ne(part_of(line, 0, range(size - 1)))
        self._begins = preceded(changes, 0, True) if size else changes
        self._starts = true_positions(self._begins, "Finding the distinct elements")

    def indices(self) -> Array:
        return Array(gather(self._order, self._starts))

    def values(self) -> Array:
        return Array(gather(self._elements, self.indices()._read()))

    def counts(self) -> Array:
        return diff(Array(self._starts), append=self._elements.size)

    def inverse(self) -> Array:
        runs = cast(self._begins, dtypes.int64)
        if runs.size:
            runs = scatter_add(zeros_like(runs), self._order, cumulative_sum_p(runs, axis=0) - 1)
        return Array(reshape(runs, self._shape))


def unique_values(x: Operand, /) -> Array:
    """The distinct elements, in order. Every NaN is distinct. Not available under `jit`.

    The derivative of each goes to its first occurrence.
    """
    return _Runs(x).values()


def unique_counts(x: Operand, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    runs = _Runs(x)
    return UniqueCountsResult(runs.values(), runs.counts())


def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    """The distinct elements, and which of them each element of `x` is."""
    runs = _Runs(x)
    return UniqueInverseResult(runs.values(), runs.inverse())


def unique_all(x: Operand, /) -> UniqueAllResult:
    """The distinct elements, their first positions, the inverse, and the counts."""
    runs = _Runs(x)
    return UniqueAllResult(runs.values(), runs.indices(), runs.inverse(), runs.counts())
