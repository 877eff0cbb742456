"""The guards of a repeat call, which must cost next to nothing.

They may fail when nothing that matters has changed, and they trust modules to report changes.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence
from operator import is_
from types import CodeType, FunctionType, MappingProxyType
from typing import Any, TypeAlias

from xpgrad.core.box import Box
from xpgrad.core.context import revision
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Branch, Flat, Static
from xpgrad.jit.keys import is_opaque_collection, static_key
from xpgrad.reads import read
from xpgrad.reads.matching import Match
from xpgrad.reads.read import MISSING, GuardBy, Read

#: The closed-over arrays that are inputs, as they are now. None if a guard may fail.
Check: TypeAlias = Callable[[], Sequence[Any] | None]

_CHECK = """
def check():
    try:
        return arrays() if {} else None
    except (AttributeError, LookupError, RuntimeError, ValueError):  # Something was deleted.
        return None
"""


@functools.lru_cache(maxsize=256)
def _compiled(condition: str) -> CodeType:
    module = compile(_CHECK.format(condition), "<guards>", "exec")
    return next(x for x in module.co_consts if isinstance(x, CodeType))


class FastGuards:
    """Builds one Python expression of all the guards for calls with the very same modules.

    That is three times as fast as a loop over them. Each object, key and name goes into the
    expression as a numbered variable, and never as text.
    """

    def __init__(self) -> None:
        self._terms: list[str] = []
        self._variables: dict[str, Any] = {}
        self._add("{}.number == {}", revision, revision.number)

    def _add(self, template: str, *objects: Any) -> None:
        names = [f"x{n}" for n in range(len(self._variables), len(self._variables) + len(objects))]
        self._variables.update(zip(names, objects))
        self._terms.append(template.format(*names))

    def build(self, moving: list[Read], fixed: set[int], arrays: list[Any]) -> Check:
        """The `moving` reads may give equivalent new objects, except for the ids in `fixed`."""

        def matched() -> Sequence[Any] | None:
            match = Match(fixed)
            return None if match.first_change(moving) else [*map(match.current, arrays)]

        scope = {"__builtins__": builtins, "is_": is_, "arrays": matched if moving else arrays.copy}
        # A copy of the code, since Python adapts it to its variables as it runs.
        return FunctionType(_compiled(" and ".join(self._terms)).replace(), scope | self._variables)

    def add_read(self, found: Read) -> None:
        holder = found.holder
        if found.comparison is GuardBy.OBJECT:
            self._add_object(found)
        elif found.get is read.keys:
            self._add_items(holder, found.value)
        elif type(holder) is dict:
            half = len(found.value) // 2
            self._add_items(holder, found.value[:half])
            self._add_items(holder.values(), found.value[half:])
        elif type(holder) in (list, set):
            self._add_items(holder, found.value)
        elif type(holder) in read.VIEWS:
            held = gc.get_referents(holder)  # In their own order, which is nearly always the same.
            self._add("{}()", lambda: _are_same(gc.get_referents(holder), held) or _holds(found))
        elif not issubclass(type(holder), (tuple, frozenset)):
            self._add("{}({})", _holds, found)

    def _add_object(self, found: Read) -> None:
        get, holder, key, value = found.get, found.holder, found.key, found.value
        if get is read.class_attribute:
            for base in holder.__mro__:
                self._add_item(_viewed(vars(base)), key, value if key in vars(base) else MISSING)
                if key in vars(base):
                    break
        elif get is dict.get and type(holder) is dict:
            self._add_item(holder, key, value)
        elif get is read.class_of:
            self._add("type({}) is {}", holder, value)
        elif type(holder) is FunctionType and key == "__code__":
            self._add("{}.__code__ is {}", holder, value)
        elif get is read.cell_contents and value is not MISSING:
            self._add("{}.cell_contents is {}", holder, value)
        elif get in (read.namespace, read.slot) and value is not MISSING:
            self._add("{}({}, {}) is {}", object.__getattribute__, holder, key, value)
        else:
            self._add("{}({}, {}, {}) is {}", get, holder, key, MISSING, value)

    def _add_item(self, mapping: Any, key: Any, value: Any) -> None:
        if value is MISSING:
            self._add("{} not in {}", key, mapping)
        else:
            self._add("{}[{}] is {}", mapping, key, value)

    def _add_items(self, container: Any, items: Sequence[Any]) -> None:
        if type(container) is MappingProxyType:  # The names in a class.
            self._add("[*{}] == {}", _viewed(container), items)
        else:
            self._add("len({0}) == {1} and all(map(is_, {0}, {2}))", container, len(items), items)

    def add_arguments(self, flat: Flat) -> None:
        """Guards the modules among the arguments, and all that the key has of their insides.

        They report changes to their attributes. The lists and dicts that they hold cannot.
        """
        sealed = set()
        for node, _, path, _ in flat.containers:
            if isinstance(node, TreeObject):
                object.__setattr__(node, "_watched", True)
                sealed |= {(*path, name) for name in node._sealed}
        for node, branch, path, owned in flat.containers:
            if not any(path[:n] in sealed for n in range(len(path) + 1)):
                self._add_container(node, branch, owned)
        for leaf, owned in zip(flat.leaves, flat.owned):
            if owned and not isinstance(leaf, Box):
                # NumPy can resize an array in place, and compiled code would read past its end.
                self._add("{0}.shape == {1} and {0}.dtype == {2}", leaf, leaf.shape, leaf.dtype)

    def _add_container(self, node: Any, branch: Branch, owned: bool) -> None:
        is_object = isinstance(node, TreeObject)
        if is_object and not node._reports:
            node, owned = vars(node), True
        if owned and type(node) in (list, dict):
            for view in [node, node.values()] if type(node) is dict else [node]:
                self._add_items(view, list(view))
        elif owned and not is_object and not _is_immutable(node):
            self._add("{}()", contents_test(node, branch))
        for child in branch.children if owned or is_object else ():
            if isinstance(child, Static) and is_opaque_collection(child.value):
                self._add("{}({}) == {}", static_key, child.value, static_key(child.value))


def _viewed(proxy: Any) -> Any:
    """The mapping behind a read-only view, such as a class's, which is slower to ask."""
    (mapping,) = gc.get_referents(proxy)
    return mapping


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _holds(listing: Read) -> bool:
    return _are_same(listing.again(), listing.value)


def _is_immutable(node: Any) -> bool:
    frozen = dataclasses.is_dataclass(node) and vars(type(node)).get("__dataclass_params__")
    return isinstance(node, tuple) or bool(frozen and frozen.frozen)


def contents_test(node: Any, branch: Branch) -> Callable[[], bool]:
    """Tells whether a container still holds just what it holds now."""
    split = branch.kind.split
    keys, children, extra = split(node)
    children, extra = list(children), static_key(extra)

    def test() -> bool:
        now = split(node)
        return now[0] == keys and _are_same(now[1], children) and static_key(now[2]) == extra

    return test
