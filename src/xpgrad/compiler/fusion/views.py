"""Views: primitives that only change where each element is read from."""

from __future__ import annotations

from collections.abc import Callable

from xpgrad.compiler.kernel.index import Index, Point, flatten, unflatten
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


def _patches(node: Node, point: Point) -> Point:
    rank = len(node.params["kernel"])
    taps, places = point[-2 * rank : -rank], point[-rank:]
    along = zip(taps, node.params["dilation"], places, node.params["stride"])
    return (*point[: -2 * rank], *(tap * gap + place * step for tap, gap, place, step in along))


#: From a point of each view to the point of its operand that is shown there.
VIEWS: dict[str, Callable[[Node, Point], Point]] = {
    "reshape": lambda node, point: unflatten(flatten(point, node.shape), node.args[0].shape),
    "permute": lambda node, point: tuple(point[axis] for axis in inverse(node.params["axes"])),
    "broadcast": _broadcast,
    "flip": _flip,
    "roll": _roll,
    "patches": _patches,
    "slice": lambda node, point: tuple(
        index * part.step + part.start for index, part in zip(point, node.params["window"])
    ),
    "transfer": lambda node, point: point,
    "stop_gradient": lambda node, point: point,
    "upper_bound": lambda node, point: point,
}


def unreshaped(node: Node) -> Node:
    """The node that has the same elements in the same order, before any reshaping."""
    while node.name == "reshape":
        node = node.args[0]
    return node
