"""The state of each thread: its running transforms, its default device, its transaction.

Any module may read `context`. Only this one assigns to it: the others use `with scoped(...)`.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from xpgrad.core.interrupts import SafeContext

if TYPE_CHECKING:
    from xpgrad.core.devices import Device
    from xpgrad.core.hooks import Hook
    from xpgrad.core.transactions.transaction import Transaction
    from xpgrad.core.values import Trace, Value


@dataclass
class StreamPosition:
    """The counter of a random stream, which each draw advances."""

    value: Value


class Context(threading.local):
    #: The level of the innermost running transform, or 0. Levels only ever grow, so anything
    #: with a lower level was made outside that transform.
    level: int = 0
    #: The innermost trace that records every operation, even one on concrete operands.
    staging: Trace | None = None
    #: The cell reads and writes of the outermost call.
    transaction: Transaction | None = None
    #: The levels of the transforms in other threads that this thread works for.
    parent_levels: tuple[int, ...] = ()
    #: The cells that the running callback may not read.
    withheld: Container[object] = ()
    #: What intercepts each operation, for a debugging tool.
    hook: Hook | None = None
    #: Where new arrays go. None means the CPU.
    device: Device | None = None
    #: For each running `vmap`, the index along its batch dimension.
    batch_indices: tuple[Value, ...] = ()
    #: The random stream that replaces the implicit one, as it does while a loader reads.
    stream: StreamPosition | None = None
    #: Each `TraceError` made so far, while `no_swallowing` collects them.
    trace_errors: list[Exception] | None = None
    #: Whether a branch is being traced, which may not be taken.
    is_conditional: bool = False
    #: The mode that `xg.precision` has set.
    precision: str = "float32"


class scoped(SafeContext):
    """Sets fields of the context for a `with` block, and restores them even after Ctrl-C."""

    def __init__(self, **changes: object) -> None:
        self._changes, self._outer = changes, {}
        for name in changes:  # Faster than a comprehension, and every transform pays for it.
            self._outer[name] = getattr(context, name)

    def __enter__(self) -> Self:
        vars(context).update(self._changes)
        return self

    def _restore(self) -> None:
        vars(context).update(self._outer)

    def _leave(self, error: BaseException | None) -> None:
        self._restore()

    def _abandon(self) -> None:
        self._restore()


def fresh_context() -> scoped:
    """Gives a `with` block the context of a new thread."""
    return scoped(**{name: getattr(Context, name) for name in Context.__annotations__})


def become_worker(levels: tuple[int, ...]) -> None:
    """Makes this thread a worker of the transforms at `levels`.

    No block in this thread can bound that: it lapses when those transforms end, in their threads.
    """
    context.parent_levels = levels


class Revision:
    """A number that changes whenever something that compiled code depends on may have."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.number = 0

    def advance(self) -> None:
        self.number = next(self._numbers)


context = Context()
revision = Revision()
