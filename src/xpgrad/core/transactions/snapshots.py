"""Snapshot isolation: a call reads all cells as of one instant, whatever other threads commit.

Nothing is copied until another thread is about to overwrite a cell that the call has read. From
then on, every writer saves the values that it replaces in the snapshot.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from threading import get_ident
from typing import TYPE_CHECKING

from xpgrad.core.backend import Backend
from xpgrad.core.forks import after_fork
from xpgrad.core.values import Value

if TYPE_CHECKING:
    from xpgrad.core.tree.cells import Cell

#: The snapshots that have read something and are not closed.
open_snapshots: set[weakref.ref[CellSnapshot]] = set()


class CellSnapshot:
    """By token, the cells that one reader has read, and the old values of those overwritten."""

    def __init__(self, is_call: bool = True) -> None:
        """One for `deepcopy` or `pickle` is not `is_call`: it closes when its thread writes."""
        self.is_call, self.thread = is_call, get_ident()
        self.seen: set[object] = set()
        self.past: dict[object, Value] = {}
        self._backends: set[Backend] = set()

    def note(self, cell: Cell) -> None:
        """To be called before `cell` is read."""
        if not self.seen:
            open_snapshots.add(weakref.ref(self, open_snapshots.discard))
        self.seen.add(cell._token)
        self._backends.add(cell._value.device.backend)

    def is_stale(self, cell: Cell) -> bool:
        """Whether `cell` has been read, and another thread has written it."""
        return cell._token in self.past and cell._token in self.seen

    def close(self) -> None:
        open_snapshots.discard(weakref.ref(self))
        for backend in self._backends:
            # The memory of old values is about to be free for the writer's stream to use.
            backend.order_streams(finish=bool(self.past))
        self.seen, self.past, self._backends = set(), {}, set()


def load(cell: Cell) -> Value:
    """The current value of `cell`, ordered after its uses on the device's other streams."""
    backend = cell._value.device.backend
    backend.order_streams()
    value = cell._load()
    if cell._pinned:
        backend.order_streams()
    return value


def preserve(tokens: set[object], cells: Iterable[weakref.ref[Cell]]) -> None:
    """Saves the values of cells that are about to be written, in the snapshots that need them."""
    pasts = []
    for reference in open_snapshots.copy():
        if (snapshot := reference()) is None:
            continue
        if snapshot.thread != get_ident():
            if snapshot.past or not snapshot.seen.isdisjoint(tokens):
                pasts.append(snapshot.past)
        elif not snapshot.is_call:
            snapshot.close()
    for cell in [reference() for reference in cells] if pasts else ():
        if cell is not None and any(cell._token not in past for past in pasts):
            value = load(cell)
            for past in pasts:
                past.setdefault(cell._token, value)


def _forget_other_threads() -> None:
    for reference in open_snapshots.copy():
        if (snapshot := reference()) is not None and snapshot.thread != get_ident():
            open_snapshots.discard(reference)


after_fork(_forget_other_threads)
