"""Keys that tell when two calls can share a trace, and watches on what could change unseen."""

from __future__ import annotations

import dataclasses
import enum
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.box import Box
from xpgrad.core.cells import Cell
from xpgrad.core.context import revision
from xpgrad.core.devices import NOWHERE, Device, native_device
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Branch, Flat, Leaf, Structure

_BY_VALUE = (type(None), bool, int, str, bytes, enum.Enum, range, frozenset, np.dtype, Device)


class Same:
    """Stands for one very object in a key."""

    def __init__(self, x: object) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.x is self.x


def static_key(x: Any, depth: int = 4) -> Hashable:
    """A key that changes when `x` does. 1, 1.0 and True all differ, as do 0.0 and -0.0."""
    if isinstance(x, (*_BY_VALUE, types.MethodType)):
        return type(x), x
    if isinstance(x, (float, complex, np.generic, slice)):
        return type(x), repr(x)
    if depth and isinstance(x, (tuple, list, set)):
        return type(x), *(static_key(item, depth - 1) for item in x)
    if depth and isinstance(x, dict):
        return type(x), *((key, static_key(item, depth - 1)) for key, item in x.items())
    if not depth or callable(x) or isinstance(x, (types.ModuleType, TreeObject)):
        return Same(x)
    return Same(x), static_key(getattr(x, "__dict__", None), depth - 1)


def structure_key(structure: Structure) -> Hashable:
    if isinstance(structure, Leaf):
        return structure.position
    if isinstance(structure, Branch):
        children = map(structure_key, structure.children)
        return structure.cls, structure.keys, static_key(structure.extra), *children
    return static_key(structure.value)


def is_traced_number(leaf: Any) -> bool:
    return isinstance(leaf, (float, np.generic))


def leaf_key(leaf: Any) -> tuple[Any, ...]:
    """What a trace assumes about a leaf. If it is traced, this ends in shape, dtype and device."""
    if isinstance(leaf, Box):
        trained = isinstance(leaf, Cell) and leaf._is_trained()
        return type(leaf), trained, leaf.shape, leaf.dtype, leaf._place()
    if is_traced_number(leaf):
        return (), dtypes.scalar_dtype(leaf) or dtypes.canonical(leaf.dtype), NOWHERE
    if (device := native_device(leaf)) is not None:
        return *device.backend.describe(leaf), device
    return (static_key(leaf),)


def tree_key(flat: Flat) -> Hashable:
    return structure_key(flat.structure), *map(leaf_key, flat.leaves)


class Watch:
    """Tells, without walking them again, whether the objects in some trees may have changed.

    Objects report their own changes by advancing the revision. The lists, dicts and other
    mutable things that they hold cannot, so those are compared.
    """

    def __init__(self, *trees: Flat) -> None:
        self._revision = revision.number
        self._tests: list[Callable[[], bool]] = []
        for flat in trees:
            sealed = set()
            for node, _, path, _ in flat.containers:
                if isinstance(node, TreeObject):
                    object.__setattr__(node, "_watched", True)
                    sealed |= {(*path, name) for name in node._sealed}
            for node, branch, path, owned in flat.containers:
                if not any(path[:n] in sealed for n in range(len(path) + 1)):
                    self._add(node, branch, owned)

    def _add(self, node: Any, branch: Branch, owned: bool) -> None:
        is_object = isinstance(node, TreeObject)
        if owned and not is_object and not _is_immutable(node):
            self._tests.append(contents_test(node, branch))
        if owned or is_object:
            for child in branch.children:
                if not isinstance(child, (Leaf, Branch)) and _may_change(child.value):
                    self._tests.append(_key_test(child.value))

    def holds(self) -> bool:
        if self._revision != revision.number:
            return False
        return not self._tests or all(test() for test in self._tests)


def _is_immutable(node: Any) -> bool:
    frozen = dataclasses.is_dataclass(node) and vars(type(node)).get("__dataclass_params__")
    return isinstance(node, tuple) or bool(frozen and frozen.frozen)


def _may_change(x: Any) -> bool:
    return not (isinstance(x, (*_BY_VALUE, float, complex, np.generic)) or callable(x))


def _key_test(x: Any) -> Callable[[], bool]:
    key = static_key(x)
    return lambda: static_key(x) == key


def contents_test(node: Any, branch: Branch) -> Callable[[], bool]:
    """A function that tells whether a container still holds just what it holds now."""
    split = branch.kind.split
    keys, children, extra = split(node)
    children, extra = list(children), static_key(extra)

    def test() -> bool:
        now = split(node)
        return (
            now[0] == keys
            and all(map(operator.is_, now[1], children))
            and static_key(now[2]) == extra
        )

    return test
