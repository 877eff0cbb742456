"""What the kernels of Fourier transforms share: their lanes, their signals and their tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.butterflies import roots_of_unity, twiddled
from xpgrad.compiler.kernel.scalars import Expr
from xpgrad.compiler.procedure.builder import Integer, ProcedureBuilder, Ref, row_major
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.procedure.ir import Procedure
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import unstaged
from xpgrad.core.values import Value, from_host
from xpgrad.ops.movement import transfer

#: Room for two copies of the longest signal that a lane transforms.
_STACK_BYTES = 2**15 + 2**11


class Signal(NamedTuple):
    """Complex numbers in memory. What is stored is first multiplied by its `weights`, if any."""

    #: One complex array, or the real parts and the imaginary ones.
    parts: tuple[Ref, ...]
    weights: Ref | None = None

    def split(self, *shape: int) -> Signal:
        """A signal with one axis, as one of this shape."""

        def view(x: Ref) -> Ref:
            return x.strided(shape, (step * x.strides[0] for step in row_major(shape)))

        return Signal(tuple(map(view, self.parts)), self.weights and view(self.weights))

    def __call__(self, *indices: Integer) -> Expr:
        found = [x[indices] for x in self.parts]
        return found[0] if len(found) == 1 else found[0].math.complex(*found)

    def store(self, z: Expr, *indices: Integer) -> None:
        z = twiddled(z.math, z, self.weights[indices]) if self.weights else z
        for x, part in zip(self.parts, [z] if len(self.parts) == 1 else z.parts):
            x[indices] = part


class Roots(NamedTuple):
    """A table of roots of unity. The power of each is the product of its indices."""

    shape: Shape
    order: int
    sign: int
    dtype: DType

    def numbers(self) -> np.ndarray:
        powers = math.prod(np.ix_(*map(np.arange, self.shape)))
        return roots_of_unity(powers, self.order, self.sign)


def constant(
    key: object, make: Callable[[], object], dtype: DType, context: CompileContext
) -> Value:
    """An array on the device, which all that ask for it by `key` and `dtype` share."""
    if (key, dtype) not in context.tables:
        with unstaged():
            context.tables[key, dtype] = transfer(from_host(make(), dtype), context.device)
    return context.tables[key, dtype]


class FourierKernel(NamedTuple):
    """Its operands are the signals and then the tables."""

    procedure: Procedure
    tables: Sequence[Roots]

    def run(self, x: Value, context: CompileContext) -> Value:
        tables = [constant(t, t.numbers, t.dtype, context) for t in self.tables]
        return call(self.procedure, [x, *tables], context.device)[0]


class GridBuilder(ProcedureBuilder):
    """A procedure with a lane for each point of a grid.

    Lanes that run in step lie along one axis, so that their addresses have fixed distances. The
    last group along it overlaps the one before, which is faster than to mask some lanes. Both then
    store the same numbers.
    """

    def __init__(self, name: str, extents: Shape, width: int) -> None:
        #: The last axis that fills a vector, or else the longest.
        self.axis = max(range(len(extents)), key=lambda n: (min(extents[n], width), n))
        extent = extents[self.axis]
        self.width = min(width, 1 << extent.bit_length() - 1)
        counts = [-(-x // self.width) if n == self.axis else x for n, x in enumerate(extents)]
        super().__init__(name, math.prod(counts) * self.width, {}, stack_bytes=_STACK_BYTES)
        m, (group, member) = self.math, self.groups(self.width)
        self.point: list[Integer] = [
            m.index_modulo(m.index_divide(group, step), count) if count > 1 else 0
            for count, step in zip(counts, row_major(tuple(counts)))
        ]
        start = m.minimum(self.integer(self.point[self.axis]) * self.width, extent - self.width)
        self.point[self.axis] = self.affine((start, 1), (member, 1))
        self._tables: list[Roots] = []

    def table(self, roots: Roots) -> Ref:
        self._tables.append(roots)
        return self.operand(roots.shape, roots.dtype, in_bounds=True)

    def each(self, count: int, body: Callable[[Integer], None]) -> None:
        """Runs `body(i)` for each `i` below `count`."""
        if count == 1:
            body(0)
        elif count:
            self.count(count, body)

    def kernel(self) -> FourierKernel:
        return FourierKernel(self.finish(), self._tables)
