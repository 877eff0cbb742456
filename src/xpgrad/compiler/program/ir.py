"""The program that the compiler hands a backend: buffers, and the steps that fill them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias, cast

from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.ir import Kernel, Launch
from xpgrad.compiler.kernel.tensors import Tensor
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


class HostFallback(NamedTuple):
    """A primitive that runs through the backend's eager code."""

    node: Node
    reads: list[Buffer]
    writes: list[Buffer]


class Repeat(NamedTuple):
    """A compiled scan: steps that run `length` times, on slices that move each time."""

    steps: Sequence[Step]
    length: int
    reads: list[Buffer]
    writes: list[Buffer]


Step: TypeAlias = Kernel | LibraryCall | Repeat | HostFallback


class Unscheduled(NamedTuple):
    """The steps of a graph, before its loops are gathered into kernels."""

    steps: list[Launch | LibraryCall | HostFallback | Repeat]
    #: The loops that write cells.
    commits: list[Launch]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)] + self.commits


def leaves(steps: Sequence[Step]) -> Iterator[Kernel | LibraryCall | HostFallback]:
    """The steps, with the body of each repeat in its place."""
    for step in steps:
        yield from leaves(step.steps) if isinstance(step, Repeat) else [step]


class Program(NamedTuple):
    steps: list[Step]
    #: One for each slot of the table: the arguments, the results, then the status.
    arguments: list[Buffer]
    results: list[Buffer]
    #: If there are checks: the error flag, then the least and greatest integer that each one saw.
    status: list[Buffer]
    checks: list[Node]
    constants: list[Concrete]

    def segments(self) -> Iterator[list[Step] | HostFallback]:
        """The host fallbacks, and the segments between them: lists of steps that need no Python."""
        for is_fallback, run in groupby(self.steps, lambda x: isinstance(x, HostFallback)):
            steps = list(run)
            yield from cast(list[HostFallback], steps) if is_fallback else [steps]
