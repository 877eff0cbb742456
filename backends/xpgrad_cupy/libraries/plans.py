"""What cuBLAS and cuDNN have in common: a plan for each routine, or a refusal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.program.ir import Routine
from xpgrad.compiler.target import Order
from xpgrad.core.dtypes import DType, Shape


class Declined(Exception):
    """A library has no way to run a routine."""

    #: Those that were declined, if several were asked for at once.
    routines: Sequence[Routine] = ()


class Plan(NamedTuple):
    """One way to run a routine. Keep it for as long as any graph that has captured it."""

    name: str
    workspace_bytes: int
    #: Takes the addresses of the operands' buffers, the results' and the workspace, and a stream.
    #: It allocates nothing, may be captured, and may be called from any thread.
    launch: Callable[[Sequence[int], int], None]
    #: Gives what `Planner.restore` takes.
    save: Callable[[], bytes]
    #: Whether it is known to give the same bits in every run.
    is_deterministic: bool = True


class Planner(Protocol):
    #: Everything about the library that a saved plan depends on.
    version: str

    def candidates(self, routine: Routine, count: int) -> list[Plan]:
        """About `count` plans, the most promising first. Raises `Declined` if there is none."""

    def restore(self, routine: Routine, saved: bytes) -> Plan:
        """The plan that was saved. Raises `Declined` if it is of no use."""


def dense(shape: Shape, dtype: DType, order: Order) -> Tensor:
    """An array without gaps whose axes lie in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return Tensor(shape, dtype, tuple(strides))


def is_dense(tensor: Tensor, order: Order) -> bool:
    wanted = dense(tensor.shape, tensor.dtype, order).strides
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, wanted))


def offset_bytes(tensor: Tensor) -> int:
    return tensor.offset * tensor.dtype.itemsize


def extent_bytes(tensor: Tensor) -> int:
    """How much of its buffer there is up to the end of its last element."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.strides))
    return offset_bytes(tensor) + (last + 1) * tensor.dtype.itemsize


def multiplications(routine: Routine) -> int:
    """How many a matmul or a convolution does. Zero for any other routine."""
    first, second, result = (x.shape for x in (*routine.operands[:2], routine.results[0]))
    if routine.name == "matmul":
        return math.prod(result) * first[-1]
    roles = {"conv": (result, second), "conv_input": (first, second)}
    y, w = (roles | {"conv_weight": (second, result)}).get(routine.name, ((0,), ()))
    return math.prod(y) * math.prod(w[1:])
