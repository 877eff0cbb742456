"""Guards: the conditions, beyond its key, under which a trace is valid."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat
from xpgrad.jit.fast_guards import Check, FastGuards
from xpgrad.reads import Dependencies
from xpgrad.reads.buffers import contents
from xpgrad.reads.matching import Match
from xpgrad.reads.read import GuardBy, Read, is_atom


class Guards:
    """What one trace assumes about the state that the function reads and was not passed."""

    def __init__(
        self, found: Dependencies, cells: Iterable[Cell], arrays: Iterable[Any], arguments: Flat
    ) -> None:
        self._reads, self._fixed, self._modules = found.reads, found.fixed, found.modules
        #: The name of something that cannot be guarded, so that the trace serves no other call.
        self.unguarded = found.unguarded
        #: The closed-over cells, and the closed-over arrays that are inputs.
        self.cells, self.arrays = list(cells), list(arrays)
        self._roles = self._roles_beside(arguments)
        #: The positions of the reads that have given a different but equivalent object before.
        self._moving = {n for n, x in enumerate(self._reads) if x.comparison is GuardBy.SUMMARY}
        #: The read that failed last.
        self.failure: Read | None = None

    def _roles_beside(self, arguments: Flat) -> list[tuple[bool, int | None]]:
        """For each cell, whether it is trained, and which of the arguments' leaves it is too."""
        positions = {id(leaf): position for position, leaf in enumerate(arguments.leaves)}
        return [(cell._trained, positions.get(id(cell))) for cell in self.cells]

    def hold(self, arguments: Flat) -> bool:
        """Whether the trace is valid for this call. If so, `arrays` is updated for it."""
        return not self.unguarded and self._roles_beside(arguments) == self._roles and self._match()

    def _match(self) -> bool:
        match = Match(self._fixed)
        self.failure = match.first_change(self._reads)
        if self.failure is None and match.found:
            self._moving |= {n for n, x in enumerate(self._reads) if match.has_moved(x)}
            self._reads = match.updated(self._reads)
            self.arrays = list(map(match.current, self.arrays))
        return self.failure is None

    def reason(self) -> str:
        """Why they do not hold, to follow the word "because"."""
        if self.unguarded:
            return f"it cannot watch {self.unguarded} for changes"
        return f"{self.failure.name if self.failure else 'a cell that it closes over'} changed"

    def former(self) -> Any:
        """The replaced object or array copy that a failed guard still keeps alive.

        It may be large. None if there is none.
        """
        if self._match() or self.failure is None:
            return None
        before = self.failure.value
        if self.failure.comparison is GuardBy.SUMMARY:
            return before if self.failure.get is contents else None
        return None if is_atom(before) or issubclass(type(before), (type, enum.Enum)) else before

    def fast_check(self, fast: FastGuards) -> Check:
        """Adds these guards to `fast`, and builds its check."""
        moving, fixed = [], set(self._fixed)
        reported = {holder for holder, module in self._modules.items() if module._reports}
        for n, x in enumerate(self._reads):
            if n in self._moving and id(x.holder) not in reported:
                moving.append(x)
                continue
            fixed.update(map(id, [x.holder, *x.objects()]))
            if id(x.holder) not in reported:
                fast.add_read(x)
        return fast.build(moving, fixed, self.arrays)
