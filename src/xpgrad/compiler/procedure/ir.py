"""A procedure: what one lane does from start to end, with loops, branches and arrays of its own.

All lanes run the same procedure and never meet. A GPU gives each a thread, and the CPU an element
of a vector. The form is SSA with regions, as in MLIR's `scf`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from xpgrad.compiler.kernel.ir import Instruction, Store
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import ShapeDtype


class Place(Enum):
    OPERAND = auto()  # A buffer that is only read.
    RESULT = auto()  # A buffer that starts out undefined.
    LOCAL = auto()  # Each lane has its own, on its stack. It starts out undefined.
    SCRATCH = auto()  # The same, but in a buffer, which the renderer lays out.


class ArrayType(NamedTuple):
    place: Place
    shape: Shape
    dtype: DType

    @property
    def is_private(self) -> bool:
        return self.place in (Place.LOCAL, Place.SCRATCH)


class Region(NamedTuple):
    """Statements, and the values that they hand to the `If` or the `While` that holds them."""

    statements: tuple[Statement, ...]
    yields: tuple[int, ...] = ()


class If(NamedTuple):
    """`results` are what the region that runs yields."""

    condition: int
    then: Region
    otherwise: Region
    results: tuple[int, ...]


class While(NamedTuple):
    """Runs `body` while the first of its `parameters` is true.

    They start as `initial`, and then are what the body last yielded. `results` are their values
    at the end.
    """

    initial: tuple[int, ...]
    parameters: tuple[int, ...]
    body: Region
    results: tuple[int, ...]
    #: A bound on the iterations, if one is known.
    trips: int | None


#: An integer computes the value with that number.
Statement: TypeAlias = int | Store | If | While

#: For estimates of work: how often a loop runs that has no bound.
_TYPICAL_TRIPS = 64
#: Scratch memory has room for whole vectors of up to this many lanes.
_WIDEST = 32


@dataclass(frozen=True)
class Procedure:
    """`values` are instructions of the kernel IR whose operands are other values, or else:

    - "lane", the number of the lane;
    - "group", the lane divided by a constant power of two, which is the same in the lanes that
      run in step;
    - "parameter" or "result", which an `If` or a `While` defines;
    - "upper_bound", an integer that is no less than its operand, and the same in the lanes that
      run in step.

    No statement computes a constant or the lane. A load's `detail` is a position in `arrays`.
    """

    lanes: int
    arrays: tuple[ArrayType, ...]
    values: tuple[Instruction, ...]
    body: Region
    #: Whether neighbouring lanes mostly take the same path through neighbouring memory.
    is_coherent: bool
    name: str = field(compare=False)

    @property
    def buffers(self) -> list[int]:
        """The arrays that a launch passes: the operands, the results, and then scratch memory."""
        places = Place.OPERAND, Place.RESULT, Place.SCRATCH
        return [n for place in places for n, x in enumerate(self.arrays) if x.place is place]

    @property
    def written(self) -> list[ShapeDtype]:
        """The types of the buffers after the operands."""
        lanes = -(-self.lanes // _WIDEST) * _WIDEST if self.lanes > 1 else 1
        return [
            ShapeDtype((lanes, *shape) if place is Place.SCRATCH else shape, dtype)
            for place, shape, dtype in map(self.arrays.__getitem__, self.buffers)
            if place is not Place.OPERAND
        ]

    @property
    def is_bounded(self) -> bool:
        return all(x.trips is not None for x in walk(self.body) if isinstance(x, While))


def regions_of(statement: Statement) -> tuple[Region, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, While) else ()


def walk(region: Region) -> Iterator[Statement]:
    """Every statement, each before those that it holds."""
    for statement in region.statements:
        yield statement
        for inner in regions_of(statement):
            yield from walk(inner)


def work(region: Region, with_loops: bool = True) -> int:
    """About how many instructions one lane runs in a region."""
    total = len(region.statements)
    for x in region.statements:
        if isinstance(x, If):
            total += work(x.then, with_loops) + work(x.otherwise, with_loops)
        elif isinstance(x, While) and with_loops:
            total += work(x.body) * (_TYPICAL_TRIPS if x.trips is None else x.trips)
    return total
