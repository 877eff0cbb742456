"""The carry of a loop: the user's tree, as the values that go from step to step."""

from __future__ import annotations

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.array import Scalar
from xpgrad.core.boundary import rewrapped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import NUMBERS, Flat, Path, Static, tips
from xpgrad.core.values import Value, Values
from xpgrad.ops.movement import cast, transfer
from xpgrad.transforms.arguments import (
    as_result,
    describe,
    fitted,
    leaf_value,
)


class Retrace(Exception):
    """The body changed the kind or the dtype of a weak carry, so it has to be traced again."""


def is_weak(leaf: Any) -> bool:
    return isinstance(leaf, (Scalar, *NUMBERS))


def _fitted(leaf: Any, old: Value, what: str) -> Value:
    dtype = leaf_value(leaf).dtype
    if dtype is not old.dtype and not is_weak(leaf):
        raise TypeError(located(f"{what} has the dtype {dtype}, not {old.dtype}"))
    return fitted(leaf, old, what)


def statics(flat: Flat) -> dict[Path, Any]:
    """The static parts of a tree. Plain tuples, lists and dicts are interchangeable."""
    containers = {
        path: (branch.cls, branch.extra)
        for _, branch, path, _ in flat.containers
        if branch.cls not in (tuple, list, dict)
    }
    return containers | {path: x for path, x in tips(flat.structure) if isinstance(x, Static)}


class Carry:
    """The leaves of the carry.

    A Python number is weakly typed until the body turns it into an array, whose dtype it takes. A
    cell that the body returns stays the same cell. Any other is carried as a value.
    """

    def __init__(self, init: Any, name: str) -> None:
        self._flat = Flat(init)
        self._flat.refuse_hidden(name)
        leaves = self._flat.leaves
        #: The first value of each leaf that is carried as a value, by its position.
        self.values = {n: leaf_value(x) for n, x in enumerate(leaves) if not isinstance(x, Cell)}
        self._weak = {n for n, leaf in enumerate(leaves) if is_weak(leaf)}
        self._dtypes: dict[int, dtypes.DType] = {}
        self._replaced: list[int] = []
        #: Where the body has put the values that belonged to no device.
        self._devices: dict[int, Device] = {}

    def first(self) -> Values:
        self.values |= {n: leaf_value(self._flat.leaves[n]) for n in self._replaced}
        return [
            transfer(cast(x, self._dtypes.get(n, x.dtype)), self._devices.get(n, x.device))
            for n, x in self.values.items()
        ]

    def argument(self, values: Values) -> Any:
        leaves = list(self._flat.leaves)
        for n, value in zip(self.values, values):
            leaves[n] = Scalar(value) if n in self._weak else rewrapped(leaves[n], value)
        return self._flat.as_arguments(leaves)

    def following(self, tree: Any, before: Values) -> Values:
        """The values of the carry that the body returned."""
        leaves = self._flat.align(tree, "the carry that the body returned")
        for path, leaf in zip(self._flat.paths, leaves):
            if leaf is None:
                problem = f"The body returned None for {describe('the carry', path)}"
                raise ValueError(located(problem))
        self._require_same_statics(tree)
        olds = dict(zip(self.values, before))
        adapted = [self._adapt(n, leaf, olds.get(n)) for n, leaf in enumerate(leaves)]
        if any(adapted):
            # Otherwise the next trace would find that out, and need yet another.
            homeless = (n for n, x in olds.items() if x.device is NOWHERE)
            self._devices |= {n: leaf_value(leaves[n]).device for n in homeless}
            raise Retrace
        paths = self._flat.paths
        return [_fitted(leaves[n], x, describe("The new carry", paths[n])) for n, x in olds.items()]

    def _adapt(self, position: int, leaf: Any, old: Value | None) -> bool:
        """Records the kind of leaf that the body returned here. True if that needs a new trace."""
        if old is None:
            cell = self._flat.leaves[position]
            if isinstance(leaf, Cell) and leaf._identity() is cell._identity():
                return False
            self._replaced.append(position)
            return True
        if position not in self._weak:
            return False
        dtype = leaf_value(leaf).dtype
        if dtypes.outranks(old.dtype, dtype) or (is_weak(leaf) and dtype is old.dtype):
            return False
        self._dtypes[position] = dtype
        if not is_weak(leaf):
            self._weak.remove(position)
        return True

    def _require_same_statics(self, tree: Any) -> None:
        """The body is traced for the initial carry, so its static parts must not change."""
        before, after = statics(self._flat), statics(Flat(tree))
        for path in before | after:
            if before.get(path) != after.get(path):
                problem = f"The body changed {describe('the carry', path)}, which is no array"
                raise TypeError(located(problem, "Keep its type and its plain values as they are."))

    def result(self, values: Values) -> Any:
        leaves = list(self._flat.leaves)
        for n, value in zip(self.values, values):
            leaves[n] = as_result(leaves[n], value)
        return self._flat.update(leaves)
