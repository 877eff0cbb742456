"""The loop IR: what a backend renders as machine code."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.forks import cached_property


class Instruction(NamedTuple):
    """One scalar operation. Its operands are earlier instructions, by position.

    `op` is "constant", "variable", "load" or "total", with the number, the loop variable, the
    buffer or the reduction as `detail`; "cast", "bitcast" or "select"; one of `INDEXING`, which
    never overflow and divide only what is not negative; "quotient" or "rest", which truncate and
    never divide by 0 or -1; "fmod" or "copysign"; the name of an elementwise primitive that
    `scalars` leaves alone; or one that the backend's own expansions made.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


INDEXING = ("index_add", "index_multiply", "index_divide", "index_modulo")


class Store(NamedTuple):
    buffer: int
    position: int
    value: int
    #: How the value combines with what is there, if iterations may meet at one index.
    combine: str | None = None


class Reduce(NamedTuple):
    """Combines `value` over the reduced variables. Later stages see it as the total `number`."""

    number: int
    value: int
    combine: str
    #: The bytes of the constant that the combination starts from.
    identity: bytes
    #: In a tiled loop, what `value` is multiplied by.
    factor: int | None = None


class Phase(NamedTuple):
    """A body of instructions. If `inner`, it runs at every value of the reduced variables."""

    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    reduces: tuple[Reduce, ...]
    inner: bool

    def needed(self, roots: Iterable[int]) -> list[int]:
        """`roots` and the instructions that they depend on, in order."""
        found = set(roots)
        for n in reversed(range(len(self.body))):
            if n in found:
                found.update(self.body[n].operands)
        return sorted(found)

    def variables(self) -> list[frozenset[int]]:
        """For each instruction, the loop variables that it depends on, totals aside."""
        found: list[frozenset[int]] = []
        for op, _, operands, detail in self.body:
            own = frozenset([detail] if op == "variable" else [])
            found.append(own.union(*(found[n] for n in operands)))
        return found


@dataclass(frozen=True)
class Loop:
    """Stages that run one after another at every point of `shape`. Points are independent.

    The variables count through `shape`, and then through `reduced`. A stage never loads what an
    earlier one stored. Buffers are numbered within the loop, so loops that do the same are equal.
    """

    shape: Shape
    reduced: Shape
    phases: tuple[Phase, ...]
    #: What each buffer is read as. Complex and half-precision ones are read by their parts.
    buffers: tuple[DType, ...]
    index_dtype: DType
    #: Whether memory is contiguous along the last kept variable rather than a reduced one.
    across: bool = False
    #: For a matrix product: how many of the last axes of `shape` are rows, and then columns.
    #: Its first stage has one reduction, whose value has no column in it and whose factor no row.
    tiled: tuple[int, int] | None = None
    unaligned: frozenset[int] = frozenset()

    @property
    def points(self) -> int:
        return math.prod(self.shape + self.reduced)

    @cached_property
    def written(self) -> set[int]:
        return {store.buffer for phase in self.phases for store in phase.stores}

    @cached_property
    def read(self) -> set[int]:
        loaded = {x.detail for phase in self.phases for x in phase.body if x.op == "load"}
        return loaded | {s.buffer for phase in self.phases for s in phase.stores if s.combine}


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
