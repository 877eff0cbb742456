"""What each thread is in the middle of: which transforms, which device, which transaction."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xpgrad.core.devices import Device
    from xpgrad.core.errors import TraceError
    from xpgrad.core.transactions.transaction import Transaction
    from xpgrad.core.tree.cells import Cell
    from xpgrad.core.values import Trace, Value
    from xpgrad.debug.nonfinite import Detector


class Context(threading.local):
    #: The level of the innermost running transform, or 0. Levels only ever grow, so whatever
    #: was made at a lower level than this one was made outside the transform.
    level = 0
    #: The innermost trace that records every operation, whatever its operands.
    staging: Trace | None = None
    #: The reads and writes of cells in the outermost call.
    transaction: Transaction | None = None
    #: The levels of the transforms in other threads that this one works for.
    parent_levels: tuple[int, ...] = ()
    #: The cells that the running callback may not read.
    withheld: Collection[Cell] = ()
    #: What examines each operation, inside `detect_nonfinite`.
    detector: Detector | None = None
    #: Where new arrays go. None means the CPU.
    device: Device | None = None
    #: For each `vmap` that is running, the number of the lane.
    batch_indices: tuple[Value, ...] = ()
    #: The position of a random stream that stands in for the implicit one, as while a loader reads.
    stream: Value | None = None
    #: Those made so far, while `jit` or `scan` traces.
    trace_errors: list[TraceError] | None = None
    #: The mode that `xg.precision` has set.
    precision = "float32"


class Revision:
    """A number that changes whenever something that compiled code depends on may have."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.number = 0

    def advance(self) -> None:
        self.number = next(self._numbers)


context = Context()
revision = Revision()
