"""Finding the part of a cell that an assignment changes, so that the rest is not written again."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpgrad.compiler.fusion.views import VIEWS, unreshaped
from xpgrad.compiler.kernel.index import Point, flatten, variables
from xpgrad.compiler.passes.simplify import literal_in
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
    """The same element, in the array that `node` is a reshaping and transposition of."""
    while node.name in ("reshape", "permute"):
        node, point = node.args[0], VIEWS[node.name](node, point)
    return node, point


def _assigned_rows(choice: Node) -> Node | None:
    """The `rows`, if `choice` is `x[rows] = ...` as indexing records it, with `x` its last operand.

    That finds the last writer of each row by a scatter into -1, and gathers what it wrote.
    """
    mask, written, _ = choice.args
    if mask.name != "broadcast" or written.name != "gather":
        return None
    by_row = (choice.shape[0], *(1,) * (choice.ndim - 1))
    test = unreshaped(mask.args[0])
    if mask.args[0].shape != by_row or test.name != "less_equal" or literal_in(test.args[0]) != 0:
        return None
    writers = test.args[1]
    if writers.name != "scatter_max" or writers not in written.args[1].args:
        return None
    return writers.args[1] if writers.ndim == 1 and literal_in(writers.args[0]) == -1 else None


def changed(new: Node, is_old: Callable[[Node], bool]) -> Region:
    """A region outside which `new` is sure to equal the value that it replaces."""
    shape = new.shape
    if new.name == "where" and not new.args[0].shape and is_old(new.args[2]):
        new = new.args[1]  # The write waits on the checks.
    if new.name == "update_slice" and is_old(new.args[0]):
        window = new.params["window"]
        return Region(
            new.args[1].shape,
            lambda loop, point: tuple(i * x.step + x.start for i, x in zip(point, window)),
        )
    return _changed_rows(new, is_old) or everywhere(shape)


def _changed_rows(new: Node, is_old: Callable[[Node], bool]) -> Region | None:
    start = variables(new.shape)
    choice, point = _beneath(new, start)
    rows = _assigned_rows(choice) if choice.name == "where" else None
    if rows is None or 2 * rows.size > choice.shape[0]:
        return None
    old, end = _beneath(choice.args[2], point)
    if not is_old(old) or flatten(end, old.shape) != flatten(start, new.shape):
        return None

    def locate(loop: LoopBuilder, point: Point) -> Point:
        row = loop.row(rows, point[0], choice.shape[0])
        return _beneath(choice.args[2], (row, *point[1:]))[1]

    return Region((rows.size, *choice.shape[1:]), locate)
