"""What the compiler is told about the CPU.

Nothing here depends on the number of threads, so that results do not.
"""

from __future__ import annotations

from xpgrad.compiler.target import Sizes, Target, Way
from xpgrad.core.dtypes import DType
from xpgrad_numpy.backend import MOST_SCORES
from xpgrad_numpy.codegen.approximations import EXPANSIONS
from xpgrad_numpy.codegen.loops import LONGEST_NARROW_SUM

#: So many independent parts keep the cores of a laptop busy.
_ENOUGH_PARTS = 16


def _way(sizes: Sizes, dtype: DType, tf32: bool) -> Way:
    is_thin = min(sizes[1:]) == 1 or sizes.rows * sizes.columns <= 9  # A tile would be mostly idle.
    return Way.SUM if is_thin or sizes.work <= 256 * sizes.batch else Way.TILES


def _product_pieces(sizes: Sizes) -> int:
    """A small result of many terms has too few tasks, and too long a sum."""
    tasks = sizes.batch * -(-sizes.rows // 128) * -(-sizes.columns // 64)
    for_threads = min(_ENOUGH_PARTS // tasks, sizes.inner // 512, sizes.work >> 18)
    return max(for_threads if tasks < 8 else 1, -(-sizes.inner // 2**15), 1)


def _reduction_pieces(before: int, terms: int, after: int) -> int:
    if after == 1:
        # Even in float64, the sum of one lane drifts in the end.
        return terms >> 13 if terms >= (2**15 if before < _ENOUGH_PARTS else 2**18) else 1
    # Going down a long column leaves the cache before it comes back for the next.
    is_long = terms > 2 * LONGEST_NARROW_SUM and terms * after > 2**14
    return -(-terms // max(LONGEST_NARROW_SUM // 2, 2**12 // after)) if is_long else 1


TARGET = Target(
    product=_way,
    product_pieces=_product_pieces,
    reduction_pieces=_reduction_pieces,
    few_rows=1024,
    most_scores=MOST_SCORES,
    library_products=False,
    slopes_beside_tanh=True,
    expansions=EXPANSIONS,
)
