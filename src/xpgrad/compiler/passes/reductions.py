"""Putting reductions in the form that loops take."""

from __future__ import annotations

import math

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.fusion.reductions import COMBINE, SHORT, around, identity
from xpgrad.compiler.target import Target
from xpgrad.core.dtypes import Shape
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import PRIMITIVES, Value
from xpgrad.graph import Graph, Node
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops.complex_parts import complex_p, imag, real
from xpgrad.ops.linear import full
from xpgrad.ops.movement import part_of, reshape
from xpgrad.ops.reduction import Axes


def lower_reductions(graph: Graph, context: CompileContext) -> Graph:
    """Makes each reduction real, non-empty, over adjacent axes, and short enough for the target."""
    target = context.target

    def needs_lowering(node: Node) -> bool:
        if node.name not in COMBINE:
            return False
        (x,), axes = node.args, node.params["axes"]
        if not x.size or (x.dtype.kind == "c" and node.name == "sum"):
            return True
        return _is_long(x, axes) and (
            x.dtype.kind == "c"
            or _innermost_run(x.shape, axes) != axes
            or target.reduction_splits(*around(x.shape, axes)) > 1
        )

    def rule(node: Node, args: list[Value]) -> Value:
        assert node.op is not None
        return _reduce(node.op, args[0], node.params["axes"], target)

    return rewrite(graph, rule, needs_lowering)


def split_length(length: int, splits: int) -> int:
    """About `length / splits`. Best is one that leaves no remainder, and that suits wide loads."""
    wanted = -(-length // splits)
    near = range(max(2 * wanted // 3, 2), min(3 * wanted // 2, length - 1) + 1)
    counts = range(length // near.stop + 1, length // near.start + 1)
    exact = [length // count for count in counts if length % count == 0]
    if not exact:
        return wanted - wanted % 8 or wanted
    return min(exact, key=lambda each: (each % 8 > 0, abs(each - wanted)))


def _is_long(x: Value, axes: Axes) -> bool:
    """Whether it takes a loop. A short one is unrolled."""
    return math.prod(x.shape[axis] for axis in axes) > SHORT


def _innermost_run(shape: Shape, axes: Axes) -> Axes:
    """The last run of adjacent reduced axes. An axis of size one does not interrupt it."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    last = max(axis for axis in long if axis in axes)
    first = max((axis + 1 for axis in long if axis < last and axis not in axes), default=0)
    return tuple(range(first, last + 1))


def _reduce(op: Primitive, x: Value, axes: Axes, target: Target) -> Value:
    shape = op.abstract_eval(x, axes=axes)[0]
    if not x.size:
        return full(shape, identity(op.name, x.dtype), x.dtype, x.device)
    if x.dtype.kind == "c" and op.name == "sum":
        return complex_p(_reduce(op, real(x), axes, target), _reduce(op, imag(x), axes, target))
    if not _is_long(x, axes):
        return op(x, axes=axes)
    run = _innermost_run(x.shape, axes)
    reduced, others = _split(op, x, run, target), tuple(axis for axis in axes if axis < run[0])
    return reshape(_reduce(op, reduced, others, target) if others else reduced, shape)


def _split(op: Primitive, x: Value, axes: Axes, target: Target) -> Value:
    """Reduces adjacent axes, through partial results if the target asks for that."""
    before, terms, after = around(x.shape, axes)
    splits = target.reduction_splits(before, terms, after)
    if x.dtype.kind == "c":  # No accumulator is complex, so a product is a tree of short ones.
        length = SHORT // 2 if terms > SHORT else terms
    else:
        length = split_length(terms, splits) if splits > 1 else terms
    if length == terms:
        return op(x, axes=axes)
    rows = reshape(x, (before, terms, after))
    even = terms - terms % length
    cut = reshape(part_of(rows, 1, range(even)), (before, even // length, length, after))
    total = _reduce(op, op(cut, axes=(2,)), (1,), target)
    if even < terms:
        rest = _reduce(op, part_of(rows, 1, range(even, terms)), (1,), target)
        total = PRIMITIVES[COMBINE[op.name]](total, rest)
    return reshape(total, op.abstract_eval(x, axes=axes)[0])
