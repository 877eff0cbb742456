"""Names for loops, such as `fused_max_exp_sum_divide`, which profilers show."""

from __future__ import annotations

import re
from collections.abc import Collection

from xpgrad.compiler.fusion.costs import work_of
from xpgrad.compiler.fusion.kinds import SCATTERS
from xpgrad.compiler.fusion.reductions import COMBINE

_MOST_PRIMITIVES, _LONGEST = 4, 64
#: These give a loop its structure, and so say the most about it. The others say the least.
_STRUCTURAL = {"matmul", *COMBINE, *SCATTERS}
_PLUMBING = {"cast", "where", "beside"}


def loop_name(primitives: Collection[str]) -> str:
    """An identifier with the costliest of `primitives`, in the order in which they are given."""
    ranked = sorted(primitives, key=lambda x: (x not in _STRUCTURAL, x in _PLUMBING, -work_of(x)))
    main = [name for name in primitives if name in ranked[:_MOST_PRIMITIVES]]
    return re.sub(r"\W", "_", "_".join(["fused", *(main or ["copy"])]), flags=re.ASCII)[:_LONGEST]
