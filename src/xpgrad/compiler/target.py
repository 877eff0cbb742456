"""What the compiler needs to know about the code that a backend generates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from xpgrad.compiler.kernel.scalars import Expansions
from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.core.dtypes import DType
from xpgrad.core.values import Params, Value
from xpgrad.graph import Node

#: The axes of an array, from the outermost in memory to the innermost.
Order: TypeAlias = tuple[int, ...]


class MatmulSizes(NamedTuple):
    """The sizes of a batched matmul."""

    batch: int
    rows: int
    columns: int
    inner: int

    @property
    def work(self) -> int:
        return self.batch * self.rows * self.columns * self.inner


class Strategy(Enum):
    """How a matmul is computed."""

    REDUCTION = auto()  # As an elementwise multiply and a sum.
    TILED = auto()  # By a tiled loop, which fuses with what comes before and after.
    LIBRARY = auto()


class Layouts(NamedTuple):
    """The order in which a library wants each operand to be dense, and gives each result."""

    operands: tuple[Order, ...]
    results: tuple[Order, ...]
    #: Whether it can also read the operand with this number in place, with these strides.
    accepts: Callable[[int, Tensor], bool]
    #: Whether it can also write a result with these strides, into part of a larger array.
    fills: Callable[[Tensor], bool] = lambda tensor: False


class How(Enum):
    """How a lowering runs a primitive."""

    DECOMPOSITION = auto()  # By other primitives, which fuse.
    UNROLLED = auto()  # The same, but element by element. It is only for the code of one lane.
    KERNEL = auto()  # By procedures of its own.
    LIBRARY = auto()  # By a native call.


class Lowering(NamedTuple):
    """One entry of a lowering table."""

    how: How
    #: Takes the node, its operands and the `CompileContext`. Half precision arrives as float32.
    rule: Callable[[Node, list[Value], Any], Value]
    applies: Callable[[Node], object] = lambda node: True


#: The entries for each primitive, by name. The first that applies is taken.
Lowerings: TypeAlias = Mapping[str, Sequence[Lowering]]


@dataclass(frozen=True)
class Target:
    #: Picks the strategy for a real floating matmul, given whether TF32 is allowed.
    matmul_strategy: Callable[[MatmulSizes, DType, bool], Strategy]
    #: Into how many parts to split the inner axis of a tiled matmul.
    split_k: Callable[[MatmulSizes], int] = lambda sizes: 1
    #: Into how many parts to split the middle axis of a reduction over (before, terms, after).
    reduction_splits: Callable[[int, int, int], int] = lambda before, terms, after: 1
    #: A reduction of at most this many short rows gets a loop. With more, it is unrolled.
    few_rows: int = 0
    #: About how many of attention's scores to hold at a time, if not all.
    max_scores: int | None = None
    #: How a library takes a convolution or a composite, or None if none does.
    layouts: Callable[[str, Sequence[Value], Params], Layouts | None] = lambda *call: None
    #: Whether to keep a call from the libraries all the same. A matmul is then a host call.
    avoids_library: Callable[[str, Sequence[Value], Params], bool] = lambda *call: False
    #: Whether matmuls read half precision directly.
    half_matmul: bool = False
    #: Whether the library's matmul can add a row vector to its result.
    epilogues: bool = False
    #: In bytes: the narrowest element into which a scatter can combine. A GPU needs an atomic.
    narrowest_scatter: int = 1
    #: How many simple operations on an element cost about as much as storing and loading it.
    operations_per_store: int = 24
    #: Whether storing the derivative of `tanh` with its value costs less than a second exponential.
    store_tanh_derivative: bool = False
    #: Whether to compute indices in 32 bits where they fit.
    narrow_indices: bool = False
    #: Loads the lowering table. A primitive that needs an entry and has none is a host call.
    lowerings: Callable[[], Lowerings] = dict
    #: Whether a loop with a small state may become one kernel.
    has_lanes: bool = False
    #: A loop that is not mapped keeps its own kernels if its operations come to more scalar
    #: instructions than this on average. A kernel has vectors, which a single lane lacks.
    most_work_alone: float = math.inf
    #: About how many lanes it takes to keep the device busy. Work is split up to have so many.
    busy_lanes: int = 1
    #: How many operations on elements a branch costs. Cheaper ones are all computed.
    speculation: int = 0
    #: Scalar operations, by name and dtype, that the backend builds in its own way.
    expansions: Expansions = field(default_factory=dict)


def sizes_of(a: Value, b: Value) -> MatmulSizes:
    return MatmulSizes(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])
