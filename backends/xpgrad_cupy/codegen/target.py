"""What the compiler is told about the GPU, and the cost model that picks tile sizes."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from xpgrad.compiler.kernel.scalars import Expr, Math
from xpgrad.compiler.target import Lowerings, MatmulSizes, Strategy, Target
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType
from xpgrad.ops.accumulation import MAX_UNSPLIT_K, split_k_size

THREADS = 256
#: About how many threads it takes to keep a large card busy, and its number of processors. They
#: are not read from the card, so that every card rounds alike.
BUSY, _PROCESSORS = 2**16, 132
#: In cycles: what a kernel takes to start and to end.
_LAUNCH = 3000


def power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


class Tiling(NamedTuple):
    """A block's rows and columns, a thread's, and how many terms are held at a time."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int
    depth: int

    @property
    def teams(self) -> int:
        return THREADS * self.own_rows * self.own_columns // (self.rows * self.columns)

    def blocks(self, sizes: MatmulSizes) -> int:
        return sizes.batch * -(-sizes.rows // self.rows) * -(-sizes.columns // self.columns)

    def shared_elements(self) -> int:
        operands = sum(span * self.depth + 4 * max(span, self.depth) for span in self[:2])
        return max(operands, self.teams * self.rows * (self.columns + 4))

    def cycles(self, sizes: MatmulSizes) -> float:
        terms = -(-sizes.inner // self.depth) * self.depth
        # A thread with fewer accumulators reads shared memory more often for each.
        slowness = 1 + 10 / (self.own_rows * self.own_columns)
        sums = self.rows * self.columns * terms / 128 * slowness
        loads = (self.rows + self.columns) * terms / 10
        fixed = 150 * terms // self.depth + 25 * self.own_rows * self.own_columns
        rounds = -(-self.blocks(sizes) // _PROCESSORS)
        return rounds * (max(sums, loads) + min(sums, loads) / 4 + fixed)


@functools.lru_cache(1024)
def tiling(sizes: MatmulSizes, itemsize: int) -> Tiling:
    spans, found = (8, 16, 32, 64, 128), []
    for rows, columns, own in itertools.product(spans, spans, (4, 8) if itemsize == 4 else (4,)):
        # The next terms wait in registers.
        most = THREADS * 96 // itemsize // (rows + columns)
        depth = min(1 << most.bit_length() - 1, max(power_of_two_above(sizes.inner), 4))
        each = Tiling(rows, columns, own, 4, depth)
        if 1 <= each.teams <= depth // 4 and each.shared_elements() * itemsize <= 48 * 1024:
            found.append(each)
    return min(found, key=lambda each: (each.cycles(sizes), each.columns))


def _split_k(sizes: MatmulSizes) -> int:
    def cycles(splits: int) -> float:
        cut = sizes._replace(batch=sizes.batch * splits, inner=-(-sizes.inner // splits))
        summing = _LAUNCH + cut.batch * cut.rows * cut.columns / 200
        return tiling(cut, 4).cycles(cut) + (splits > 1) * summing

    # Split-K also keeps a thread's float32 sum short.
    longest = 4 * split_k_size(sizes.rows, sizes.columns, dtypes.float32)
    least = power_of_two_above(-(-sizes.inner // min(max(longest, 4096), 16384)))
    counts = [least << n for n in range(10) if not n or sizes.inner >> n >= 32 * least]
    return min(counts, key=cycles)


def _matmul_strategy(sizes: MatmulSizes, dtype: DType, tf32: bool) -> Strategy:
    """A call of cuBLAS takes microseconds however small it is, and fuses with nothing."""
    thinnest = min(sizes[1:])
    if thinnest == 1 or sizes.work <= (2**22 if thinnest <= 16 else 2**15):
        return Strategy.REDUCTION
    if thinnest <= 32 and sizes.inner > MAX_UNSPLIT_K and sizes.batch * sizes.inner > 2**22:
        return Strategy.TILED  # With split-K it would be a vast batch of small matmuls.
    has_tensor_cores = tf32 or dtype is not dtypes.float32
    most_tiled = 2**22 if has_tensor_cores else 2**28
    return Strategy.TILED if sizes.work <= most_tiled else Strategy.LIBRARY


def _reduction_splits(before: int, terms: int, after: int) -> int:
    """Splitting gives few results more blocks to run on, and keeps a float32 sum short."""
    points = before * terms * after
    if after == 1:
        is_long = terms > (8192 if before < 512 else 2**17)
        return -(-terms // (8192 if points > 2**23 else 2048)) if is_long else 1
    if before == 1 and points < BUSY and terms > 256:  # So few splits need no kernel to add them.
        return min(-(-terms // 256), 8)
    if terms <= (256 if points > 2**20 else 1024) or (before * after >= BUSY and terms <= 2048):
        return 1
    # A block takes up to 128 results, and each of its threads some of their terms.
    each = min(max(points // 1024, 2048), 32768) // min(after, 128)
    return -(-terms // max(each, 64))


def _narrowed(m: Math, x: Expr, dtype: DType) -> Expr:
    return m.join(dtype, m.make(f"to_{dtype}", dtypes.uint16, x))


def _widened(m: Math, x: Expr) -> Expr:
    return m.make("from_float16", dtypes.float32, *x.parts)


def _divide_near_one(m: Math, a: Expr, b: Expr) -> Expr:
    return a * m.make("reciprocal_near_one", b.dtype, b)


@functools.cache
def _lowerings() -> Lowerings:
    from xpgrad.compiler.lowerings import fourier, table
    from xpgrad_cupy.codegen import sorting

    # Each butterfly is a pass over memory. Once that leaves the cache, cuFFT's fewer passes win.
    limits = fourier.Limits(
        vector_bytes=0, longest=16, radix=16, largest_prime=31, most_elements=2**20
    )
    return table(fourier.kernels_within(limits), sorting.LOWERINGS)


TARGET = Target(
    matmul_strategy=_matmul_strategy,
    split_k=_split_k,
    reduction_splits=_reduction_splits,
    few_rows=8192,
    half_matmul=True,
    epilogues=True,
    narrowest_scatter=4,
    operations_per_store=48,
    narrow_indices=True,
    lowerings=_lowerings,
    has_lanes=True,
    busy_lanes=BUSY,
    speculation=2**18,
    expansions={
        ("to_bfloat16", dtypes.float32): _narrowed,
        ("to_float16", dtypes.float32): _narrowed,
        ("from_float16", dtypes.float32): _widened,
        ("divide_near_one", dtypes.float32): _divide_near_one,
    },
)
