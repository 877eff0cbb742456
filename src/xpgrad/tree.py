"""Trees: tuples, lists, dicts, namedtuples, dataclasses, modules and registered types."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpgrad import xp
from xpgrad.core.array import Array, value_of
from xpgrad.core.boundary import Call, boxed, entry
from xpgrad.core.devices import NOWHERE
from xpgrad.core.errors import located
from xpgrad.core.public import publish
from xpgrad.core.transactions.sharing import together
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.completeness import copyable, whole
from xpgrad.core.tree.nodes import register
from xpgrad.core.tree.roles import unmarked
from xpgrad.core.tree.structure import Flat, Path, Structure, build, dotted
from xpgrad.core.values import Value, from_host
from xpgrad.transforms.arguments import is_trained, leaf_value, settled

__all__ = ["flatten", "leaves", "map", "map_with_path", "ravel", "register", "unflatten"]


def _contents(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Cell) else leaf


def _all_contents(leaves: Iterable[Any]) -> list[Any]:
    return [_contents(leaf) for leaf in leaves]


@dataclass(frozen=True)
class _CellKind:
    """What is needed to make a new cell of the same kind."""

    cls: type[Cell]
    trained: bool
    deviceless: bool
    #: `cls`, or the class that marks its gradient. A gradient has the structure of its model.
    marked: type[Cell] = field(compare=False)

    @classmethod
    def of(cls, leaf: Any, beside: Iterable[Any] = ()) -> _CellKind | None:
        if not isinstance(leaf, Cell):
            return None
        plain = unmarked(type(leaf))
        marked = plain if plain in (type(other) for other in beside) else type(leaf)
        return cls(plain, leaf._is_trained(), leaf._place() is NOWHERE, marked)

    def holding(self, contents: Any) -> Any:
        """A new cell with `contents`, or just those if they are not an array."""
        if isinstance(contents, (np.number, np.bool_)):
            contents = np.asarray(contents)
        value = value_of(contents)
        if value is None:
            return contents
        if self.deviceless and value.device is not NOWHERE and value.trace is None:
            value = from_host(value.host("Filling a cell"), value.dtype)
        return self.marked._holding(value if self.deviceless else settled(value), self.trained)


@dataclass(frozen=True)
class TreeDef:
    """The structure of a tree: all of it but its leaves."""

    _structure: Structure
    _cells: tuple[_CellKind | None, ...]

    def __repr__(self) -> str:
        return f"TreeDef({len(self._cells)} leaves)"


# It has no leaves, so it passes through a transform untouched.
register(TreeDef, lambda treedef: ((), treedef), lambda treedef, children: treedef)


def _definition(flat: Flat) -> TreeDef:
    return TreeDef(flat.structure, tuple(_CellKind.of(leaf) for leaf in flat.leaves))


def leaves(tree: Any) -> list[Any]:
    """The arrays and Python numbers of `tree` in insertion order, with each cell's value once."""
    return flatten(tree)[0]


def flatten(tree: Any) -> tuple[list[Any], TreeDef]:
    """The leaves of `tree`, and the structure that `unflatten` puts them back into."""
    flat = whole(tree, "xg.tree")
    return together(flat.leaves, lambda: _all_contents(flat.leaves)), _definition(flat)


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves. Its cells are new, and tied as before."""
    if not isinstance(treedef, TreeDef):
        raise TypeError(located("unflatten takes the structure first, then the leaves"))
    leaves = list(leaves)
    if len(leaves) != len(treedef._cells):
        raise ValueError(located(f"The tree has {len(treedef._cells)} leaves, got {len(leaves)}"))
    filled = [
        leaf if kind is None else kind.holding(leaf) for kind, leaf in zip(treedef._cells, leaves)
    ]
    return build(treedef._structure, filled)


def _require_function_first(f: Any) -> None:
    if not callable(f):
        raise TypeError(located(f"tree.map takes a function, then trees, got {type(f).__name__}"))


def are_equal(first: Value, second: Value) -> bool:
    """Whether two values have the same numbers, NaN included."""
    if first.shape != second.shape:
        return False
    return bool(xp.all(Array(first.eq(second) | (first.ne(first) & second.ne(second)))))


def _only(found: list[Any], path: Path) -> Any:
    """The one value that a later tree has at the paths of a tied cell."""
    first, *others = found
    if not all(x is first or are_equal(leaf_value(x), leaf_value(first)) for x in others):
        problem = f"{dotted(path)!r} is tied, but has {len(found)} values in a later tree"
        raise ValueError(located(problem, "Give one, and None at its other paths."))
    return first


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """As `map`, but `f` first gets the leaf's path, such as "0.weight"."""
    _require_function_first(f)
    flat = copyable(tree, "tree.map")
    others = [flat.matches(other, "a later tree", spare=True) for other in rest]
    # All cells are read together before `f` runs, so that no other thread's step falls between.
    firsts, rests = together(
        itertools.chain(flat.leaves, *itertools.chain(*others)),
        lambda: (_all_contents(flat.leaves), [[_all_contents(x) for x in xs] for xs in others]),
    )
    results = [
        f(dotted(path), first, *(_only(found, path) for found in matches))
        if all(matches)
        else first
        for path, first, *matches in zip(flat.paths, firsts, *rests)
    ]
    # When a gradient is mapped with its model, the result may be either: it is left unmarked.
    kinds = (
        _CellKind.of(leaf, [found[0] for found in matches if found])
        for leaf, *matches in zip(flat.leaves, *others)
    )
    return unflatten(TreeDef(flat.structure, tuple(kinds)), results)


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """A new tree with `f(leaf, *matching leaves of rest)` for each leaf of `tree`.

    `f` runs once for a tied cell, and the new cells carry derivatives. Where another tree has
    None, the first tree's leaf is kept, and so is a None of the first tree.
    """
    _require_function_first(f)
    return map_with_path(lambda path, *leaves: f(*leaves), tree, *rest)


def ravel(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The trainable leaves as one vector, and a function from such a vector back to a tree."""
    with Call((tree,)) as call:
        flat = copyable(tree, "tree.ravel")
        definition = _definition(flat)
        originals = [boxed(_contents(leaf)) for leaf in flat.leaves]
        trained = {
            position: xp.asarray(originals[position])
            for position, leaf in enumerate(flat.leaves)
            if is_trained(leaf, flat.owned[position])
        }
        rows = [x.reshape(-1) for x in trained.values()]
        vector = call.result(xp.concat(rows) if rows else xp.zeros(0))
    is_complex = any(x.dtype.kind == "c" for x in trained.values())
    ends = list(itertools.accumulate((x.size for x in trained.values()), initial=0))

    @entry
    def unravel(vector: Any) -> Any:
        vector = xp.asarray(vector)
        if vector.shape != (ends[-1],):
            raise ValueError(located(f"Expected a vector of length {ends[-1]}, got {vector.shape}"))
        leaves = [boxed(leaf) for leaf in originals]
        for (position, x), start, stop in zip(trained.items(), ends, ends[1:]):
            part = vector[start:stop].reshape(x.shape)
            # Beside a complex leaf, a real one has been widened.
            is_widened = is_complex and x.dtype.kind != "c"
            leaves[position] = xp.astype(part.real if is_widened else part, x.dtype)
        return unflatten(definition, leaves)

    return vector, unravel


publish(globals())
