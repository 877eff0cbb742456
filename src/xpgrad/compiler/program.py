"""The loop IR: what the compiler hands a backend to render."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.values import Concrete
from xpgrad.graph import Node


@dataclass(frozen=True)
class Target:
    """What the compiler needs to know about the code that a backend generates."""

    #: Whether a floating product of (batch, rows, columns, inner) is better as a fused loop.
    inlines_product: Callable[[int, int, int, int], bool]
    #: The length of the pieces to cut a reduction of (results, terms) into, or None.
    reduction_piece: Callable[[int, int], int | None] = lambda results, terms: None
    #: Whether a scatter can combine with this operation, "add" or "maximum", in this dtype.
    scatters: Callable[[str, DType], bool] = lambda combine, dtype: True
    #: Whether products can only reach memory whose address is the same in every call.
    fixed_products: bool = False
    #: Whether to compute indices in 32 bits where they fit.
    narrow_indices: bool = False
    #: Scalar operations, by name and dtype, that the backend spells out in simpler ones.
    expansions: Mapping[tuple[str, DType], Callable[..., Any]] = field(default_factory=dict)


class Role(Enum):
    #: Each call fills a table with one 64-bit slot for each of the first four kinds. A slot
    #: holds an address, except that a scalar's holds its value.
    SCALAR = auto()
    ARGUMENT = auto()
    RESULT = auto()
    STATUS = auto()
    #: These stay at one address.
    CELL = auto()
    CONSTANT = auto()
    TEMPORARY = auto()


@dataclass(eq=False)
class Buffer:
    """A contiguous array in row-major order."""

    role: Role
    shape: Shape
    dtype: DType
    #: Its slot in the table, its position among cells or constants, or its offset in the arena.
    place: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_fixed(self) -> bool:
        return self.role.value >= Role.CELL.value


class Instruction(NamedTuple):
    """One scalar operation. Its operands are earlier instructions, by position.

    `op` is "constant", "variable" or "load", with the number, the loop variable or the buffer as
    `detail`; "cast", "bitcast" or "select"; one of `INDEXING`, which never overflow and divide
    only what is not negative; "quotient" or "rest", which truncate and never divide by 0 or -1;
    "fmod" or "copysign"; or the name of an elementwise primitive that `scalars` leaves alone.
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
    """Combines `value` over the reduced variables, into one element for each point of `shape`."""

    buffer: int
    value: int
    combine: str
    #: The instruction, a constant, that the combination starts from.
    identity: int
    #: Whether memory is contiguous along the last kept variable rather than a reduced one.
    across: bool


@dataclass(frozen=True)
class Loop:
    """A body of scalar instructions, run at every point of `shape + reduced`.

    Buffers are numbered within the loop, so that loops that do the same work are equal.
    """

    shape: Shape
    reduced: Shape
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    reduce: Reduce | None
    #: What each buffer is read as. Complex and half-precision ones are read by their parts.
    buffers: tuple[DType, ...]
    index_dtype: DType

    @property
    def written(self) -> set[int]:
        return {self.reduce.buffer} if self.reduce else {store.buffer for store in self.stores}


class Launch(NamedTuple):
    """A loop over particular buffers."""

    loop: Loop
    buffers: tuple[Buffer, ...]


class Kernel(NamedTuple):
    """Loops that do not depend on each other, and so may run side by side."""

    launches: tuple[Launch, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple({buffer: None for launch in self.launches for buffer in launch.buffers})


class Layout(NamedTuple):
    """Where the elements of a batch of matrices lie, in the terms of BLAS and in elements."""

    offset: int
    batch_stride: int
    #: The distance from one row to the next, or from one column to the next if `transposed`.
    leading: int
    transposed: bool


class Product(NamedTuple):
    """`out[i] = a[i] @ b[i]` for each of `batch` pairs."""

    buffers: tuple[Buffer, Buffer, Buffer]
    a: Layout
    b: Layout
    batch: int
    rows: int
    columns: int
    inner: int


class Call(NamedTuple):
    """A primitive that runs through the backend's eager code. The last buffers take its results."""

    buffers: tuple[Buffer, ...]
    node: Node

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return self.buffers[: len(self.node.args)]

    @property
    def results(self) -> tuple[Buffer, ...]:
        return self.buffers[len(self.node.args) :]


Step: TypeAlias = Kernel | Product | Call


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
    arena_bytes: int

    def segments(self) -> Iterator[list[Kernel | Product] | Call]:
        """The steps, with each stretch that needs no Python in a list."""
        stretch: list[Kernel | Product] = []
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
