"""The cells and modules that a traced function closes over, and whether they are as they were."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from xpgrad.core.cells import Cell
from xpgrad.core.errors import TraceError, located
from xpgrad.core.structure import Flat, dotted
from xpgrad.graph.host import numbers_test
from xpgrad.graph.references import Reference, Routes
from xpgrad.jit.guards import WriteGuard
from xpgrad.jit.signature import tree_key
from xpgrad.jit.watch import Watch


class Portrait:
    """A closed-over module as it was when the function first touched it.

    Its bare arrays are constants of the trace, since their own library may have computed with
    them unseen. Nothing reports a write to one, so their numbers are compared in every call.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.flat = module, Flat(module)
        self._key, self._guard = tree_key(self.flat), WriteGuard(module)
        self._arrays = {
            path: numbers_test(leaf)
            for path, leaf in zip(self.flat.paths, self.flat.leaves)
            if not isinstance(leaf, Cell)
        }

    def refuse_writes(self) -> None:
        written = [path for path, unchanged in self._arrays.items() if not unchanged()]
        for path in written + [path for _, path in self._guard.written()]:
            name = dotted((type(self.module).__name__, *path))
            problem = f"Under jit, the write to {name} would happen only once"
            raise TraceError(located(problem, "Keep what changes in an nn.State."))

    def holds(self) -> bool:
        then, now = self.flat, Flat(self.module)
        return (
            tree_key(now) == self._key
            and all(a is b for a, b in zip(now.leaves + now.objects, then.leaves + then.objects))
            and all(unchanged() for unchanged in self._arrays.values())
        )

    def join(self, watch: Watch) -> None:
        watch.add(Flat(self.module))
        watch.tests += self._arrays.values()


class Closure:
    """What one trace assumes about the cells and modules that were not passed to it."""

    def __init__(
        self,
        cells: Iterable[Cell],
        portraits: list[Portrait],
        found: list[Reference],
        arguments: Flat,
    ) -> None:
        """`found` has the references by which the function may have reached them."""
        self.cells, self._portraits = list(cells), portraits
        self._roles = self._roles_beside(arguments)
        objects = [x for portrait in portraits for x in portrait.flat.objects]
        self._routes = Routes(found, set(map(id, self.cells + objects)))

    def _roles_beside(self, arguments: Flat) -> list[tuple[bool, int | None]]:
        """For each cell, whether it is trained, and which of the arguments' leaves it is too."""
        positions = {id(leaf): position for position, leaf in enumerate(arguments.leaves)}
        return [(cell._trained, positions.get(id(cell))) for cell in self.cells]

    def is_abandoned(self) -> bool:
        """Whether a variable of the function has come to mean another cell or module."""
        return not self._routes.hold()

    def holds(self, arguments: Flat) -> bool:
        return (
            not self.is_abandoned()
            and self._roles_beside(arguments) == self._roles
            and all(portrait.holds() for portrait in self._portraits)
        )

    def join(self, watch: Watch) -> None:
        """Has `watch` fail whenever `holds` might."""
        if self._routes:
            watch.tests.append(self._routes.hold)
        for portrait in self._portraits:
            portrait.join(watch)
