"""`DataLoader`: batches of arrays, in an order that a seed decides."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from xpgrad import random
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, place_of
from xpgrad.core.boundary import unboxed, wants_arrays
from xpgrad.core.cells import State
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Flat, dotted
from xpgrad.core.values import Value, from_host, literal
from xpgrad.ops.indexing import gather
from xpgrad.ops.movement import along, take_slice
from xpgrad.xp._operands import read


def _count(number: int) -> Value:
    return literal(number, dtypes.int64)


def _common_length(flat: Flat) -> int:
    loose = [x for _, x in flat.loose if x is not None]
    if loose or not flat.leaves or any(place_of(x) is None or not x.shape for x in flat.leaves):
        repair = "Convert lists and other sequences with np.asarray."
        raise TypeError(located("A loader takes an array of samples, or a tree of them", repair))
    lengths = {dotted(path): int(leaf.shape[0]) for path, leaf in zip(flat.paths, flat.leaves)}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{length} in {name!r}" for name, length in lengths.items())
        raise ValueError(located(f"The arrays differ in their number of samples: {listed}"))
    return lengths.popitem()[1]


class DataLoader(TreeObject):
    """Iterates over `data`, an array or a tree of arrays, in batches along the first axis.

    It holds a copy of `data`, and its batches are on the same device. Each `iter(loader)` starts
    a new epoch, except that the first after a load resumes. The order depends on `seed`, or else
    on the implicit random stream, and never on the device.
    """

    _unsaved = ("data", "_resume")

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        if isinstance(batch_size, bool) or operator.index(batch_size) < 1:
            raise ValueError(located(f"batch_size must be a positive integer, got {batch_size}"))
        flat = Flat(data)
        self.samples = _common_length(flat)
        self.data = flat.rebuild([State._holding(read(leaf)) for leaf in flat.leaves])
        self.batch_size, self.shuffle, self.drop_last = int(batch_size), shuffle, drop_last
        key = random.next_key() if shuffle and seed is None else random.key(seed or 0)
        self.key = State._holding(key._read())
        #: How many epochs have started, and how many samples the last one has given.
        self.epoch, self.position = State._holding(_count(0)), State._holding(_count(0))
        self._resume = State._holding(_count(False))

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def _after_load(self) -> None:
        self._resume.value = True

    def _refuse_tracing(self) -> None:
        if context.staging is not None and not context.staging.once:
            problem = "A loader cannot be iterated under jit, which would keep its first batches"
            raise TraceError(located(problem, "Loop outside, and pass each batch in."))

    def __iter__(self) -> Iterator[Any]:
        self._refuse_tracing()
        end = min(len(self) * self.batch_size, self.samples)
        if not (self._resume and int(self.epoch) > 0 and int(self.position) < end):
            self.epoch.value, self.position.value = int(self.epoch) + 1, 0
        self._resume.value = False
        order = None
        if self.shuffle:
            key = random.fold_in(Key(self.key._read()), int(self.epoch))
            order = read(random.permutation(key, self.samples, device="cpu")).host("Shuffling")
        return self._batches(order, int(self.position), end)

    def _batches(self, order: Any, start: int, end: int) -> Iterator[Any]:
        flat = Flat(self.data)
        for first in range(start, end, self.batch_size):
            self._refuse_tracing()
            last = min(first + self.batch_size, end)
            arrays = [cell._read() for cell in flat.leaves]
            if order is None:
                parts = [take_slice(x, along(x.shape, 0, range(first, last))) for x in arrays]
            else:
                parts = [gather(x, from_host(order[first:last], dtypes.int64)) for x in arrays]
            self.position.value = last
            yield flat.rebuild([Array(x) if wants_arrays(()) else unboxed(Array(x)) for x in parts])

    def __repr__(self) -> str:
        options = f"batch_size={self.batch_size}, shuffle={self.shuffle}"
        return f"DataLoader({self.samples} samples, {options})"
