"""The program that the compiler hands a backend: buffers, and the steps that fill them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from xpgrad.compiler.kernel.ir import Loop
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.values import Concrete
from xpgrad.graph import Node

#: Every buffer starts at a multiple of so many bytes, unless it is an odd part of another.
ALIGNMENT = 16


class Role(Enum):
    #: Each call fills a table with one 64-bit slot for each of the first four kinds. A slot
    #: holds an address, except that a scalar's holds its value.
    SCALAR = auto()
    ARGUMENT = auto()
    RESULT = auto()
    STATUS = auto()
    #: These are at the same address in every call.
    CELL = auto()
    CONSTANT = auto()
    TEMPORARY = auto()
    PART = auto()


class Part(NamedTuple):
    """Where a buffer lies within a fixed one, in bytes. With a `stride`, a `Repeat` moves it."""

    whole: Buffer
    offset: int
    stride: int = 0
    #: How many repeats enclose the one that moves it.
    depth: int = 0
    #: If it goes round a ring: of how many strides, and where it starts.
    period: int = 0
    phase: int = 0

    def at(self, counts: Sequence[int]) -> int:
        """Its offset once each enclosing repeat has run so many times."""
        if not self.stride:
            return self.offset
        count = counts[self.depth] + self.phase
        return self.offset + self.stride * (count % self.period if self.period else count)


@dataclass(eq=False)
class Buffer:
    """A contiguous array in row-major order."""

    role: Role
    shape: Shape
    dtype: DType
    #: Its slot in the table, its position among cells or constants, or its offset in the arena.
    place: int = 0
    part: Part | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_fixed(self) -> bool:
        return self.role.value >= Role.CELL.value

    @property
    def is_aligned(self) -> bool:
        part = self.part
        return not part or ((part.offset | part.stride) % ALIGNMENT == 0 and part.whole.is_aligned)

    @property
    def root(self) -> Buffer:
        """The buffer that owns its memory."""
        return self.part.whole.root if self.part else self


class Launch(NamedTuple):
    """A loop over particular buffers."""

    loop: Loop
    buffers: tuple[Buffer, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [self.buffers[n] for n in self.loop.read]

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffers[n] for n in self.loop.written]


class Kernel(NamedTuple):
    """Loops that do not depend on each other, and so may run side by side."""

    launches: tuple[Launch, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.writes]


class Tensor(NamedTuple):
    """How an array lies in a buffer, in elements."""

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0


class Routine(NamedTuple):
    """What a library is asked for: the primitive `name`, on arrays that lie just so.

    An axis of size one may have any stride. "matmul" may have a third operand, a vector to add to
    each row of the result.
    """

    name: str
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class Library(NamedTuple):
    """A routine over particular buffers. It needs no Python.

    The last of `writes` is its workspace, which is empty until the backend gives it a shape.
    """

    routine: Routine
    reads: list[Buffer]
    writes: list[Buffer]


class Call(NamedTuple):
    """A primitive that runs through the backend's eager code."""

    node: Node
    reads: list[Buffer]
    writes: list[Buffer]


class Repeat(NamedTuple):
    """Steps that run `length` times over, each time on the next parts of some buffers."""

    steps: Sequence[Step]
    length: int
    reads: list[Buffer]
    writes: list[Buffer]


Native: TypeAlias = Kernel | Library | Repeat
Step: TypeAlias = Native | Call


def leaves(steps: Sequence[Step]) -> Iterator[Kernel | Library | Call]:
    """The steps, with the body of each repeat in its place."""
    for step in steps:
        yield from leaves(step.steps) if isinstance(step, Repeat) else [step]


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    #: One for each slot of the table: the arguments, the results, then the status.
    arguments: list[Buffer]
    results: list[Buffer]
    #: If there are checks: a verdict, then the least and greatest integer that each one saw.
    status: list[Buffer]
    checks: list[Node]
    constants: list[Concrete]

    def segments(self) -> Iterator[list[Native] | Call]:
        """The steps, with each stretch that needs no Python in a list."""
        stretch: list[Native] = []
        for step in self.steps:
            if isinstance(step, Call):
                if stretch:
                    yield stretch
                yield step
                stretch = []
            else:
                stretch.append(step)
        if stretch:
            yield stretch


#: The values of the verdict. The host sets the first, and the program one of the others.
PENDING, FAILED, PASSED = 0, 1, 2
