"""What the compiler is told about the CPU.

Nothing here depends on the number of threads, so that results do not.
"""

from __future__ import annotations

import functools

from xpgrad.compiler.target import Lowerings, MatmulSizes, Strategy, Target
from xpgrad.core.dtypes import DType
from xpgrad_numpy.codegen.approximations import EXPANSIONS
from xpgrad_numpy.codegen.loops import LONGEST_NARROW_SUM
from xpgrad_numpy.device.caches import MOST_SCORES

#: This many independent tasks keep the cores of a laptop busy.
_ENOUGH_PARTS = 16


def _matmul_strategy(sizes: MatmulSizes, dtype: DType, tf32: bool) -> Strategy:
    is_thin = min(sizes[1:]) == 1 or sizes.rows * sizes.columns <= 9  # A tile would be mostly idle.
    return Strategy.REDUCTION if is_thin or sizes.work <= 256 * sizes.batch else Strategy.TILED


def _split_k(sizes: MatmulSizes) -> int:
    """Splits a long inner axis, to give all threads work and to keep each sum accurate."""
    tasks = sizes.batch * -(-sizes.rows // 128) * -(-sizes.columns // 64)
    for_threads = min(_ENOUGH_PARTS // tasks, sizes.inner // 512, sizes.work >> 18)
    return max(for_threads if tasks < 8 else 1, -(-sizes.inner // 2**15), 1)


def _reduction_splits(before: int, terms: int, after: int) -> int:
    if after == 1:
        # Even in float64, the sum of one lane drifts in the end.
        return terms >> 13 if terms >= (2**15 if before < _ENOUGH_PARTS else 2**18) else 1
    # Going down a long column leaves the cache before it comes back for the next.
    is_long = terms > 2 * LONGEST_NARROW_SUM and terms * after > 2**14
    return -(-terms // max(LONGEST_NARROW_SUM // 2, 2**12 // after)) if is_long else 1


@functools.cache
def _lowerings() -> Lowerings:
    from xpgrad.compiler.lowerings import fourier, table
    from xpgrad_numpy.codegen import sorting
    from xpgrad_numpy.codegen.lapack import lowerings as lapack

    limits = fourier.Limits(vector_bytes=32, longest=1024, radix=8, largest_prime=127)
    return table(fourier.kernels_within(limits), sorting.LOWERINGS, lapack.LOWERINGS)


TARGET = Target(
    matmul_strategy=_matmul_strategy,
    split_k=_split_k,
    reduction_splits=_reduction_splits,
    few_rows=1024,
    max_scores=MOST_SCORES,
    avoids_library=lambda *call: True,
    store_tanh_derivative=True,
    lowerings=_lowerings,
    has_lanes=True,
    most_work_alone=110,
    speculation=256,
    expansions=EXPANSIONS,
)
