"""Adding up the cotangents of one value, as accurately as `sum` would."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.devices import NOWHERE
from xpgrad.core.dtypes import DType
from xpgrad.core.values import Value
from xpgrad.ops.movement import cast, transfer, widened
from xpgrad.ops.reduction import WIDER
from xpgrad.transforms.ad.sparse import sparse_sum

#: So many terms may be added one after another in float32 before their rounding errors show.
_LONGEST_RUN = 256


def accumulator_dtype(dtype: DType, terms: int) -> DType:
    """The dtype in which an accumulator of so many terms keeps the precision of `dtype`."""
    if dtypes.is_half(dtype):
        return dtypes.float32
    return WIDER.get(dtype, dtype) if terms > _LONGEST_RUN else dtype


def added(total: Value, term: Value) -> Value:
    """The sum, in the dtype of `total`."""
    if term.device is not total.device and total.device is not NOWHERE:
        term = transfer(term, total.device)  # A Python float may be used on two devices.
    return sparse_sum(total, term) or total + cast(term, total.dtype)


class Accumulator:
    """A running sum, which widens as its terms grow many and is rounded once."""

    __slots__ = ("_count", "_dtype", "_total")

    def __init__(self, first: Value) -> None:
        self._total, self._dtype, self._count = widened(first), first.dtype, 1

    def add(self, term: Value) -> None:
        self._count += 1
        # The cotangent of a float16 value may come as float32.
        if term.dtype.itemsize > self._dtype.itemsize:
            self._dtype = term.dtype
        if self._count == _LONGEST_RUN + 1:
            self._total = cast(self._total, accumulator_dtype(self._dtype, self._count))
        self._total = added(self._total, term)

    def rounded(self) -> Value:
        return cast(self._total, self._dtype)
