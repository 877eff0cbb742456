"""Checking that a tree hides no cell or array in an object that the walk does not open.

Whatever trains, moves, saves or lists a tree asks here first, so they all refuse the same trees.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from xpgrad.core.errors import located
from xpgrad.core.forks import cached_property
from xpgrad.core.tree.cells import Cell, original
from xpgrad.core.tree.contents import ATOMS, class_data, contents, is_a, search
from xpgrad.core.tree.hidden import (
    hidden_data,
    is_array_like,
    is_loader,
    is_variable,
    is_wrapper,
    reached,
)
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import CONTAINERS, references
from xpgrad.core.tree.structure import MAKE_A_TREE, Flat, Path, Static, build, described


class Holder(NamedTuple):
    """An object in a tree that the walk did not open."""

    value: Any
    path: Path
    #: Whether it lies inside a module or a similar object.
    owned: bool
    #: It and all that it holds, nearest first.
    held: list[Any]

    def refuse(self, name: str, found: Any) -> NoReturn:
        """Raises for `found`, one of the things held. A cell is named by its layer."""
        if is_a(found, Cell):
            objects = (x for x in self.held if is_a(x, TreeObject))
            found = next((x for x in objects if id(found) in map(id, vars(x).values())), found)
        what = type(found).__name__ if is_a(found, (Cell, TreeObject)) else "arrays"
        inside = f"the {what} inside " if found is not self.value else ""
        problem = f"{name} cannot see {inside}{described(self.value, self.path)}"
        raise TypeError(located(problem, self._repair(found)))

    def _repair(self, found: Any) -> str:
        x = self.value
        if is_variable(found) and not is_a(found, Cell):
            return "Keep PyTorch's module outside, and put its state_dict() in the tree."
        if is_array_like(x) and not isinstance(x, np.ndarray):
            return "Convert it to an array or a list, as with .to_numpy(), .toarray() or .tolist()."
        if is_a(x, (FunctionType, MethodType, functools.partial)) or is_wrapper(x):
            return (
                "Put what it uses in the tree: give the model itself, keep each layer as an "
                "attribute, and wrap it where it is called. nn.freeze keeps a layer untrained."
            )
        if self.owned and not is_a(x, CONTAINERS):
            return f"{MAKE_A_TREE} If it is no part of the model, keep it outside."
        return MAKE_A_TREE


def _layers_in(x: Any) -> Iterator[Any]:
    """The outermost modules and cells that `x` is or holds."""
    found = search(x, lambda holder: () if is_a(holder, TreeObject) else contents(holder))
    return (each for each in found if is_a(each, (Cell, TreeObject)))


def _unopened(flat: Flat) -> Iterator[tuple[Any, Path, bool]]:
    """All that a tree holds, other than its containers and leaves."""
    yield from ((x, path, False) for path, x in flat.loose if type(x) not in ATOMS)
    yield from ((x, path, True) for path, x in flat.kept if type(x) not in ATOMS)
    for x, path in zip(flat.leaves, flat.paths):
        if type(x) is np.ndarray and x.dtype.kind == "O":
            yield from ((each, path, True) for each in x.flat if type(each) not in ATOMS)
    for node, branch, path, _ in flat.containers:
        if not ATOMS.issuperset(map(type, branch.keys)):
            yield from ((x, (*path, "<key>"), True) for x in _layers_in(branch.keys))
        if branch.extra is not None:  # It is what the `flatten` of a registered type left over.
            yield from ((x, (*path, "<extra>"), True) for x in _layers_in(branch.extra))
        # Such as the items of a dataclass that is also a dict, or attributes set on a namedtuple.
        if branch.cls not in CONTAINERS and is_a(node, CONTAINERS):
            children = set(map(id, branch.kind.split(node)[1]))
            yield from ((x, (*path, k), True) for k, x in references(node) if id(x) not in children)
    for cls, (node, _, path, _) in {c.branch.cls: c for c in flat.containers}.items():
        for name, x in class_data(cls).items() if issubclass(cls, TreeObject) else ():
            if is_a(x, CONTAINERS) and name not in vars(node):
                yield x, (*path, name), True


class Unseen:
    """The objects in a tree that the walk does not open, and what they hold.

    Unless it is `thorough`, it passes over the bare arrays of large collections, to be quick.
    """

    def __init__(self, flat: Flat, thorough: bool = False) -> None:
        self._flat = flat
        # Each layer of a model may keep the same configuration.
        roots = {(id(x), owned): (x, path, owned) for x, path, owned in _unopened(flat)}
        self.holders = [
            Holder(x, path, owned, [*reached(x, self._parts, thorough)])
            for x, path, owned in roots.values()
        ]

    @cached_property
    def _parts(self) -> set[int]:
        """The ids of the tree's modules, cells and arrays."""
        return {id(original(x)) for x in (*self._flat.objects, *self._flat.leaves)}

    def is_part(self, x: Any) -> bool:
        return id(original(x)) in self._parts

    def refuse(self, name: str) -> None:
        """Raises for cells that the tree lacks, and for arrays that are not constants."""
        for holder in self.holders:
            for x in holder.held:
                if is_variable(x) and not self.is_part(x):
                    holder.refuse(name, x)
            if (found := hidden_data(holder.value, holder.owned, self._parts)) is not None:
                holder.refuse(name, found)

    def borrowers(self) -> list[Holder]:
        """The holders that refer to the tree's own modules and cells, or to its modules' arrays."""
        flat = self._flat
        if not self.holders:
            return []
        objects = [x for x in flat.objects if not is_loader(x)]
        own = {id(x) for x, owned in zip(flat.leaves, flat.owned) if owned}
        own |= {id(x) for node in objects for x in (node, *weakref.getweakrefs(node))}
        return [
            holder
            for holder in self.holders
            if any(self.is_part(x) if is_a(x, Cell) else id(x) in own for x in holder.held)
        ]

    def rebuild_apart(self, leaves: Sequence[Any]) -> Any:
        """As `rebuild`, for a gradient: functions that refer back to the tree are left out."""
        gone = {id(holder.value) for holder in self.borrowers()}
        built = {
            id(child): left_behind
            for container in (self._flat.containers if gone else ())
            for child in container.branch.children
            if isinstance(child, Static) and id(child.value) in gone
        }
        return build(self._flat.structure, leaves, built)


def left_behind(*args: Any, **kwargs: Any) -> NoReturn:
    """Replaces, in a gradient, a function that uses the model."""
    problem = "This function was left behind with the model, and a gradient has no copy of it"
    raise TypeError(located(problem, "Call the model, and change it with an optim.Optimizer."))


def whole(tree: Any, name: str) -> Flat:
    """Flattens `tree`. Raises if it hides a cell or an array that `name` would miss."""
    flat = Flat(tree)
    Unseen(flat).refuse(name)
    return flat


def copyable(tree: Any, name: str) -> Flat:
    """As `whole`, but it also raises if a copy would go on using parts of the original."""
    flat = Flat(tree)
    unseen = Unseen(flat)
    unseen.refuse(name)
    for x, path, _, _ in unseen.borrowers():
        problem = f"After {name}, {described(x, path)} would use the original model"
        repair = (
            "Make it a method of the class, or a module that holds what it uses. "
            "Only a copy needs this: xg.load_state_dict fills a model in place."
        )
        raise TypeError(located(problem, repair))
    return flat
