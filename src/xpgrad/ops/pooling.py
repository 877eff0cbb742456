"""The maximum and the sum of each window that slides over the last axes.

Both passes read and never scatter, so `jit` fuses them and every device adds in the same order.
In the vjp, each element of the input looks at the few windows that can have covered it.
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
from xpgrad.core.values import Concrete, Derivatives, Flags, Value, Values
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

#: The most terms that are unrolled.
_FEW = 32

#: Reduces two rows to one. A row has arrays of one shape that slide side by side.
Combine: TypeAlias = Callable[[Values, Values], Values]


class PoolSpec(NamedTuple):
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


def pool_spec(
    size: Shape, positions: Shape, kernel: Shape, stride: Shape, dilation: Shape, below: Shape
) -> PoolSpec:
    """Along an axis with one window, the stride is replaced by one that gives no overlap."""
    spans = windows.spans(kernel, dilation)
    stride = tuple(span if n == 1 else step for n, span, step in zip(positions, spans, stride))
    return PoolSpec(size, positions, kernel, stride, dilation, below)


def _along(
    row: Values, combine: Combine, axis: int, count: int, k: int, step: int, gap: int
) -> Values:
    """`count` windows of `k` elements along one axis. Pairing them off takes log(k) rounds."""

    def every(start: int, count: int, step: int) -> Values:
        covered = range(start, start + (count - 1) * step + 1, step)
        return [widened(part_of(x, axis, covered)) for x in row]

    if k <= 4:
        return reduce(combine, (every(i * gap, count, step) for i in range(k)))
    unit = math.gcd(step, 2 * gap)
    needed = ((count - 1) * step + (k // 2 - 1) * 2 * gap) // unit + 1
    pairs = combine(every(0, needed, unit), every(gap, needed, unit))
    most = _along(pairs, combine, axis, count, k // 2, step // unit, 2 * gap // unit)
    return combine(most, every((k - 1) * gap, count, step)) if k % 2 else most


def _combined(padded: Values, combine: Combine, spec: PoolSpec) -> Values:
    """The elements of each window, combined in row-major order by an associative function."""
    geometry = spec.positions, spec.kernel, spec.stride, spec.dilation
    if math.prod(spec.kernel) <= _FEW:
        taps = (windows.at_end(padded[0].shape, tap) for tap in windows.taps(*geometry))
        return reduce(combine, ([widened(take_slice(x, tap)) for x in padded] for tap in taps))
    for axis, along_it in reversed(list(enumerate(zip(*geometry), len(spec.lead(padded[0]))))):
        padded = _along(padded, combine, axis, *along_it)
    return padded


def _tiles(x: Value, spec: PoolSpec) -> tuple[Value, Axes]:
    """A view in which windows that tile `x` have axes of their own, and those axes."""
    lead = spec.lead(x)
    shape = (*lead, *itertools.chain(*zip(spec.positions, spec.kernel)))
    return reshape(windows.pad(x, spec.padding), shape), tuple(range(len(lead) + 1, len(shape), 2))


# In the vjp, the padded input is cut into blocks of one stride. Laid out as (..., *stride, *blocks)
# it lines up with the windows, shifted by one block for each window that overlaps.


def _blocks(spec: PoolSpec) -> Shape:
    return tuple(n + overlap - 1 for n, overlap in zip(spec.positions, spec.overlap))


def _to_whole_blocks(spec: PoolSpec) -> windows.Padding:
    return spec.padding_to([n * step for n, step in zip(_blocks(spec), spec.stride)])


def _shifted(y: Value, fill: int, spec: PoolSpec) -> Iterator[tuple[Shape, Value]]:
    """For each shift, what `y` holds for the window that starts so many blocks earlier."""
    lead, blocks, overlap = spec.lead(y), _blocks(spec), spec.overlap
    y = windows.pad(y, tuple((n - 1, n - 1) for n in overlap), fill)
    for shift in itertools.product(*map(range, overlap)):
        seen = [range(n - 1 - by, n - 1 - by + m) for n, by, m in zip(overlap, shift, blocks)]
        part = reshape(
            take_slice(y, windows.at_end(y.shape, seen)), (*lead, *(1,) * len(blocks), *blocks)
        )
        yield shift, broadcast(part, (*lead, *spec.stride, *blocks))


def _into_blocks(x: Value, fill: int, spec: PoolSpec) -> Value:
    """For an `x` with spatial axes alone."""
    split = tuple(itertools.chain(*zip(_blocks(spec), spec.stride)))
    x = reshape(windows.pad(x, _to_whole_blocks(spec), fill), split)
    return permute(x, [*range(1, x.ndim, 2), *range(0, x.ndim, 2)])


def _out_of_blocks(x: Value, spec: PoolSpec) -> Value:
    rank, padding = len(spec.size), _to_whole_blocks(spec)
    first = x.ndim - 2 * rank
    pairs = ((axis + rank, axis) for axis in range(first, first + rank))
    x = permute(x, [*range(first), *itertools.chain(*pairs)])
    x = reshape(x, (*x.shape[:first], *windows.padded_size(spec.size, padding)))
    return windows.pad(x, tuple((-low, -high) for low, high in padding))


# The sum


def _sums(x: Value, *, spec: PoolSpec) -> Values:
    if spec.is_tiling:
        tiles, axes = _tiles(x, spec)
        return [sum_p(widened(tiles), axes=axes)]
    return _combined([windows.pad(x, spec.padding)], lambda a, b: [a[0] + b[0]], spec)


def _sums_vjp(
    cotangents: Derivatives, outs: Values, wanted: Flags, x: Value, *, spec: PoolSpec
) -> Derivatives:
    (g,), terms = cotangents, []
    assert g is not None
    for shift, part in _shifted(g, 0, spec):
        inside = np.zeros(spec.stride + (1,) * len(shift), bool)
        inside[tuple(slice(k - by * s) for k, by, s in zip(spec.kernel, shift, spec.stride))] = True
        terms.append(
            part if inside.all() else select(windows.table(inside, dtypes.bool_, part), part, 0)
        )
    return [cast(_out_of_blocks(reduce(add, terms), spec), x.dtype)]


def _sum_dtype(x: Value) -> DType:
    return dtypes.promote(x.dtype, dtypes.float32)


#: (x; spec) -> (sums,), in float32 or wider. The windows have no dilation.
sum_pool_p: Composite = Composite(
    "sum_pool",
    lambda x, *, spec: [((*spec.lead(x), *spec.positions), _sum_dtype(x))],
    _sums,
    _sums_vjp,
    lambda x, *, spec: sum_pool_p(x, spec=spec),
)


def sum_pool(x: Value, spec: PoolSpec) -> Value:
    """The sum of each window, in float32 or wider."""
    if not x.size:
        return full((*spec.lead(x), *spec.positions), 0, _sum_dtype(x), x.device)
    is_simple = math.prod(spec.overlap) <= _FEW
    return (sum_pool_p.results if is_simple else _sums)(x, spec=spec)[0]


# The maximum


def _index_dtype(spec: PoolSpec) -> DType:
    return dtypes.int32 if math.prod(spec.size) < 2**31 else dtypes.int64


def _numbered(x: Value, spec: PoolSpec) -> Value:
    """The row-major position of each element among the spatial axes."""
    return reshape(cast(iota((math.prod(spec.size),), 0, x.device), _index_dtype(spec)), spec.size)


def _padded_low(x: Value, spec: PoolSpec) -> Value:
    lowest = -math.inf if dtypes.is_inexact(x.dtype) else int(np.iinfo(x.dtype).min)
    return windows.pad(x, spec.padding, lowest)


def _maxima(x: Value, spec: PoolSpec) -> Value:
    """Quick, but its derivative would be shared between ties."""
    if spec.is_tiling:
        tiles, axes = _tiles(x, spec)
        return max_p(tiles, axes=axes)
    return cast(_combined([_padded_low(x, spec)], lambda a, b: [maximum(*a, *b)], spec)[0], x.dtype)


def _winners_of_tiles(x: Value, spec: PoolSpec) -> Values:
    tiles, axes = _tiles(x, spec)
    numbers = broadcast(_tiles(_numbered(x, spec), spec)[0], tiles.shape)
    is_top = tiles.eq(spread(_maxima(x.detach(), spec), tiles.shape, axes))
    # Ranks that put the last NaN highest, and below the NaNs the first maximum.
    ranks = select(is_top, -1 - numbers, -1 - math.prod(spec.size))
    best = max_p(select(tiles.ne(tiles), numbers, ranks), axes=axes)
    index = select(best < 0, -1 - best, best)
    chosen = select(numbers.eq(spread(index, tiles.shape, axes)), tiles, 0)
    return sum_p(chosen, axes=axes), index


def _winners(x: Value, spec: PoolSpec) -> Values:
    """The element that each window picks, and its position: the first maximum or the last NaN."""
    if spec.is_tiling:
        return _winners_of_tiles(x, spec)

    def duel(first: Values, second: Values) -> Values:
        wins = (second[0] > first[0]) | second[0].ne(second[0])
        if any(spec.below):  # Padding loses even to minus infinity.
            wins = wins | (first[1] < 0)
        return [select(wins, b, a) for a, b in zip(first, second)]

    padded = _padded_low(x, spec)
    numbers = broadcast(windows.pad(_numbered(x, spec), spec.padding, -1), padded.shape)
    value, index = _combined([padded, numbers], duel, spec)
    return cast(value, x.dtype), index


def _max_pool(x: Value, *, spec: PoolSpec) -> Values:
    value, index = _winners(x, spec)
    # Two results of one chain of comparisons would make `jit` materialise every link of it.
    return value if x.carries_derivative or type(x) is Concrete else _maxima(x, spec), index


def _max_pool_vjp(
    cotangents: Derivatives, outs: Values, wanted: Flags, x: Value, *, spec: PoolSpec
) -> Derivatives:
    g = cotangents[0]
    assert g is not None
    numbers = _into_blocks(_numbered(x, spec), -1, spec)
    terms = [
        widened(select(index.eq(broadcast(numbers, index.shape)), part, 0))
        for (_, part), (_, index) in zip(_shifted(g, 0, spec), _shifted(outs[1], -1, spec))
    ]
    return [cast(_out_of_blocks(reduce(add, terms), spec), x.dtype)]


#: (x; spec) -> (maxima, positions). A window that holds nothing but padding has the position -1.
max_pool_p: Composite = Composite(
    "max_pool",
    lambda x, *, spec: [
        ((*spec.lead(x), *spec.positions), dtype) for dtype in (x.dtype, _index_dtype(spec))
    ],
    _max_pool,
    _max_pool_vjp,
    lambda x, *, spec: max_pool_p(x, spec=spec),
)


def max_pool_with_indices(x: Value, spec: PoolSpec) -> Values:
    """The maximum of each window, and its row-major position among the spatial axes of `x`."""
    if not x.size:
        return [
            full(shape, 0, dtype, x.device)
            for shape, dtype in max_pool_p.abstract_results(x, spec=spec)
        ]
    return (
        max_pool_p.results(x, spec=spec) if math.prod(spec.overlap) <= _FEW else _winners(x, spec)
    )


def max_pool(x: Value, spec: PoolSpec) -> Value:
    """The maximum of each window. All of its derivative goes to one element."""
    return _maxima(x, spec) if x.size and type(x) is Concrete else max_pool_with_indices(x, spec)[0]
