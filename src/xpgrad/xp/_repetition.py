"""Functions that enlarge an array by repeating its elements, or by giving it a border."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array, value_of
from xpgrad.core.errors import located
from xpgrad.core.values import Value, from_host
from xpgrad.ops import movement
from xpgrad.ops.indexing import gather
from xpgrad.ops.movement import broadcast, permute, reshape, transfer, with_size
from xpgrad.xp.operands import (
    Operand,
    array,
    broadcasts_to,
    checked_broadcast,
    colocated,
    converted,
    normalize_axis,
    on_one_device,
    read,
)

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _take_unchecked(x: Value, positions: Any, axis: int) -> Value:
    """The slices at positions that were worked out on the host, and so need no check."""
    order = movement.to_front(axis, x.ndim)
    rows = gather(permute(x, order), transfer(from_host(positions, dtypes.int64), x.device))
    return permute(rows, movement.inverse(order))


def _counts(name: str, counts: Operand) -> Any:
    """Integers that decide a shape, on the host."""
    given = value_of(counts)
    purpose = f"A result whose shape depends on the counts given to {name}"
    host = np.asarray(counts if given is None else given.host(purpose))
    if host.size and host.dtype.kind not in "iu":
        raise TypeError(located(f"{name} needs integer counts, got {host.dtype}"))
    if (host < 0).any():
        raise ValueError(located(f"{name} cannot take the negative count {host.min()}"))
    return host.astype(np.int64)


def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Array:
    """Each element repeated along an axis, or in the flattened `x`.

    Under `jit` and `vmap`, `repeats` must be a constant.
    """
    value, counts = array(x)._read(), _counts("repeat", repeats)
    on_one_device("repeat", [x], [value, value_of(repeats)])
    if axis is None:
        value, axis = movement.ravel(value), 0
    axis = normalize_axis(axis, value.ndim)
    size = value.shape[axis]
    if counts.shape not in ((), (1,), (size,)):
        raise ValueError(located(f"repeat got counts of shape {counts.shape} for {size} elements"))
    if counts.size != 1:
        return Array(_take_unchecked(value, np.repeat(np.arange(size), counts), axis))
    return Array(movement.repeat_each(value, axis, counts.item()))


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Array, ...]:
    """Each vector spread over the grid that they span. With "xy" the first two axes swap."""
    if indexing not in ("xy", "ij"):
        raise ValueError(located(f"The indexing must be 'xy' or 'ij', got {indexing!r}"))
    vectors = [x._read() for x in colocated("meshgrid", [read(x) for x in arrays])]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple(vectors[axis].size for axis in axes)
    return tuple(
        Array(broadcast(reshape(x, (x.size, *(1,) * (len(axes) - axis - 1))), shape))
        for x, axis in zip(vectors, axes)
    )


def _pad_constant(x: Value, axis: int, widths: Any, fills: Value) -> Value:
    def border(end: int) -> Value:
        fill = reshape(movement.take_slice(fills, (range(axis, axis + 1), range(end, end + 1))), ())
        return broadcast(fill, with_size(x.shape, axis, widths[end]))

    return movement.concat([border(0), x, border(1)], axis)


def pad(
    x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0
) -> Array:
    """`x` with a border, as `numpy.pad` gives it.

    `pad_width` and `constant_values` are each one number, a pair for before and after, or a pair
    for each axis. The modes are "constant", "edge", "reflect", "symmetric" and "wrap".
    """
    if mode not in _MODES:
        raise ValueError(located(f"pad has no mode {mode!r}", f"Use one of {_MODES}."))
    if mode != "constant" and not (isinstance(constant_values, int) and constant_values == 0):
        raise ValueError(located(f'Only the mode "constant" takes constant_values, got {mode!r}'))
    value, widths = array(x)._read(), _counts("pad", pad_width)
    pairs = (value.ndim, 2)
    if not broadcasts_to(widths.shape, pairs):
        raise ValueError(located(f"The widths {widths.tolist()} do not fit {value.shape}"))
    given = read(constant_values, value.dtype)
    on_one_device("pad", [x], [value, given])
    fills = transfer(converted(constant_values, given, value.dtype), value.device)
    fills = checked_broadcast("pad", fills, pairs)
    for axis, pair in enumerate(np.broadcast_to(widths, pairs).tolist()):
        if not any(pair):
            continue
        if mode == "constant":
            value = _pad_constant(value, axis, pair, fills)
        elif value.shape[axis]:
            how: Any = mode
            value = _take_unchecked(value, np.pad(np.arange(value.shape[axis]), pair, how), axis)
        else:
            raise ValueError(located(f"pad cannot extend an empty axis in the mode {mode!r}"))
    return Array(value)
