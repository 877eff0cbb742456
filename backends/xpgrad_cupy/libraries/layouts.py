"""Which calls cuDNN is offered, and the layouts of their arrays. It needs no cuDNN."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from xpgrad.compiler.kernel.buffers import ALIGNMENT
from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.target import Layouts, Order
from xpgrad.core import dtypes
from xpgrad.core.dtypes import Shape
from xpgrad.core.values import PRIMITIVES, Params, Value
from xpgrad_cupy.libraries.plans import is_dense, offset_bytes

#: An operand of which only the shape and the dtype matter.
Shaped: TypeAlias = Value | Tensor

CONVOLUTIONS = ("conv", "conv_input", "conv_weight")
ATTENTIONS = ("attention", "attention_backward")

#: (batch, length, heads, width), in which the heads are split and merged without a copy.
BY_POSITION = (0, 2, 1, 3)
_STATISTICS = (0, 1, 2)
#: Many of cuDNN's kernels index in 32 bits, and give batch and heads a short axis of the grid each.
_MOST_ELEMENTS, _MOST_BLOCKS = 2**31 - 1, 2**16 - 1
#: cuDNN does not say how long its sums get. A small weight's gradient of more terms is left to us.
_MOST_TERMS = 2**16


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def _is_aligned(tensor: Tensor) -> bool:
    return offset_bytes(tensor) % ALIGNMENT == 0


@functools.cache
def _convolution(ndim: int) -> Layouts:
    order = channels_last(ndim)
    return Layouts((order, order), (order,), lambda _, x: _is_aligned(x) and is_dense(x, order))


def _attention_accepts(position: int, tensor: Tensor) -> bool:
    if position > 2:
        return _is_aligned(tensor) and is_dense(tensor, _BACKWARD.operands[position])
    return _has_aligned_rows(tensor)


def _has_aligned_rows(tensor: Tensor) -> bool:
    """cuDNN does not check this: rows that are out of line give wrong numbers."""
    steps = [step for size, step in zip(tensor.shape[:3], tensor.strides) if size > 1]
    return (
        _is_aligned(tensor)
        and tensor.strides[3] == 1
        and all(step >= tensor.shape[3] for step in steps)
        and all(step * tensor.dtype.itemsize % ALIGNMENT == 0 for step in steps)
        and sum(n * step for n, step in zip(tensor.shape, tensor.strides)) <= _MOST_ELEMENTS
    )


_QKV = (BY_POSITION,) * 3
_FORWARD = Layouts(_QKV, (BY_POSITION, _STATISTICS), _attention_accepts)
_BACKWARD = Layouts(
    (*_QKV, BY_POSITION, _STATISTICS, BY_POSITION), _QKV, _attention_accepts, _has_aligned_rows
)


def _fits(shape: Shape) -> bool:
    return 0 < math.prod(shape) <= _MOST_ELEMENTS


def _can_attend(q: Shaped, v: Shaped, scale: float) -> bool:
    (batch, heads, queries, width), (_, _, keys, out_width) = q.shape, v.shape
    return (
        dtypes.is_half(q.dtype)
        and min(queries, keys) > 1
        and max(batch, heads) <= _MOST_BLOCKS
        and width % 8 == out_width % 8 == 0
        and max(width, out_width) <= (256 if width == out_width else 128)
        and _fits((batch, heads, queries, out_width))
        # The kernels may take the greatest score, and mask, before they scale.
        and 1e-30 < scale < 1e30
    )


def is_better_tiled(name: str, args: Sequence[Shaped], params: Params) -> bool:
    """Whether a generated loop beats cuDNN, as it does without tensor cores at few channels."""
    if name not in CONVOLUTIONS or args[0].dtype is not dtypes.float32 or params.get("tf32"):
        return False
    weight = args[1].shape
    if name == "conv_weight":
        weight = PRIMITIVES[name].abstract_eval(*args, **params)[0]
    return name != "conv_input" and params["groups"] == 1 and weight[1] < 16


def cudnn_layouts(name: str, args: Sequence[Shaped], params: Params) -> Layouts | None:
    """The layouts that cuDNN needs for a call, or None if it cannot or should not run it."""
    if name not in CONVOLUTIONS + ATTENTIONS or not all(_fits(x.shape) for x in args):
        return None
    if name in ATTENTIONS:
        layouts = _FORWARD if name == "attention" else _BACKWARD
        has_bias = len(args) > len(layouts.operands)
        return None if has_bias or not _can_attend(args[0], args[2], params["scale"]) else layouts
    if name == "conv_weight" and is_better_tiled(name, args, params):
        samples, _, *positions = args[1].shape
        if samples * math.prod(positions) > _MOST_TERMS:
            return None
    shape, dtype = PRIMITIVES[name].abstract_eval(*args, **params)
    takes = dtypes.kind(dtype) == "f" and 3 <= len(shape) <= 5 and _fits(shape)
    return _convolution(len(shape)) if takes else None
