"""The matrix product."""

from __future__ import annotations

from xpgrad.core.primitive import Pullback
from xpgrad.core.values import Value
from xpgrad.ops.linear import Bilinear
from xpgrad.ops.movement import permute


def transposed(x: Value) -> Value:
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _matmul_back(index: int, a: Value, b: Value) -> Pullback:
    if index == 0:
        return lambda g: matmul(g, transposed(b))
    return lambda g: matmul(transposed(a), g)


#: Both operands have at least two axes, and the same leading ones.
matmul = Bilinear(
    "matmul",
    lambda a, b: ((*a.shape[:-1], b.shape[-1]), a.dtype),
    lambda lib, a, b: lib.xp.matmul(a, b),
    _matmul_back,
)
