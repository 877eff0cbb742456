"""The arithmetic of positions: sums of multiples of loop variables, kept in simplest form."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from xpgrad.core.dtypes import Shape


class Atom(NamedTuple):
    """A term that takes the values from 0 to `extent - 1`.

    A "variable" has its number as `of`. A "quotient" or a "rest" has an `Index` and a divisor.
    A "computed" one has the number of the scalar that holds it.
    """

    kind: str
    of: Any
    extent: int


class Index(NamedTuple):
    """An offset plus a sum of atoms times their steps. It is a tuple since those hash fastest."""

    terms: frozenset[tuple[Atom, int]] = frozenset()
    offset: int = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(frozenset({(atom, 1)})) if atom.extent > 1 else Index()

    @property
    def least(self) -> int:
        return self.offset + sum(min(step, 0) * (atom.extent - 1) for atom, step in self.terms)

    @property
    def greatest(self) -> int:
        return self.offset + sum(max(step, 0) * (atom.extent - 1) for atom, step in self.terms)

    @property
    def reach(self) -> int:
        """A bound on the magnitude of any partial sum of its terms."""
        return abs(self.offset) + sum(abs(step) * (atom.extent - 1) for atom, step in self.terms)

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _simplified([*self.terms, *other.terms], self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        terms = frozenset((atom, step * factor) for atom, step in self.terms if factor)
        return Index(terms, self.offset * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """For an index that is never negative."""
        exact = frozenset(term for term in self.terms if term[1] % divisor == 0)
        rest = Index(self.terms - exact, self.offset)
        shift = rest.least // divisor
        whole = Index(frozenset((atom, step // divisor) for atom, step in exact), shift)
        rest += -shift * divisor
        if rest.greatest < divisor:
            return whole, rest
        quotient = Atom("quotient", (rest, divisor), rest.greatest // divisor + 1)
        return whole + Index.of(quotient), Index.of(Atom("rest", (rest, divisor), divisor))

    def step(self, variable: int) -> int:
        """How far it moves, outside any division, when a loop variable grows by one."""
        return sum(n for atom, n in self.terms if atom.kind == "variable" and atom.of == variable)

    @lru_cache(2**14)  # noqa: B019 (an index is a plain value)
    def nested(self) -> frozenset[Index]:
        """This index and all those that are divided within it."""
        divided = (atom.of[0] for atom, _ in self.terms if atom.kind in ("quotient", "rest"))
        return frozenset([self]).union(*map(Index.nested, divided))


def _simplified(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    steps: dict[Atom, int] = {}
    for atom, step in terms:
        steps[atom] = steps.get(atom, 0) + step
    for atom, step in steps.items():
        if atom.kind == "quotient" and step:
            # n * d * (x // d) + n * (x % d) is n * x, which undoes a reshape of contiguous data.
            dividend, divisor = atom.of
            rest = Atom("rest", atom.of, divisor)
            if steps.get(rest, 0) * divisor == step:
                whole = dividend * steps.pop(rest)
                del steps[atom]
                return _simplified([*steps.items(), *whole.terms], offset + whole.offset)
    return Index(frozenset(term for term in steps.items() if term[1]), offset)


Point: TypeAlias = tuple[Index, ...]


@lru_cache(2**14)
def variables(shape: Shape, first: int = 0) -> Point:
    return tuple(Index.of(Atom("variable", n, size)) for n, size in enumerate(shape, first))


@lru_cache(2**14)
def flatten(point: Point, shape: Shape) -> Index:
    """The row-major position of `point`."""
    position = Index()
    for index, size in zip(point, shape):
        position = position * size + index
    return position


@lru_cache(2**14)
def unflatten(position: Index, shape: Shape) -> Point:
    point = []
    for axis in range(len(shape) - 1, -1, -1):
        if math.prod(shape[:axis]) == 1:
            position, index = Index(), position
        else:
            position, index = divmod(position, shape[axis])
        point.append(index)
    return tuple(point[::-1])
