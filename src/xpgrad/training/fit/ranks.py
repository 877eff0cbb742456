"""The collectives that `fit` needs. In a single process, `Ranks` does nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from xpgrad import random, xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.context import context
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell, Param, State
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Value
from xpgrad.distributed import all_mean, broadcast
from xpgrad.distributed.collective import exchange_p
from xpgrad.distributed.launch import peers
from xpgrad.distributed.requests import Request
from xpgrad.graph.graph import Node, ancestry

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        self._group = peers()
        self.is_parallel = self._group is not None
        self.rank = self._group.rank if self._group else 0
        self.size = self._group.size if self._group else 1

    def together(self) -> AbstractContextManager[None]:
        return self._group.together("fit") if self._group else nullcontext()

    def gather(self, doing: str, item: T, *terms: str) -> list[T]:
        """The `item` of each rank. They raise unless they have the same `terms`."""
        return self._group.gather(Request(doing, terms), item) if self._group else [item]

    def broadcast(self, *trees: Any) -> None:
        """Overwrites each tree with that of rank 0."""
        for tree in trees if self.is_parallel else ():
            broadcast(tree)

    @contextmanager
    def separate_streams(self) -> Iterator[None]:
        """Gives each rank its own random stream, derived from rank 0's, which alone is saved."""
        self._share_stream()
        if self.rank:
            random.set_state(random.fold_in(random.get_state(), self.rank))
        yield
        self._share_stream()

    def _share_stream(self) -> None:
        if self.is_parallel:
            random.set_state(broadcast(random.get_state()))

    def refuse_diverging(self, model: Any, batch: Any) -> None:
        """While a step is traced: raises if its loss has written a parameter from the batch."""
        own = _rank_dependent(x._read() for x in Flat(batch).leaves if isinstance(x, Array))
        flat = Flat(model)
        for name, leaf in zip(flat.names, flat.leaves):
            if isinstance(leaf, Param) and leaf._read() in own:
                source = "from the batch or a random draw"
                problem = f"The loss writes {name!r} {source}, so the ranks would drift apart"
                repair = "Keep it in an nn.State, which is averaged. In Embedding, drop max_norm."
                raise ValueError(located(problem, repair))

    def merge(self, model: Any, samples: float, is_behind: bool) -> None:
        """Averages floating state, such as running statistics. Other cells become rank 0's.

        A rank `is_behind` if it has missed writes that the loss made on others.
        """
        if not self.is_parallel:
            return
        cells = [leaf for leaf in Flat(model).leaves if isinstance(leaf, Cell)]
        floating = [x for x in cells if isinstance(x, State) and dtypes.is_inexact(x.dtype)]
        own = {cell: xp.asarray(cell.value) for cell in floating}
        broadcast(cells)
        # As differences, so that what is the same everywhere stays exactly so.
        differences = [xp.where(x == cell, 0, x - cell) for cell, x in own.items()]
        for cell, mean in zip(own, all_mean(differences, 0 if is_behind else samples)):
            cell += mean


def _rank_dependent(batch: Iterable[Value]) -> set[Value]:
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
