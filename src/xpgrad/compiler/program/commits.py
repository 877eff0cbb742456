"""The loops that end a program, by writing its cells in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from xpgrad.compiler.fusion.grouping import Space
from xpgrad.compiler.kernel.buffers import Buffer
from xpgrad.compiler.kernel.index import Index, flatten
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.program.builder import LoopBuilder, build_loop
from xpgrad.compiler.program.changes import changed, everywhere
from xpgrad.compiler.program.storage import Storage
from xpgrad.compiler.target import Target
from xpgrad.graph import Node
from xpgrad.ops.elementwise import Elementwise

#: How many cells one loop may write. A launch takes only so many buffers.
_MOST_CELLS = 128


def sharing_work(values: Sequence[Node]) -> list[list[int]]:
    """The positions of `values`, in sets that share elementwise work, and so a loop."""
    leader = list(range(len(values)))

    def find(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    reached: dict[Node, int] = {}
    for position, root in enumerate(values):
        pending = [root]
        while pending:
            node = pending.pop()
            if not isinstance(node.op, Elementwise) or node.shape != root.shape:
                continue
            if node in reached:
                leader[find(reached[node])] = find(position)
            else:
                reached[node] = position
                pending += node.args
    sets: dict[int, list[int]] = defaultdict(list)
    for position in range(len(values)):
        sets[find(position)].append(position)
    return [x[n : n + _MOST_CELLS] for x in sets.values() for n in range(0, len(x), _MOST_CELLS)]


def commit(
    target: Target, storage: Storage, writes: dict[Buffer, Node], changing: Collection[Buffer]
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
            return storage.copied(node) if buffer in changing and not is_next else buffer

        loop.source = source
        point = region.locate(loop, loop.point(region.shape))
        next_position = flatten(point, first.shape)
        for cell, node in writes.items():
            loop.store(cell, point, loop.element(node, point))

    return build_loop(target, Space(math.prod(region.shape)), [region.shape], fill)
