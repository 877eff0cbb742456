"""A call of a Fortran routine on each matrix of a stack: as a node of a graph, and as LLVM IR."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.primitives import library
from xpgrad.compiler.program.ir import Routine
from xpgrad.compiler.target import Layouts
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import ShapeDtype
from xpgrad.core.values import Value
from xpgrad_numpy.codegen.functions import Count, Function
from xpgrad_numpy.codegen.host_calls import Control, call_python
from xpgrad_numpy.codegen.instructions import type_of
from xpgrad_numpy.device.lapack import symbol

_PREFIXES = {
    dtypes.float32: "s",
    dtypes.float64: "d",
    dtypes.complex64: "c",
    dtypes.complex128: "z",
}


class Overwritten(NamedTuple):
    """An array that the routine reads and overwrites. It gets a copy, which is a result."""

    value: Value


class Output(NamedTuple):
    """A result, of this type for each matrix."""

    shape: Shape
    dtype: DType


class Work(NamedTuple):
    """Memory that serves each matrix in turn."""

    size: int
    dtype: DType


class Special(Enum):
    ONE = auto()  # As a real or a complex number.
    CONVERGED = auto()  # The routine's `info`. Unless it is zero, the call raises.


class _Buffer(NamedTuple):
    """A position among the operands and then the results, and that of an operand to copy to it."""

    number: int
    source: int | None = None


#: A string is one character, and a plain value is only read. Arrays are stacks along one axis.
Argument: TypeAlias = int | str | Special | Value | Overwritten | Output | Work


def _no_views(number: int, tensor: Tensor) -> bool:
    return False


def call(name: str, *arguments: Argument) -> list[Value]:
    """The `Overwritten` and `Output` arguments after the call. The first array gives the prefix."""
    given = (x.value if isinstance(x, Overwritten) else x for x in arguments)
    operands = [x for x in given if isinstance(x, Value)]
    count, read = operands[0].shape[0], iter(range(len(operands)))
    types: list[ShapeDtype] = []
    returned: list[int] = []

    def described(x: Argument) -> object:
        source = next(read) if isinstance(x, (Value, Overwritten)) else None
        if not isinstance(x, (Overwritten, Output, Work)):
            return x if source is None else _Buffer(source)
        if isinstance(x, Work):
            types.append(ShapeDtype((1, x.size), x.dtype))
        else:
            like = Output(x.value.shape[1:], x.value.dtype) if isinstance(x, Overwritten) else x
            returned.append(len(types))
            types.append(ShapeDtype((count, *like.shape), like.dtype))
        return _Buffer(len(operands) + len(types) - 1, source)

    options = (("arguments", tuple(map(described, arguments))),)
    orders = (tuple(tuple(range(len(x.shape))) for x in each) for each in (operands, types))
    outs = library.results(
        *operands,
        name=_PREFIXES[operands[0].dtype] + name,
        options=options,
        layouts=Layouts(next(orders), next(orders), accepts=_no_views),
        types=tuple(types),
    )
    return [outs[n] for n in returned]


def write_call(f: Function, routine: Routine, pointers: Sequence[str]) -> None:
    """`pointers` are those of the operands and then of the results. `%control` is the block."""
    tensors, arguments = routine.operands + routine.results, dict(routine.params)["arguments"]

    def size(number: int) -> int:
        return math.prod(tensors[number].shape[1:]) * tensors[number].dtype.itemsize

    def part(number: int, matrix: Count) -> str:
        step = size(number) if tensors[number].shape[0] > 1 else 0
        return f.address(pointers[number], dtypes.uint8, f.linear(matrix, step))

    def stored(kind: str, value: object) -> str:
        f.do(f"store {kind} {value}, ptr {(place := f.local(kind))}")
        return place

    def reference(x: object, matrix: Count) -> str:
        if isinstance(x, str):
            return stored("i8", ord(x))
        if x is Special.ONE:
            real = type_of(dtypes.real_of(tensors[0].dtype))
            return stored(f"[2 x {real}]", f"[{real} 1.0, {real} 0.0]")
        if not isinstance(x, _Buffer):
            return stored("i32", 0 if x is Special.CONVERGED else x)
        pointer = part(x.number, matrix)
        if x.source is not None:
            copy = f"ptr {pointer}", f"ptr {part(x.source, matrix)}", f"i64 {size(x.number)}"
            f.do(f.call("llvm.memcpy.p0.p0.i64", "void", *copy, "i1 false"))
        return pointer

    with f.counting(tensors[0].shape[0]) as matrix:
        references = [reference(x, matrix) for x in arguments]
        f.do(f.call(symbol(routine.name), "void", *(f"ptr {x}" for x in references)))
        if arguments[-1] is Special.CONVERGED:
            info = f.value(f"load i32, ptr {references[-1]}")
            with f.when(f.value(f"sext i32 {info} to i64"), "ne", 0):
                call_python(f, "%control", Control.NO_CONVERGENCE.value)
