"""A tiled loop: a matrix product whose operands and result are expressions.

A task is a band of rows times a panel of columns. For each chunk of terms, it packs the right
operand where the cache will hold it, and runs down the band a tile at a time, with the tile's sums
in registers. The left operand is read one number at a time, so it can stay wherever it lies.

The last tile and the last chunk are moved back until they fit, and skip what has been done.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xpgrad.compiler.ir import Loop
from xpgrad.core import dtypes
from xpgrad_numpy.access import Memory
from xpgrad_numpy.blocks import Block
from xpgrad_numpy.functions import Count, Extents, Function, Point, Variable
from xpgrad_numpy.instructions import Register, zeros
from xpgrad_numpy.loops import SPAN, Tasks
from xpgrad_numpy.strides import Strides
from xpgrad_numpy.sweeps import Cut, Sweep

#: The most terms in a chunk, and rows in a band.
_CHUNK, _BAND = 256, 288
#: A band is made lower for the sake of more tasks, but packing for fewer rows than this is waste.
_ENOUGH_TASKS, _LOWEST_BAND = 8, 96


def _tile_shape(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The height of a tile, and its width in vectors."""

    def cycles(shape: tuple[int, int]) -> float:
        height, width = shape
        loads = height + width
        # It takes eight independent sums to keep two multipliers busy.
        return (
            -(-rows // height) * -(-vectors // width) * (max(height * width, loads, 8) + loads / 4)
        )

    shapes = [(h, w) for h in range(1, min(rows, 12) + 1) for w in range(1, min(vectors, 4) + 1)]
    return min((x for x in shapes if (x[0] + 1) * x[1] + 2 <= registers), key=cycles)


def _even(length: int, most: int) -> int:
    """The size of the fewest equal parts that cover `length`."""
    return -(-length // -(-length // most))


def _size(extents: Extents) -> int:
    return math.prod(extents.values())


class _Product:
    def __init__(self, f: Function, loop: Loop) -> None:
        assert loop.tiled is not None
        self._f, (self._stage, self._finish) = f, loop.stages
        (reduce,) = self._stage.reduces
        assert reduce.factor is not None
        self._left, self._right, self._total = reduce.value, reduce.factor, reduce.number
        self._dtype = self._stage.body[self._left].dtype
        self._lanes = f.processor.lanes(self._dtype)

        extents, end = list(enumerate(loop.shape + loop.reduced)), len(loop.shape)
        cuts = [0, end - sum(loop.tiled), end - loop.tiled[1], end, len(extents)]
        self._items, self._rows, self._columns, terms = (
            dict(extents[a:b]) for a, b in zip(cuts, cuts[1:])
        )
        self._origin: Point = {variable: 0 for variable, _ in extents}
        chunks = Cut.of(terms, _CHUNK)
        piece = _even(chunks.extent, chunks.piece)
        if not chunks.inner and piece % self._lanes:
            piece = min(piece + -piece % self._lanes, chunks.extent)
        self._chunks = chunks._replace(piece=piece)
        self._chunk = {chunks.lead: piece, **chunks.inner}

        right = Strides(self._stage, [self._right])
        runs = [min(right.run(x), self._lanes) for x in (self._chunk, self._columns)]
        #: Whether the right operand lies along the terms, and so has to be transposed.
        self._is_turned = runs[0] > runs[1]
        finish = Strides(self._finish, range(len(self._finish.body)))
        swept = finish.merged(self._columns) if self._is_turned else self._columns
        self._sweep = Sweep(swept, self._lanes, loop.stages)

        rows = _size(self._rows)
        self._height, self._width = _tile_shape(rows, self._sweep.count, f.processor.registers)
        self._tiles, self._panels = -(-rows // self._height), -(-self._sweep.count // self._width)
        wanted = rows * _size(self._items) * self._panels // _ENOUGH_TASKS
        self._band = _even(self._tiles, min(max(wanted, _LOWEST_BAND), _BAND) // self._height)
        self._counts = _size(self._items), -(-self._tiles // self._band), self._panels

        self._depth = _size(self._chunk) + -_size(self._chunk) % self._lanes
        self._packed = self._scratch(self._depth * self._width)
        self._is_chunked = chunks.rows * self._chunks.per_row > 1
        self._sums = self._scratch(
            (self._band if self._is_chunked else 1) * self._height * self._width
        )

    def _scratch(self, vectors: int) -> Memory:
        return Memory(self._f, self._f.array(self._dtype, vectors * self._lanes), self._dtype)

    def _place(self, row: Count, vector: Count) -> Count:
        """In an array that is as wide as a panel."""
        return self._f.linear(self._f.linear(row, self._width, vector), self._lanes)

    def write(self) -> int:
        f, chunks = self._f, self._chunks
        last_chunk = chunks.rows * chunks.per_row - 1
        with f.counting(SPAN[1], SPAN[0]) as task:
            item, band, panel = f.digits(task, self._counts)
            point = {**self._origin, **f.point(item, self._items)}
            first_tile, left_edge = f.linear(band, self._band), f.linear(panel, self._width)
            vectors = left_edge, f.least(f.linear(left_edge, 1, self._width), self._sweep.count)
            with f.counting(last_chunk + 1) as chunk:
                row, piece = f.digits(chunk, [chunks.rows, chunks.per_row])
                start, skipped = self._moved_back(piece, chunks.piece, chunks.extent)
                corner = f.shifted(point, {**f.point(row, chunks.outer), chunks.lead: start})
                (self._pack_turned if self._is_turned else self._pack)(corner, vectors)
                with f.counting(f.least(f.linear(first_tile, -1, self._tiles), self._band)) as n:
                    tile = f.linear(n, 1, first_tile)
                    top, above = self._moved_back(tile, self._height, _size(self._rows))
                    kept = f.linear(n, self._height * self._is_chunked)
                    self._keep(self._multiply(corner, top, skipped), kept, chunk)
                    with f.when(chunk, "eq", last_chunk), f.counting(self._height, above) as row:
                        here = f.shifted(point, f.point(f.linear(row, 1, top), self._rows))
                        self._finish_row(here, vectors, f.linear(row, 1, kept))
        return math.prod(self._counts)

    def _moved_back(self, number: Count, size: int, length: int) -> tuple[Count, Count]:
        """Where a part starts such that it fits, and how much of it is the part before."""
        due = self._f.linear(number, size)
        if length % size == 0:
            return due, 0
        start = self._f.least(due, length - size)
        return start, self._f.linear(start, -1, due)

    def _pack(self, corner: Point, vectors: tuple[Count, Count]) -> None:
        f, zero = self._f, zeros(self._dtype, 1)
        for block in self._sweep.blocks(f, corner, vectors):
            vector = f.linear(vectors[0], -1, block.number)
            with f.nest(self._chunk) as term:
                (x,) = block.moved(term).run(self._stage, {}, self._right)
                x = f.padded(f.spread(x, block.lanes), self._lanes, zero)
                self._packed.write(self._place(f.position(term, self._chunk), vector), x)
        if self._sweep.count % self._width:  # What was on the stack may be subnormal, and so slow.
            with (
                f.counting(self._width, f.linear(vectors[0], -1, vectors[1])) as vector,
                f.counting(self._depth) as row,
            ):
                self._packed.write(self._place(row, vector), zeros(self._dtype, self._lanes))

    def _pack_turned(self, corner: Point, vectors: tuple[Count, Count]) -> None:
        """Copies each column to a row of a strip, and then transposes that square by square."""
        f, lanes, strip = self._f, self._lanes, self._scratch(self._depth)
        with f.counting(self._width) as vector:
            first = self._sweep.start(f, f.linear(vector, 1, vectors[0]))
            with f.counting(lanes) as lane:
                column = f.least(f.linear(lane, 1, first), _size(self._columns) - 1)
                point = f.shifted(corner, f.point(column, self._columns))
                for block in Sweep(self._chunk, lanes).blocks(f, point):
                    (x,) = block.run(self._stage, {}, self._right)
                    strip.write(f.linear(lane, self._depth, block.start), f.spread(x, block.lanes))
            with f.counting(self._depth // lanes) as square:
                starts = [f.linear(square, lanes, n * self._depth) for n in range(lanes)]
                for n, x in enumerate(_transposed(f, [strip.read(at, lanes) for at in starts])):
                    self._packed.write(self._place(f.linear(square, lanes, n), vector), x)

    def _multiply(self, corner: Point, top: Count, skipped: Count) -> list[list[Variable]]:
        """The sums of one tile over one chunk."""
        f, zero = self._f, zeros(self._dtype, self._lanes)
        sums = [[Variable(f, zero) for _ in range(self._width)] for _ in range(self._height)]
        rows = [
            Block(f, f.shifted(corner, f.point(f.linear(top, 1, n), self._rows)))
            for n in range(self._height)
        ]
        terms = Strides(self._stage, [self._left]).merged(self._chunk)
        per_lead = next(iter(terms.values())) // self._chunks.piece
        with f.nest(terms, f.linear(skipped, per_lead)) as term:
            position = f.position(term, terms)
            right = [
                self._packed.read(self._place(position, n), self._lanes) for n in range(self._width)
            ]
            for row, own in zip(rows, sums):
                left = f.spread(row.moved(term).run(self._stage, {}, self._left)[0], self._lanes)
                for x, total in zip(right, own):
                    total.set(f.apply("multiply_add", left, x, total.get()))
        return sums

    def _keep(self, sums: list[list[Variable]], first_row: Count, chunk: Count) -> None:
        f = self._f
        places = {
            total: self._place(f.linear(first_row, 1, row), vector)
            for row, own in enumerate(sums)
            for vector, total in enumerate(own)
        }
        if self._is_chunked:
            with f.when(chunk, "ne", 0):
                for total, place in places.items():
                    total.set(f.apply("add", self._sums.read(place, self._lanes), total.get()))
        for total, place in places.items():
            self._sums.write(place, total.get())

    def _finish_row(self, point: Point, vectors: tuple[Count, Count], row: Count) -> None:
        f = self._f
        for block in self._sweep.blocks(f, point, vectors if self._panels > 1 else None):
            place = self._place(row, f.linear(vectors[0], -1, block.number))
            total = f.shuffle(self._sums.read(place, self._lanes), range(block.lanes))
            block.run(self._finish, {self._total: total})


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


def write_product(f: Function, loop: Loop) -> Tasks:
    points = loop.points + math.prod(loop.shape) * len(loop.stages[1].body)
    return Tasks(_Product(f, loop).write(), 2 * points // f.processor.lanes(dtypes.float32))
