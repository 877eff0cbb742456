"""How the indices of an expression move with the loop variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from xpgrad.compiler.kernel.ir import Phase
from xpgrad_numpy.codegen.functions import Extents


class Strides:
    """The step of each variable in each index that `roots` or the phase's stores use."""

    def __init__(self, phase: Phase, roots: Iterable[int]) -> None:
        body, positions = phase.body, [store.position for store in phase.stores]
        needed = phase.needed([*roots, *positions, *(store.value for store in phase.stores)])
        self._used: list[Counter[int]] = []
        for index in (body[n] for n in positions + needed if body[n].op == "affine"):
            terms = zip((body[n] for n in index.operands), index.detail.steps)
            self._used.append(Counter({x.detail: step for x, step in terms if x.op == "variable"}))

    def step(self, extents: Extents) -> int:
        """The largest step that the innermost of these variables has in any index."""
        variable = max(extents, default=-1)
        return max((abs(steps[variable]) for steps in self._used), default=0)

    def run(self, extents: Extents) -> int:
        """How many elements along the innermost of these variables lie close together."""
        return extents.get(max(extents, default=-1), 1) if self.step(extents) <= 4 else 0

    def crosswise(self, variable: int, far: int) -> int | None:
        """A variable with a step of one, in an index where that of `variable` is `far` or more."""
        strided = (steps for steps in self._used if abs(steps[variable]) >= far)
        return next((n for steps in strided for n, step in steps.items() if abs(step) == 1), None)

    def merged(self, extents: Extents) -> Extents:
        """The variables that remain after collapsing those that are contiguous in every index."""
        kept: list[tuple[int, int]] = []
        for variable, size in extents.items():
            if kept and all(steps[kept[-1][0]] == steps[variable] * size for steps in self._used):
                size *= kept.pop()[1]
            kept.append((variable, size))
        return dict(kept)
