"""NumPy's indexing, as a pair of functions on values: one reads a selection, one replaces it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.forks import cached_property
from xpgrad.core.values import Value, from_host
from xpgrad.ops import movement
from xpgrad.ops.elementwise import select
from xpgrad.ops.indexing import Bounds, check, gather, scatter_set, select_rows
from xpgrad.ops.linear import full
from xpgrad.ops.movement import broadcast, inverse, permute, ravel, reshape
from xpgrad.xp.operands import broadcasts_to, common_shape, is_operand, read


def _out_of_range(axis: int, size: int) -> Bounds:
    message = f"Index {{}} is out of range for axis {axis} with size {size}"
    return Bounds(-size, size - 1, IndexError, message)


def checked(indices: Value, axis: int, size: int) -> Value:
    """Integer indices into an axis, as positions counted from its front."""
    if indices.dtype.kind not in "iu":
        raise IndexError(located(f"Indices must be integers or bools, got {indices.dtype}"))
    wide = movement.cast(indices, dtypes.int64)
    if indices.dtype is dtypes.uint64:  # The largest ones have just turned negative.
        wide = select(wide < 0, 2**63 - 1, wide)
    wide = check(wide, _out_of_range(axis, size))
    return select(wide < 0, wide + size, wide)


def flat_positions(each: Sequence[Value], sizes: Sequence[int]) -> Value:
    """Checked positions along several axes of these sizes, as row-major positions among all."""
    try:
        shape = common_shape("Indexing", [positions.shape for positions in each])
    except ValueError as error:
        raise IndexError(str(error)) from None
    total = broadcast(each[0], shape)
    for size, positions in zip(sizes[1:], each[1:]):
        total = total * size + broadcast(positions, shape)
    return total


def true_positions(mask: Value, purpose: str = "A result whose shape depends on a mask") -> Value:
    """The flat positions at which a mask is true. How many there are depends on the data."""
    found = np.flatnonzero(mask.host(purpose))
    return movement.transfer(from_host(found, dtypes.int64), mask.device)


def _item(index: Any) -> Any:
    if index is None or index is ... or isinstance(index, slice):
        return index
    if isinstance(index, (int, np.integer)) and not isinstance(index, bool):
        return operator.index(index)
    if isinstance(index, range) or is_operand(index):
        value = read(list(index) if isinstance(index, range) else index)
        is_empty_list = isinstance(index, (list, tuple, range)) and not value.size
        return movement.cast(value, dtypes.int64) if is_empty_list else value
    raise IndexError(located(f"Cannot index with a {type(index).__name__}"))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype is dtypes.bool_


def _width(item: Any) -> int:
    """How many axes one index consumes."""
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


class _Pick(NamedTuple):
    """One array index: a mask, or checked positions."""

    indices: Value
    #: The axes that it consumes, once slices and integers have been applied.
    axes: range


class Selection:
    """What `x[key]` means for an array of some shape.

    Slices and integers come first. Array indices then pick rows from what is left, seen as a
    matrix with the indexed axes in front.
    """

    def __init__(self, shape: Shape, key: Any) -> None:
        indices = key if isinstance(key, tuple) else (key,)
        items = [_item(index) for index in indices]
        ellipses = sum(item is ... for item in items)
        spare = len(shape) - sum(map(_width, items))
        if ellipses > 1 or spare < 0:
            problem = "An index can have one ellipsis" if spare >= 0 else "Too many indices"
            raise IndexError(located(f"{problem} for an array of shape {shape}"))
        self._window: list[range] = []
        self._flipped: list[int] = []
        self._sliced: list[int] = []
        self._picks: list[_Pick] = []
        # Where the picked axes go in the result: in place if nothing separates them, else first.
        picking = [n for n, item in enumerate(items) if isinstance(item, (int, Value))]
        together = picking == list(range(picking[0], picking[-1] + 1)) if picking else False
        self._place = 0
        for n, item in enumerate(items if ellipses else [*items, ...]):
            if together and n == picking[0]:
                self._place = len(self._sliced)
            for part in [slice(None)] * spare if item is ... else [item]:
                self._consume(part, shape)
        #: As in NumPy, array indices copy, and so do integers that leave no axis. A 0-d integer
        #: counts as a plain one: `argmax` or a loop gives that here, where NumPy gives a scalar.
        self.aliases = not any(i.shape or _is_mask(i) for i in self.arrays) and (
            len(self._sliced) > len(self._picks) or ellipses == 1
        )

    def _consume(self, item: Any, shape: Shape) -> None:
        axis, start = len(self._window), len(self._sliced)
        sizes = shape[axis : axis + _width(item)]
        if item is None:
            self._sliced.append(1)
        elif isinstance(item, int):
            _out_of_range(axis, sizes[0]).enforce(item, item)
            self._window.append(range(item % sizes[0], item % sizes[0] + 1))
        elif isinstance(item, slice):
            covered = range(*item.indices(sizes[0]))
            if covered.step < 0:
                self._flipped.append(axis)
            self._window.append(covered if covered.step > 0 else covered[::-1])
            self._sliced.append(len(covered))
        else:
            if not _is_mask(item):
                item = checked(item, axis, sizes[0])
            elif any(n not in (0, size) for n, size in zip(item.shape, sizes)):
                raise IndexError(located(f"A mask of shape {item.shape} does not fit {sizes}"))
            elif item.shape != sizes:  # A mask that is empty along an axis fits, and picks nothing.
                item = full(sizes, False, dtypes.bool_, item.device)
            self._window += map(range, sizes)
            self._sliced += sizes or (1,)  # A 0-d mask adds an axis, and picks from it.
            self._picks.append(_Pick(item, range(start, len(self._sliced))))

    @property
    def arrays(self) -> list[Value]:
        return [pick.indices for pick in self._picks]

    @cached_property
    def _order(self) -> list[int]:
        picked = [axis for pick in self._picks for axis in pick.axes]
        return picked + [axis for axis in range(len(self._sliced)) if axis not in picked]

    @cached_property
    def _row(self) -> Shape:
        """The shape of what one position picks."""
        picked = sum(len(pick.axes) for pick in self._picks)
        return tuple(self._sliced[axis] for axis in self._order[picked:])

    def _length(self, pick: _Pick) -> int:
        return math.prod(self._sliced[axis] for axis in pick.axes)

    @cached_property
    def _positions(self) -> Value:
        """The rows that are picked, in the shape that the array indices broadcast to."""
        each = [true_positions(i) if _is_mask(i) else i for i in self.arrays]
        return flat_positions(each, [self._length(pick) for pick in self._picks])

    def _result_order(self, picked: int) -> Sequence[int]:
        """From the picked axes followed by a row's, to the order of the result."""
        row = range(picked, picked + len(self._row))
        return [*row[: self._place], *range(picked), *row[self._place :]]

    def _shape_with(self, picked: Shape) -> Shape:
        return (*self._row[: self._place], *picked, *self._row[self._place :])

    @property
    def shape(self) -> Shape:
        return self._shape_with(self._positions.shape) if self._picks else tuple(self._sliced)

    def _slice(self, x: Value) -> Value:
        x = movement.flip(movement.take_slice(x, tuple(self._window)), tuple(self._flipped))
        return reshape(x, tuple(self._sliced))

    def _rows(self, x: Value) -> Value:
        count = math.prod(map(self._length, self._picks))
        return reshape(permute(self._slice(x), self._order), (count, *self._row))

    def get(self, x: Value) -> Value:
        if not self._picks:
            return self._slice(x)
        positions = self._positions
        rows = reshape(gather(self._rows(x), ravel(positions)), positions.shape + self._row)
        return permute(rows, self._result_order(positions.ndim))

    def put(self, x: Value, new: Value) -> Value:
        """`x` with `new`, broadcast to the shape of the selection, in its place."""
        new = movement.transfer(new, x.device)
        if self._picks:
            rows = self._replaced(self._rows(x), new)
            moved = reshape(rows, tuple(self._sliced[axis] for axis in self._order))
            new = permute(moved, inverse(self._order))
        else:
            new = _fit(new, self.shape)
        new = movement.flip(reshape(new, tuple(map(len, self._window))), tuple(self._flipped))
        return new if new.shape == x.shape else movement.update_slice(x, new, tuple(self._window))

    def _replaced(self, rows: Value, new: Value) -> Value:
        first, *others = self.arrays
        after = len(self._row) - self._place
        if _is_mask(first) and not others and (new.ndim <= after or new.shape[-after - 1] == 1):
            # The same row goes everywhere, so the count is not needed, and this works under jit.
            row = reshape(_fit(new, self._shape_with((1,))), (1, *self._row))
            return select_rows(first, broadcast(row, rows.shape), rows)
        positions = self._positions
        new = permute(_fit(new, self.shape), inverse(self._result_order(positions.ndim)))
        return scatter_set(rows, ravel(positions), reshape(new, (positions.size, *self._row)))


def _fit(new: Value, shape: Shape) -> Value:
    """A value to assign, broadcast to `shape`. Surplus leading axes of length one are dropped."""
    given = new.shape
    while new.ndim > len(shape) and new.shape[0] == 1:
        new = reshape(new, new.shape[1:])
    if not broadcasts_to(new.shape, shape):
        raise ValueError(
            located(f"Cannot assign the shape {given} to a selection of shape {shape}")
        )
    return broadcast(new, shape)
