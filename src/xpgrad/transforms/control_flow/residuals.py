"""What the forward pass of a scan saves beside its carries, for the backward pass to reuse."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from xpgrad.core.composite import Composite
from xpgrad.core.context import context
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Value, Values
from xpgrad.graph import Graph, GraphTrace, Node, replay
from xpgrad.graph.graph import apply
from xpgrad.transforms.ad.tape import Taped
from xpgrad.transforms.higher_order import for_recomputing, recompute

#: A reduction is worth saving if it has this many terms in all, and this many for each result.
_MANY_TERMS, _TERMS_EACH = 1024, 8
#: These need no numbers of their first operand for their derivatives.
_PASSING_ON = ("reshape", "permute", "scatter_set", "scatter_add")


def _matmuls(body: Graph) -> Iterator[Node]:
    """The matmuls, with what is added to them."""
    for node in (node for node in body.nodes if node.name == "matmul"):
        users = [user for user in body.uses[node] if user]
        while len(users) == 1 and users[0].name in ("add", "cast", "reshape"):
            node, users = users[0], [user for user in body.uses[users[0]] if user]
        if users:
            yield node


def _reductions(body: Graph) -> Iterator[Node]:
    """The maxima and the small results of composites, which their own derivatives need."""
    for node in body.nodes:
        source = node.args[0] if node.op is tuple_item else node
        is_reduction = node.name in ("max", "min") or (
            source is not node and isinstance(source.op, Composite)
        )
        if is_reduction and source.args[0].size >= max(_MANY_TERMS, _TERMS_EACH * node.size):
            yield node


def rows_read(body: Graph, carry: Node) -> list[Node] | None:
    """If a large carry is only written and read by rows, the reads. Those are all that it takes."""
    reads, versions = [], [carry]
    for version in versions:
        for user in filter(None, body.uses[version]):
            if user.name == "gather" and user.args[0] is version:
                reads.append(user)
            elif user.name in _PASSING_ON and version not in user.args[1:]:
                versions.append(user)
            else:
                return None
    return (
        reads
        if carry.size > max(_MANY_TERMS // 8, _TERMS_EACH * sum(x.size for x in reads))
        else None
    )


def bytes_kept(body: Graph) -> int:
    """For each step of a scan with no slices, about how much reverse mode keeps of its carries."""
    carries = body.inputs[: len(body.outputs)]
    kept = ([x] if (rows := rows_read(body, x)) is None else rows for x in carries)
    return sum(x.size * x.dtype.itemsize for each in kept for x in each)


def _within(nodes: Iterable[Node], size: int) -> Iterator[Node]:
    for node in dict.fromkeys(nodes):
        if node.size <= size:
            size -= node.size
            yield node


def worth_saving(body: Graph, size: int) -> list[Node]:
    """Values that are costly to compute again, up to a few times the `size` of a step's inputs."""
    return [*_within(_matmuls(body), 2 * size), *_within(_reductions(body), 4 * size)]


def run_reusing(body: Graph, saved: Mapping[Node, Value], operands: Values) -> list[Value]:
    """Runs `body` again on a tape, inside a trace that takes the `saved` values from now on.

    So the pullbacks close over those, and what would have computed them is dead.
    """
    trace = context.staging
    assert isinstance(trace, GraphTrace)

    def rule(node: Node, args: list[Value]) -> Value:
        items = [x for x in body.uses[node] if x and x.op is tuple_item and x in saved]
        if items or (node in saved and node.op is not tuple_item):
            out = recompute(node, list(map(_untaped, args)))
            for x in items or [node]:
                trace.substitute(apply(x, [out]) if items else out, saved[x])
        return recompute(node, args)

    return replay(for_recomputing(body), operands, rule)


def _untaped(x: Value) -> Value:
    return x.primal if isinstance(x, Taped) and x.trace.level == context.level else x
