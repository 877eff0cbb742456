"""Products and convolutions, as sums, tiled loops or library calls."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

from xpgrad.compiler.internal import library, patches, tiles
from xpgrad.compiler.program import Tensor
from xpgrad.compiler.reductions import piece_length
from xpgrad.compiler.simplify import unpermuted
from xpgrad.compiler.target import Layouts, Sizes, Target, Way
from xpgrad.compiler.views import as_matrices
from xpgrad.core import dtypes
from xpgrad.core.dtypes import Shape
from xpgrad.core.multiple import Multiple, Spec
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Params, Value
from xpgrad.ops import windows
from xpgrad.ops.linalg import transposed
from xpgrad.ops.linear import full
from xpgrad.ops.movement import (
    broadcast,
    cast,
    flip,
    inverse,
    part_of,
    permute,
    reshape,
    take_slice,
    update_slice,
)
from xpgrad.ops.reduction import sum_p

CONVOLUTIONS = ("conv", "conv_input", "conv_weight")
_MOST_OVERLAPPING = 32
#: Tiled loops and libraries count along each axis of a product in 32 bits.
LONGEST = 2**31 - 1


def sizes_of(a: Value, b: Value) -> Sizes:
    return Sizes(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])


def _wide(x: Value) -> Value:
    return cast(x, dtypes.float32) if dtypes.is_half(x.dtype) else x


def by_library(
    op: Primitive, args: Sequence[Value], params: Params, layouts: Layouts
) -> list[Value]:
    """The results of `op` from a library. Their order in memory shows as a transposition."""
    like = op.specs(*args, **params) if isinstance(op, Multiple) else [op.infer(*args, **params)]
    specs = tuple(
        Spec(tuple(shape[axis] for axis in order), dtype)
        for (shape, dtype), order in zip(like, layouts.results)
    )
    operands = [permute(x, order) for x, order in zip(args, layouts.operands, strict=True)]
    options = tuple(sorted(params.items()))
    outs = library.results(*operands, name=op.name, options=options, layouts=layouts, specs=specs)
    return [permute(out, inverse(order)) for out, order in zip(outs, layouts.results)]


def product_layouts(ndim: int) -> Layouts:
    order = tuple(range(ndim))
    return Layouts((order, order), (order,), _blas_accepts)


def _blas_accepts(position: int, tensor: Tensor) -> bool:
    return as_matrices(tensor) is not None if position < 2 else tensor.strides == (1,)


def product(a: Value, b: Value, way: Way, target: Target) -> Value:
    """`a @ b` without a library."""
    compute = _as_sum if way is Way.SUM else partial(_tiled, target=target)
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
    assert target.product_pieces is not None
    sizes = sizes_of(a, b)
    pieces, first = target.product_pieces(sizes), a.ndim - 2
    if pieces == 1:
        return tiles(a, b)
    piece = piece_length(sizes.inner, pieces)
    even = sizes.inner - sizes.inner % piece

    def cut(x: Value) -> Value:
        shape = (*x.shape[:first], even // piece, piece, x.shape[-1])
        return reshape(part_of(x, first, range(even)), shape)

    total = sum_p(tiles(transposed(cut(transposed(a))), cut(b)), axes=(first,))
    if even == sizes.inner:
        return total
    rest = range(even, sizes.inner)
    return total + tiles(part_of(a, first + 1, rest), part_of(b, first, rest))


def convolution(
    op: Primitive, first: Value, second: Value, params: Params, target: Target
) -> Value:
    """A convolution as one product for each group, whose patches are never stored."""
    groups, stride, dilation = params["groups"], params["stride"], params["dilation"]
    shape, rank = op.infer(first, second, **params)[0], len(stride)

    def grouped(x: Value, columns: int) -> Value:
        return reshape(x, (groups, x.size // groups // columns, columns))

    def by_channel(x: Value, axes: int = 1) -> Value:
        """The batch axis moved in among the positions, after so many others."""
        moved = permute(x, (*range(1, 1 + axes), 0, *range(1 + axes, x.ndim)))
        return grouped(moved, math.prod(moved.shape[axes:]))

    def multiplied(a: Value, b: Value) -> Value:
        sizes = sizes_of(a, b)
        is_sum = max(sizes) > LONGEST or target.product(sizes, dtypes.float32, False) is Way.SUM
        return product(a, b, Way.SUM if is_sum else Way.TILES, target)

    kernel = params.get("kernel", second.shape[2:])
    if op.name == "conv_input" and _is_quicker_folded(kernel, stride, dilation):
        w = grouped(second, math.prod(second.shape[1:]))
        shares = multiplied(transposed(w), by_channel(first))
        shares = reshape(shares, (shape[1], *kernel, shape[0], *first.shape[2:]))
        return permute(_folded(shares, shape[2:], params), (1, 0, *range(2, 2 + rank)))
    if op.name == "conv_input":
        x, w = _spread_out(first, shape[2:], kernel, params), _mirrored(second, groups)
        stride = (1,) * rank
    else:
        x, w = windows.pad(first, params["padding"]), second
    seen = by_channel(patches(x, kernel=kernel, stride=stride, dilation=dilation), 1 + rank)
    if op.name == "conv_weight":
        return reshape(multiplied(by_channel(second), transposed(seen)), shape)
    out = reshape(multiplied(grouped(w, seen.shape[1]), seen), (shape[1], shape[0], *shape[2:]))
    return permute(out, (1, 0, *range(2, out.ndim)))


def _is_quicker_folded(kernel: Shape, stride: Shape, dilation: Shape) -> bool:
    """Whether spreading out would multiply mostly zeros, and few windows overlap."""
    overlapping = math.prod(-(-size // step) for size, step in zip(kernel, stride))
    return max(stride) > 1 and max(dilation) == 1 and overlapping <= _MOST_OVERLAPPING


def _folded(shares: Value, size: Shape, params: Params) -> Value:
    """From (channels, *kernel, batch, *positions) to (channels, batch, *size), by adding up.

    The input is cut into cells of one stride. Each cell of a window goes to the one it covers.
    """
    stride, rank, lows = params["stride"], len(size), [low for low, _ in params["padding"]]
    (channels, *kernel), (batch, *positions) = shares.shape[: 1 + rank], shares.shape[1 + rank :]
    cells = [
        max(count + (taps - 1) // step, -(-(low + n) // step))
        for count, taps, step, low, n in zip(positions, kernel, stride, lows, size)
    ]
    empty = full((channels, *stride, batch, *cells), 0, shares.dtype, shares.device)
    parts = []
    for corner in itertools.product(*(range(0, taps, step) for taps, step in zip(kernel, stride))):
        taps = [range(n)[at : at + step] for n, at, step in zip(kernel, corner, stride)]
        part = take_slice(shares, (range(channels), *taps, *map(range, shares.shape[1 + rank :])))
        places = [
            range(at // step, at // step + n) for at, step, n in zip(corner, stride, positions)
        ]
        parts.append(update_slice(empty, part, (*map(range, part.shape[: 2 + rank]), *places)))
    woven = [axis for n in range(rank) for axis in (2 + rank + n, 1 + n)]
    whole = permute(reduce(operator.add, parts), (0, 1 + rank, *woven))
    whole = reshape(whole, (channels, batch, *map(operator.mul, cells, stride)))
    kept = [range(low, low + n) for low, n in zip(lows, size)]
    return take_slice(whole, windows.at_end(whole.shape, kept))


def _spread_out(y: Value, size: tuple[int, ...], kernel: tuple[int, ...], params: Params) -> Value:
    """`y` among zeros, so that its transposed convolution is a plain one with a stride of one."""
    reach = [span - 1 for span in windows.spans(kernel, params["dilation"])]
    whole = [n + more for n, more in zip(windows.padded_size(size, params["padding"]), reach)]
    places = [
        range(start, start + (n - 1) * step + 1, step)
        for start, n, step in zip(reach, y.shape[2:], params["stride"])
    ]
    canvas = full((*y.shape[:2], *whole), 0, y.dtype, y.device)
    canvas = update_slice(canvas, y, windows.at_end(canvas.shape, places))
    kept = [range(low, low + n + more) for n, more, (low, _) in zip(size, reach, params["padding"])]
    return take_slice(canvas, windows.at_end(canvas.shape, kept))


def _mirrored(w: Value, groups: int) -> Value:
    """A weight with its window reversed, and with the inputs and outputs of each group swapped."""
    shape = groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:])
    return permute(reshape(flip(w, tuple(range(2, w.ndim))), shape), (0, 2, 1, 3))
