"""How cells are read and written, given that other threads may be using them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, SupportsIndex, TypeVar

from xpgrad.core.backend import Native
from xpgrad.core.context import context
from xpgrad.core.errors import located
from xpgrad.core.scopes import parent_scopes
from xpgrad.core.transactions.claims import Claim, claimed, claims, reserved
from xpgrad.core.transactions.snapshots import CellSnapshot, load
from xpgrad.core.values import Value

if TYPE_CHECKING:
    from xpgrad.core.tree.cells import Cell

P = ParamSpec("P")
R = TypeVar("R")


class WriteConflictError(RuntimeError):
    """A call would have overwritten what another thread wrote while it ran."""

    #: All that it was going to write.
    cells: Collection[Cell] = ()


def latest(cell: Cell) -> Value:
    """The last value that was committed to `cell`."""
    if not cell._pinned:
        value = load(cell)
        if not cell._pinned:  # Or compiled code has taken it over just now.
            return value
    return claimed(lambda: load(cell), [cell])


def copy_of(cell: Cell) -> Native:
    """The latest value of `cell`, as a native array that the caller may keep."""
    is_copied = cell._pinned
    value = latest(cell).concrete("Reading a cell")
    return value.data if is_copied else value.copy()


def read(cell: Cell, snapshot: CellSnapshot) -> Value:
    """The value that `cell` has in `snapshot`."""
    snapshot.note(cell)
    if not claims:  # A writer that starts from now on will find the note.
        value = load(cell)
        if not snapshot.past:
            return value
    token = cell._token
    return snapshot.past.get(token) or claimed(
        lambda: snapshot.past.get(token) or load(cell), [cell]
    )


def together(leaves: Iterable[Any], gather: Callable[[], R]) -> R:
    """Calls `gather`, which runs no user code, while the cells among `leaves` cannot change."""
    if context.transaction is not None:  # It has a snapshot.
        return gather()
    return claimed(gather, [leaf for leaf in leaves if hasattr(type(leaf), "_token")])


def write(
    cells: Collection[Cell], store: Callable[[], None], snapshot: CellSnapshot | None = None
) -> None:
    """Calls `store`, which gives `cells` the values that were computed from `snapshot`."""

    def commit(claim: Claim) -> None:
        _refuse_stale(cells, snapshot)
        backends = {cell._value.device.backend for cell in cells}
        for backend in backends:
            backend.order_streams()
        claim.complete = store
        store()
        for backend in backends:
            backend.order_streams()

    _refuse_stale(cells, snapshot)  # Early too, since a claim would make other readers stale.
    claim = Claim((), cells)
    claim.run(commit, claim)


def _refuse_stale(cells: Collection[Cell], snapshot: CellSnapshot | None) -> None:
    """Raises if another thread has written one of `cells` since `snapshot` read it."""
    if snapshot is None or not snapshot.past:
        return
    for cell in filter(snapshot.is_stale, cells):
        kind = f"{type(cell).__name__} of shape {cell.shape}"
        repair = (
            "This call has changed nothing. Give each thread its own copy of the model, or put "
            "it in eval mode, or have threads take turns, as they do in a jitted function."
        )
        error = WriteConflictError(
            located(f"Another thread wrote a {kind} while this call was updating it", repair)
        )
        error.cells = cells
        raise error


def serialised(update: Callable[P, R]) -> Callable[P, R]:
    """Retries `update` after a write conflict, and keeps other writers out the second time."""

    @functools.wraps(update)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return update(*args, **kwargs)
        except WriteConflictError as error:
            cells = error.cells
        return reserved(lambda: update(*args, **kwargs), cells)

    return wrapper


def modifying(method: Callable[..., R]) -> Callable[..., R]:
    """Makes a read-modify-write method, such as `+=`, atomic when it is called on a cell."""

    @functools.wraps(method)
    def wrapper(box: Any, *args: Any) -> R:
        if context.transaction is None and hasattr(box, "_token"):
            return reserved(lambda: method(box, *args), [box])
        return method(box, *args)

    return wrapper


def for_deepcopy(cell: Cell, memo: dict[int, Any]) -> Value:
    """The value of `cell` in a snapshot that lasts as long as `memo`."""
    if context.transaction is not None or parent_scopes():
        return cell._read()
    if id(CellSnapshot) not in memo:
        memo[id(CellSnapshot)] = CellSnapshot(is_call=False)
    return read(cell, memo[id(CellSnapshot)])


def for_pickle(cell: Cell) -> tuple[Any, ...]:
    """What to pickle for `cell`. The last item unpickles as its value in the pickler's snapshot.

    Pickle tells an object nothing of the call around it. But it reduces each object once, in order,
    and keeps it alive until it ends.
    """
    if context.transaction is not None or parent_scopes():
        return (cell._export("Pickling"),)
    return _PICKLER_START, _Numbers(cell)


class _PicklerStart(threading.local):
    """A pickler reduces it once, before its first cell. That opens the pickler's snapshot."""

    snapshot: weakref.ref[CellSnapshot]

    def __reduce__(self) -> tuple[Any, ...]:
        keeper = _Keeper(is_call=False)
        self.snapshot = weakref.ref(keeper)
        return bool, (keeper,)


class _Keeper(CellSnapshot):
    """A snapshot that lives in the pickler's memo, and so ends with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


class _Numbers:
    """Pickles as the NumPy array that a cell holds in the pickler's snapshot."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # The snapshot is gone only if another pickler ran in the midst of this one.
        value = read(self._cell, _PICKLER_START.snapshot() or CellSnapshot())
        return value.host("Pickling").__reduce_ex__(protocol)


_PICKLER_START = _PicklerStart()
