"""Names for loops, such as `fused_max_exp_sum_divide`, which profilers show."""

from __future__ import annotations

import re
from collections.abc import Collection

from xpgrad.compiler.fusion.costs import work_of
from xpgrad.compiler.fusion.kinds import SCATTERS
from xpgrad.compiler.fusion.reductions import COMBINE
from xpgrad.compiler.kernel.scalars import COMPARISONS

_MOST_PRIMITIVES, _LONGEST = 4, 64
#: These give a loop its structure, and so say the most about it.
_STRUCTURAL = {"matmul", *COMBINE, *SCATTERS}
#: These are named only if the loop has nothing else.
_PLUMBING = {"cast", "where", "clamp", "store_with", "bitwise_and", "bitwise_invert", *COMPARISONS}


def loop_name(primitives: Collection[str]) -> str:
    """An identifier with the costliest of `primitives`, in the order in which they are given."""
    telling = [name for name in primitives if name not in _PLUMBING] or primitives
    ranked = sorted(telling, key=lambda name: (name not in _STRUCTURAL, -work_of(name)))
    main = [name for name in telling if name in ranked[:_MOST_PRIMITIVES]]
    return re.sub(r"\W", "_", "_".join(["fused", *(main or ["copy"])]), flags=re.ASCII)[:_LONGEST]
