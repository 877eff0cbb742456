"""The cell reads and writes of one outermost call, which commits all of them or none."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from xpgrad.core.backend import Native
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import Device
from xpgrad.core.interrupts import block
from xpgrad.core.transactions import sharing
from xpgrad.core.transactions.snapshots import CellSnapshot
from xpgrad.core.transactions.workers import seen_by_worker
from xpgrad.core.values import Concrete, Value, from_native

if TYPE_CHECKING:
    from xpgrad.core.tree.cells import Cell

_MOST_COPIES = 64

#: For each cell that a call has changed: its earlier value, and whether it had been written.
UndoLog: TypeAlias = "dict[Cell, tuple[Value | None, bool]]"


class Transaction:
    """One thread's view of the cells, and its copies of closed-over native arrays."""

    def __init__(self) -> None:
        self.values: dict[Cell, Value] = {}
        self.written: dict[Cell, None] = {}
        self.last_read: Cell | None = None
        #: For each borrowed value, the function that returns it: a new one, or None if unchanged.
        self.loans: dict[Cell, Callable[[Value | None], None]] = {}
        self._undo_log: UndoLog = {}
        self._snapshot: CellSnapshot | None = None
        self._copies: dict[int, Concrete] = {}

    def read(self, cell: Cell) -> Value:
        cell = self.last_read = self.resolve(cell)
        value = self.values.get(cell)
        if value is None:
            value = self.values[cell] = self.fetch(cell)
        return value

    def bind(self, cell: Cell, value: Value) -> None:
        """Has `cell` read as `value`, without counting as a write."""
        cell = self.resolve(cell)
        self._undo_log.setdefault(cell, (self.values.get(cell), cell in self.written))
        self.values[cell] = value

    def write(self, cell: Cell, value: Value) -> None:
        self.bind(cell, value)
        self.written[self.resolve(cell)] = None

    def current(self) -> dict[Cell, Value]:
        """The value of each cell that this call, or one around it, has used."""
        return self.values

    def begin_call(self) -> UndoLog:
        """Starts an undo log for a nested call, and returns the log of the enclosing call."""
        outer, self._undo_log = self._undo_log, {}
        return outer

    def end_call(self, outer: UndoLog, failed: bool) -> None:
        """Ends a nested call. One that `failed` is undone, as an outermost call would be."""
        inner, self._undo_log = self._undo_log, outer
        for cell, (value, was_written) in inner.items():
            if not failed:
                outer.setdefault(cell, (value, was_written))
                continue
            if value is None:
                del self.values[cell]
            else:
                self.values[cell] = value
            if not was_written:
                self.written.pop(cell, None)

    def commit(self) -> None:
        """Stores every write, or raises if that would undo one of another thread."""
        if cells := [cell for cell in self.written if not cell._is_lent]:
            sharing.write(cells, self._store, self._snapshot)
        else:
            self._store()

    def _store(self) -> None:
        """Stores all writes, even if Ctrl-C arrives halfway."""
        try:
            for cell in self.written:
                self.loans.get(cell, cell._store)(self.values[cell])
        except (KeyboardInterrupt, SystemExit):
            self._store()  # To store a value twice does no harm.
            raise

    def release(self) -> None:
        """Returns the borrowed values that were not committed, and ends the snapshot."""
        if self._snapshot is not None:
            self._snapshot.close()
        for take_back in self.loans.values():
            take_back(None)  # To do so twice does no harm.
        self.loans.clear()

    def committed(self, cell: Cell) -> Value:
        """What `cell` held at the one instant at which this call sees all cells."""
        if self._snapshot is None:
            self._snapshot = CellSnapshot()
        return sharing.read(cell, self._snapshot)

    def settle(self, level: int) -> None:
        """Stores at once the writes to cells made at `level` or deeper, when that level ends.

        Their values may be traced at that level, so they must not be among the call's writes.
        """
        for cell in [cell for cell in self.written if cell._level >= level]:
            del self.written[cell]
            cell._store(self.values[cell])

    def snapshot(self, array: Native, device: Device) -> Value:
        """The present contents of a native array, copied again only if they have changed."""
        backend, copy = device.backend, self._copies.get(id(array))
        if (
            copy is None
            or copy.device is not device
            or backend.describe(array) != (copy.shape, copy.dtype)
            or not backend.same_bits(array, copy.data)
        ):
            copy = from_native(array, device)
            self._copies[id(array)] = copy
            if len(self._copies) > _MOST_COPIES:
                del self._copies[next(iter(self._copies))]
        return self.admit(copy)

    def active(self) -> scoped:
        """Makes this the thread's transaction for a block. Committing is up to the caller."""
        return _Active(self)

    # Subclasses override the rest: `jit` to learn what a function closes over, and `check` to
    # move it to another device.

    def resolve(self, cell: Cell) -> Cell:
        """The real cell behind `cell`, which may be a stand-in of `jit`'s."""
        return cell

    def fetch(self, cell: Cell) -> Value:
        """The value of a cell at its first read."""
        value = cell._check_out(self)
        return self.admit(seen_by_worker(cell, value) if context.parent_levels else value)

    def admit(self, value: Value) -> Value:
        """Converts a value that enters the call from outside."""
        return value

    def close_over(self, array: object, value: Value) -> Value:
        """As `admit`, for the value of a closed-over `xg.Array`."""
        return self.admit(value)

    def place(self, device: Device) -> Device:
        """Where `admit` puts a value from `device`."""
        return device

    def notice(self, module: object) -> None:
        """Called when an attribute of `module` is read while a graph is being traced."""


class _Active(scoped):
    def __init__(self, transaction: Transaction) -> None:
        super().__init__(transaction=transaction)
        self._transaction = transaction

    def _restore(self) -> None:
        super()._restore()
        self._transaction.release()


@block
def atomic() -> Iterator[None]:
    """Commits the writes of a block together, unless an enclosing call will."""
    if context.transaction is not None:
        yield
        return
    transaction = Transaction()
    with transaction.active():
        yield
        transaction.commit()
