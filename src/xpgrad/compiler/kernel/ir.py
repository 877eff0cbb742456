"""The kernel IR: loops of scalar instructions, which a backend renders as machine code."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.forks import cached_property


class Affine(NamedTuple):
    """An index: `offset`, plus each operand of the instruction times its step."""

    steps: tuple[int, ...]
    offset: int = 0


class Instruction(NamedTuple):
    """One scalar operation. Its operands are earlier instructions, by position.

    `op` is one of these:

    - "constant", whose `detail` is its bytes;
    - "variable", "accumulator" or "load", whose `detail` is the number of the loop variable, the
      reduction or the buffer;
    - "affine", whose `detail` is an `Affine`. It never overflows, and every position is one;
    - "index_divide" or "index_modulo", of an index that is not negative by a constant;
    - "quotient" or "rest", which truncate and never divide by 0 or -1;
    - "cast", "bitcast", "select", "fmod" or "copysign";
    - an elementwise primitive that `scalars` does not expand, or what a backend expands one to.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


class Store(NamedTuple):
    buffer: int
    position: int
    value: int
    #: How the value is combined with the old one, if several iterations may store at one position.
    combine: str | None = None


class Reduce(NamedTuple):
    """Combines `value` over the reduced variables, into an accumulator that later phases read."""

    accumulator: int
    value: int
    combine: str
    #: The bytes of the accumulator's initial value.
    identity: bytes
    #: In a tiled loop, what `value` is multiplied by.
    factor: int | None = None


class Phase(NamedTuple):
    """A body of instructions. If `inner`, it runs at every value of the reduced variables."""

    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    reduces: tuple[Reduce, ...]
    inner: bool

    def needed(self, roots: Iterable[int], known: Collection[int] = ()) -> list[int]:
        """The instructions to run for `roots`, in order, if those that are `known` need not be."""
        found = set(roots)
        for n in reversed(range(len(self.body))):
            if n in found and n not in known:
                found.update(self.body[n].operands)
        return sorted(found.difference(known))

    def variables(self) -> list[frozenset[int]]:
        """For each instruction, the loop variables that it depends on, accumulators aside."""
        found: list[frozenset[int]] = []
        for op, _, operands, detail in self.body:
            own = frozenset([detail] if op == "variable" else [])
            found.append(own.union(*(found[n] for n in operands)))
        return found


def cost(instructions: Iterable[Instruction]) -> int:
    """How many distinct operations and constants they come to, with indices spelled out."""
    found: set[Hashable] = set()
    for x in instructions:
        if x.op != "affine":
            found.add(x)
            continue
        terms, offset = tuple(zip(x.operands, x.detail.steps)), x.detail.offset
        multiples = [term for term in terms if term[1] != 1]
        sums = [(offset, terms[:n]) for n in range(1 if offset else 2, len(terms) + 1)]
        numbers = [step for _, step in multiples] + [offset] * bool(offset or not terms)
        found.update(multiples, sums, (index_constant(n, x.dtype) for n in numbers))
    return len(found)


def index_constant(number: int, dtype: DType) -> Instruction:
    return Instruction("constant", dtype, (), dtype.type(number).tobytes())


@dataclass(frozen=True)
class Loop:
    """Phases that run one after another at every point of `shape`. Points are independent.

    The variables count through `shape`, and then through `reduced`. A phase never loads what an
    earlier one stored. Buffers are numbered within the loop, so loops that do the same are equal.
    """

    shape: Shape
    reduced: Shape
    phases: tuple[Phase, ...]
    #: The dtype of each buffer. For a complex or half-precision one, that of its parts.
    buffers: tuple[DType, ...]
    index_dtype: DType
    #: Whether memory is contiguous along the last kept variable rather than a reduced one.
    across: bool = False
    #: For a matmul: how many of the last axes of `shape` are rows, and then how many are columns.
    #: Its first phase has one reduction, whose value has no column in it and whose factor no row.
    tiled: tuple[int, int] | None = None
    #: The buffers that may not start at a multiple of `ALIGNMENT`.
    unaligned: frozenset[int] = frozenset()
    #: An identifier that tells the main primitives in it.
    name: str = field(default="fused_copy", compare=False)

    @property
    def points(self) -> int:
        return math.prod(self.shape + self.reduced)

    def matmul_variables(self) -> list[range]:
        """For a tiled loop: those of the batch, the rows, the columns and the terms."""
        assert self.tiled is not None
        end = len(self.shape)
        cuts = [0, end - sum(self.tiled), end - self.tiled[1], end, end + len(self.reduced)]
        return list(map(range, cuts, cuts[1:]))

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
    def name(self) -> str:
        """What a profiler shows: the name of its largest loop, and how many others it has."""
        loops = [launch.loop for launch in self.launches]
        largest = max(loops, key=lambda x: x.points * sum(len(phase.body) for phase in x.phases))
        return largest.name + f"_and_{len(loops) - 1}_more" * (len(loops) > 1)

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for launch in self.launches for buffer in launch.writes]
