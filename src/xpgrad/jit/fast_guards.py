"""The guards of a repeat call, which must cost next to nothing.

They may fail when nothing that matters has changed, and they trust modules to report changes.
"""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import call, getitem, is_
from typing import Any, TypeAlias

from xpgrad.core.box import Box
from xpgrad.core.context import revision
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Branch, Flat, Static
from xpgrad.jit.keys import is_opaque_collection, static_key
from xpgrad.reads import read
from xpgrad.reads.matching import Match
from xpgrad.reads.read import MISSING, Comparison, Read

#: Tells whether something is still as it was when the test was made.
Test: TypeAlias = Callable[[], bool]


class FastGuards:
    """Guards for calls with the very same modules, nearly all checked in two loops in C."""

    def __init__(self) -> None:
        self._revision = revision.number
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._tests: list[Test] = []
        self.follow([], set(), [])

    def check(self) -> Sequence[Any] | None:
        """The closed-over arrays that are inputs, as they are now. None if a guard may fail."""
        try:
            if self._revision != revision.number or not all(
                map(is_, map(call, self._getters), self._values)
            ):
                return None
            if (containers := self._containers) and not (
                [*map(len, containers)] == self._lengths
                and all(map(is_, chain.from_iterable(containers), self._items))
            ):
                return None
            if self._tests and not all(map(call, self._tests)):
                return None
        except (AttributeError, LookupError, RuntimeError, ValueError):  # Something was deleted.
            return None
        if not self._moving:
            return self._arrays
        match = Match(self._fixed)
        return None if match.first_change(self._moving) else [*map(match.current, self._arrays)]

    def follow(self, moving: list[Read], fixed: set[int], arrays: list[Any]) -> None:
        """Has some reads matched in full. They may lead to new objects, but for those `fixed`."""
        self._moving, self._fixed, self._arrays = moving, fixed, arrays

    def add_read(self, found: Read) -> None:
        holder = found.holder
        if found.get is read.class_attribute:
            self._add_class_attribute(found)
        elif found.comparison is Comparison.OBJECT:
            self._getters.append(_fast_getter(found))
            self._values.append(found.value)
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
            self._tests.append(lambda: _are_same(gc.get_referents(holder), held) or _holds(found))
        elif not issubclass(type(holder), (tuple, frozenset)):
            self._tests.append(partial(_holds, found))

    def _add_class_attribute(self, found: Read) -> None:
        for base in found.holder.__mro__:
            has_it = found.key in vars(base)
            self._getters.append(partial(vars(base).get, found.key, MISSING))
            self._values.append(found.value if has_it else MISSING)
            if has_it:
                return

    def _add_items(self, container: Any, items: Sequence[Any]) -> None:
        self._containers.append(container)
        self._lengths.append(len(items))
        self._items += items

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
                self._tests.append(_layout_test(leaf))

    def _add_container(self, node: Any, branch: Branch, owned: bool) -> None:
        is_object = isinstance(node, TreeObject)
        if is_object and not node._reports:
            node, owned = vars(node), True
        if owned and type(node) in (list, dict):
            for view in [node, node.values()] if type(node) is dict else [node]:
                self._add_items(view, list(view))
        elif owned and not is_object and not _is_immutable(node):
            self._tests.append(contents_test(node, branch))
        for child in branch.children if owned or is_object else ():
            if isinstance(child, Static) and is_opaque_collection(child.value):
                self._tests.append(_key_test(child.value))


def _fast_getter(found: Read) -> Callable[[], Any]:
    """The read as a call of a built-in function, which raises if there is nothing to find."""
    get, holder, key = found.get, found.holder, found.key
    if get is read.class_of:
        return partial(type, holder)
    if found.value is not MISSING:
        if get is read.cell_contents:
            return partial(getattr, holder, "cell_contents")
        if get is read.namespace or get is read.slot:
            return partial(object.__getattribute__, holder, key)
        if get is read.sequence_item:
            return partial(getitem, holder, key)
    return partial(get, holder, key, MISSING)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _holds(listing: Read) -> bool:
    return _are_same(listing.again(), listing.value)


def _is_immutable(node: Any) -> bool:
    frozen = dataclasses.is_dataclass(node) and vars(type(node)).get("__dataclass_params__")
    return isinstance(node, tuple) or bool(frozen and frozen.frozen)


def _key_test(x: Any) -> Test:
    key = static_key(x)
    return lambda: static_key(x) == key


def _layout_test(array: Any) -> Test:
    """NumPy can resize an array in place, and compiled code would then read past its end."""
    shape, dtype = array.shape, array.dtype
    return lambda: bool(array.shape == shape and array.dtype == dtype)


def contents_test(node: Any, branch: Branch) -> Test:
    """Tells whether a container still holds just what it holds now."""
    split = branch.kind.split
    keys, children, extra = split(node)
    children, extra = list(children), static_key(extra)

    def test() -> bool:
        now = split(node)
        return now[0] == keys and _are_same(now[1], children) and static_key(now[2]) == extra

    return test
