"""The program that the compiler hands a backend: buffers, and the steps that fill them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.ir import Kernel, Launch
from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.procedure.ir import Procedure
from xpgrad.core.values import Concrete
from xpgrad.graph import Node


class Routine(NamedTuple):
    """What a library is asked for: the primitive `name`, on tensors with these strides.

    An axis of size one may have any stride. "matmul" may have a third operand, a vector to add to
    each row of the result.
    """

    name: str
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class LibraryCall(NamedTuple):
    """A routine over particular buffers. It needs no Python.

    The last of `writes` is its workspace, which is empty until the backend gives it a shape.
    """

    routine: Routine
    reads: list[Buffer]
    writes: list[Buffer]


class ProcedureCall(NamedTuple):
    """A procedure over particular buffers: its operands, and those that it writes."""

    procedure: Procedure
    reads: list[Buffer]
    writes: list[Buffer]


class HostCall(NamedTuple):
    """A primitive that runs through the backend's eager code."""

    node: Node
    reads: list[Buffer]
    writes: list[Buffer]


class Repeat(NamedTuple):
    """A loop: steps that run `length` times, on slices that move each time.

    With a `flag`, it ends early once that is false. Only an `UNBOUNDED` one has to.
    """

    steps: Sequence[Step]
    length: int
    reads: list[Buffer]
    writes: list[Buffer]
    flag: Buffer | None = None


class Switch(NamedTuple):
    """A branch: the steps with the number that the first of `reads` holds."""

    branches: Sequence[Sequence[Step]]
    reads: list[Buffer]
    writes: list[Buffer]


#: A step that holds no others.
Leaf: TypeAlias = Kernel | LibraryCall | ProcedureCall | HostCall
Step: TypeAlias = Leaf | Repeat | Switch


class Unscheduled(NamedTuple):
    """The steps of a graph, before its loops are gathered into kernels."""

    steps: list[Launch | Step]
    #: The loops that write cells.
    commits: list[Launch]
    #: The buffers that scatters write over, so that they have to wait for what is in them.
    overwritten: Collection[Buffer] = ()

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)] + self.commits

    @property
    def procedures(self) -> list[Procedure]:
        return [step.procedure for step in self.steps if isinstance(step, ProcedureCall)]


def blocks_of(step: Step) -> Sequence[Sequence[Step]]:
    """The body of a repeat, or the branches of a switch."""
    if isinstance(step, Switch):
        return step.branches
    return [step.steps] if isinstance(step, Repeat) else []


def leaves(steps: Sequence[Step]) -> Iterator[Leaf]:
    """The steps, with what each repeat or switch holds in its place."""
    for step in steps:
        if isinstance(step, (Repeat, Switch)):
            yield from (leaf for block in blocks_of(step) for leaf in leaves(block))
        else:
            yield step


class Program(NamedTuple):
    steps: list[Step]
    #: One for each slot of the table: the arguments, the results, then the status.
    arguments: list[Buffer]
    results: list[Buffer]
    #: If there are checks: the error flag, the code of the first error, and its offending integer.
    status: list[Buffer]
    checks: list[Node]
    constants: list[Concrete]
