"""The loops that end a program by writing its cells in place, and only the part that changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from xpgrad.compiler.fusion.grouping import Space
from xpgrad.compiler.fusion.views import VIEWS
from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.index import Index, Point, flatten, variables
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.primitives import update_rows
from xpgrad.compiler.program.builder import LoopBuilder, build_loop
from xpgrad.compiler.program.storage import Storage
from xpgrad.core.dtypes import Shape
from xpgrad.graph import Node


class _Changed(NamedTuple):
    """The points of a cell to write. Several points of `shape` may locate the same one."""

    shape: Shape
    locate: Callable[[LoopBuilder, Point], Point]


def _everywhere(shape: Shape) -> _Changed:
    return _Changed(shape, lambda loop, point: point)


def _beneath(node: Node, point: Point) -> tuple[Node, Point]:
    """Looks through reshapes and transposes, for the array and the point that `point` shows."""
    while node.name in ("reshape", "permute"):
        node, point = node.args[0], VIEWS[node.name](node, point)
    return node, point


def _changed(new: Node, is_old: Callable[[Node], bool]) -> _Changed:
    """The points outside which `new` is sure to equal the value that it replaces."""
    shape = new.shape
    if new.name == "where" and not new.args[0].shape and is_old(new.args[2]):
        new = new.args[1]  # `defer_checks` has made the write conditional.
    if new.name == "update_slice" and is_old(new.args[0]):
        window = new.params["window"]
        return _Changed(
            new.args[1].shape,
            lambda loop, point: tuple(i * x.step + x.start for i, x in zip(point, window)),
        )
    return _changed_rows(new, is_old) or _everywhere(shape)


def _changed_rows(new: Node, is_old: Callable[[Node], bool]) -> _Changed | None:
    """The rows that a scatter sets, if they are few, and if all else stays where it was."""
    start = variables(new.shape)
    scatter, point = _beneath(new, start)
    if scatter.op is not update_rows:
        return None
    x, positions, rows, _ = scatter.args
    old, end = _beneath(x, point)
    is_in_place = is_old(old) and flatten(end, old.shape) == flatten(start, new.shape)
    # To reach a row at random costs about as much as to write eight elements in order.
    if not is_in_place or 2 * max(rows.size, 8 * positions.size) > x.size:
        return None

    def locate(loop: LoopBuilder, point: Point) -> Point:
        return _beneath(x, (loop.row(positions, point[0], x.shape[0]), *point[1:]))[1]

    return _Changed(rows.shape, locate)


def commit(
    storage: Storage,
    copied: Callable[[Node], Buffer],
    writes: dict[Buffer, Node],
    changing: Collection[Buffer],
) -> Launch:
    """The loop that writes some cells of one shape. All of `changing` is written at once."""
    (first, new), *others = writes.items()
    region = _everywhere(first.shape)
    if not others:
        region = _changed(new, lambda x: storage.buffers.get(x) is first)

    def fill(loop: LoopBuilder) -> None:
        next_position = None

        def source(node: Node, position: Index) -> Buffer | None:
            # Any old element but the one about to be replaced may have been overwritten.
            buffer = storage.source(node, position)
            is_next = buffer in writes and position == next_position
            return copied(node) if buffer in changing and not is_next else buffer

        loop.source = source
        point = region.locate(loop, loop.point(region.shape))
        next_position = flatten(point, first.shape)
        for cell, node in writes.items():
            loop.store(cell, point, loop.element(node, point))

    return build_loop(storage.context, Space(math.prod(region.shape)), [region.shape], fill)
