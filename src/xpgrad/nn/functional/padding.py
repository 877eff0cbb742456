"""Padding, with PyTorch's order of arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xpgrad._validation import one_of
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.nn.functional.spatial import int_tuple
from xpgrad.ops import windows
from xpgrad.ops.linear import full
from xpgrad.ops.movement import broadcast, concat, flip, part_of, transfer, update_slice
from xpgrad.xp.operands import array, converted, on_one_device, read

_MODES = ("constant", "reflect", "replicate", "circular")


def _pad_axis(x: Value, axis: int, low: int, high: int, mode: str) -> Value:
    """Pads an axis with its own elements. Slices fuse in both passes, and a gather would not."""
    size = x.shape[axis]
    if not size or max(low, high) > {"reflect": size - 1, "circular": size}.get(mode, low + high):
        problem = f"An axis of size {size} cannot be padded by {(low, high)} in the mode {mode!r}"
        raise ValueError(located(problem, 'Pad by less, or in the mode "constant".'))

    def border(width: int, above: bool) -> Value:
        if mode == "circular":
            return part_of(x, axis, range(width) if above else range(size - width, size))
        if mode == "reflect":
            start = size - 1 - width if above else 1
            return flip(part_of(x, axis, range(start, start + width)), (axis,))
        edge = part_of(x, axis, range(size - 1, size) if above else range(1))
        return broadcast(edge, (*x.shape[:axis], width, *x.shape[axis + 1 :]))

    below, above = [border(low, False)] if low else [], [border(high, True)] if high else []
    return concat([*below, x, *above], axis)


def pad_by_mode(x: Value, padding: windows.Padding, mode: str) -> Value:
    """`x` with its last axes padded in any mode but "constant"."""
    cuts = tuple((min(low, 0), min(high, 0)) for low, high in padding)
    if mode == "circular":  # As in PyTorch, only this mode cuts before it pads.
        x = windows.pad(x, cuts)
    for axis, (low, high) in enumerate(padding, x.ndim - len(padding)):
        if low > 0 or high > 0:
            x = _pad_axis(x, axis, max(low, 0), max(high, 0), mode)
    return x if mode == "circular" else windows.pad(x, cuts)


@entry
def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    """`input` with a border. `pad` is (before, after) for the last axis, then the one before it...

    The modes are "constant", which fills with `value` or 0, "reflect", "replicate" and "circular".
    A negative width cuts.
    """
    x, widths = array(input)._read(), int_tuple("pad", pad)
    one_of("mode", mode, _MODES)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        problem = f"pad needs two widths for each of the last axes of {x.shape}, got {widths}"
        raise ValueError(located(problem))
    padding = tuple(zip(widths[::2], widths[1::2]))[::-1]
    lead, size = x.shape[: x.ndim - len(padding)], x.shape[x.ndim - len(padding) :]
    if any(n + min(low, 0) + min(high, 0) < 0 for n, (low, high) in zip(size, padding)):
        raise ValueError(located(f"The widths {widths} cut more than there is of {x.shape}"))
    if mode != "constant":
        if value is not None and value != 0:
            raise ValueError(located(f'Only the mode "constant" takes a value, got {mode!r}'))
        return Array(pad_by_mode(x, padding, mode))
    shape = (*lead, *windows.padded_size(size, padding))
    if value is None:
        canvas = full(shape, 0, x.dtype, x.device)
    else:
        fill = read(value, x.dtype)
        on_one_device("pad", [input, value], [x, fill])
        if fill.ndim:
            raise ValueError(located(f"pad fills with one number, got the shape {fill.shape}"))
        canvas = broadcast(transfer(converted(value, fill, x.dtype), x.device), shape)
    x = windows.pad(x, tuple((min(low, 0), min(high, 0)) for low, high in padding))
    place = windows.interior(x.shape[len(lead) :], tuple((max(low, 0), 0) for low, _ in padding))
    return Array(update_slice(canvas, x, windows.at_end(shape, place)))
