"""Reductions in the form that loops take: over adjacent axes, and short enough for the target."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from xpgrad.compiler.fusion.reductions import COMBINE, SHORT, around, identity
from xpgrad.compiler.passes.simplify import unpermuted
from xpgrad.compiler.target import Target
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import PRIMITIVES, Params, Value
from xpgrad.ops.complex_parts import complex_p, imag, real
from xpgrad.ops.elementwise import absolute, where
from xpgrad.ops.linear import full
from xpgrad.ops.movement import part_of, permute, reshape
from xpgrad.ops.reduction import Axes, count_over, sum_p

#: Records an application just as it is.
Record: TypeAlias = Callable[[Primitive, tuple[Value, ...], Params], Value]


def split_length(length: int, pieces: int) -> int:
    """About `length / pieces`. Best is one that leaves no rest, and that suits wide loads."""
    wanted = -(-length // pieces)
    near = range(max(2 * wanted // 3, 2), min(3 * wanted // 2, length - 1) + 1)
    counts = range(length // near.stop + 1, length // near.start + 1)
    exact = [length // count for count in counts if length % count == 0]
    if not exact:
        return wanted - wanted % 8 or wanted
    return min(exact, key=lambda piece: (piece % 8 > 0, abs(piece - wanted)))


def mean(x: Value, axes: Axes) -> Value:
    """In the same pass it adds up smaller terms too, to fall back on if the sum overflows."""
    count = count_over(x, axes)
    shrink = 0.5 ** count.bit_length()
    total, shrunk = sum_p(x, axes=axes), sum_p(x * shrink, axes=axes)
    fits = absolute(total) < math.inf
    return where(fits, total / count, shrunk / (count * shrink))


def reduce(op: Primitive, x: Value, axes: Axes, target: Target, record: Record) -> Value:
    shape = op.abstract_eval(x, axes=axes)[0]
    if not x.size:
        return full(shape, identity(op.name, x.dtype), x.dtype, x.device)
    if x.dtype.kind == "c" and op.name == "sum":
        return complex_p(op(real(x), axes=axes), op(imag(x), axes=axes))
    base, order = unpermuted(x)
    if base is not x:
        kept = [order[axis] for axis in range(x.ndim) if axis not in axes]
        reduced = op(base, axes=tuple(sorted(order[axis] for axis in axes)))
        return permute(reduced, [sorted(kept).index(axis) for axis in kept])
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    if not set(axes).intersection(long):
        return reshape(x + 0 if op.name == "sum" and x.dtype.kind == "f" else x, shape)  # Not -0.
    if x.dtype.kind == "c" or x.size <= SHORT * math.prod(shape):
        return record(op, (x,), {"axes": axes})

    last = max(axis for axis in long if axis in axes)
    first = max((axis + 1 for axis in long if axis < last and axis not in axes), default=0)
    reduced = _in_pieces(op, x, tuple(range(first, last + 1)), target, record)
    others = tuple(axis for axis in axes if axis < first)
    return reshape(op(reduced, axes=others) if others else reduced, shape)


def _in_pieces(op: Primitive, x: Value, axes: Axes, target: Target, record: Record) -> Value:
    before, terms, after = around(x.shape, axes)
    pieces = target.reduction_splits(before, terms, after)
    if pieces == 1:
        return record(op, (x,), {"axes": axes})
    piece, rows = split_length(terms, pieces), reshape(x, (before, terms, after))
    even = terms - terms % piece
    cut = reshape(part_of(rows, 1, range(even)), (before, even // piece, piece, after))
    total = op(record(op, (cut,), {"axes": (2,)}), axes=(1,))
    if even < terms:
        rest = op(part_of(rows, 1, range(even, terms)), axes=(1,))
        total = PRIMITIVES[COMBINE[op.name]](total, rest)
    return reshape(total, op.abstract_eval(x, axes=axes)[0])
