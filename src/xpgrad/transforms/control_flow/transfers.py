"""Moving what a body closes over to its device beforehand, since a compiled loop is on just one."""

from __future__ import annotations

from xpgrad.core.devices import NOWHERE
from xpgrad.core.values import Value
from xpgrad.graph import Graph, Node, replay
from xpgrad.graph.graph import bodies
from xpgrad.ops.movement import transfer_p
from xpgrad.transforms.control_flow.scan_primitive import StagedBody
from xpgrad.transforms.higher_order import at_its_line, run
from xpgrad.transforms.staging import StagingTrace


def _invariant_transfers(body: Graph, changing: int) -> list[Node]:
    """The transfers between devices that the first `changing` inputs do not reach, nor a check."""
    found = [x for x in body.nodes if x.op is transfer_p and x.args[0].device is not NOWHERE]
    stays = set(body.inputs[:changing])
    for node in body.nodes if found else ():
        if node.can_raise or bodies(node.params) or not stays.isdisjoint(node.args):
            stays.add(node)
    return [x for x in found if x not in stays]


def with_transfers_hoisted(staged: StagedBody, num_xs: int) -> StagedBody:
    """The same body, with the result of each invariant transfer as a constant."""
    body, operands = staged.body, staged.operands
    carried = len(staged.init) + len(staged.cells)
    changing = carried + num_xs
    if not (transfers := _invariant_transfers(body, changing)):
        return staged
    moved = dict(zip(transfers, run(Graph(body.inputs, tuple(transfers)), operands)))

    def rule(node: Node, args: list[Value]) -> Value:
        return moved.get(node) or at_its_line(node, args)

    staging = StagingTrace("a body", repeats=True)
    with staging.run():
        first = [
            staging.argument(x, False, n >= carried) for n, x in enumerate(operands[:changing])
        ]
        body, operands = staging.close(first, replay(body, [*first, *operands[changing:]], rule))
    return staged._replace(body=body, operands=operands)
