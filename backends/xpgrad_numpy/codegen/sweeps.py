"""Cutting the points of some loop variables into blocks that fill a vector.

A roll or a padding makes an index nonlinear, by a modulo or a clamp. Such indices are tabulated for
every point. Each interval of blocks over which they are linear then gets code of its own, which
has plain loads where it would have had to gather.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xpgrad.compiler.kernel.ir import Phase
from xpgrad.compiler.kernel.scalars import constant_value
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.blocks import Block, Operand, pattern
from xpgrad_numpy.codegen.functions import Coordinates, Count, Extents, Function
from xpgrad_numpy.codegen.instructions import literals

#: Beyond these, tabulating the indices or compiling the intervals takes too long.
_MOST_POINTS, _MOST_INTERVALS = 2**22, 6

_NONLINEAR: dict[str, Callable[..., Any]] = {
    "index_divide": np.floor_divide,
    "index_modulo": np.remainder,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "equal": np.equal,
}

#: The values of some instructions at every point, by their phase's `id` and their position.
_Tables: TypeAlias = dict[tuple[int, int], NDArray[Any]]


class Cut(NamedTuple):
    """A cut of some variables into pieces: `piece` values of the `lead`, by all of the `inner`."""

    outer: Extents
    lead: int
    extent: int
    piece: int
    inner: Extents

    @staticmethod
    def of(extents: Extents, most: int) -> Cut:
        """Cuts into pieces of at most `most` points."""
        items = list(extents.items()) or [(-1, 1)]
        lead, size = len(items) - 1, 1
        while lead and 2 * size * items[lead][1] <= most:
            lead, size = lead - 1, size * items[lead][1]
        piece = min(most // size, items[lead][1])
        return Cut(dict(items[:lead]), *items[lead], piece, dict(items[lead + 1 :]))

    @property
    def rows(self) -> int:
        return math.prod(self.outer.values())

    @property
    def per_row(self) -> int:
        return -(-self.extent // self.piece)

    @property
    def grain(self) -> int:
        """How many points each value of the lead has."""
        return math.prod(self.inner.values())


class Sweep:
    """Blocks of up to `width` points. `phases` are those whose nonlinear indices to tabulate."""

    def __init__(self, extents: Extents, width: int, phases: Sequence[Phase] = ()) -> None:
        self.cut = cut = Cut.of(extents, width)
        self.lanes, self.count = cut.piece * cut.grain, cut.rows * cut.per_row
        self._tables: _Tables = {}
        if self.lanes > 1 and cut.extent * cut.grain <= _MOST_POINTS:
            self._tables = {key: x for phase in phases for key, x in self._tabulate(phase).items()}
        self._intervals = self._linear_intervals()
        if len(self._intervals) > _MOST_INTERVALS:
            self._tables = {}
            self._intervals = self._linear_intervals()

    def _coordinates(self, points: int) -> dict[int, NDArray[Any]]:
        cut = self.cut
        along = np.unravel_index(np.arange(points), (cut.extent, *cut.inner.values()))
        return dict(zip((cut.lead, *cut.inner), along))

    def _tabulate(self, phase: Phase) -> _Tables:
        """Tables of the nonlinear instructions that depend only on the variables of the lanes."""
        cut, knowable, nonlinear = self.cut, set[int](), []
        variables = phase.variables()
        for n, (op, dtype, operands, detail) in enumerate(phase.body):
            is_own = op == "variable" and detail in (cut.lead, *cut.inner)
            follows = op in ("affine", "cast", *_NONLINEAR) and knowable.issuperset(operands)
            if (is_own or follows or op == "constant") and dtype is dtypes.int64:
                knowable.add(n)
            if follows and op in _NONLINEAR and variables[n]:
                nonlinear.append(n)
        found: dict[int, Any] = {}
        coordinates = self._coordinates(cut.extent * cut.grain) if nonlinear else {}
        for n in phase.needed(nonlinear):
            op, dtype, operands, detail = phase.body[n]
            values = [found[x] for x in operands]
            if op == "affine":
                found[n] = sum(map(operator.mul, values, detail.steps), detail.offset)
            elif operands:
                found[n] = values[0] if op == "cast" else _NONLINEAR[op](*values)
            else:
                is_variable = op == "variable"
                found[n] = coordinates[detail] if is_variable else constant_value(detail, dtype)
        return {(id(phase), n): found[n] for n in nonlinear}

    def _linear_intervals(self) -> list[range]:
        """Intervals of blocks, in each of which all lanes of a table advance by one fixed step."""
        whole, rest = divmod(self.cut.extent, self.cut.piece)
        jumps, turns = np.zeros((2, whole * bool(self._tables)), bool)
        for table in self._tables.values():
            moves = np.diff(table[: whole * self.lanes].reshape(whole, self.lanes), axis=0)
            jumps[1:] |= (moves if table.dtype == bool else moves != moves[:, :1]).any(axis=1)
            turns[2:] |= moves[1:, 0] != moves[:-1, 0]
        starts = [0]
        for block in np.flatnonzero(jumps | turns)[: 2 * _MOST_INTERVALS + 1].tolist():
            if jumps[block] or block > starts[-1] + 1:
                starts.append(block)
        starts += [whole] * bool(rest)
        return list(map(range, starts, [*starts[1:], self.cut.per_row]))

    def rows(self, f: Function, point: Coordinates, span: tuple[Count, Count]) -> Iterator[Block]:
        """Emits loops over some rows of blocks. The caller emits their body at each yield."""
        with f.counting(span[1], span[0]) as row:
            yield from self._row(f, point, row, 0, self.cut.per_row)

    def blocks(
        self, f: Function, point: Coordinates, span: tuple[Count, Count] | None = None
    ) -> Iterator[Block]:
        """The same for some blocks, or for all. The variables are added to those of `point`."""
        per_row = self.cut.per_row
        if span is None or per_row == 1:
            yield from self.rows(f, point, span or (0, self.cut.rows))
        elif self.cut.rows == 1:
            yield from self._row(f, point, 0, *span)
        else:
            stop = f.divided(f.linear(span[1], 1, per_row - 1), per_row)[0]
            with f.counting(stop, f.divided(span[0], per_row)[0]) as row:
                yield from self._row(f, point, row, *(f.linear(row, -per_row, x) for x in span))

    def start(self, f: Function, number: Count) -> Count:
        """The position of the first point of a block."""
        row, block = f.divided(number, self.cut.per_row)
        return f.linear(row, self.cut.extent * self.cut.grain, f.linear(block, self.lanes))

    def _row(
        self, f: Function, point: Coordinates, row: Count, first: Count, end: Count
    ) -> Iterator[Block]:
        cut, points = self.cut, self.cut.extent * self.cut.grain
        point = f.shifted(point, f.point(row, cut.outer) | dict.fromkeys(cut.inner, 0))
        for interval in self._intervals:
            lanes = min(self.lanes, points - interval.start * self.lanes)
            offsets = {n: tuple(x.tolist()) for n, x in self._coordinates(lanes).items()}
            with f.counting(f.least(end, interval.stop), f.greatest(first, interval.start)) as n:
                block = interval.start if len(interval) == 1 else n
                yield Block(
                    f,
                    f.shifted(point, {cut.lead: f.linear(block, cut.piece)}),
                    offsets,
                    lanes,
                    f.linear(row, cut.per_row, block),
                    f.linear(row, points, f.linear(block, self.lanes)),
                    {key: self._at(f, x, interval, block) for key, x in self._tables.items()},
                )

    def _at(self, f: Function, table: NDArray[Any], interval: range, block: Count) -> Operand:
        start = interval.start * self.lanes
        values = table[start : start + self.lanes].tolist()
        if table.dtype == bool:
            return literals(values, dtypes.bool_)
        slope = int(table[start + self.lanes]) - values[0] if len(interval) > 1 else 0
        base = f.linear(block, slope, values[0] - slope * interval.start)
        return pattern(base, [x - values[0] for x in values])
