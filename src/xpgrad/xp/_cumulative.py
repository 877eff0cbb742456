"""Running sums and products, and the differences that undo a running sum."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.cumulative import cumulative_sum_p, running_product
from xpgrad.ops.movement import broadcast, part_of, preceded, reshape, with_size
from xpgrad.xp._manipulation import concat
from xpgrad.xp._statistics import accumulated
from xpgrad.xp.operands import Operand, array, normalize_axis, promoted


def _running(
    name: str,
    op: Callable[..., Value],
    x: Operand,
    axis: int | None,
    dtype: Any,
    initial: int | None,
) -> Array:
    value = accumulated(array(x)._read(), dtype)
    value = reshape(value, value.shape or (1,))
    if axis is None and value.ndim > 1:
        raise ValueError(located(f"{name} needs an axis for the shape {value.shape}"))
    axis = normalize_axis(axis or 0, value.ndim)
    if value.size:
        value = op(value, axis=axis)
    return Array(value if initial is None else preceded(value, axis, initial))


def cumulative_sum(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The sum so far at each position along an axis."""
    initial = 0 if include_initial else None
    return _running("cumulative_sum", cumulative_sum_p, x, axis, dtype, initial)


def cumulative_prod(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The product so far at each position along an axis. Its derivative is exact at zeros."""
    initial = 1 if include_initial else None
    return _running("cumulative_prod", running_product, x, axis, dtype, initial)


def diff(
    x: Operand, /, *, axis: int = -1, n: int = 1, prepend: Operand = None, append: Operand = None
) -> Array:
    """The `n`-th differences along an axis, after joining `prepend` and `append` to its ends."""
    x = array(x)
    axis = normalize_axis(axis, x.ndim)
    if operator.index(n) < 0:
        raise ValueError(located(f"diff cannot take {n} differences"))
    layer = with_size(x.shape, axis, 1)
    parts = promoted("diff", [part for part in (prepend, x, append) if part is not None])
    value = concat([Array(broadcast(p, p.shape or layer)) for p in parts], axis=axis)._read()
    for size in range(value.shape[axis], 0, -1)[:n]:
        later, earlier = part_of(value, axis, range(1, size)), part_of(value, axis, range(size - 1))
        value = later.ne(earlier) if value.dtype is dtypes.bool_ else later - earlier
    return Array(value)
