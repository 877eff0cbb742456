"""The loops that end a program, by writing its cells in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from xpgrad.compiler.fusion.grouping import Space
from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.index import Index, flatten
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.program.builder import LoopBuilder, build_loop
from xpgrad.compiler.program.changes import changed, everywhere
from xpgrad.compiler.program.context import Context
from xpgrad.compiler.program.storage import Storage
from xpgrad.graph import Node


def commit(
    context: Context,
    storage: Storage,
    copied: Callable[[Node], Buffer],
    writes: dict[Buffer, Node],
    changing: Collection[Buffer],
) -> Launch:
    """The loop for some cells of one shape. Others may write the rest of `changing` meanwhile."""
    (first, new), *others = writes.items()
    region = everywhere(first.shape)
    if not others:
        region = changed(new, lambda x: storage.buffers.get(x) is first)

    def fill(loop: LoopBuilder) -> None:
        next_position = None

        def source(node: Node, position: Index) -> Buffer | None:
            # The only old value that is surely still there is the one about to be replaced.
            buffer = storage.source(node, position)
            is_next = buffer in writes and position == next_position
            return copied(node) if buffer in changing and not is_next else buffer

        loop.source = source
        point = region.locate(loop, loop.point(region.shape))
        next_position = flatten(point, first.shape)
        for cell, node in writes.items():
            loop.store(cell, point, loop.element(node, point))

    return build_loop(context, Space(math.prod(region.shape)), [region.shape], fill)
