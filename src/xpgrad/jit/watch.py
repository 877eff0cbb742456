"""Telling, without walking them again, whether modules and similar objects may have changed."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from xpgrad.core.box import Box
from xpgrad.core.context import revision
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Branch, Flat, Static
from xpgrad.graph.host import Test
from xpgrad.jit.signature import is_fixed, static_key


class Watch:
    """Objects report their own changes by advancing the revision.

    The lists, dicts and other mutable things that they hold cannot, so those are compared.
    """

    def __init__(self) -> None:
        self._revision = revision.number
        self.tests: list[Test] = []

    def holds(self) -> bool:
        return self._revision == revision.number and all(map(operator.call, self.tests))

    def add(self, flat: Flat) -> None:
        """Watches the objects in a tree, and all that lies inside them."""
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
                self.tests.append(_layout_test(leaf))

    def _add_container(self, node: Any, branch: Branch, owned: bool) -> None:
        is_object = isinstance(node, TreeObject)
        if owned and not is_object and not _is_immutable(node):
            self.tests.append(contents_test(node, branch))
        if owned or is_object:
            for child in branch.children:
                if isinstance(child, Static) and not is_fixed(child.value):
                    self.tests.append(_key_test(child.value))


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
    if type(node) is list:
        return lambda: len(node) == len(children) and all(map(operator.is_, node, children))

    def test() -> bool:
        now = split(node)
        return (
            now[0] == keys
            and all(map(operator.is_, now[1], children))
            and static_key(now[2]) == extra
        )

    return test
