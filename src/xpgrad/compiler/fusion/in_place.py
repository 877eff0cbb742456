"""Finding the carries that can stay in one buffer while scatters, loops and branches change them.

Otherwise each step that changes one row of an array would copy all of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xpgrad.compiler.fusion.kinds import SCATTERS
from xpgrad.compiler.fusion.reductions import COMBINE
from xpgrad.compiler.fusion.views import VIEWS, unreshaped
from xpgrad.core.tuples import tuple_item
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import ancestry, bodies

#: To copy fewer elements than this costs less than to keep their readers from fusing.
_WORTH_KEEPING = 64
_SCATTERS = *SCATTERS, "set_rows"


class Update(NamedTuple):
    """A step that overwrites one of its operands with one of its results."""

    step: Node
    operand: int
    result: Node
    #: The other users of the operand, which have to be computed first.
    readers: list[Node]


def updates_between(graph: Graph, old: Node, new: Node) -> list[Update]:
    """The steps that make the output `new` of the input `old`, if all can work in place."""
    return (_chain(graph, old, new) or []) if old.size >= _WORTH_KEEPING else []


def _chain(graph: Graph, old: Node, new: Node) -> list[Update] | None:
    if (new := unreshaped(new)) is old:
        return []
    for step, operand in _overwritten(new):
        source = unreshaped(step.args[operand])
        readers = _readers(graph, source, step)
        if readers is not None and (earlier := _chain(graph, old, source)) is not None:
            return [*earlier, Update(step, operand, new, readers)]
    return None


def _overwritten(result: Node) -> Iterator[tuple[Node, int]]:
    """The step that gives `result`, with each operand that it could write that over."""
    if result.name in _SCATTERS:
        yield result, 0
    if result.op is not tuple_item:
        return
    step, position = result.args[0], result.params["index"]
    is_carry = "spec" in step.params and position < step.params["spec"].num_carry
    operands = range(1, len(step.args)) if "branches" in step.params else [position] * is_carry
    for n in operands:
        if step.args[n].shape == result.shape and any(
            _chain(body, body.inputs[n], body.outputs[position]) for body in bodies(step.params)
        ):
            yield step, n


def _reduction_of(graph: Graph, node: Node) -> Node | None:
    """The reduction that alone uses a pointwise `node`, and is smaller to materialise."""
    is_pointwise = node.op is not None and node.op.pointwise
    return graph.sole_user(node, *COMBINE) if is_pointwise else None


def _readers(graph: Graph, source: Node, step: Node) -> list[Node] | None:
    """The users of `source` and of its views but `step`. None if some cannot come before that."""
    users, pending = list[Node | None](), [source]
    for node in pending:
        for user in graph.uses[node]:
            if user is not None and user.name in VIEWS:
                pending.append(user)
            else:
                users.append(user)
    direct = (x for x in users if x is not None and x is not step)
    readers = list(dict.fromkeys(_reduction_of(graph, x) or x for x in direct))
    if None in users or users.count(step) > 1:
        return None
    # A later step may work in place too, and then have to wait for this one.
    later = ancestry(readers, stop=lambda x: x.number < step.number)
    may_wait = (x.name in _SCATTERS or bodies(x.params) for x in later if x.number >= step.number)
    return None if any(may_wait) else readers
