"""Functions that pick elements by position, and sorting, which finds positions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, View, value_of
from xpgrad.core.box import Box
from xpgrad.core.errors import located
from xpgrad.core.values import Value, from_host
from xpgrad.ops import indexing, movement
from xpgrad.ops.elementwise import select
from xpgrad.ops.linear import full
from xpgrad.xp._manipulation import flip, moveaxis
from xpgrad.xp._selection import Selection, checked, flat_positions
from xpgrad.xp.operands import (
    Operand,
    array,
    checked_broadcast,
    common_shape,
    converted,
    is_weak,
    normalize_axis,
    on_one_device,
    orderable,
    promoted,
    read,
)


def _selection(name: str, x: Box, key: Any, *others: Value) -> Selection:
    selection = Selection(x.shape, key)
    on_one_device(name, [x], [x._read(), *selection.arrays, *others])
    return selection


def getitem(x: Operand, key: Any) -> Array:
    selection = _selection("Indexing", x, key)
    view = array(x)._through(View(selection.get, selection.put))
    return view if selection.aliases else type(view)(view._read())


def setitem(x: Box, key: Any, new: Operand) -> None:
    given = value_of(new) if is_weak(new) else read(new, x.dtype)
    value = converted(new, given, x.dtype)
    x._write(_selection("Assignment", x, key, value).put(x._read(), value))


def _indices(name: str, indices: Operand) -> Value:
    value = read(indices)
    if isinstance(indices, (list, tuple)) and not value.size:
        return movement.cast(value, dtypes.int64)
    if value.dtype.kind not in "iu":
        raise TypeError(located(f"{name} needs integer indices, got {value.dtype}"))
    return value


def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Array:
    """The elements of `x` at `indices` along an axis, or in the flattened `x`."""
    x = array(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    before = (slice(None),) * normalize_axis(axis, x.ndim)
    return getitem(x, (*before, Array(_indices("take", indices))))


def _along(x: Value, positions: Value, axis: int) -> Value:
    """The elements of `x` at checked `positions` along an axis, broadcast over the others."""
    others = [movement.with_size(s, axis, 1) for s in (x.shape, positions.shape)]
    shape = list(common_shape("take_along_axis", others))
    shape[axis] = positions.shape[axis]
    flat = movement.broadcast(positions, tuple(shape)) * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(x.shape):
        if other != axis and size != 1:
            flat += movement.iota(flat.shape, other, x.device) * math.prod(x.shape[other + 1 :])
    found = indexing.gather(movement.ravel(x), movement.ravel(flat))
    return movement.reshape(found, flat.shape)


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Array:
    """For each line of `x` along an axis, its elements at that line's own `indices`."""
    value, given = array(x)._read(), _indices("take_along_axis", indices)
    on_one_device("take_along_axis", [x], [value, given])
    if given.ndim != value.ndim:
        raise ValueError(
            located(f"Indices of shape {given.shape} do not fit the shape {value.shape}")
        )
    axis = normalize_axis(axis, value.ndim)
    return Array(_along(value, checked(given, axis, value.shape[axis]), axis))


def _by_axis(name: str, indices: Operand, axes: int) -> list[Value]:
    """One index array for each indexed axis. At most `axes` can be indexed."""
    if not isinstance(indices, tuple):
        return [_indices(name, indices)]
    if not all(map(is_weak, indices)):
        if len(indices) > axes:
            problem = f"{name} got a tuple of {len(indices)} index arrays for {axes} axes"
            raise IndexError(located(problem, "To index one axis, join them with xp.stack."))
        return [_indices(name, each) for each in indices]
    if 1 < len(indices) <= axes:
        problem = f"To {name}, a tuple of integers could be one element or several rows"
        raise TypeError(located(problem, "Write ([i], [j]) for the element, or [i, j] for rows."))
    return [_indices(name, indices)]


