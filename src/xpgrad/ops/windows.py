"""The geometry of a window that slides over the last axes of an array."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict

from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.values import Value, from_host
from xpgrad.ops.linear import full
from xpgrad.ops.movement import Window, broadcast, take_slice, transfer, update_slice

#: For each axis, how much is added below and above.
Padding: TypeAlias = tuple[tuple[int, int], ...]


class ConvParams(TypedDict):
    """The parameters of the three convolution primitives."""

    stride: Shape
    dilation: Shape
    #: Never negative.
    padding: Padding
    groups: int
    tf32: NotRequired[bool]
    #: The spatial shape of the result, for `conv_input` and for `conv_weight`.
    size: NotRequired[Shape]
    kernel: NotRequired[Shape]


def padded_size(size: Shape, padding: Padding) -> Shape:
    return tuple(low + n + high for n, (low, high) in zip(size, padding))


def interior(size: Shape, padding: Padding) -> Window:
    """Where an array lies once it is padded."""
    return tuple(range(low, low + n) for n, (low, _) in zip(size, padding))


def spans(kernel: Shape, dilation: Shape) -> Shape:
    """How far a window reaches along each axis."""
    return tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilation))


def output_size(
    size: Shape, kernel: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Shape:
    """At how many positions the window fits, along each axis."""
    extents = zip(padded_size(size, padding), spans(kernel, dilation), stride)
    return tuple((n - span) // step + 1 for n, span, step in extents)


def taps(positions: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> list[Window]:
    """For each element of the window in row-major order, what it visits of the padded array."""
    along_axes = [
        [range(i * d, i * d + (n - 1) * step + 1, step) for i in range(k)]
        for n, k, step, d in zip(positions, kernel, stride, dilation)
    ]
    return list(itertools.product(*along_axes))


def at_end(shape: Shape, part: Sequence[range]) -> Window:
    """The window that covers `part` of the last axes and all of the others."""
    return (*map(range, shape[: len(shape) - len(part)]), *part)


def pad(x: Value, padding: Padding, fill: float = 0) -> Value:
    """`x` with a constant border round its last axes. A negative width cuts instead."""
    lead = x.shape[: x.ndim - len(padding)]
    size = x.shape[len(lead) :]
    kept = [range(max(-low, 0), n + min(high, 0)) for n, (low, high) in zip(size, padding)]
    shape = (*lead, *padded_size(size, padding))
    x = take_slice(x, at_end(x.shape, kept))
    if x.shape == shape:
        return x
    place = [range(r.start + low, r.stop + low) for r, (low, _) in zip(kept, padding)]
    return update_slice(full(shape, fill, x.dtype, x.device), x, at_end(shape, place))


def table(numbers: Any, dtype: DType, like: Value) -> Value:
    """Numbers worked out on the host, on the device of `like` and broadcast to its shape."""
    return broadcast(transfer(from_host(numbers, dtype), like.device), like.shape)
