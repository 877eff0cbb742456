"""The maximum and the sum of each window that slides over the last axes.

Both passes read and never scatter, so `jit` fuses them and every device adds in the same order.
Going back, each element of the input looks at the few windows that can have covered it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import Derivatives
from xpgrad.core.values import Concrete, Value
from xpgrad.ops import windows
from xpgrad.ops.elementwise import maximum, select
from xpgrad.ops.linear import full
from xpgrad.ops.movement import (
    broadcast,
    cast,
    iota,
    part_of,
    permute,
    reshape,
    take_slice,
    widened,
)
from xpgrad.ops.reduction import Axes, max_p, spread, sum_p

#: The most terms that are written out one by one.
_FEW = 32

#: Arrays of one shape that go through the windows side by side.
Row: TypeAlias = Sequence[Value]
Combine: TypeAlias = Callable[[Row, Row], Row]


class Sliding(NamedTuple):
    """Along each axis, `positions` windows of which the first starts `below` before the input."""

    size: Shape
    positions: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    below: Shape

    @property
    def padding(self) -> windows.Padding:
        """What makes the input end where the last window does. It may cut."""
        spans = windows.spans(self.kernel, self.dilation)
        return self.padding_to(
            [(n - 1) * s + w for n, s, w in zip(self.positions, self.stride, spans)]
        )

    @property
    def overlap(self) -> Shape:
        """How many windows can reach over one element."""
        spans = windows.spans(self.kernel, self.dilation)
        return tuple(-(-span // step) for span, step in zip(spans, self.stride))

    @property
    def is_tiling(self) -> bool:
        """Whether large windows lie edge to edge, so that a reduction over a view will do."""
        is_plain = self.kernel == self.stride and max(self.dilation) == 1
        return is_plain and math.prod(self.kernel) > _FEW and max(map(max, self.padding)) <= 0

    def padding_to(self, size: Sequence[int]) -> windows.Padding:
        return tuple((low, new - n - low) for low, new, n in zip(self.below, size, self.size))

    def lead(self, x: Value) -> Shape:
        return x.shape[: x.ndim - len(self.size)]


def sliding(
    size: Shape, positions: Shape, kernel: Shape, stride: Shape, dilation: Shape, below: Shape
) -> Sliding:
    """A window with one position has no stride to speak of, and gets one without overlap."""
    spans = windows.spans(kernel, dilation)
    stride = tuple(span if n == 1 else step for n, span, step in zip(positions, spans, stride))
    return Sliding(size, positions, kernel, stride, dilation, below)


def _along(row: Row, combine: Combine, axis: int, count: int, k: int, step: int, gap: int) -> Row:
    """`count` windows of `k` elements along one axis. Pairing them off takes log(k) rounds."""

    def every(start: int, count: int, step: int) -> Row:
        covered = range(start, start + (count - 1) * step + 1, step)
        return [widened(part_of(x, axis, covered)) for x in row]

    if k <= 4:
        return reduce(combine, (every(i * gap, count, step) for i in range(k)))
    unit = math.gcd(step, 2 * gap)
    needed = ((count - 1) * step + (k // 2 - 1) * 2 * gap) // unit + 1
    pairs = combine(every(0, needed, unit), every(gap, needed, unit))
    most = _along(pairs, combine, axis, count, k // 2, step // unit, 2 * gap // unit)
    return combine(most, every((k - 1) * gap, count, step)) if k % 2 else most


def _combined(padded: Row, combine: Combine, how: Sliding) -> Row:
    """The elements of each window, combined in row-major order by an associative function."""
    geometry = how.positions, how.kernel, how.stride, how.dilation
    if math.prod(how.kernel) <= _FEW:
        taps = (windows.at_end(padded[0].shape, tap) for tap in windows.taps(*geometry))
        return reduce(combine, ([widened(take_slice(x, tap)) for x in padded] for tap in taps))
    for axis, along_it in reversed(list(enumerate(zip(*geometry), len(how.lead(padded[0]))))):
        padded = _along(padded, combine, axis, *along_it)
    return padded


def _tiles(x: Value, how: Sliding) -> tuple[Value, Axes]:
    """A view in which windows that tile `x` have axes of their own, and those axes."""
    lead = how.lead(x)
    shape = (*lead, *itertools.chain(*zip(how.positions, how.kernel)))
    return reshape(windows.pad(x, how.padding), shape), tuple(range(len(lead) + 1, len(shape), 2))


# Going back, the padded input is cut into blocks of one stride. Laid out as (..., *stride, *blocks)
# it lines up with the windows, shifted by one block for each window that overlaps.


def _blocks(how: Sliding) -> Shape:
    return tuple(n + overlap - 1 for n, overlap in zip(how.positions, how.overlap))


def _to_whole_blocks(how: Sliding) -> windows.Padding:
    return how.padding_to([n * step for n, step in zip(_blocks(how), how.stride)])


def _shifted(y: Value, fill: int, how: Sliding) -> Iterator[tuple[Shape, Value]]:
    """For each shift, what `y` holds for the window that starts so many blocks earlier."""
    lead, blocks, overlap = how.lead(y), _blocks(how), how.overlap
    y = windows.pad(y, tuple((n - 1, n - 1) for n in overlap), fill)
    for shift in itertools.product(*map(range, overlap)):
        seen = [range(n - 1 - by, n - 1 - by + m) for n, by, m in zip(overlap, shift, blocks)]
        part = reshape(
            take_slice(y, windows.at_end(y.shape, seen)), (*lead, *(1,) * len(blocks), *blocks)
        )
        yield shift, broadcast(part, (*lead, *how.stride, *blocks))


def _into_blocks(x: Value, fill: int, how: Sliding) -> Value:
    """For an `x` with spatial axes alone."""
    split = tuple(itertools.chain(*zip(_blocks(how), how.stride)))
    x = reshape(windows.pad(x, _to_whole_blocks(how), fill), split)
    return permute(x, [*range(1, x.ndim, 2), *range(0, x.ndim, 2)])


def _out_of_blocks(x: Value, how: Sliding) -> Value:
    rank, padding = len(how.size), _to_whole_blocks(how)
    first = x.ndim - 2 * rank
    pairs = ((axis + rank, axis) for axis in range(first, first + rank))
    x = permute(x, [*range(first), *itertools.chain(*pairs)])
    x = reshape(x, (*x.shape[:first], *windows.padded_size(how.size, padding)))
    return windows.pad(x, tuple((-low, -high) for low, high in padding))


# The sum


def _sums(x: Value, *, how: Sliding) -> Row:
    if how.is_tiling:
        tiles, axes = _tiles(x, how)
        return [sum_p(widened(tiles), axes=axes)]
    return _combined([windows.pad(x, how.padding)], lambda a, b: [a[0] + b[0]], how)


def _sums_back(
    cotangents: Derivatives, outs: Row, wanted: Sequence[bool], x: Value, *, how: Sliding
) -> Derivatives:
    (g,), terms = cotangents, []
    assert g is not None
    for shift, part in _shifted(g, 0, how):
        inside = np.zeros(how.stride + (1,) * len(shift), bool)
        inside[tuple(slice(k - by * s) for k, by, s in zip(how.kernel, shift, how.stride))] = True
        terms.append(
            part if inside.all() else select(windows.table(inside, dtypes.bool_, part), part, 0)
        )
    return [cast(_out_of_blocks(reduce(add, terms), how), x.dtype)]


def _sum_dtype(x: Value) -> DType:
    return dtypes.promote(x.dtype, dtypes.float32)


#: (x; how) -> (sums,), in float32 or wider. The windows have no dilation.
sum_pool_p: Composite = Composite(
    "sum_pool",
    lambda x, *, how: [((*how.lead(x), *how.positions), _sum_dtype(x))],
    _sums,
    _sums_back,
    lambda x, *, how: sum_pool_p(x, how=how),
)


def sum_pool(x: Value, how: Sliding) -> Value:
    """The sum of each window, in float32 or wider."""
    if not x.size:
        return full((*how.lead(x), *how.positions), 0, _sum_dtype(x), x.device)
    is_simple = math.prod(how.overlap) <= _FEW
    return (sum_pool_p.results if is_simple else _sums)(x, how=how)[0]


# The maximum


def _index_dtype(how: Sliding) -> DType:
    return dtypes.int32 if math.prod(how.size) < 2**31 else dtypes.int64


def _numbered(x: Value, how: Sliding) -> Value:
    """The row-major position of each element among the spatial axes."""
    return reshape(cast(iota((math.prod(how.size),), 0, x.device), _index_dtype(how)), how.size)


def _padded_low(x: Value, how: Sliding) -> Value:
    lowest = -math.inf if dtypes.is_inexact(x.dtype) else int(np.iinfo(x.dtype).min)
    return windows.pad(x, how.padding, lowest)


def _maxima(x: Value, how: Sliding) -> Value:
    """Quick, but its derivative would be shared between ties."""
    if how.is_tiling:
        tiles, axes = _tiles(x, how)
        return max_p(tiles, axes=axes)
    return cast(_combined([_padded_low(x, how)], lambda a, b: [maximum(*a, *b)], how)[0], x.dtype)


def _winners_of_tiles(x: Value, how: Sliding) -> Row:
    tiles, axes = _tiles(x, how)
    numbers = broadcast(_tiles(_numbered(x, how), how)[0], tiles.shape)
    is_top = tiles.eq(spread(_maxima(x.detach(), how), tiles.shape, axes))
    # Ranks that put the last NaN highest, and below the NaNs the first maximum.
    ranks = select(is_top, -1 - numbers, -1 - math.prod(how.size))
    best = max_p(select(tiles.ne(tiles), numbers, ranks), axes=axes)
    index = select(best < 0, -1 - best, best)
    chosen = select(numbers.eq(spread(index, tiles.shape, axes)), tiles, 0)
    return sum_p(chosen, axes=axes), index


def _winners(x: Value, how: Sliding) -> Row:
    """The element that each window picks, and its position: the first maximum or the last NaN."""
    if how.is_tiling:
        return _winners_of_tiles(x, how)

    def duel(first: Row, second: Row) -> Row:
        wins = (second[0] > first[0]) | second[0].ne(second[0])
        if any(how.below):  # Padding loses even to minus infinity.
            wins = wins | (first[1] < 0)
        return [select(wins, b, a) for a, b in zip(first, second)]

    padded = _padded_low(x, how)
    numbers = broadcast(windows.pad(_numbered(x, how), how.padding, -1), padded.shape)
    value, index = _combined([padded, numbers], duel, how)
    return cast(value, x.dtype), index


def _max_pool(x: Value, *, how: Sliding) -> Row:
    value, index = _winners(x, how)
    # Two results of one chain of comparisons would make jit store every link of it.
    return value if x.carries_derivative or type(x) is Concrete else _maxima(x, how), index


def _max_pool_back(
    cotangents: Derivatives, outs: Row, wanted: Sequence[bool], x: Value, *, how: Sliding
) -> Derivatives:
    g = cotangents[0]
    assert g is not None
    numbers = _into_blocks(_numbered(x, how), -1, how)
    terms = [
        widened(select(index.eq(broadcast(numbers, index.shape)), part, 0))
        for (_, part), (_, index) in zip(_shifted(g, 0, how), _shifted(outs[1], -1, how))
    ]
    return [cast(_out_of_blocks(reduce(add, terms), how), x.dtype)]


#: (x; how) -> (maxima, positions). A window that holds nothing but padding has the position -1.
max_pool_p: Composite = Composite(
    "max_pool",
    lambda x, *, how: [
        ((*how.lead(x), *how.positions), dtype) for dtype in (x.dtype, _index_dtype(how))
    ],
    _max_pool,
    _max_pool_back,
    lambda x, *, how: max_pool_p(x, how=how),
)


def max_pool_with_indices(x: Value, how: Sliding) -> Row:
    """The maximum of each window, and its row-major position among the spatial axes of `x`."""
    if not x.size:
        return [
            full(shape, 0, dtype, x.device)
            for shape, dtype in max_pool_p.abstract_results(x, how=how)
        ]
    return max_pool_p.results(x, how=how) if math.prod(how.overlap) <= _FEW else _winners(x, how)


def max_pool(x: Value, how: Sliding) -> Value:
    """The maximum of each window. All of its derivative goes to one element."""
    return _maxima(x, how) if x.size and type(x) is Concrete else max_pool_with_indices(x, how)[0]
