"""Primitives that only passes introduce. They are never run eagerly, nor differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from xpgrad.compiler.target import Layouts
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, never_run
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype
from xpgrad.core.values import PRIMITIVES, Value
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.indexing import check_p
from xpgrad.ops.linalg import matmul
from xpgrad.ops.windows import output_size

P = TypeVar("P", bound=Primitive)


def _internal(op: P) -> P:
    del PRIMITIVES[op.name]
    op.computes = False
    return op


def _patches(x: Value, *, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, DType]:
    lead, size = x.shape[: -len(kernel)], x.shape[-len(kernel) :]
    positions = output_size(size, kernel, stride, ((0, 0),) * len(kernel), dilation)
    return (*lead, *kernel, *positions), x.dtype


def _library(
    *operands: Value,
    name: str,
    options: tuple[tuple[str, object], ...],
    layouts: Layouts,
    types: tuple[ShapeDtype, ...],
) -> Sequence[ShapeDtype]:
    return types


#: A view of (..., *size) as (..., *kernel, *positions): each place of a sliding window (im2col).
patches = _internal(Primitive("patches", _patches, never_run))
#: Its first operand, which is materialised by the same loop as its second, to share their work.
store_with = _internal(Elementwise("store_with"))
#: Integers clamped to `bounds`. It is what remains of a `check` once the error flag reports it.
clamp = _internal(Primitive("clamp", check_p.abstract_eval, never_run))
clamp.pointwise = True
#: `scatter_set(x, positions, rows)`, with its `last_writers` as a fourth operand. Each element is
#: then a short expression, which fuses.
update_rows = _internal(Primitive("update_rows", lambda x, *others: (x.shape, x.dtype), never_run))
#: `matmul` by a tiled loop.
tiled_matmul = _internal(Primitive("tiled_matmul", matmul.abstract_eval, never_run))
#: `matmul` as a multiply and a sum. `simplify` expands it, once it knows the operands' layouts.
reduced_matmul = _internal(Primitive("reduced_matmul", matmul.abstract_eval, never_run))
#: The library routine `name` with `options`. Operands and results are permuted by `layouts`.
library = _internal(MultiPrimitive("library", _library, never_run))
