"""The one identity-aware walk over trees, which transforms, moving and saving all use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpgrad.core.box import Box
from xpgrad.core.devices import native_device
from xpgrad.core.errors import located
from xpgrad.core.forks import cached_property
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.contents import ATOMS
from xpgrad.core.tree.hidden import hides_arrays, hides_cells, is_wrapper
from xpgrad.core.tree.nodes import Keys, NodeKind, node_kind
from xpgrad.core.tree.objects import TreeObject

Path: TypeAlias = tuple[Hashable, ...]

DEEPEST = 200
NUMBERS = (int, float, complex, np.number, np.bool_)
MAKE_A_TREE = (
    "Use a list, a dict, a dataclass or an nn.Module, or give its type to xg.tree.register."
)


class Leaf(NamedTuple):
    """An array, a number or a cell. A tied cell shows as the same `position` twice."""

    position: int


class Static(NamedTuple):
    """Anything that is neither a leaf nor a container, such as None or a string."""

    value: Any


class Branch(NamedTuple):
    """A container. A shared module shows as the very same branch twice."""

    cls: type
    kind: NodeKind
    keys: Keys
    children: tuple[Structure, ...]
    extra: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.cls, self.keys, self.children, self.extra)


def _unpickle(cls: type, *rest: Any) -> Branch:
    kind = node_kind(cls)
    if kind is None:
        raise TypeError(located(f"A {cls.__name__} is no tree in this process", MAKE_A_TREE))
    return Branch(cls, kind, *rest)


Structure: TypeAlias = Leaf | Static | Branch


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def described(x: Any, path: Path) -> str:
    """As in "the deque 'blocks.0'"."""
    kind = "function" if is_wrapper(x) else type(x).__name__
    return f"the {kind} {dotted(path)!r}" if path else f"a {kind}"


def build(structure: Structure, leaves: Sequence[Any], built: dict[int, Any] | None = None) -> Any:
    """The tree of `structure` with `leaves` in it. `built` has parts, by id, that exist."""
    if isinstance(structure, Leaf):
        return leaves[structure.position]
    built = {} if built is None else built
    if isinstance(structure, Static):
        return built.get(id(structure), structure.value)
    if id(structure) not in built:
        children = [build(child, leaves, built) for child in structure.children]
        cls, kind, keys, _, extra = structure
        built[id(structure)] = kind.join(cls, keys, children, extra)
    return built[id(structure)]


def tips(structure: Structure, path: Path = ()) -> Iterator[tuple[Path, Leaf | Static]]:
    """Every leaf and static value, under every path that reaches it."""
    if isinstance(structure, Branch):
        for key, child in zip(structure.keys, structure.children):
            yield from tips(child, (*path, key))
    else:
        yield path, structure


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(repr(dotted(path)) if path else "a bare leaf" for path in paths[:8])


class Container(NamedTuple):
    """A container that the walk went through."""

    node: Any
    branch: Branch
    path: Path
    #: Whether it lies inside a module or a similar object.
    owned: bool


class Flat:
    """A flattened tree. Objects for which `stop` is true count as leaves."""

    def __init__(self, tree: Any, stop: Callable[[Any], bool] | None = None) -> None:
        #: Arrays, numbers and cells in insertion order, each cell once.
        self.leaves: list[Any] = []
        #: For each leaf, the first path to it, and whether it lies inside a module.
        self.paths: list[Path] = []
        self.owned: list[bool] = []
        #: Each container, after those inside it.
        self.containers: list[Container] = []
        #: What is neither a leaf nor a container, and lies outside every module.
        self.loose: list[tuple[Path, Any]] = []
        #: The same, inside a module.
        self.kept: list[tuple[Path, Any]] = []
        self._stop = stop
        self._seen: dict[int, Structure] = {}
        self._open: set[int] = set()
        self._has_ties = False
        self.structure = self._walk(tree, (), False)

    def _leaf(self, x: Any, path: Path, owned: bool) -> Leaf:
        self.leaves.append(x)
        self.paths.append(path)
        self.owned.append(owned)
        return Leaf(len(self.leaves) - 1)

    def _walk(self, x: Any, path: Path, owned: bool) -> Structure:
        # Each failing `isinstance` would go through a module's `__getattribute__`, which is slow.
        may_be_leaf = not issubclass(type(x), TreeObject)
        if may_be_leaf and isinstance(x, Cell):
            identity = id(x._identity())
            if identity in self._seen:
                self._has_ties = True
            else:
                self._seen[identity] = self._leaf(x, path, owned)
            return self._seen[identity]
        if (may_be_leaf and isinstance(x, Box)) or (self._stop is not None and self._stop(x)):
            return self._leaf(x, path, owned)
        if may_be_leaf and isinstance(x, NUMBERS):
            return Static(x) if owned else self._leaf(x, path, owned)
        kind = node_kind(type(x))
        if kind is not None:
            self._has_ties |= id(x) in self._seen
            return self._seen.get(id(x)) or self._branch(x, kind, path, owned)
        if native_device(x) is not None:
            return self._leaf(x, path, owned)
        (self.kept if owned else self.loose).append((path, x))
        return Static(x)

    def _branch(self, node: Any, kind: NodeKind, path: Path, owned: bool) -> Branch:
        if id(node) in self._open:
            raise ValueError(located(f"The tree contains itself at {dotted(path)!r}"))
        if len(path) >= DEEPEST:
            raise ValueError(located(f"The tree is more than {DEEPEST} levels deep"))
        is_object = isinstance(node, TreeObject)
        self._open.add(id(node))
        keys, items, extra = kind.split(node)
        children = [self._walk(x, (*path, key), owned or is_object) for key, x in zip(keys, items)]
        self._open.remove(id(node))
        branch = Branch(type(node), kind, keys, tuple(children), extra)
        self.containers.append(Container(node, branch, path, owned))
        if is_object:
            self._seen[id(node)] = branch
        return branch

    @property
    def objects(self) -> list[Any]:
        """The modules, optimisers and loaders in the tree."""
        return [c.node for c in self.containers if isinstance(c.node, TreeObject)]

    @cached_property
    def positions(self) -> dict[Path, int]:
        """The position in `leaves` that each path leads to. A tie has several paths."""
        return {path: tip.position for path, tip in tips(self.structure) if isinstance(tip, Leaf)}

    @cached_property
    def names(self) -> list[str]:
        """For each leaf its dotted path, which tells it from every other."""
        names = [dotted(path) for path in self.paths]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(located(f"Two different leaves have the name {twice!r}"))
        return names

    def refuse_hidden(self, name: str) -> None:
        """Raises for arrays in plain objects, which a transform would pass over unseen.

        What a function holds is fine here, since the transform sees it when it is used.
        """
        for hides, others in [(hides_arrays, self.loose), (hides_cells, self.kept)]:
            for path, x in others:
                if type(x) not in ATOMS and hides(x):
                    problem = f"{name} cannot see the arrays in {described(x, path)}"
                    raise TypeError(located(problem, MAKE_A_TREE))

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """A new tree of the same structure."""
        return build(self.structure, leaves)

    def update(self, leaves: Sequence[Any]) -> Any:
        """As `rebuild`, but a module none of whose leaves has changed is kept, not copied."""
        return build(self.structure, leaves, self._unchanged(leaves))

    def as_arguments(self, leaves: Sequence[Any], built: dict[int, Any] | None = None) -> Any:
        """As `update`, for a transform's arguments: a copied module keeps its original's level.

        So setting its attribute raises, where the change would otherwise be lost with the copy.
        """
        built = self._unchanged(leaves) if built is None else built
        tree = build(self.structure, leaves, built)
        for node, branch, _, _ in self.containers:
            if isinstance(node, TreeObject):
                built[id(branch)]._level = node._level
        return tree

    def _unchanged(self, leaves: Sequence[Any]) -> dict[int, Any]:
        kept: dict[int, Any] = {}
        for node, branch, _, owned in self.containers:
            if (owned or isinstance(node, TreeObject)) and all(
                leaves[child.position] is self.leaves[child.position]
                if isinstance(child, Leaf)
                else isinstance(child, Static) or id(child) in kept
                for child in branch.children
            ):
                kept[id(branch)] = node
        return kept

    def _leaves_open(self, path: Path) -> bool:
        """Whether the tree has None at `path`, or on the way to it."""
        return any(path[:n] in self._nones for n in range(len(path) + 1))

    @cached_property
    def _nones(self) -> set[Path]:
        return {p for p, tip in tips(self.structure) if type(tip) is Static and tip.value is None}

    def matches(self, tree: Any, what: str, spare: bool = False) -> list[list[Any]]:
        """For each leaf of this tree, the leaves that `tree` has at the same paths.

        There are none where `tree` has None, and several where it lacks a tie of this one. With
        `spare`, it may have leaves where this one has None.
        """
        other = Flat(tree)
        if other.paths == self.paths and not (self._has_ties or other._has_ties):
            return [[leaf] for leaf in other.leaves]
        found: list[dict[int, Any]] = [{} for _ in self.leaves]
        surplus = []
        for path, position in other.positions.items():
            if path in self.positions:
                found[self.positions[path]][position] = other.leaves[position]
            elif not (spare and self._leaves_open(path)):
                surplus.append(path)
        missing = [p for p, at in zip(self.paths, found) if not at and not other._leaves_open(p)]
        if missing or surplus:
            differences = [("lacks", missing), ("also has", surplus)]
            told = " and ".join(f"{verb} {_listed(paths)}" for verb, paths in differences if paths)
            raise ValueError(located(f"The structure of {what} differs: it {told}"))
        return [list(leaves.values()) for leaves in found]

    def align(self, tree: Any, what: str) -> list[Any]:
        """For each leaf of this tree, the one leaf of `tree` at the same path, or None."""
        matches = self.matches(tree, what)
        for path, leaves in zip(self.paths, matches):
            if len(leaves) > 1 and any(leaf is not leaves[0] for leaf in leaves):
                problem = f"{dotted(path)!r} is tied, but has {len(leaves)} values in {what}"
                raise ValueError(located(problem, "Give one, and None at its other paths."))
        return [leaves[0] if leaves else None for leaves in matches]
