"""NumPy's functions that the standard lacks, or that mean something else there."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.ops import matrices
from xpgrad.xp import (
    _creation,
    _cumulative,
    _elementwise,
    _indexing,
    _linalg,
    _manipulation,
    _repetition,
    _statistics,
)
from xpgrad.xp.operands import Operand, array, colocated, normalize_axis, promoted, read


def _with_axis(x: Operand, axis: int | None) -> tuple[Array, int]:
    """To NumPy, no axis means the flattened array."""
    return (array(x).ravel(), 0) if axis is None else (array(x), axis)


def cumsum(a: Operand, axis: int | None = None, dtype: Any = None) -> Array:
    """The sum so far at each position."""
    a, axis = _with_axis(a, axis)
    return _cumulative.cumulative_sum(a, axis=axis, dtype=dtype)


def cumprod(a: Operand, axis: int | None = None, dtype: Any = None) -> Array:
    """The product so far at each position."""
    a, axis = _with_axis(a, axis)
    return _cumulative.cumulative_prod(a, axis=axis, dtype=dtype)


def argsort(a: Operand, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """The positions that sort the array. The sort is stable, whatever is asked for."""
    a, axis = _with_axis(a, axis)
    return _indexing.argsort(a, axis=axis)


def sort(a: Operand, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    a, axis = _with_axis(a, axis)
    return _indexing.sort(a, axis=axis)


def round(a: Operand, decimals: int = 0) -> Array:
    """The array rounded to some decimal places, with ties to even."""
    a = array(a)
    if not decimals or (decimals > 0 and not dtypes.is_inexact(a.dtype)):
        return _elementwise.round(a)
    wide = a.astype(dtypes.float32) if dtypes.is_half(a.dtype) else a
    factor, nearest = 10.0 ** abs(decimals), _elementwise.round
    rounded = nearest(wide * factor) / factor if decimals > 0 else nearest(wide / factor) * factor
    return rounded.astype(a.dtype)


def swapaxes(a: Operand, axis1: int, axis2: int) -> Array:
    """A view with two axes swapped."""
    a = array(a)
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    order = [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)]
    return _manipulation.permute_dims(a, order)


def diagonal(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A copy of the diagonal between two axes, which becomes the last axis."""
    moved = _manipulation.moveaxis(a, (axis1, axis2), (-2, -1))
    return Array(matrices.diagonal(moved._read(), operator.index(offset)))


def trace(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    """The sum of the diagonal between two axes."""
    return _statistics.sum(diagonal(a, offset, axis1, axis2), axis=-1, dtype=dtype)


def diag(v: Operand, k: int = 0) -> Array:
    v = array(v)
    if v.ndim not in (1, 2):
        raise ValueError(located(f"diag needs a vector or a matrix, got the shape {v.shape}"))
    if v.ndim == 2:
        return diagonal(v, k)
    columns = _repetition.pad(v, (max(k, 0), max(-k, 0)))
    on_diagonal = _creation.eye(columns.size, k=k, dtype=bool, device=v.device)
    return _elementwise.where(on_diagonal, columns, False)


def dot(a: Operand, b: Operand) -> Array:
    """The sum of products over the last axis of one and the second to last of the other."""
    ranks = array(a).ndim, array(b).ndim
    if not all(ranks):
        return _elementwise.multiply(a, b)
    return _linalg.tensordot(a, b, axes=(-1, -min(ranks[1], 2)))


def inner(a: Operand, b: Operand) -> Array:
    if not array(a).ndim or not array(b).ndim:
        return _elementwise.multiply(a, b)
    return _linalg.tensordot(a, b, axes=(-1, -1))


def outer(a: Operand, b: Operand) -> Array:
    left, right = _colocated([a, b])
    return left.ravel()[:, None] * right.ravel()


def vdot(a: Operand, b: Operand) -> Array:
    return _linalg.vecdot(*(x.ravel() for x in _colocated([a, b])))


def _at_least(ndim: int, operands: Sequence[Operand]) -> Any:
    arrays = [
        a if a.ndim >= ndim else _manipulation.expand_dims(a, tuple(range(ndim - a.ndim)))
        for a in map(array, operands)
    ]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def atleast_1d(*arys: Operand) -> Any:
    return _at_least(1, arys)


def atleast_2d(*arys: Operand) -> Any:
    return _at_least(2, arys)


def _colocated(arrays: Sequence[Operand]) -> list[Array]:
    return [atleast_1d(x) for x in colocated("A NumPy function", [read(x) for x in arrays])]


def hstack(tup: Sequence[Operand]) -> Array:
    parts = _colocated(tup)
    return _manipulation.concat(parts, axis=min(parts[0].ndim - 1, 1))


def vstack(tup: Sequence[Operand]) -> Array:
    return _manipulation.concat([atleast_2d(part) for part in _colocated(tup)])


def column_stack(tup: Sequence[Operand]) -> Array:
    return _manipulation.concat([x if x.ndim > 1 else x[:, None] for x in _colocated(tup)], axis=1)


def append(arr: Operand, values: Operand, axis: int | None = None) -> Array:
    return _manipulation.concat([arr, values], axis=axis)


def split(ary: Operand, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    ary, cuts = array(ary), indices_or_sections
    before, size = (slice(None),) * normalize_axis(axis, ary.ndim), ary.shape[axis]
    if not isinstance(cuts, (list, tuple, range)) and not getattr(cuts, "ndim", 0):
        if cuts <= 0 or size % cuts:
            raise ValueError(located(f"An axis of size {size} has no {cuts} equal sections"))
        cuts = [size // cuts * n for n in range(1, cuts)]
    return [ary[*before, start:stop] for start, stop in zip([0, *cuts], [*cuts, size])]


def where(condition: Operand, *choices: Operand) -> Any:
    return _elementwise.where(condition, *choices) if choices else _indexing.nonzero(condition)


def angle(z: Operand, deg: bool = False) -> Array:
    radians = _elementwise.atan2(_elementwise.imag(z), _elementwise.real(z))
    return radians * (180 / math.pi) if deg else radians


def isclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    a, b = colocated("isclose", promoted("isclose", (a, b), dtypes.float64))
    near = (abs(a - b) <= atol + rtol * abs(b)) & _elementwise.isfinite(b)
    return _elementwise.logical_or(near | (a == b), (a != a) & (b != b) & equal_nan)


def allclose(a: Operand, b: Operand, *tolerances: Any, **options: Any) -> bool:
    return bool(_statistics.all(isclose(a, b, *tolerances, **options)))


def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    if array(a1).shape != array(a2).shape:
        return False
    a1, a2 = _colocated([a1, a2])
    return bool(_statistics.all((a1 == a2) | ((a1 != a1) & (a2 != a2) & equal_nan)))


def size(a: Operand, axis: int | None = None) -> int:
    return math.prod(a.shape) if axis is None else int(a.shape[axis])