def _scattered(
    name: str,
    combine: Callable[..., Value],
    x: Operand,
    indices: Operand,
    values: Operand,
    axis: int,
) -> Array:
    base, new = promoted(name, (array(x), values), dtypes.int64)
    axis = normalize_axis(axis, base.ndim)
    given = _by_axis(name, indices, base.ndim - axis)
    on_one_device(name, [x], [base, *given])
    end = axis + len(given)
    before, indexed, after = base.shape[:axis], base.shape[axis:end], base.shape[end:]
    each = [checked(i, n, base.shape[n]) for n, i in enumerate(given, axis)]
    positions, new = flat_positions(each, indexed), movement.transfer(new, base.device)
    new = checked_broadcast(name, new, before + positions.shape + after)
    order = movement.to_front(axis, axis + 1 + len(after))

    def by_row(value: Value, count: int) -> Value:
        return movement.permute(movement.reshape(value, (*before, count, *after)), order)

    table = by_row(base, math.prod(indexed))
    combined = combine(table, movement.ravel(positions), by_row(new, positions.size))
    return Array(movement.reshape(movement.permute(combined, movement.inverse(order)), base.shape))


def scatter_add(x: Operand, indices: Operand, values: Operand, *, axis: int = 0) -> Array:
    """A copy of `x` with `values` added at `indices` along an axis. Repeated indices add up.

    A tuple of index arrays has one for each axis from `axis` on, as in `x[rows, columns]`.
    """
    return _scattered("scatter_add", indexing.scatter_add, x, indices, values, axis)


def _greatest(x: Value, positions: Value, rows: Value) -> Value:
    if not orderable("scatter_max", rows).size:
        return x
    if not dtypes.is_inexact(x.dtype):
        return indexing.scatter_max_p(x, positions, rows)
    old, new = (select(v.eq(v), v, -math.inf) for v in (x, rows))
    nans = indexing.scatter_add(select(x.eq(x), 0, x), positions, select(rows.eq(rows), 0, rows))
    return select(nans.ne(nans), nans, indexing.scatter_max_p(old, positions, new))


def scatter_max(x: Operand, indices: Operand, values: Operand, *, axis: int = 0) -> Array:
    """A copy of `x` with the maximum of it and `values` at `indices`. Ties share the gradient."""
    return _scattered("scatter_max", _greatest, x, indices, values, axis)


def nonzero(x: Operand, /) -> tuple[Array, ...]:
    """For each axis, the positions of the nonzero elements. Not available under `jit`."""
    value = array(x)._read()
    if not value.ndim:
        raise ValueError(located("nonzero needs at least one dimension"))
    found = np.nonzero(movement.cast(value, dtypes.bool_).host("nonzero"))
    return tuple(Array(movement.transfer(from_host(f, dtypes.int64), value.device)) for f in found)


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    """The positions that sort `x` along an axis. It is always stable, and NaN is greatest."""
    lines = moveaxis(x, axis, -1)
    value = orderable("Sorting", (flip(lines, axis=-1) if descending else lines)._read())
    order = indexing.argsort_p(value) if value.size else movement.cast(value, dtypes.int64)
    if descending:
        order = (value.shape[-1] - 1) - movement.flip(order, (value.ndim - 1,))
    return Array(moveaxis(Array(order), -1, axis)._read())


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """`x` in order along an axis. NaN is greatest."""
    x = array(x)
    order = argsort(x, axis=axis, descending=descending)._read()
    return Array(_along(x._read(), order, normalize_axis(axis, x.ndim)))


class TopK(NamedTuple):
    values: Array
    indices: Array


def top_k(x: Operand, k: int, *, axis: int = -1) -> TopK:
    """The `k` largest elements along `axis`, largest first, and their indices.

    Ties keep their order, and NaN is largest. The gradient flows to the selected elements.

    >>> xp.top_k(xp.asarray([1.0, 5.0, 3.0]), 2).indices.tolist()
    [1, 2]
    """
    value, k = array(x)._read(), operator.index(k)
    keys, axis = orderable("top_k", value.detach()), normalize_axis(axis, value.ndim)
    if not 0 <= k <= value.shape[axis]:
        problem = f"top_k needs a k from 0 to {value.shape[axis]}, the size of axis {axis}, got {k}"
        raise ValueError(located(problem))
    if k and value.size:
        best = indexing.top_k_p(moveaxis(Array(keys), axis, -1)._read(), k=k)
        order = moveaxis(Array(best), -1, axis)._read()
    else:
        order = full(movement.with_size(value.shape, axis, k), 0, dtypes.int64, value.device)
    return TopK(Array(_along(value, order, axis)), Array(order))
