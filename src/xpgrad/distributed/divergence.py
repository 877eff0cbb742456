"""Which of the values that a traced step writes to cells differ from rank to rank."""

from __future__ import annotations

from collections.abc import Iterable

from xpgrad.core.context import context
from xpgrad.core.values import Value
from xpgrad.distributed.collective import exchange_p
from xpgrad.graph.graph import Node, ancestry


def rank_dependent(batch: Iterable[Value]) -> set[Value]:
    """The values so far that depend on `batch` or on the random stream, also by earlier steps."""
    transaction = context.transaction
    assert transaction is not None
    writes = {transaction.fetch(cell): transaction.values[cell] for cell in transaction.written}
    nodes = ancestry(x for x in writes.values() if isinstance(x, Node))
    found = {*batch, *(transaction.fetch(cell) for cell in transaction.written if cell._is_lent)}
    while True:
        for node in nodes:
            if node.op is not exchange_p and not found.isdisjoint(node.args):
                found.add(node)
        # What this step writes, the next one reads.
        carried = {before for before, after in writes.items() if after in found}
        if carried <= found:
            return found
        found |= carried
