"""Functions that rearrange arrays. They return views where they can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core.array import Array, View
from xpgrad.core.dtypes import Shape
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops import movement
from xpgrad.xp.operands import (
    Axis,
    Operand,
    array,
    as_ints,
    as_shape,
    checked_broadcast,
    common_shape,
    normalize_axes,
    normalize_axis,
    promoted,
    result,
)


def reshape(x: Operand, /, shape: Any, *, copy: bool | None = None) -> Array:
    """`x` in another shape, of which one size may be -1."""
    x, asked = array(x), as_ints(shape)
    rest = math.prod(size for size in asked if size != -1)
    sizes = asked
    if asked.count(-1) == 1 and rest > 0:
        sizes = tuple(x.size // rest if size == -1 else size for size in asked)
    if math.prod(sizes) != x.size or any(size < 0 for size in sizes):
        raise ValueError(located(f"An array of shape {x.shape} cannot be reshaped to {asked}"))
    view = View(
        lambda whole: movement.reshape(whole, sizes),
        lambda whole, part: movement.reshape(part, whole.shape),
        reshapes=True,
    )
    return Array(view.get(x._read())) if copy else x._through(view)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Array:
    """`x` with its axes in the order `axes`."""
    base = array(x)
    order = normalize_axes(tuple(axes), base.ndim)
    if len(order) != base.ndim:
        raise ValueError(located(f"The axes {tuple(axes)} do not fit the shape {base.shape}"))
    view = View(
        lambda whole: movement.permute(whole, order),
        lambda _, part: movement.permute(part, movement.inverse(order)),
    )
    return base._through(view)


def matrix_transpose(x: Operand, /) -> Array:
    """`x` with its last two axes swapped."""
    x = array(x)
    if x.ndim < 2:
        raise ValueError(located(f"A transpose needs at least two dimensions, got {x.shape}"))
    return permute_dims(x, (*range(x.ndim - 2), -1, -2))


def moveaxis(x: Operand, source: Any, destination: Any, /) -> Array:
    """`x` with the axes at `source` moved to `destination`."""
    x = array(x)
    sources, destinations = normalize_axes(source, x.ndim), normalize_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(located(f"moveaxis cannot move the axes {source} to {destination}"))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources)):
        order.insert(place, axis)
    return permute_dims(x, order)


def expand_dims(x: Operand, /, axis: int | tuple[int, ...] = 0) -> Array:
    """`x` with new axes of length one."""
    x = array(x)
    ndim = x.ndim + len(as_ints(axis))
    new, sizes = normalize_axes(axis, ndim), iter(x.shape)
    return reshape(x, [1 if position in new else next(sizes) for position in range(ndim)])


def squeeze(x: Operand, /, axis: Axis = None) -> Array:
    """`x` without some axes of length one, or without all of them."""
    x = array(x)
    ones = [position for position, size in enumerate(x.shape) if size == 1]
    dropped = ones if axis is None else normalize_axes(axis, x.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(located(f"Axis {axis} of the shape {x.shape} is not of length one"))
    return reshape(x, [size for position, size in enumerate(x.shape) if position not in dropped])


def flip(x: Operand, /, *, axis: Axis = None) -> Array:
    """`x` in reverse order along some axes."""
    base = array(x)
    axes = normalize_axes(axis, base.ndim)
    view = View(lambda whole: movement.flip(whole, axes), lambda _, part: movement.flip(part, axes))
    return base._through(view)


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that `shapes` broadcast to."""
    return common_shape("broadcast_shapes", [as_shape(shape) for shape in shapes])


def broadcast_to(x: Operand, /, shape: Any) -> Array:
    """A read-only view of `x`, repeated to fill `shape`."""
    sizes = as_shape(shape)
    view = View(lambda whole: checked_broadcast("broadcast_to", whole, sizes), None)
    return array(x)._through(view)


def broadcast_arrays(*arrays: Operand) -> tuple[Array, ...]:
    """The arrays, broadcast to their common shape."""
    boxes = [array(x) for x in arrays]
    shape = common_shape("broadcast_arrays", [x.shape for x in boxes])
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in boxes)


def _parts(name: str, arrays: Sequence[Operand]) -> list[Value]:
    if not isinstance(arrays, (tuple, list)):
        raise TypeError(located(f"{name} takes a list of arrays, got {type(arrays).__name__}"))
    if not arrays:
        raise ValueError(located(f"{name} needs at least one array"))
    return promoted(name, arrays)


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an axis that they have. With `axis=None` they are flattened."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [movement.ravel(part) for part in parts], 0
    if len({part.ndim for part in parts}) == 1 and parts[0].ndim:
        axis = normalize_axis(axis, parts[0].ndim)
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
            return result(movement.concat(parts, axis))
    shapes = ", ".join(str(part.shape) for part in parts)
    raise ValueError(located(f"concat cannot join the shapes {shapes} along axis {axis}"))


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Array:
    """The arrays joined along a new axis."""
    parts = _parts("stack", arrays)
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(located(f"stack needs arrays of one shape, got {shapes}"))
    axis = normalize_axis(axis, len(shape) + 1)
    layer = (*shape[:axis], 1, *shape[axis:])
    return result(movement.concat([movement.reshape(part, layer) for part in parts], axis))


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along an axis."""
    rows = moveaxis(x, axis, 0)
    return tuple(rows[index, ...] for index in range(rows.shape[0]))


def roll(x: Operand, /, shift: int | tuple[int, ...], *, axis: Axis = None) -> Array:
    """`x` shifted along some axes, with what falls off one end coming in at the other."""
    value = array(x)._read()
    shape, shifts = value.shape, as_ints(shift)
    if axis is None:
        value, axis = movement.ravel(value), 0
    axes = [normalize_axis(a, value.ndim) for a in as_ints(axis)]
    if len(shifts) not in (1, len(axes)):
        raise ValueError(located(f"roll got {len(shifts)} shifts for {len(axes)} axes"))
    for position, amount in zip(axes, shifts * len(axes)):
        value = movement.roll(value, amount, position)
    return Array(movement.reshape(value, shape))


def tile(x: Operand, repetitions: Any, /) -> Array:
    """`x` repeated whole along each axis."""
    value, counts = array(x)._read(), as_shape(repetitions)
    ndim = max(value.ndim, len(counts))
    counts, shape = ((1,) * (ndim - len(sizes)) + sizes for sizes in (counts, value.shape))
    pairs = list(zip(counts, shape))
    value = movement.reshape(value, tuple(n for _, size in pairs for n in (1, size)))
    value = movement.broadcast(value, tuple(n for pair in pairs for n in pair))
    return Array(movement.reshape(value, tuple(count * size for count, size in pairs)))
