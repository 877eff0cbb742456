"""Products, as sums, tiled loops or library calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from xpgrad.compiler.kernel.tensors import Tensor, as_matrices
from xpgrad.compiler.passes.reductions import split_length
from xpgrad.compiler.passes.simplify import unpermuted
from xpgrad.compiler.primitives import library, tiles
from xpgrad.compiler.target import Layouts, Strategy, Target, sizes_of
from xpgrad.core import dtypes
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive, ShapeDtype
from xpgrad.core.values import Params, Value
from xpgrad.ops.accumulation import product_in_pieces
from xpgrad.ops.linalg import transposed
from xpgrad.ops.movement import broadcast, cast, inverse, permute, reshape
from xpgrad.ops.reduction import sum_p

#: Tiled loops and libraries count along each axis of a product in 32 bits.
LONGEST = 2**31 - 1


def _wide(x: Value) -> Value:
    return cast(x, dtypes.float32) if dtypes.is_half(x.dtype) else x


def by_library(
    op: Primitive, args: Sequence[Value], params: Params, layouts: Layouts
) -> list[Value]:
    """The results of `op` from a library. Their order in memory shows as a transposition."""
    like = (
        op.abstract_results(*args, **params)
        if isinstance(op, MultiPrimitive)
        else [op.abstract_eval(*args, **params)]
    )
    specs = tuple(
        ShapeDtype(tuple(shape[axis] for axis in order), dtype)
        for (shape, dtype), order in zip(like, layouts.results)
    )
    operands = [permute(x, order) for x, order in zip(args, layouts.operands, strict=True)]
    options = tuple(sorted(params.items()))
    outs = library.results(*operands, name=op.name, options=options, layouts=layouts, specs=specs)
    return [permute(out, inverse(order)) for out, order in zip(outs, layouts.results)]


def matmul_layouts(ndim: int) -> Layouts:
    order = tuple(range(ndim))
    return Layouts((order, order), (order,), _blas_accepts)


def _blas_accepts(position: int, tensor: Tensor) -> bool:
    return as_matrices(tensor) is not None if position < 2 else tensor.strides == (1,)


def product(a: Value, b: Value, way: Strategy, target: Target) -> Value:
    """`a @ b` without a library."""
    compute = _as_sum if way is Strategy.REDUCTION else partial(_tiled, target=target)
    return cast(compute(_wide(a), _wide(b)), a.dtype)


def _runs_along_last(x: Value) -> bool:
    axes = unpermuted(x)[1]
    return x.shape[-1] > 1 and (x.shape[-2] == 1 or axes[-1] > axes[-2])


def _as_sum(a: Value, b: Value) -> Value:
    """The summed axis goes where the larger operand has it, so that this is read in order."""
    *batch, rows, inner = a.shape
    columns, first = b.shape[-1], len(batch)
    if _runs_along_last(a if rows >= columns else transposed(b)):
        shape, axis = (*batch, rows, columns, inner), first + 2
        left = reshape(a, (*batch, rows, 1, inner))
        right = reshape(transposed(b), (*batch, 1, columns, inner))
    else:
        shape, axis = (*batch, inner, rows, columns), first
        left = reshape(transposed(a), (*batch, inner, rows, 1))
        right = reshape(b, (*batch, inner, 1, columns))
    return sum_p(broadcast(left, shape) * broadcast(right, shape), axes=(axis,))


def _tiled(a: Value, b: Value, target: Target) -> Value:
    assert target.split_k is not None
    sizes = sizes_of(a, b)
    pieces = target.split_k(sizes)
    if pieces == 1:
        return tiles(a, b)
    return product_in_pieces(tiles, a, b, split_length(sizes.inner, pieces))
