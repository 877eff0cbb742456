"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from xpgrad.core import dtypes
from xpgrad.core.primitive import Pullback, unstaged
from xpgrad.core.values import Concrete, Flags, Value, Values
from xpgrad.ops.accumulation import matmul_drifts, split_k_matmul, split_k_size
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.linear import BilinearOp
from xpgrad.ops.movement import cast, permute, reshape, widened


class MatmulParams(TypedDict, total=False):
    #: Present only if true. It lets a GPU round the operands to TF32.
    tf32: bool


def transposed(x: Value) -> Value:
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def adjoint(x: Value) -> Value:
    return transposed(conj(x))


def _matmul_transpose(index: int, a: Value, b: Value, **params: Unpack[MatmulParams]) -> Pullback:
    if index == 0:
        return lambda g: matmul(g, adjoint(b), **params)
    return lambda g: matmul(adjoint(a), g, **params)


def accurate_matmul(a: Value, b: Value, **params: Unpack[MatmulParams]) -> Value:
    """A matmul that is too long for one accumulator, by split-K."""
    dtype = a.dtype
    if dtypes.is_half(dtype):  # Partial sums must not be rounded, and TF32 holds the operands.
        a, b, params = widened(a), widened(b), {"tf32": True}
    piece = split_k_size(a.shape[-2], b.shape[-1], a.dtype)
    return cast(split_k_matmul(partial(matmul, **params), a, b, piece), dtype)


class _Matmul(BilinearOp):
    def evaluate(self, args: Sequence[Any], params: MatmulParams) -> Concrete:
        a, b = args
        if not matmul_drifts(a, b) or self.name in self.place(args, params).backend.overrides:
            return super().evaluate(args, params)
        with unstaged():
            return accurate_matmul(a, b, **params).concrete(self.name)

    def batched(self, size: int, args: Values, mapped: Flags, params: MatmulParams) -> Value:
        """With one unbatched matrix, the batch folds into the rows of one large matmul."""
        a, b = args
        if not mapped[1] and b.ndim == 2:
            rows = self(reshape(a, (size * a.shape[1], a.shape[2])), b, **params)
            return reshape(rows, (*a.shape[:2], b.shape[1]))
        if not mapped[0] and a.ndim == 2:
            swapped = [transposed(b), transposed(a)]
            return transposed(self.batched(size, swapped, [True, False], params))
        return super().batched(size, args, mapped, params)


#: Both operands have at least two axes, and the same leading ones.
matmul = _Matmul(
    "matmul",
    lambda a, b, **_: ((*a.shape[:-1], b.shape[-1]), a.dtype),
    lambda lib, a, b, **_: lib.xp.matmul(a, b),
    _matmul_transpose,
)
