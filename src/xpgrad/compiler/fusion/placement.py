"""Letting libraries read operands and write results in place, so that no loop copies them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from xpgrad.compiler.fusion.kinds import Kind
from xpgrad.compiler.fusion.views import VIEWS, unreshaped
from xpgrad.compiler.kernel.index import Index, flatten, unflatten, variables
from xpgrad.compiler.kernel.tensors import Tensor
from xpgrad.compiler.target import Layouts, Order
from xpgrad.core.dtypes import DType, Shape
from xpgrad.graph import Node
from xpgrad.ops.movement import inverse


class Placement(NamedTuple):
    """An array that lies within that of `base`. `tensor` has the axes that the library expects."""

    base: Node
    tensor: Tensor


def _strided(position: Index, shape: Shape, dtype: DType, order: Order) -> Tensor | None:
    """The tensor whose elements are at `position`, with `order` undone. None if not strided."""
    if any(atom.kind != "variable" or step < 0 for atom, step in position.terms):
        return None
    axes = inverse(order)
    strides = tuple(map(position.step, axes))
    return Tensor(tuple(shape[axis] for axis in axes), dtype, strides, position.offset)


def whole_buffer(shape: Shape, dtype: DType, order: Order) -> Tensor:
    """The tensor that fills a whole buffer, with the permutation `order` undone."""
    tensor = _strided(flatten(variables(shape), shape), shape, dtype, order)
    assert tensor is not None
    return tensor


def of_operand(call: Node, position: int, kinds: Mapping[Node, Kind]) -> Placement:
    """Looks through views for the furthest array in which the library can read an operand."""
    layouts: Layouts = call.params["layouts"]
    node, order = call.args[position], layouts.operands[position]
    shape, dtype, point = node.shape, node.dtype, variables(node.shape)
    found = Placement(node, whole_buffer(shape, dtype, order))
    while kinds[node] is Kind.VIEW:
        node, point = node.args[0], VIEWS[node.name](node, point)
        tensor = _strided(flatten(point, node.shape), shape, dtype, order)
        if tensor and layouts.accepts(position, tensor):
            found = Placement(node, tensor)
    return found


def of_parts(
    concat: Node, kinds: Mapping[Node, Kind], uses: Mapping[Node, int]
) -> Iterator[tuple[Node, Placement]]:
    """The results that a library can write straight into a concatenation, which alone uses them."""
    axis, start, counts = concat.params["axis"], 0, Counter(map(unreshaped, concat.args))
    for part in concat.args:
        result = unreshaped(part)
        is_sole = uses[result] == 1 and counts[result] == 1
        if is_sole and kinds[result] is Kind.TUPLE_ITEM and kinds[result.args[0]] is Kind.LIBRARY:
            layouts: Layouts = result.args[0].params["layouts"]
            shape, order = result.shape, layouts.results[result.params["index"]]
            point = [*unflatten(flatten(variables(shape), shape), part.shape)]
            point[axis] += start
            tensor = _strided(flatten(tuple(point), concat.shape), shape, concat.dtype, order)
            if tensor and layouts.fills(tensor):
                yield result, Placement(concat, tensor)
        start += part.shape[axis]
