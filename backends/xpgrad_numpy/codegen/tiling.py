"""How a matmul is cut up to fit the registers, the caches and the threads.

A tile's accumulators stay in registers. It is as wide as a panel of the right operand, packed for
one chunk of terms at a time. A task is a band of tiles, one below another, times a group of panels.
"""

from __future__ import annotations

from typing import NamedTuple

from xpgrad_numpy.codegen.functions import Extents
from xpgrad_numpy.codegen.sweeps import Cut

#: The most terms in a chunk, and rows in a band.
_CHUNK, _BAND = 256, 288
#: A band is made lower for the sake of more tasks, but packing for fewer rows than this is waste.
_ENOUGH_TASKS, _LOWEST_BAND = 8, 96


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def _even(length: int, most: int) -> int:
    """The size of the fewest equal parts that cover `length`."""
    return ceil_div(length, ceil_div(length, most))


def chunks_of(terms: Extents, lanes: int, stride: int) -> Cut:
    """`stride` is how many bytes lie between two terms of the left operand."""
    # Lines that are a multiple of a page apart compete for a few places in the cache.
    cut = Cut.of(terms, _CHUNK // 2 if stride and stride % 2048 == 0 else _CHUNK)
    piece = _even(cut.extent, cut.piece)
    return cut._replace(piece=piece if cut.inner else min(piece + -piece % lanes, cut.extent))


class Tiling(NamedTuple):
    #: A tile's rows, and its columns in vectors.
    height: int
    width: int
    #: How many tiles there are down the result, and how many panels across it.
    tiles: int
    panels: int
    #: How many of each a task has.
    band: int
    group: int

    @staticmethod
    def of(items: int, rows: int, vectors: int, depth: int, registers: int) -> Tiling:
        """`depth` is the number of terms if they are all in one chunk, and else zero."""
        height, width = _tile(rows, vectors, registers)
        tiles, panels = ceil_div(rows, height), ceil_div(vectors, width)
        share = rows * items * panels // _ENOUGH_TASKS
        band = _even(tiles, min(max(share, _LOWEST_BAND), _BAND) // height)
        # With few terms it is memory that limits, and that is quickest along the result's rows.
        group = min(_CHUNK // depth, share // (band * height)) if depth else 1
        return Tiling(height, width, tiles, panels, band, _even(panels, max(group, 1)))


def _tile(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    def cycles(shape: tuple[int, int]) -> float:
        height, width = shape
        loads = height + width
        # It takes eight accumulators to keep two multipliers busy.
        each = max(height * width, loads, 8) + loads / 4
        return ceil_div(rows, height) * ceil_div(vectors, width) * each

    shapes = [(h, w) for h in range(1, min(rows, 12) + 1) for w in range(1, min(vectors, 4) + 1)]
    return min(((h, w) for h, w in shapes if (h + 1) * w + 2 <= registers), key=cycles)
