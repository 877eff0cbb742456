"""Interleaved accesses: several in which each lane touches neighbouring elements.

One at a time they would move single elements, as for the parts of a complex array. Together they
are a few wide accesses and a transposition in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from xpgrad.compiler.kernel.ir import Instruction, Store
from xpgrad.compiler.procedure.ir import Place, Procedure, Region, regions_of
from xpgrad_numpy.codegen.access import Memory, Pattern, runs_of
from xpgrad_numpy.codegen.functions import Function
from xpgrad_numpy.codegen.instructions import Register


def neighbours(places: Sequence[tuple[int, Instruction]], most: int) -> Iterator[range]:
    """Cuts a list of arrays and affine positions into runs of 1, 2 or 4 successive elements."""

    def follows(first: int, by: int) -> bool:
        array, position = places[first]
        moved = position.detail._replace(offset=position.detail.offset + by)
        return first + by < len(places) and places[first + by] == (
            array,
            position._replace(detail=moved),
        )

    start = 0
    while start < len(places):
        count = next(
            n for n in (4, 2, 1) if n <= most and all(follows(start, by) for by in range(1, n))
        )
        yield range(start, start := start + count)


def interleaved_accesses(
    procedure: Procedure, region: Region
) -> tuple[dict[int, list[int]], dict[int, list[Store]]]:
    """What to do in place of each load or store of a region that belongs to an interleaved access.

    The first load does them all, and so does the last store. Nothing can tell, since the arrays
    are only read or only written. A load is known by its number, and a store by its `id`.
    """
    values, arrays = procedure.values, procedure.arrays
    read = {x.detail for x in values if x.op == "load"}
    loads, stores = dict[int, list[int]](), dict[int, list[Store]]()

    def runs(places: Sequence[tuple[int, int]], place: Place) -> Iterator[slice]:
        for run in neighbours([(array, values[n]) for array, n in places], most=4):
            array = places[run[0]][0]
            if len(run) > 1 and arrays[array].place is place and arrays[array].dtype.kind in "fc":
                yield slice(run.start, run.stop)

    for _, group in itertools.groupby(region.statements, lambda x: bool(regions_of(x))):
        block = list(group)
        reads = [x for x in block if isinstance(x, int) and values[x].op == "load"]
        for run in runs([(values[n].detail, values[n].operands[0]) for n in reads], Place.OPERAND):
            loads |= {n: [] for n in reads[run]} | {reads[run.start]: reads[run]}
        writes = [x for x in block if isinstance(x, Store) and x.buffer not in read]
        for run in runs([(x.buffer, x.position) for x in writes], Place.RESULT):
            stores |= {id(x): [] for x in writes[run]} | {id(writes[run.stop - 1]): writes[run]}
    return loads, stores


def _concatenated(f: Function, xs: Sequence[Register]) -> Register:
    """Of equal vectors, whose number is a power of two."""
    while len(xs) > 1:
        xs = [f.shuffle(a, range(2 * a.lanes), b) for a, b in zip(xs[::2], xs[1::2])]
    return xs[0]


def _transposed(f: Function, xs: Sequence[Register]) -> list[Register]:
    """Transposes each square of four lanes by four vectors, with shuffles that stay within it."""
    lanes = xs[0].lanes

    def mixed(a: Register, b: Register, *picks: int) -> Register:
        squares = range(0, lanes, 4)
        return f.shuffle(a, [n + x % 4 + x // 4 * lanes for n in squares for x in picks], b)

    low = [mixed(a, b, 0, 4, 1, 5) for a, b in (xs[:2], xs[2:])]
    high = [mixed(a, b, 2, 6, 3, 7) for a, b in (xs[:2], xs[2:])]
    return [mixed(a, b, *picks) for a, b in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _spans(offsets: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(offset + n for offset in offsets for n in range(count))


def _in_squares(index: Pattern) -> bool:
    return len(index.offsets) % 4 == 0


def load_interleaved(memory: Memory, index: Pattern, count: int) -> list[Register]:
    """The vectors at `index`, at `index + 1` and so on. The lanes are a power of two."""
    f, (base, offsets), lanes = memory.f, index, len(index.offsets)

    def pieces(starts: Sequence[int], size: int) -> Register:
        return _concatenated(f, [memory.read(f.linear(base, 1, x), size) for x in starts])

    spans = _spans(offsets, count)
    if len(set(spans)) == len(spans) and len(runs_of(spans)) == 1:
        first = min(offsets)
        whole = pieces([first], len(spans))
        return [f.shuffle(whole, [x - first + n for x in offsets]) for n in range(count)]
    if count == 4 and _in_squares(index):
        return _transposed(f, [pieces(offsets[n::4], 4) for n in range(4)])
    whole = pieces(offsets, count)
    return [f.shuffle(whole, range(n, count * lanes, count)) for n in range(count)]


def store_interleaved(memory: Memory, index: Pattern, xs: Sequence[Register]) -> None:
    """Stores the vectors at `index`, at `index + 1` and so on."""
    f, (base, offsets), lanes = memory.f, index, len(index.offsets)
    xs = [f.splat(x, lanes) for x in xs]
    if len(xs) == 4 and _in_squares(index):
        for n, x in enumerate(_transposed(f, xs)):
            memory.store(Pattern(base, _spans(offsets[n::4], 4)), x)
        return
    places = tuple(offset + n for n in range(len(xs)) for offset in offsets)
    memory.store(Pattern(base, places), _concatenated(f, xs))
