"""How a worker thread sees cells: one that works for a transform in another thread.

It sees the derivatives that they carry there. It cannot join that thread's transaction or graph, so
it writes only cells of its own, and what it reads under `jit` must not become a constant.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from xpgrad.core.backend import Native
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import TraceError, located
from xpgrad.core.primitive import Primitive
from xpgrad.core.scopes import parent_scopes, refusal
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Concrete, Params, Trace, Value, Wrapper

if TYPE_CHECKING:
    from xpgrad.core.tree.cells import Cell

_FREEZES = "A cell that another thread reads for {} would be frozen at its present value"


class _Frozen(Wrapper):
    """A value that a worker has computed from a cell while `jit` traces. Using it there raises."""

    __slots__ = ()

    def detach(self) -> Value:
        return self if self.trace.running else self.primal.detach()

    def concrete(self, purpose: str) -> Concrete:
        if self.trace.running:
            raise refusal(_FREEZES.format("jit"))
        return super().concrete(purpose)

    def host(self, purpose: str) -> Native:
        return Value.host(self, purpose)


class _FrozenTrace(Trace):
    """Its level is below every other, so a graph lifts its values as it lifts constants."""

    def __init__(self, jit: Trace) -> None:
        self.level, self._jit = 0, jit

    @property
    def running(self) -> bool:  # type: ignore[override]
        return self._jit.running

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        out = op(*(x.primal if isinstance(x, _Frozen) else x for x in args), **params)
        if not self.running:
            return out
        if isinstance(out, TupleValue):
            return TupleValue([_Frozen(self, part) for part in out.parts])
        return _Frozen(self, out)


def _uncommitted(cell: Cell) -> Value | None:
    """What the parent transforms have bound or written to `cell`. Random streams are not shared."""
    for transaction in filter(None, (scope.transaction for scope in parent_scopes())):
        value = transaction.values.get(cell)
        if value is None or value.device is NOWHERE:
            continue
        if value.trace is not None or cell in transaction.written:
            return value
    return None


def seen_by_worker(cell: Cell, committed: Value) -> Value:
    """What this thread reads from `cell`, where an independent one would read `committed`."""
    if cell in context.withheld:
        problem = f"A callback that reads this {type(cell).__name__} would drop its derivative"
        repair = "Pass it as an argument, with a custom rule or through xg.stop_gradient."
        raise TraceError(located(problem, repair))
    scopes = parent_scopes()
    if scopes and scopes[0].transaction is not None:
        committed = scopes[0].transaction.admit(committed)  # `check` moves cells.
    if any(scope.trace.repeats for scope in scopes):
        raise refusal(_FREEZES.format("a scan"))
    if compiled := [scope.trace for scope in scopes if not scope.trace.once]:
        return _Frozen(_FrozenTrace(compiled[-1]), committed)
    value = _uncommitted(cell)
    # Inside a layer or a transform, it sees the parent's writes. A bare read does not.
    if value is None or (value.trace is None and context.transaction is None):
        return committed
    return value


def withholding(cells: Collection[Cell]) -> scoped:
    """Inside it, a callback that reads one of `cells` raises."""
    # No transform has level 0, but any parent level sends reads through `seen_by_worker`.
    return scoped(withheld=cells, parent_levels=(0,) if cells else ())


def level_of_new_cell() -> int:
    """A cell that a worker makes counts as made in a deeper transform, so it may be written."""
    scopes = parent_scopes()
    is_eager = all(scope.trace.once and not scope.trace.repeats for scope in scopes)
    return Trace().level if scopes and is_eager else 0


def check_worker_write(cell: Cell) -> None:
    """Raises if the transform that this thread works for would miss a write to `cell`."""
    scopes = parent_scopes()
    if not scopes or cell._level > scopes[0].trace.level:
        return
    if cell._value.device is not NOWHERE:
        name = type(cell).__name__
        raise refusal(f"A thread that works for another's transform cannot write to a {name}")
    if any(scope.is_under_vmap or not scope.trace.once for scope in scopes):
        raise refusal("Each call, step or batch element would get the same key from this thread")


def check_compiled_call(cells: Iterable[tuple[weakref.ref[Cell], bool]]) -> None:
    """The same checks for compiled code, which uses `cells` in place and writes the marked ones.

    A known worker inlines its jitted calls, so this one is a callback or has only just joined.
    """
    for reference, is_written in cells:
        if (cell := reference()) is not None:
            seen_by_worker(cell, cell._value).concrete("Passing a cell to compiled code")
            if _uncommitted(cell) is not None:
                raise refusal("Compiled code would miss another thread's write to a cell")
            if is_written:
                check_worker_write(cell)
