"""The variables of a loop. An axis is split into several where that avoids a division."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xpgrad.compiler.kernel.index import Index, flatten, variables
from xpgrad.core.dtypes import Shape


class Axes(NamedTuple):
    """The extents of the variables of each axis. The last axis is the reduced one."""

    extents: tuple[Shape, ...]

    def firsts(self) -> list[int]:
        """The number of the first variable of each axis."""
        return [0, *itertools.accumulate(map(len, self.extents))][:-1]

    def positions(self) -> list[Index]:
        """The position along each axis."""
        return [flatten(variables(x, n), x) for x, n in zip(self.extents, self.firsts())]

    def refined(self, indices: Iterable[Index]) -> Axes | None:
        """Splits in two each variable that an index divides. Returns None if there is none."""
        splits: dict[int, int] = {}
        nested = (part for index in indices for part in index.nested())
        for atom in {atom for part in nested for atom, _ in part.terms}:
            if atom.kind in ("quotient", "rest"):
                dividend, divisor = atom.of
                for term, step in dividend.terms:
                    inner = divisor // abs(step)
                    divides = divisor % step == 0 and 1 < inner < term.extent
                    if term.kind == "variable" and divides and term.extent % inner == 0:
                        splits[term.of] = min(inner, splits.get(term.of, inner))
        if not splits:
            return None

        def split(extents: Shape, first: int) -> Iterator[int]:
            for n, size in enumerate(extents, first):
                yield from (size // splits[n], splits[n]) if n in splits else (size,)

        return Axes(tuple(tuple(split(*axis)) for axis in zip(self.extents, self.firsts())))
