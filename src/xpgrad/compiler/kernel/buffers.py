"""Buffers: the memory that kernels read and write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape

#: Every buffer starts at a multiple of this many bytes, except for some slices.
ALIGNMENT = 16
#: The values of the error flag. The host sets the first, and the program one of the others.
PENDING, FAILED, PASSED = 0, 1, 2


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
    SLICE = auto()


class Slice(NamedTuple):
    """Where a buffer lies within a fixed one, in bytes. With a `stride`, a `Repeat` moves it."""

    whole: Buffer
    offset: int
    stride: int = 0
    #: How many repeats enclose the one that moves it.
    depth: int = 0
    #: If it goes round a ring buffer: the ring's length and where it starts, in strides.
    period: int = 0
    start: int = 0

    def at(self, counts: Sequence[int]) -> int:
        """Its offset, given the iteration count of each enclosing repeat."""
        if not self.stride:
            return self.offset
        count = counts[self.depth] + self.start
        return self.offset + self.stride * (count % self.period if self.period else count)


@dataclass(eq=False)
class Buffer:
    """A contiguous array in row-major order."""

    role: Role
    shape: Shape
    dtype: DType
    #: Its slot in the table, its position among cells or constants, or its offset in the arena.
    place: int = 0
    slice: Slice | None = None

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
    def moves(self) -> bool:
        """Whether a repeat moves it."""
        return self.slice is not None and (self.slice.stride != 0 or self.slice.whole.moves)

    @property
    def is_aligned(self) -> bool:
        part = self.slice
        return not part or ((part.offset | part.stride) % ALIGNMENT == 0 and part.whole.is_aligned)

    @property
    def suits_libraries(self) -> bool:
        """A library cannot read the table, and takes alignment for granted."""
        return self.is_fixed and self.is_aligned

    def shaped(self, shape: Shape) -> Buffer:
        """The same memory, which is fixed, in another shape."""
        return (
            self
            if shape == self.shape
            else Buffer(Role.SLICE, shape, self.dtype, 0, Slice(self, 0))
        )

    @property
    def root(self) -> Buffer:
        """The buffer that owns its memory."""
        return self.slice.whole.root if self.slice else self


def parts_of(dtype: DType) -> tuple[DType, int]:
    """The dtype and the number of the parts that an element is loaded and stored as."""
    if dtype.kind == "c":
        return dtypes.real_of(dtype), 2
    return dtypes.uint16 if dtypes.is_half(dtype) else dtype, 1
