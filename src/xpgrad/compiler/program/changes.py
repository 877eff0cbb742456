"""Finding the part of a cell that an assignment changes, so that the rest is not written again."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpgrad.compiler.fusion.views import VIEWS
from xpgrad.compiler.kernel.index import Point, flatten, variables
from xpgrad.compiler.primitives import update_rows
from xpgrad.compiler.program.builder import LoopBuilder
from xpgrad.core.dtypes import Shape
from xpgrad.graph import Node


class Region(NamedTuple):
    """Some points of an array. Several points of `shape` may stand for the same one."""

    shape: Shape
    locate: Callable[[LoopBuilder, Point], Point]


def everywhere(shape: Shape) -> Region:
    return Region(shape, lambda loop, point: point)


def _beneath(node: Node, point: Point) -> tuple[Node, Point]:
    """Looks through reshapes and transposes, for the array and the point that `point` shows."""
    while node.name in ("reshape", "permute"):
        node, point = node.args[0], VIEWS[node.name](node, point)
    return node, point


def changed(new: Node, is_old: Callable[[Node], bool]) -> Region:
    """A region outside which `new` is sure to equal the value that it replaces."""
    shape = new.shape
    if new.name == "where" and not new.args[0].shape and is_old(new.args[2]):
        new = new.args[1]  # `defer_checks` has made the write conditional.
    if new.name == "update_slice" and is_old(new.args[0]):
        window = new.params["window"]
        return Region(
            new.args[1].shape,
            lambda loop, point: tuple(i * x.step + x.start for i, x in zip(point, window)),
        )
    return _changed_rows(new, is_old) or everywhere(shape)


def _changed_rows(new: Node, is_old: Callable[[Node], bool]) -> Region | None:
    """The rows that a scatter sets, if they are few, and if all else stays where it was."""
    start = variables(new.shape)
    scatter, point = _beneath(new, start)
    if scatter.op is not update_rows:
        return None
    x, positions, rows, _ = scatter.args
    old, end = _beneath(x, point)
    is_in_place = is_old(old) and flatten(end, old.shape) == flatten(start, new.shape)
    if not is_in_place or 2 * rows.size > x.size:
        return None

    def locate(loop: LoopBuilder, point: Point) -> Point:
        return _beneath(x, (loop.row(positions, point[0], x.shape[0]), *point[1:]))[1]

    return Region(rows.shape, locate)
