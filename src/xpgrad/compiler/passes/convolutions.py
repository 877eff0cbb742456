"""Convolutions that no library takes, as matmuls over patches (implicit im2col)."""

from __future__ import annotations

import itertools
import math
import operator
from functools import partial, reduce

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.passes.library import CONVOLUTIONS
from xpgrad.compiler.passes.matmul import LONGEST, generated_matmul
from xpgrad.compiler.primitives import patches
from xpgrad.compiler.target import Strategy, Target, sizes_of
from xpgrad.core import dtypes
from xpgrad.core.dtypes import Shape
from xpgrad.core.values import Params, Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops import windows
from xpgrad.ops.linalg import transposed
from xpgrad.ops.linear import full
from xpgrad.ops.movement import flip, permute, reshape, take_slice, update_slice

#: Folding (col2im) adds up the windows that cover an element, and is used for at most this many.
_MOST_OVERLAPPING = 32


def lower_convolutions(graph: Graph, context: CompileContext) -> Graph:
    """Makes each convolution one matmul for each group. Its patches are never materialised."""
    rule = partial(_convolution, target=context.target)
    return rewrite(graph, rule, lambda x: x.name in CONVOLUTIONS and dtypes.is_inexact(x.dtype))


def _convolution(node: Node, args: list[Value], target: Target) -> Value:
    (first, second), params, shape = args, node.params, node.shape
    groups, stride, dilation = params["groups"], params["stride"], params["dilation"]
    rank = len(stride)

    def grouped(x: Value, columns: int) -> Value:
        return reshape(x, (groups, x.size // groups // columns, columns))

    def by_channel(x: Value, axes: int = 1) -> Value:
        """Moves the batch axis behind the next `axes` axes, and merges it with the positions."""
        moved = permute(x, (*range(1, 1 + axes), 0, *range(1 + axes, x.ndim)))
        return grouped(moved, math.prod(moved.shape[axes:]))

    def multiplied(a: Value, b: Value) -> Value:
        sizes = sizes_of(a, b)
        is_sum = (
            max(sizes) > LONGEST
            or target.matmul_strategy(sizes, dtypes.float32, False) is Strategy.REDUCTION
        )
        return generated_matmul(a, b, Strategy.REDUCTION if is_sum else Strategy.TILED, target)

    kernel = params.get("kernel", second.shape[2:])
    if node.name == "conv_input" and _is_quicker_folded(kernel, stride, dilation):
        w = grouped(second, math.prod(second.shape[1:]))
        shares = multiplied(transposed(w), by_channel(first))
        shares = reshape(shares, (shape[1], *kernel, shape[0], *first.shape[2:]))
        return permute(_folded(shares, shape[2:], params), (1, 0, *range(2, 2 + rank)))
    if node.name == "conv_input":
        x, w = _dilated(first, shape[2:], kernel, params), _mirrored(second, groups)
        stride = (1,) * rank
    else:
        x, w = windows.pad(first, params["padding"]), second
    seen = by_channel(patches(x, kernel=kernel, stride=stride, dilation=dilation), 1 + rank)
    if node.name == "conv_weight":
        return reshape(multiplied(by_channel(second), transposed(seen)), shape)
    out = reshape(multiplied(grouped(w, seen.shape[1]), seen), (shape[1], shape[0], *shape[2:]))
    return permute(out, (1, 0, *range(2, out.ndim)))


def _is_quicker_folded(kernel: Shape, stride: Shape, dilation: Shape) -> bool:
    """Whether dilating would multiply mostly zeros, and few windows overlap."""
    overlapping = math.prod(-(-size // step) for size, step in zip(kernel, stride))
    return max(stride) > 1 and max(dilation) == 1 and overlapping <= _MOST_OVERLAPPING


def _folded(shares: Value, size: Shape, params: Params) -> Value:
    """From (channels, *kernel, batch, *positions) to (channels, batch, *size), by adding up.

    The input is cut into tiles of one stride. Each tile of a window is added to the one it covers.
    """
    stride, rank, lows = params["stride"], len(size), [low for low, _ in params["padding"]]
    (channels, *kernel), (batch, *positions) = shares.shape[: 1 + rank], shares.shape[1 + rank :]
    tiles = [
        max(count + (taps - 1) // step, -(-(low + n) // step))
        for count, taps, step, low, n in zip(positions, kernel, stride, lows, size)
    ]
    empty = full((channels, *stride, batch, *tiles), 0, shares.dtype, shares.device)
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
    whole = reshape(whole, (channels, batch, *map(operator.mul, tiles, stride)))
    kept = [range(low, low + n) for low, n in zip(lows, size)]
    return take_slice(whole, windows.at_end(whole.shape, kept))


def _dilated(y: Value, size: tuple[int, ...], kernel: tuple[int, ...], params: Params) -> Value:
    """`y` with zeros between and around, so that its transposed convolution is a plain one."""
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
