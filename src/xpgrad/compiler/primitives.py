"""Primitives that only the compiler makes. They are never run eagerly, nor differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import PRIMITIVES, Params, Value
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.linalg import matmul
from xpgrad.ops.windows import output_size

P = TypeVar("P", bound=Primitive)


def _internal(op: P) -> P:
    del PRIMITIVES[op.name]
    op.computes = False
    return op


def _never(*args: Any, **params: Any) -> NoReturn:
    raise AssertionError("The compiler's own primitives are lowered, not run")


class _Repeat(MultiPrimitive):
    def place(self, args: Sequence[Value], params: Params) -> Device:
        device: Device = params["device"]
        return device


def _patches(x: Value, *, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, DType]:
    lead, size = x.shape[: -len(kernel)], x.shape[-len(kernel) :]
    positions = output_size(size, kernel, stride, ((0, 0),) * len(kernel), dilation)
    return (*lead, *kernel, *positions), x.dtype


#: A view of (..., *size) as (..., *kernel, *positions): each place of a sliding window.
patches = _internal(Primitive("patches", _patches, _never))
#: Its first operand, stored by the loop that stores its second, with which it shares its work.
beside = _internal(Elementwise("beside"))
#: `matmul`, by a tiled loop.
tiles = _internal(Primitive("tiles", matmul.abstract_eval, _never))
#: The routine `name` with `options`. Operands and results are permuted by its `layouts`.
library = _internal(MultiPrimitive("library", lambda *args, specs, **_: specs, _never))
#: A scan whose `body` is ready for fusion, and needs no Python between its `steps`.
repeat = _internal(_Repeat("repeat", lambda *args, body, steps, device: steps.specs(body), _never))
