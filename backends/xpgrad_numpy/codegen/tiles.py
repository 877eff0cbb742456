"""A tiled loop: a matmul whose operands and result are expressions.

The right operand is packed where the cache will hold it. The left one is read a number at a time,
so it can stay wherever it lies. The epilogue runs on each tile as soon as that is finished.

The last tile and the last chunk are moved back until they fit, and skip what has been done.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xpgrad.compiler.kernel.ir import Loop, cost
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.access import Memory
from xpgrad_numpy.codegen.blocks import Block
from xpgrad_numpy.codegen.functions import Coordinates, Count, Extents, Function, Variable
from xpgrad_numpy.codegen.instructions import Register, zeros
from xpgrad_numpy.codegen.loops import SPAN, Tasks
from xpgrad_numpy.codegen.strides import Strides
from xpgrad_numpy.codegen.sweeps import Sweep
from xpgrad_numpy.codegen.tiling import Tiling, ceil_div, chunks_of
from xpgrad_numpy.device.caches import CACHE_LINE


def _size(extents: Extents) -> int:
    return math.prod(extents.values())


class _Panel(NamedTuple):
    """Some vectors of columns, and the memory that has a row of them for each term."""

    first: Count
    end: Count
    packed: Memory


class _Matmul:
    def __init__(self, f: Function, loop: Loop) -> None:
        self._f, (self._phase, self._finish) = f, loop.phases
        (reduce,) = self._phase.reduces
        assert reduce.factor is not None
        self._left, self._right, self._accumulator = reduce.value, reduce.factor, reduce.accumulator
        self._dtype = self._phase.body[self._left].dtype
        self._lanes = lanes = f.processor.lanes(self._dtype)

        extents = loop.shape + loop.reduced
        self._items, self._rows, self._columns, terms = (
            {n: extents[n] for n in variables} for variables in loop.matmul_variables()
        )
        self._origin: Coordinates = dict.fromkeys(range(len(extents)), 0)
        self._strides = left = Strides(self._phase, [self._left])
        self._chunks = chunks = chunks_of(terms, lanes, left.step(terms) * self._dtype.itemsize)
        self._chunk = {chunks.lead: chunks.piece, **chunks.inner}
        self._depth = ceil_div(_size(self._chunk), lanes) * lanes
        self._last_chunk = chunks.rows * chunks.per_row - 1

        right = Strides(self._phase, [self._right])
        #: Whether the right operand lies along the terms, and so has to be transposed.
        self._is_transposed = min(right.run(self._chunk), lanes) > right.run(self._columns)
        swept: Extents = self._columns
        if self._is_transposed:
            swept = Strides(self._finish, []).merged(swept)
        self._sweep = Sweep(swept, lanes, loop.phases)
        sizes = _size(self._items), _size(self._rows), self._sweep.count
        depth = 0 if self._last_chunk else self._depth
        self._tiling = tiling = Tiling.of(*sizes, depth, f.processor.registers)
        self._packed = self._scratch(tiling.group * self._depth * tiling.width)
        kept_tiles = tiling.band if self._last_chunk else 1
        self._sums = self._scratch(kept_tiles * tiling.height * tiling.width)

    def _scratch(self, vectors: int) -> Memory:
        return Memory(self._f, self._f.array(self._dtype, vectors * self._lanes), self._dtype)

    def _place(self, row: Count, vector: Count = 0) -> Count:
        """The position of a vector in an array that is as wide as a panel."""
        return self._f.linear(self._f.linear(row, self._tiling.width, vector), self._lanes)

    def write(self) -> int:
        """Emits the loop, and returns the number of its tasks."""
        f, chunks, tiling = self._f, self._chunks, self._tiling
        bands, groups = ceil_div(tiling.tiles, tiling.band), ceil_div(tiling.panels, tiling.group)
        with f.counting(SPAN[1], SPAN[0]) as task, f.counting(self._last_chunk + 1) as chunk:
            item, band, group = f.digits(task, [_size(self._items), bands, groups])
            outer, piece = f.digits(chunk, [chunks.rows, chunks.per_row])
            start, skipped = self._moved_back(piece, chunks.piece, chunks.extent)
            corner = {**f.point(item, self._items), **f.point(outer, chunks.outer)}
            corner = {**self._origin, **corner, chunks.lead: start}
            for panel in self._panels(group):
                (self._pack_transposed if self._is_transposed else self._pack)(corner, panel)
            for n, tile in self._members(band, tiling.band, tiling.tiles):
                top, above = self._moved_back(tile, tiling.height, _size(self._rows))
                kept = f.linear(n, tiling.height if self._last_chunk else 0)
                for panel in self._panels(group):
                    for _, block in self._results(chunk, corner, top, above, panel):
                        block.prefetch(self._finish)
                    self._keep(self._multiply(corner, top, skipped, panel), kept, chunk)
                    for place, block in self._results(chunk, corner, top, above, panel):
                        sums = self._sums.read(f.linear(self._place(kept), 1, place), self._lanes)
                        block.run(self._finish, {self._accumulator: sums})
        return _size(self._items) * bands * groups

    def _members(self, part: Count, size: int, total: int) -> Iterator[tuple[Count, Count]]:
        """A loop over one part of a range: the number within the part, and within the whole."""
        f = self._f
        with f.counting(f.least(f.linear(part, -size, total), size) if total % size else size) as n:
            yield n, f.linear(part, size, n)

    def _panels(self, group: Count) -> Iterator[_Panel]:
        f, tiling = self._f, self._tiling
        for n, panel in self._members(group, tiling.group, tiling.panels):
            first = f.linear(panel, tiling.width)
            end = f.least(f.linear(first, 1, tiling.width), self._sweep.count)
            yield _Panel(first, end, self._packed.part(self._place(f.linear(n, self._depth))))

    def _moved_back(self, number: Count, size: int, length: int) -> tuple[Count, Count]:
        """Where a part starts so that it fits, and by how much it overlaps the previous one."""
        due = self._f.linear(number, size)
        if length % size == 0:
            return due, 0
        start = self._f.least(due, length - size)
        return start, self._f.linear(start, -1, due)

    def _vectors(self, point: Coordinates, panel: _Panel) -> Iterator[tuple[Count, Block]]:
        """A loop across a panel."""
        span = panel[:2] if self._tiling.panels > 1 else None
        for block in self._sweep.blocks(self._f, point, span):
            yield self._f.linear(panel.first, -1, block.number), block

    def _pack(self, corner: Coordinates, panel: _Panel) -> None:
        f, width = self._f, self._tiling.width
        # Memory is quickest along its rows, unless finding each vector of a row takes longer.
        is_plain = self._sweep.cut.rows == 1
        with f.nest(self._chunk if is_plain else {}) as outer:
            for vector, block in self._vectors(f.shifted(corner, outer), panel):
                with f.nest({} if is_plain else self._chunk) as inner:
                    (x,) = block.moved(inner).run(self._phase, {}, self._right)
                    x = f.padded(f.splat(x, block.lanes), self._lanes, zeros(self._dtype, 1))
                    term = f.position(outer | inner, self._chunk)
                    panel.packed.write(self._place(term, vector), x)
        if self._sweep.count % width:  # What was on the stack may be subnormal, and so slow.
            used = f.linear(panel.first, -1, panel.end)
            with f.counting(width, used) as vector, f.counting(self._depth) as row:
                panel.packed.write(self._place(row, vector), zeros(self._dtype, self._lanes))

    def _pack_transposed(self, corner: Coordinates, panel: _Panel) -> None:
        """Copies each column to a row of a strip, and then transposes that square by square."""
        f, lanes, strip = self._f, self._lanes, self._scratch(self._depth)
        with f.counting(self._tiling.width) as vector:
            first = self._sweep.start(f, f.linear(vector, 1, panel.first))
            with f.counting(lanes) as lane:
                column = f.least(f.linear(lane, 1, first), _size(self._columns) - 1)
                point = f.shifted(corner, f.point(column, self._columns))
                for block in Sweep(self._chunk, lanes).blocks(f, point):
                    (x,) = block.run(self._phase, {}, self._right)
                    strip.write(f.linear(lane, self._depth, block.start), f.splat(x, block.lanes))
            with f.counting(self._depth // lanes) as square:
                starts = [f.linear(square, lanes, n * self._depth) for n in range(lanes)]
                for n, x in enumerate(_transposed(f, [strip.read(at, lanes) for at in starts])):
                    panel.packed.write(self._place(f.linear(square, lanes, n), vector), x)

    def _row(self, corner: Coordinates, top: Count, below: Count) -> Coordinates:
        return self._f.shifted(corner, self._f.point(self._f.linear(top, 1, below), self._rows))

    def _multiply(
        self, corner: Coordinates, top: Count, skipped: Count, panel: _Panel
    ) -> list[list[Variable]]:
        """The accumulators of one tile, summed over one chunk."""
        f, lanes, (height, width, *_) = self._f, self._lanes, self._tiling
        strides, zero = self._strides, zeros(self._dtype, lanes)
        # If rows lie side by side, terms are too far apart for the processor to see them coming.
        per_line = CACHE_LINE // self._dtype.itemsize // max(strides.step(self._rows), 1)
        below = range(2 * height - 1, height - 1, -per_line - 1) if per_line else ()
        rows, coming = (
            [Block(f, self._row(corner, top, n)) for n in each] for each in (range(height), below)
        )
        sums = [[Variable(f, zero) for _ in range(width)] for _ in rows]
        terms = strides.merged(self._chunk)
        with f.nest(terms, f.linear(skipped, terms[min(terms)] // self._chunks.piece)) as term:
            position = f.position(term, terms)
            right = [panel.packed.read(self._place(position, n), lanes) for n in range(width)]
            for row in coming:
                row.moved(term).prefetch(self._phase, self._left)
            for row, own in zip(rows, sums):
                left = f.splat(row.moved(term).run(self._phase, {}, self._left)[0], lanes)
                for x, accumulator in zip(right, own):
                    accumulator.set(f.apply("multiply_add", left, x, accumulator.get()))
        return sums

    def _keep(self, sums: list[list[Variable]], first_row: Count, chunk: Count) -> None:
        """Stores a tile's accumulators, added to those of the earlier chunks."""
        f, kept = self._f, self._sums.part(self._place(first_row))
        accumulators = list(enumerate(accumulator for row in sums for accumulator in row))
        if self._last_chunk:
            with f.when(chunk, "ne", 0):
                for n, accumulator in accumulators:
                    earlier = kept.read(n * self._lanes, self._lanes)
                    accumulator.set(f.apply("add", earlier, accumulator.get()))
        for n, accumulator in accumulators:
            kept.write(n * self._lanes, accumulator.get())

    def _results(
        self, chunk: Count, corner: Coordinates, top: Count, above: Count, panel: _Panel
    ) -> Iterator[tuple[Count, Block]]:
        """In the last chunk, a loop over the vectors of a tile, with their places in its sums."""
        f = self._f
        with f.when(chunk, "eq", self._last_chunk), f.counting(self._tiling.height, above) as row:
            for vector, block in self._vectors(self._row(corner, top, row), panel):
                yield self._place(row, vector), block


def _transposed(f: Function, rows: Sequence[Register]) -> Sequence[Register]:
    """Each round swaps the two squares off the diagonal of every square of twice their side."""
    size = len(rows)
    for side in (1 << n for n in range(size.bit_length() - 1)):
        upper = [n - side + size if n & side else n for n in range(size)]
        lower = [n + size if n & side else n + side for n in range(size)]
        rows = [
            f.shuffle(rows[n & ~side], lower if n & side else upper, rows[n | side])
            for n in range(size)
        ]
    return rows


def write_matmul(f: Function, loop: Loop) -> Tasks:
    points = loop.points + math.prod(loop.shape) * cost(loop.phases[1].body)
    return Tasks(_Matmul(f, loop).write(), 2 * points // f.processor.lanes(dtypes.float32))
