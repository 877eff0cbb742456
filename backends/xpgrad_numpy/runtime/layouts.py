"""Arguments that are dense, but not row by row: a transpose, or the values of a data frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xpgrad.compiler.target import Order
from xpgrad.core.backend import Native
from xpgrad.core.values import Value
from xpgrad.graph import Node
from xpgrad.graph.rewrite import inline, make_graph
from xpgrad.graph.task import Task
from xpgrad.ops.movement import inverse, permute

#: Reordering fewer elements than this is too quick to be worth compiling again.
_LARGE = 2**16
#: Reordering an element is negligible beside this many instructions.
_NEGLIGIBLE = 16


def expensive_to_reorder(task: Task, work: int) -> list[int]:
    """The arguments that take noticeably long to copy, beside `work` instructions."""
    arguments = task.graph.inputs[: len(task.graph.inputs) - task.cells]
    least = max(_LARGE, work // _NEGLIGIBLE)
    return [n for n, x in enumerate(arguments) if x.ndim > 1 and x.size >= least]


def orders_of(arguments: Sequence[Native], places: Sequence[int]) -> dict[int, Order]:
    """The order of axes of each argument at `places` that is dense but not row-major."""
    found = {}
    for place in places:
        if not (x := arguments[place]).flags.c_contiguous:
            order = tuple(sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True))
            if x.transpose(order).flags.c_contiguous:
                found[place] = order
    return found


def reordered(task: Task, orders: Mapping[int, Order]) -> Task:
    """The same task, but taking some arguments with their axes in these orders."""
    places = [orders.get(n, range(x.ndim)) for n, x in enumerate(task.graph.inputs)]
    types = [
        (tuple(x.shape[axis] for axis in order), x.dtype, x.device)
        for x, order in zip(task.graph.inputs, places)
    ]

    def restored(inputs: list[Node]) -> list[Value]:
        return inline(task.graph, [permute(x, inverse(order)) for x, order in zip(inputs, places)])

    return replace(task, graph=make_graph(restored, types))
