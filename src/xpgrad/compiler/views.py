"""Views: primitives that only change where each element is read from."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpgrad.compiler.index import Index, Point, flatten, unflatten, variables
from xpgrad.compiler.program import Layout
from xpgrad.graph import Node
from xpgrad.ops.movement import inverse


def _broadcast(node: Node, point: Point) -> Point:
    shape = node.args[0].shape
    return tuple(
        Index() if size == 1 else i for size, i in zip(shape, point[len(point) - len(shape) :])
    )


def _flip(node: Node, point: Point) -> Point:
    return tuple(
        index * -1 + (node.shape[axis] - 1) if axis in node.params["axes"] else index
        for axis, index in enumerate(point)
    )


def _roll(node: Node, point: Point) -> Point:
    axis = node.params["axis"]
    size = node.shape[axis]
    wrapped = divmod(point[axis] + (size - node.params["shift"]), size)[1]
    return (*point[:axis], wrapped, *point[axis + 1 :])


#: From a point of each view to the point of its operand that is shown there.
VIEWS: dict[str, Callable[[Node, Point], Point]] = {
    "reshape": lambda node, point: unflatten(flatten(point, node.shape), node.args[0].shape),
    "permute": lambda node, point: tuple(point[axis] for axis in inverse(node.params["axes"])),
    "broadcast": _broadcast,
    "flip": _flip,
    "roll": _roll,
    "slice": lambda node, point: tuple(
        index * part.step + part.start for index, part in zip(point, node.params["window"])
    ),
    "transfer": lambda node, point: point,
    "stop_gradient": lambda node, point: point,
}


class Matrices(NamedTuple):
    """An operand of a product, as it lies in the memory of `base`."""

    base: Node
    layout: Layout


def as_matrices(node: Node, is_view: Callable[[Node], bool]) -> Matrices:
    """Looks through views as long as BLAS can read the result where it lies."""
    *_, rows, columns = shape = node.shape
    best = Matrices(node, Layout(0, rows * columns, columns, False))
    point = variables(shape)
    while is_view(node):
        node, point = node.args[0], VIEWS[node.name](node, point)
        layout = _layout(flatten(point, node.shape), shape)
        if layout is not None:
            best = Matrices(node, layout)
    return best


def _layout(position: Index, shape: tuple[int, ...]) -> Layout | None:
    if any(atom.kind != "variable" or step < 0 for atom, step in position.terms):
        return None
    *batch, rows, columns = shape
    *batch_steps, down, along = (position.step(axis) for axis in range(len(shape)))
    stride = next((step for step, size in zip(batch_steps[::-1], batch[::-1]) if size > 1), 0)
    evenly = flatten(variables(tuple(batch)), tuple(batch)) * stride
    if (
        batch_steps != [evenly.step(axis) for axis in range(len(batch))]
        or max(down, along) >= 2**31
    ):
        return None
    if (along == 1 or columns == 1) and (down >= columns or rows == 1):
        return Layout(position.offset, stride, max(down, columns), False)
    if (down == 1 or rows == 1) and (along >= rows or columns == 1):
        return Layout(position.offset, stride, max(along, rows), True)
    return None
