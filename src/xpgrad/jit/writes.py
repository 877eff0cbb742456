"""Refusing writes that would happen once, while `jit` traces, and not in every call."""

from __future__ import annotations

from typing import Any

from xpgrad.core.array import Array
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat, Path, dotted
from xpgrad.jit.fast_guards import contents_test
from xpgrad.jit.keys import structure_key


class WriteDetector:
    """Notices writes to the arrays and containers in a tree."""

    def __init__(self, tree: Any) -> None:
        self._tree, self._flat = tree, Flat(tree)
        self._arrays = [
            (leaf, leaf._base()._value, path)
            for leaf, path in zip(self._flat.leaves, self._flat.paths)
            if isinstance(leaf, Array)
        ]
        self._containers = [
            (node, contents_test(node, branch), path)
            for node, branch, path, _ in self._flat.containers
            if not isinstance(node, (tuple, TreeObject))
        ]

    def written(self) -> list[tuple[Any, Path]]:
        """The arrays and containers that have been written to, with their paths."""
        arrays = [(x, path) for x, value, path in self._arrays if x._base()._value is not value]
        suspects = [(node, path) for node, unchanged, path in self._containers if not unchanged()]
        # A registered type may make new children each time that it is taken apart.
        return arrays if not suspects or self._is_intact() else arrays + suspects

    def _is_intact(self) -> bool:
        before, now = self._flat, Flat(self._tree)
        return structure_key(before.structure) == structure_key(now.structure) and all(
            a is b for a, b in zip(before.leaves + before.objects, now.leaves + now.objects)
        )

    def refuse_lost(self, result: Any) -> set[int]:
        """Raises if an argument was written to and is not in `result`. Gives the ids written."""
        written = [(x, path) for x, path in self.written() if len(path) > 1]
        if written:
            flat = Flat(result)
            returned = {id(container.node) for container in flat.containers}
            arrays = [x for x in flat.leaves if isinstance(x, Array)]
            returned |= {id(x._base()) for x in arrays if x.size == x._base().size}
            for x, path in written:
                if id(x) not in returned:
                    problem = f"Under jit, the write to argument {dotted(path[1:])} would be lost"
                    raise TraceError(located(problem, "Return it, or keep it in an nn.State."))
        return {id(x) for x, _ in written}

    def refuse_any(self) -> None:
        """Raises if anything was written. This is for a module that the function closes over."""
        for _, path in self.written():
            name = dotted((type(self._tree).__name__, *path))
            problem = f"Under jit, the write to {name} would happen only once"
            raise TraceError(located(problem, "Keep what changes in an nn.State."))
