"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.primitive import Pullback, unstaged
from xpgrad.core.values import Concrete, Params, Value
from xpgrad.ops.accumulation import longest_piece, product_drifts, product_in_pieces
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.linear import Bilinear
from xpgrad.ops.movement import cast, permute, reshape, widened


def transposed(x: Value) -> Value:
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def adjoint(x: Value) -> Value:
    return transposed(conj(x))


def _matmul_back(index: int, a: Value, b: Value, **params: bool) -> Pullback:
    if index == 0:
        return lambda g: matmul(g, adjoint(b), **params)
    return lambda g: matmul(adjoint(a), g, **params)


def accurate_product(a: Value, b: Value, params: Params) -> Value:
    """A product that would drift, as the sum of shorter ones."""
    dtype = a.dtype
    if dtypes.is_half(dtype):  # The pieces are not to be rounded, and TF32 holds the operands.
        a, b, params = widened(a), widened(b), {"tf32": True}
    piece = longest_piece(a.shape[-2], b.shape[-1], a.dtype)
    return cast(product_in_pieces(partial(matmul, **params), a, b, piece), dtype)


class _Matmul(Bilinear):
    def evaluate(self, args: Sequence[Any], params: Params) -> Concrete:
        a, b = args
        if not product_drifts(a, b) or self.name in self.place(args, params).backend.overrides:
            return super().evaluate(args, params)
        with unstaged():
            return accurate_product(a, b, params).concrete(self.name)

    def batched(
        self, size: int, args: Sequence[Value], mapped: Sequence[bool], params: Params
    ) -> Value:
        """Against one matrix for all lanes, one large product does."""
        a, b = args
        if not mapped[1] and b.ndim == 2:
            rows = self(reshape(a, (size * a.shape[1], a.shape[2])), b, **params)
            return reshape(rows, (*a.shape[:2], b.shape[1]))
        if not mapped[0] and a.ndim == 2:
            swapped = [transposed(b), transposed(a)]
            return transposed(self.batched(size, swapped, [True, False], params))
        return super().batched(size, args, mapped, params)


#: Both operands have at least two axes, and the same leading ones. `tf32=True` permits TF32.
matmul = _Matmul(
    "matmul",
    lambda a, b, **_: ((*a.shape[:-1], b.shape[-1]), a.dtype),
    lambda lib, a, b, **_: lib.xp.matmul(a, b),
    _matmul_back,
)
