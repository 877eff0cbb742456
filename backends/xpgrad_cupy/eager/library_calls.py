"""Matmuls, convolutions and attention without `jit`, by the plans that compiled code uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from xpgrad.compiler.kernel.buffers import ALIGNMENT
from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.passes.matmul import matmul_layouts
from xpgrad.compiler.program.ir import Routine
from xpgrad.compiler.target import Layouts, Order
from xpgrad.core import dtypes
from xpgrad.core.backend import Implementation, Native
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.core.values import Params
from xpgrad_cupy.libraries.planner import Libraries
from xpgrad_cupy.libraries.plans import Declined, dense, offset_bytes


def _tensor(x: Native) -> Tensor:
    """The layout of `x`, with its offset counted from the last aligned address before it."""
    size = x.itemsize
    strides = tuple(step // size for step in x.strides)
    return Tensor(x.shape, dtypes.canonical(x.dtype), strides, x.data.ptr % ALIGNMENT // size)


def _empty(tensor: Tensor, order: Order) -> Native:
    whole = cupy.empty([tensor.shape[axis] for axis in order], tensor.dtype)
    return whole.transpose([order.index(axis) for axis in range(len(order))])


def _placed(x: Native, tensor: Tensor, position: int, layouts: Layouts) -> tuple[Native, Tensor]:
    """`x` if the library can read it where it lies, and else a copy."""
    if min(tensor.strides) >= 0 and layouts.accepts(position, tensor):
        return x, tensor
    order, bits = layouts.operands[position], f"u{x.itemsize}"
    copy = _empty(tensor, order)
    cupy.copyto(copy.view(bits), x.view(bits))
    return copy, dense(tensor.shape, tensor.dtype, order)


def _matmul_layouts(a: Tensor, b: Tensor, params: Params) -> Layouts | None:
    """None where CuPy's own matmul is as good: in true float32 and in float64."""
    gains = dtypes.is_half(a.dtype) or (a.dtype is dtypes.float32 and params.get("tf32", False))
    fits = gains and all(0 < size < 2**31 for size in a.shape + b.shape)
    return matmul_layouts(len(a.shape)) if fits else None


def _by_library(
    libraries: Libraries, op: Primitive, arrays: Sequence[Native], params: Params
) -> Native | None:
    tensors = [_tensor(x) for x in arrays]
    if op.name == "matmul":
        layouts = _matmul_layouts(tensors[0], tensors[1], params)
    else:
        layouts = libraries.layouts(op.name, tensors, params)
    if layouts is None:
        return None
    if isinstance(op, MultiPrimitive):
        specs = op.abstract_results(*tensors, **params)
    else:
        specs = [op.abstract_eval(*tensors, **params)]
    arrays, operands = zip(*(_placed(x, tensors[n], n, layouts) for n, x in enumerate(arrays)))
    results = tuple(dense(x[0], x[1], order) for x, order in zip(specs, layouts.results))
    try:
        plan = libraries.untuned(Routine(op.name, tuple(sorted(params.items())), operands, results))
    except Declined:
        return None
    outs = [_empty(*pair) for pair in zip(results, layouts.results)]
    # The pool gives memory that is freed to later work on the same stream only.
    workspace = cupy.cuda.alloc(plan.workspace_bytes)
    addresses = [x.data.ptr - offset_bytes(tensor) for x, tensor in zip(arrays, operands)]
    addresses += [*(x.data.ptr for x in outs), workspace.ptr]
    plan.launch(addresses, cupy.cuda.get_current_stream().ptr)
    return outs if op.multiple_results else outs[0]


def through_libraries(
    libraries: Libraries, op: Primitive, fallback: Implementation
) -> Implementation:
    """Runs `op`, also on half precision. `fallback` gets what is declined, as any backend does."""

    def run(*arrays: Native, **params: Any) -> Native:
        dtype = arrays[0].dtype
        if op.name == "matmul" and dtype.itemsize > 2 and not params:
            return fallback(*arrays)
        if (found := _by_library(libraries, op, arrays, params)) is not None:
            return found
        if not (op.computes and dtypes.is_half(dtypes.canonical(dtype))):
            return fallback(*arrays, **params)
        return fallback(*(x.astype(np.float32) for x in arrays), **params).astype(dtype)

    return run
