"""Strided arrays within buffers, which is how libraries take their operands."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.core.dtypes import DType, Shape


class Tensor(NamedTuple):
    """A strided array in a buffer. The strides and the offset are in elements."""

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0


class BlasLayout(NamedTuple):
    """Where the elements of a batch of matrices lie, in the terms of BLAS and in elements."""

    batch: int
    batch_stride: int
    #: The distance from one row to the next, or from one column to the next if `transposed`.
    leading: int
    transposed: bool


def as_matrices(tensor: Tensor) -> BlasLayout | None:
    """The tensor as BLAS describes it, or None if BLAS cannot read it."""
    *batch, rows, columns = tensor.shape
    *batch_steps, down, along = tensor.strides
    stride = next((step for step, size in zip(batch_steps[::-1], batch[::-1]) if size > 1), 0)
    evenly = [stride * math.prod(batch[axis + 1 :]) for axis in range(len(batch))]
    if max(down, along) >= 2**31 or any(
        size > 1 and step != even for size, step, even in zip(batch, batch_steps, evenly)
    ):
        return None
    if (along == 1 or columns == 1) and (down >= columns or rows == 1):
        return BlasLayout(math.prod(batch), stride, max(down, columns), False)
    if (down == 1 or rows == 1) and (along >= rows or columns == 1):
        return BlasLayout(math.prod(batch), stride, max(along, rows), True)
    return None
