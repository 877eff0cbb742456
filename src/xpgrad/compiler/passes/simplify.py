"""The algebraic simplifier, which moves transposes and casts out of the way.

A transpose sinks below whatever is done to it, so arrays are computed in the order in which their
operands lie. That is how the channels-last order of a convolution is carried through a network.
A cast to half precision rises above views, to meet the cast from half precision that it undoes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeGuard

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.reductions import COMBINE
from xpgrad.compiler.primitives import reduced_matmul
from xpgrad.compiler.target import Order
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Params, Value, is_literal
from xpgrad.graph import Graph, GraphTrace, Node
from xpgrad.graph.graph import apply
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.linalg import transposed
from xpgrad.ops.movement import (
    Window,
    broadcast,
    cast,
    concat,
    concat_p,
    inverse,
    permute,
    reshape,
)
from xpgrad.ops.reduction import sum_p

_REARRANGING = ("reshape", "permute", "broadcast", "flip", "roll", "slice")
#: A transpose sinks below these too, once `_in_base` has permuted their parameters.
_ALONG_AXES = ("slice", "flip", "roll", "update_slice", "concat")


def simplify(graph: Graph, context: CompileContext) -> Graph:
    """Sinks transposes, so that arrays are computed in their own layout, and cancels casts."""
    return rewrite(graph, apply, lambda _: True, _Simplifier())


def _made_by(x: Value, *names: str) -> TypeGuard[Node]:
    return isinstance(x, Node) and x.name in names


def _unpermuted(x: Value) -> tuple[Value, Order]:
    """`base` and `axes`, such that `x` is `permute(base, axes)`."""
    return (x.args[0], x.params["axes"]) if _made_by(x, "permute") else (x, tuple(range(x.ndim)))


def _widened_from(x: Value) -> DType | None:
    """The half-precision dtype that holds `x` exactly, if that is plain to see."""
    while _made_by(x, *_REARRANGING):
        x = x.args[0]
    if _made_by(x, "cast") and dtypes.is_half(x.args[0].dtype):
        return x.args[0].dtype
    return None


def _is_zero(x: Value) -> bool:
    """Whether `x` is plainly filled with a constant zero."""
    while _made_by(x, "transfer", *_REARRANGING):
        x = x.args[0]
    known = x.known if isinstance(x, Node) else x
    return known is not None and is_literal(known) and known.concrete("").data == 0


def _regrouped(base: Shape, axes: Order, shape: Shape) -> Order | None:
    """The order in memory of a transposed array once it is reshaped, if that needs no copy."""
    steps = [(base[axis], math.prod(base[axis + 1 :])) for axis in axes if base[axis] > 1]
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = steps.pop()
        while left % size:
            more, outer = steps.pop()
            if outer != stride * left:
                return None
            left *= more
        strides.append(stride)
        left, stride = left // size, stride * size
    strides.reverse()
    return tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))


def _in_base(params: Params, axes: Order) -> Params:
    """The parameters of an operation on `permute(base, axes)`, for the same one on `base`."""
    moved = dict(params)
    if "window" in params:
        moved["window"] = tuple(params["window"][axis] for axis in inverse(axes))
    if "axis" in params:
        moved["axis"] = axes[params["axis"]]
    if "axes" in params:
        moved["axes"] = tuple(sorted(axes[axis] for axis in params["axes"]))
    return moved


class _Simplifier(GraphTrace):
    """Simplifies each application as it is recorded, also those that its own rules make."""

    def __init__(self) -> None:
        super().__init__()
        self._permuted: set[Value] = set()
        #: The values that read no full-sized array, and so have no preferred layout.
        self._indifferent: set[Value] = set()
        #: For each value that is zero outside some windows: those windows and their contents.
        self._slices: dict[Value, list[tuple[Window, Value]]] = {}

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        if op is reduced_matmul:
            return _multiply_and_sum(*args)
        if not op.pointwise and all(0 not in x.shape for x in args):
            found = self._by_rule(op, args, params)
            if found is not None:
                return found
        if (op.pointwise or op.name in _ALONG_AXES) and not self._permuted.isdisjoint(args):
            axes = self._commonest_order(args)
            if list(axes) != sorted(axes):
                moved = tuple(permute(x, inverse(axes)) if x.shape else x for x in args)
                return permute(self._as_given(op, moved, _in_base(params, axes)), axes)
        return self._as_given(op, args, params)

    def _by_rule(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value | None:
        match op.name:
            case "permute":
                return _merged_permute(args[0], params["axes"])
            case "reshape":
                return self._merged_reshape(args[0], params["shape"])
            case "concat":
                return _narrow_concat(args, params["axis"])
            case name if name in COMBINE:
                return _simpler_reduction(op, args[0], params["axes"])
        return None

    def _commonest_order(self, args: Sequence[Value]) -> Order:
        """The transpose that most of the operands' bytes have. A tie gives the identity."""
        votes = Counter({tuple(range(max(x.ndim for x in args))): 0})
        for x in args:
            if x.shape and x not in self._indifferent:
                votes[_unpermuted(x)[1]] += x.size * x.dtype.itemsize
        return max(votes, key=votes.__getitem__)

    def _as_given(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        """Records an application without moving a transpose past it."""
        if op.name == "cast" and (narrow := self._narrowed(args[0], params["dtype"])) is not None:
            return narrow
        out = super().apply(op, args, params)
        if op.name == "permute" and isinstance(out, Node):
            self._permuted.add(out)
        if op.name == "broadcast" and out.size > args[0].size:
            self._indifferent.add(out)
        elif op.pointwise or op.name in _REARRANGING:
            if all(x in self._indifferent or not x.shape for x in args):
                self._indifferent.add(out)
        elif op.name == "update_slice" and _is_zero(args[0]):
            self._slices[out] = [(params["window"], args[1])]
        if op.name == "add" and all(x in self._slices for x in args):
            self._slices[out] = self._slices[args[0]] + self._slices[args[1]]
            return _side_by_side(self._slices[out], out.shape) or out
        return out

    def _narrowed(self, x: Value, dtype: DType) -> Value | None:
        """Cancels a cast to half precision, or moves it above the view that made `x`."""
        if not dtypes.is_half(dtype) or not _made_by(x, "cast", *_REARRANGING):
            return None
        (source,), is_exact = x.args, _widened_from(x) is dtype
        if x.name == "cast":
            return source if is_exact else None
        assert x.op is not None
        is_most = 4 * x.size >= source.size
        return x.op(cast(source, dtype), **x.params) if is_exact or is_most else None

    def _merged_reshape(self, x: Value, shape: Shape) -> Value | None:
        if _made_by(x, "reshape"):
            return reshape(x.args[0], shape)
        if not _made_by(x, "permute"):
            return None
        base, axes = _unpermuted(x)
        if (order := _regrouped(base.shape, axes, shape)) is not None:
            return permute(reshape(base, tuple(shape[axis] for axis in order)), inverse(order))
        # This would take a copy. A concatenation is one already, and may as well be in that order.
        joined = base.args[0] if _made_by(base, "cast") else base
        if not _made_by(joined, "concat"):
            return None
        parts = tuple(permute(part, axes) for part in joined.args)
        again = self._as_given(concat_p, parts, {"axis": axes.index(joined.params["axis"])})
        return reshape(cast(again, x.dtype), shape)


def _merged_permute(x: Value, axes: Order) -> Value | None:
    moved = [axis for axis in axes if x.shape[axis] > 1]
    shape = tuple(x.shape[axis] for axis in axes)
    if _made_by(x, "permute"):
        return permute(x.args[0], [x.params["axes"][axis] for axis in axes])
    if moved == sorted(moved):
        return reshape(x, shape)
    if _made_by(x, "broadcast"):
        (source,) = x.args
        padded = reshape(source, (1,) * (x.ndim - source.ndim) + source.shape)
        return broadcast(permute(padded, axes), shape)
    return None


def _narrow_concat(parts: Sequence[Value], axis: int) -> Value | None:
    """Joins parts that were all widened from one half-precision dtype in that dtype."""
    narrow, *others = set(map(_widened_from, parts))
    if narrow is None or others:
        return None
    return cast(concat([cast(part, narrow) for part in parts], axis), dtypes.float32)


def _simpler_reduction(op: Primitive, x: Value, axes: Order) -> Value | None:
    base, order = _unpermuted(x)
    if base is not x:
        kept = [order[axis] for axis in range(x.ndim) if axis not in axes]
        reduced = op(base, axes=tuple(sorted(order[axis] for axis in axes)))
        return permute(reduced, [sorted(kept).index(axis) for axis in kept])
    if any(x.shape[axis] > 1 for axis in axes) or x.dtype.kind == "c":
        return None
    is_float_sum = op is sum_p and x.dtype.kind == "f"  # A sum starts from zero, so is never -0.
    return reshape(x + 0 if is_float_sum else x, op.abstract_eval(x, axes=axes)[0])


def _runs_along_last(x: Value) -> bool:
    axes = _unpermuted(x)[1]
    return x.shape[-1] > 1 and (x.shape[-2] == 1 or axes[-1] > axes[-2])


def _multiply_and_sum(a: Value, b: Value) -> Value:
    """`a @ b`. The summed axis goes where the larger operand has it, to read that in order."""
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


def _side_by_side(slices: list[tuple[Window, Value]], shape: Shape) -> Value | None:
    """The slices joined, if they make up an array of `shape`, as the gradient of a split does."""
    window = slices[0][0]
    axis = next((axis for axis, size in enumerate(shape) if len(window[axis]) < size), None)
    if axis is None or sum(part.size for _, part in slices) != math.prod(shape):
        return None
    end, parts = 0, []
    for window, part in sorted(slices, key=lambda each: each[0][axis].start):
        if window[axis] != range(end, end := end + part.shape[axis]):
            return None
        parts.append(part)
    return concat(parts, axis) if end == shape[axis] else None
