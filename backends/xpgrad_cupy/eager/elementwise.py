"""Elementwise primitives without `jit`, as CUDA C from what the compiler makes of them."""

from __future__ import annotations

from xpgrad.compiler.kernel.expansions import math_with
from xpgrad.core.dtypes import DType
from xpgrad.core.primitive import Primitive
from xpgrad.ops.elementwise import Elementwise
from xpgrad_cupy.codegen.instructions import statement
from xpgrad_cupy.codegen.target import TARGET

#: CuPy's own differ from NumPy's at rounding boundaries, at infinities or for large integers.
_DIFFERING = ("floor_divide", "remainder", "sign", "round", "logaddexp")

#: In place of device.cuh, which CuPy's kernels do not include.
PREAMBLE = "__device__ float reciprocal_near_one(float x) { return 1 / x; }"


def is_generated(op: Primitive) -> bool:
    return isinstance(op, Elementwise) and op.fuses and bool(op.definition or op.name in _DIFFERING)


def source(name: str, kinds: tuple[DType, ...]) -> tuple[str, DType]:
    """Statements that set `y` from the operands `x0`, `x1` and so on, and the dtype of `y`."""
    m = math_with(TARGET.expansions)
    result = m.apply(name, *(m.make("variable", dtype, detail=n) for n, dtype in enumerate(kinds)))
    return "\n".join([*map(statement, m.scalars), f"y = v{result.number};"]), result.dtype
