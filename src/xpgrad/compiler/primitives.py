"""Primitives that only passes introduce. They are never run eagerly, nor differentiated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from xpgrad.core.backend import Backend, Native
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive, never_run
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype
from xpgrad.core.values import PRIMITIVES, Params, Value, Values
from xpgrad.graph.graph import bodies
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.indexing import check_p
from xpgrad.ops.linalg import matmul
from xpgrad.ops.windows import output_size

P = TypeVar("P", bound=Primitive)


def _internal(op: P) -> P:
    del PRIMITIVES[op.name]
    op.computes = False
    return op


class Inlined(Elementwise):
    """The elementwise primitive `op`, with scalar code for it: `expansion(math, *operands)`."""

    def __init__(self, op: Primitive, expansion: Callable[..., Any]) -> None:
        super().__init__(f"inlined_{op.name}")
        _internal(self)
        self.name, self.impl, self.expansion = op.name, op.impl, expansion


def _patches(x: Value, *, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, DType]:
    lead, size = x.shape[: -len(kernel)], x.shape[-len(kernel) :]
    positions = output_size(size, kernel, stride, ((0, 0),) * len(kernel), dilation)
    return (*lead, *kernel, *positions), x.dtype


def _given_types(
    *operands: Value, types: Sequence[ShapeDtype], **_: object
) -> Sequence[ShapeDtype]:
    return types


class _Placed(MultiPrimitive):
    """It runs on its `device`, even if its operands are constants that belong to none."""

    def place(self, args: Values, params: Params) -> Device:
        device: Device = params["device"]
        return device


class _Overridden(_Placed):
    def may_raise(self, params: Params) -> bool:
        options = dict(params["options"])
        return bool(params["op"].can_raise or any(body.checks for body in bodies(options)))


def _run_override(
    lib: Backend, *operands: Native, op: Primitive, options: Iterable[tuple[str, Any]], **_: object
) -> Sequence[Native]:
    results = lib.run(op, operands, dict(options))
    return list(results) if op.multiple_results else [results]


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
#: `x`, of three axes, with `rows` at `positions` along the second. Rows that meet are equal.
set_rows = _internal(Primitive("set_rows", update_rows.abstract_eval, never_run))
#: `matmul` by a tiled loop.
tiled_matmul = _internal(Primitive("tiled_matmul", matmul.abstract_eval, never_run))
#: `matmul` as a multiply and a sum. `simplify` expands it, once it knows the operands' layouts.
reduced_matmul = _internal(Primitive("reduced_matmul", matmul.abstract_eval, never_run))
#: The library routine `name` with `options`. Operands and results are permuted by `layouts`.
library = _internal(MultiPrimitive("library", _given_types, never_run))
#: A launch of `procedure`. Its results are the buffers that it writes.
procedure_call = _internal(_Placed("procedure", _given_types, never_run))
#: The code that `write(builder, *operands)` adds to a lane. It returns the results.
subroutine = _internal(_Placed("subroutine", _given_types, never_run))
#: The primitive `op` with `options`, as the backend's override of it runs it.
overridden = _internal(_Overridden("overridden", _given_types, _run_override))
